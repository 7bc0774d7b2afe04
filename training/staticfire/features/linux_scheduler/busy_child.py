"""A program that is one task of the recorder's workload. Its arguments are BURST_SECONDS SLEEP_SECONDS.

It works until each deadline that it reads, and answers with a line. When its parent is gone, so is its input, and it
ends. It runs without site packages, so that it starts in a few milliseconds.
"""

import os
import sys
import time


def main(burst_seconds: float, sleep_seconds: float) -> None:
    while os.write(1, b"\n") and (line := os.read(0, 64)):
        deadline = float(line)
        while time.monotonic() < deadline:
            until = time.process_time() + burst_seconds
            while time.process_time() < until and time.monotonic() < deadline:
                pass
            if sleep_seconds:
                time.sleep(sleep_seconds)


if __name__ == "__main__":
    try:  # noqa: SIM105 - importing contextlib would slow the start
        main(*map(float, sys.argv[1:]))
    except BrokenPipeError:
        pass  # the parent ended during a window
