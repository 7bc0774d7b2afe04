"""A program that runs a command, and leaves none of its descendants alive: `guard.py COMMAND...`.

A line on standard input sends the command SIGTERM. The end of standard input kills it, and that comes however the
supervisor dies. This file imports nothing of Staticfire.
"""

import contextlib
import ctypes
import signal
import subprocess
import sys
import threading

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, the command does not inherit this
    if sys.platform == "linux":  # a daemon that leaves its parent then becomes a child of this process
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def obey() -> None:
        for _ in open(0, "rb", buffering=0):  # noqa: SIM115
            child.terminate()
        _kill_descendants()

    threading.Thread(target=obey, daemon=True).start()
    status = child.wait()
    _kill_descendants()
    return status if status >= 0 else 128 - status


def _kill_descendants() -> None:
    killed: set[psutil.Process] = set()
    while others := set(psutil.Process().children(recursive=True)) - killed:
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        killed |= others


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
