"""The Modal images. Their versions come from versions.txt, which `make` and CI install from too."""

import sys
from pathlib import Path

import modal

_VERSIONS_FILE = Path(__file__).with_name("versions.txt")
VERSIONS = dict(line.split("==") for line in _VERSIONS_FILE.read_text().splitlines() if line[:1].isalpha())

_EVERYWHERE = ("filelock", "huggingface_hub", "numpy", "pydantic", "rich", "safetensors", "tokenizers")
_MODELS = ("jinja2", "peft", "pyarrow", "scikit-learn", "scipy", "torch", "transformers", "triton")
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def _install(image: modal.Image, *packages: str) -> modal.Image:
    return image.uv_pip_install(*(f"{name}=={VERSIONS[name]}" for name in packages), uv_version=VERSIONS["uv"])


def _with_sources(image: modal.Image, *more: str) -> modal.Image:
    """They come last and are mounted, not copied, so that editing them rebuilds nothing.

    Every container imports modal_app.py again, and with it this file, which is why versions.txt goes along.
    """
    image = image.add_local_python_source("training", "staticfire_kernels", "images", *more)
    return image.add_local_file(_VERSIONS_FILE, "/root/images/versions.txt")


# debian_slim has the C compiler that Triton needs.
_BASE = modal.Image.debian_slim(python_version=_PYTHON)
_WITH_TORCH = _install(_BASE, *_EVERYWHERE, *_MODELS, "tensorboard", "wandb")
_WITH_LLAMA_CPP = modal.Image.micromamba(python_version=_PYTHON).micromamba_install(
    f"llama.cpp={VERSIONS['llama.cpp']}=cpu*", channels=["conda-forge"]
)

CONDUCTOR_IMAGE = _with_sources(_install(_BASE, *_EVERYWHERE))
GPU_IMAGE = _with_sources(_WITH_TORCH)
GRPO_IMAGE = _with_sources(_install(_WITH_TORCH, "datasets", "trl"))
CPU_IMAGE = _with_sources(_install(_WITH_TORCH, "datasets"))
CRON_IMAGE = _with_sources(_install(_WITH_TORCH, "croniter", "datasets", "kaggle", "kagglesdk"))
EXPORT_IMAGE = _with_sources(_install(_WITH_LLAMA_CPP, *_EVERYWHERE, *_MODELS, "gguf"))

# Only a checkout has the tests. Every launch declares every image, so an installed copy must not name them.
IN_A_CHECKOUT = (_VERSIONS_FILE.parents[1] / "benchmarks" / "gpu_check.py").is_file()
CHECK_IMAGE = _with_sources(_install(_WITH_TORCH, "pytest"), *["tests", "benchmarks", "local_runner"] * IN_A_CHECKOUT)
