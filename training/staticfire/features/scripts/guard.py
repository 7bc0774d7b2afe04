"""A program that runs a command, and leaves none of its descendants alive: `guard.py COMMAND...`.

A line on standard input sends the command SIGTERM. The end of standard input kills it, and that comes however the
supervisor dies. The command's output is passed on with its keys masked. This file imports nothing of Staticfire.
"""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
from typing import IO

import psutil

KEYS_VARIABLE = "STATICFIRE_KEY_PATTERN"
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_KEY = 4096


def main(command: list[str]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, the command does not inherit this
    if sys.platform == "linux":  # a daemon that leaves its parent then becomes a child of this process
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    keys = re.compile(os.fsencode(os.environ.pop(KEYS_VARIABLE, "(?!)")))
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = threading.Thread(target=_pass_on, args=[child.stdout, keys], daemon=True)
    output.start()

    def obey() -> None:
        for _ in open(0, "rb", buffering=0):  # noqa: SIM115
            child.terminate()
        _kill_descendants()

    threading.Thread(target=obey, daemon=True).start()
    status = child.wait()
    _kill_descendants()
    output.join(5)
    return status if status >= 0 else 128 - status


def _pass_on(output: IO[bytes], keys: re.Pattern[bytes]) -> None:
    """Copies the output with its keys masked. It holds back an unfinished word, which may be half of a key."""
    held = b""
    while more := os.read(output.fileno(), 1 << 16):
        text = held + more
        end = max(*(text.rfind(space) + 1 for space in (b"\n", b"\r", b" ")), len(text) - _LONGEST_KEY)
        held = text[end:]
        sys.stdout.buffer.write(keys.sub(b"***", text[:end]))
        sys.stdout.buffer.flush()
    sys.stdout.buffer.write(keys.sub(b"***", held))
    sys.stdout.buffer.flush()


def _kill_descendants() -> None:
    killed: set[psutil.Process] = set()
    while others := set(psutil.Process().children(recursive=True)) - killed:
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        killed |= others


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
