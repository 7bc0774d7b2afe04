"""What a child process needs: to import this very package, and to end with its parent."""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1


def import_environment() -> dict[str, str]:
    """Returns the variables under which a child imports this very package, and nothing from its working folder."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}


def end_with_parent(parent: int) -> None:
    """Makes the calling worker exit when its parent ends in any way, and leaves Ctrl-C to the parent."""

    def watch() -> None:
        while psutil.Process().ppid() == parent and psutil.pid_exists(parent):
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # no thread runs while C code, such as a regular expression, holds Python's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    threading.Thread(target=watch, daemon=True).start()
