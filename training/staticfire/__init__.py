"""Staticfire from Python. Every stage is a function whose keywords are its flags.

    result = staticfire.train_sft(data=Path("chats.jsonl"), steps=100)
    staticfire.load(result.run).generate("Hello").text

docs/python.md has more, and docs/architecture.md is the map of this package.
"""

import importlib.util
import os
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# OpenMP reads this when torch is imported. By default an idle thread spins for milliseconds, which on a busy machine
# takes the core from the very thread that it is waiting for.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

if TYPE_CHECKING:
    from staticfire.public import *  # noqa: F403
else:  # on first use, so that importing one module of the package does not import them all

    def __getattr__(name: str) -> object:
        if importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        if not hasattr(public := importlib.import_module("staticfire.public"), name):
            raise AttributeError(f"module 'staticfire' has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
