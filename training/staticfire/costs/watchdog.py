"""A second process that kills this one at a deadline, so that a hang cannot run up a bill.

It is outside because a hang in C code, or a stopped process, freezes every thread inside. The file is
also that process's program, so it imports the standard library alone.
"""

import os
import queue
import signal
import subprocess
import sys
import threading


class Watchdog:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def arm(self, seconds: float) -> None:
        """Has this process killed in `seconds`, unless the watchdog is armed again or closed first."""
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        assert self._process.stdin
        self._process.stdin.write(f"{seconds}\n".encode())

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _watch(pid: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a platform may signal every process of a job
        signal.signal(number, signal.SIG_IGN)
    lines: queue.Queue[bytes] = queue.Queue()

    def read() -> None:
        for line in open(0, "rb", buffering=0):  # noqa: SIM115
            lines.put(line)
        lines.put(b"")  # the watched process has ended

    threading.Thread(target=read, daemon=True).start()
    seconds = None
    try:
        while line := lines.get(timeout=seconds):
            seconds = max(float(line) - 0.5, 0)  # what this process may have lost in starting
    except queue.Empty:
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        print(
            "error: The job did not pause or report within the time it had paid for, so its watchdog "
            "killed it. Its checkpoints are intact.",
            file=sys.stderr,
        )


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
