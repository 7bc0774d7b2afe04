"""Staticfire's library. docs/architecture.md is the map."""

import os

from training import _released

__version__ = "0.1.0"

# OpenMP reads this when torch is imported. By default an idle thread spins for milliseconds, which on a busy machine
# takes the core from the very thread that it is waiting for.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")

_released.install()
