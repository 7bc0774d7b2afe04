"""Heavy packages that only one feature needs, and the error for one that is not installed."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from staticfire.config.errors import InputError

EXTRAS = {
    "bitsandbytes": "qlora",
    "datasets": "datasets",
    "fastapi": "serve",
    "gguf": "gguf",
    "kaggle": "kaggle",
    "lm_eval": "harness",
    "math_verify": "math",
    "onnx": "router",
    "onnxruntime": "router",
    "optuna": "sweep",
    "sentence_transformers": "router",
    "sklearn": "scheduler",
    "sse_starlette": "serve",
    "starlette": "serve",
    "tensorboard": "tensorboard",
    "uvicorn": "serve",
    "wandb": "wandb",
}
"""The extra of pyproject.toml that installs each module."""


def require_installed(needer: str, *modules: str) -> None:
    """Raises an error up front if any of these modules is missing. `needer` is the stage or flag that needs them."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise _not_installed(needer, missing)


@contextmanager
def naming_missing_extras(needer: str) -> Iterator[None]:
    """Turns the failed import of an extra's module into an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (module := str(error.name).partition(".")[0]) not in EXTRAS:
            raise
        raise _not_installed(needer, [module]) from error


def _not_installed(needer: str, modules: list[str]) -> InputError:
    extras = sorted({EXTRAS[name] for name in modules if name in EXTRAS})
    packages = [name for name in modules if name not in EXTRAS]
    if extras:
        packages.append(f"'staticfire[{','.join(extras)}]'")
    lacking = " and ".join(modules)
    return InputError(f"{needer} needs {lacking}, which this Python lacks. Run: pip install {' '.join(packages)}")
