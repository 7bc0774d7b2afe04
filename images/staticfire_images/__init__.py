"""The Modal images. Modal builds one only when a declared function uses it.

versions.txt pins what the project names, for these images and for `make` and CI. constraints.txt pins all that those
packages bring with them; `python -m staticfire_images.lock` writes it.
"""

import shlex
from pathlib import Path

import modal

from staticfire.costs.host import COMPILE_WORKERS
from staticfire.features.scripts.environment import IN_IMAGE, build_commands, read_requirements

_VERSIONS_FILE = Path(__file__).with_name("versions.txt")
CONSTRAINTS_FILE = Path(__file__).with_name("constraints.txt")
VERSIONS = dict(line.split("==") for line in _VERSIONS_FILE.read_text().splitlines() if line[:1].isalpha())
PYTHON = "3.11"
"""Of every container, whatever the laptop has. Calls carry only plain data, which any Python reads."""

INSTALLED: set[str] = set()
"""The packages that any of the images names."""

_EVERYWHERE = (
    "filelock",
    "huggingface_hub",
    "llguidance",
    "numpy",
    "psutil",
    "pydantic",
    "rich",
    "safetensors",
    "tenacity",
    "tokenizers",
)
_MODELS = (
    *("bitsandbytes", "filetype", "jinja2", "loky", "math-verify", "pathspec", "peft", "pyarrow"),
    *("markdown-it-py", "onnx", "onnxruntime", "scikit-learn", "scipy", "sentence-transformers"),
    *("torch", "transformers", "xopen"),
)
_CONSTRAINTS = "/opt/staticfire/constraints.txt"


def _pinned(image: modal.Image) -> modal.Image:
    return image.add_local_file(CONSTRAINTS_FILE, _CONSTRAINTS, copy=True)


def _install(image: modal.Image, *packages: str, cuda: bool = False) -> modal.Image:
    """Without `cuda`, torch is the CPU build, which leaves out several gigabytes of NVIDIA's libraries."""
    INSTALLED.update(packages)
    return image.uv_pip_install(
        *(f"{name}=={VERSIONS[name]}" for name in packages),
        uv_version=VERSIONS["uv"],
        extra_options=f"--constraints {_CONSTRAINTS}" + ("" if cuda else " --torch-backend cpu"),
    )


def _with_sources(image: modal.Image, *more: str) -> modal.Image:
    """They come last and are mounted, not copied, so that editing them rebuilds nothing.

    Every container imports modal_app.py again, and with it this file, which is why versions.txt goes along.
    """
    image = image.add_local_python_source("staticfire", "staticfire_kernels", "staticfire_images", *more)
    return image.add_local_file(_VERSIONS_FILE, "/root/staticfire_images/versions.txt")


# debian_slim has the C compiler that Triton needs.
_WITHOUT_TORCH = _install(_pinned(modal.Image.debian_slim(python_version=PYTHON)), *_EVERYWHERE)
_WITH_CPU_TORCH = _install(_WITHOUT_TORCH, *_MODELS, "datasets", "lm_eval", "openpyxl", "pygments", "trl")
_WITH_CUDA = _install(_WITHOUT_TORCH, *_MODELS, "triton", "tensorboard", "wandb", cuda=True).env(
    {"TORCHINDUCTOR_COMPILE_THREADS": str(COMPILE_WORKERS)}
)
_WITH_LLAMA_CPP = modal.Image.micromamba(python_version=PYTHON).micromamba_install(
    f"llama.cpp={VERSIONS['llama.cpp']}=cpu*", channels=["conda-forge"]
)

CONDUCTOR_IMAGE = _with_sources(_WITHOUT_TORCH)
GPU_IMAGE = _with_sources(_WITH_CUDA)
# NCCL reaches RDMA through libibverbs, and that through the driver for the network card.
CLUSTER_IMAGE = _with_sources(_WITH_CUDA.apt_install("libibverbs1", "ibverbs-providers"))
_WITH_TRL = _install(_WITH_CUDA, "datasets", "trl", cuda=True)
GRPO_IMAGE = _with_sources(_WITH_TRL)
"""For whatever runs a user's code. Reward functions often import trl or datasets."""
INFERENCE_IMAGE = _with_sources(_install(_WITH_TRL, "lm_eval", cuda=True))
SERVE_IMAGE = _with_sources(_install(_WITH_CUDA, "fastapi", "sse-starlette", cuda=True))
CPU_IMAGE = _with_sources(_WITH_CPU_TORCH)
CRON_IMAGE = _with_sources(_install(_WITH_CPU_TORCH, "croniter", "kaggle", "kagglesdk"))
EXPORT_IMAGE = _with_sources(_install(_pinned(_WITH_LLAMA_CPP), *_EVERYWHERE, *_MODELS, "gguf"))


def script_image(requirements_file: str | None) -> modal.Image:
    """The largest GPU image, with a script's own requirements in front of its packages."""
    if not (text := read_requirements(requirements_file) if requirements_file else ""):
        return GRPO_IMAGE
    image = _WITH_TRL.apt_install("git") if "git+" in text else _WITH_TRL
    return _with_sources(image.run_commands(*map(shlex.join, build_commands("python", IN_IMAGE, text))))


# Only a checkout has the tests. `modal deploy` builds every image, so an installed copy must not name them.
_CHECKOUT = _VERSIONS_FILE.parents[2]
IN_A_CHECKOUT = (_CHECKOUT / "benchmarks" / "gpu_check.py").is_file()
_WITH_PYTEST = _install(_WITH_TRL, "pytest", cuda=True)
CHECK_IMAGE = _with_sources(_WITH_PYTEST)
if IN_A_CHECKOUT:
    CHECK_IMAGE = _with_sources(_WITH_PYTEST, "tests", "benchmarks", "local_runner").add_local_file(
        _CHECKOUT / "examples" / "largest.py", "/root/examples/largest.py"
    )
