"""A task's state, from /proc. Nothing here needs root, and nothing here changes a process."""

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from staticfire.config.errors import InputError
from staticfire.features.linux_scheduler.transitions import COUNTERS, FEATURES, Numbers, logged

WINDOW_SECONDS = 0.06
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Reading:
    values: dict[str, float]
    """The features that need no window, with the counters in their own units."""
    switches: float
    wait_ns: float
    slices: float

    @classmethod
    def of(cls, pid: int) -> "Reading":
        folder = Path("/proc", str(pid))
        exec_ns, wait_ns, slices = map(float, (folder / "schedstat").read_bytes().split())
        # Both files begin with the task's name, which may hold anything.
        lines = (folder / "sched").read_bytes().rpartition(b"-----\n")[2].decode().splitlines()
        sched = {name.strip(): value for name, _, value in (line.partition(":") for line in lines)}
        stat = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        static, real_time = 120 + int(stat[16]), int(stat[37])
        values = {
            "cpu": int(stat[36]),
            "prio": float(sched["prio"]),
            "sprio": static,
            "nprio": 99 - real_time if real_time else static,
            "exec_ns": exec_ns,
            "vrt": float(sched["se.vruntime"]) * 1e6,
            "migr": float(sched["se.nr_migrations"]),
            "cpus": len(os.sched_getaffinity(pid)),
        }
        return cls(values, float(sched["nr_switches"]), wait_ns, slices)

    def state_since(self, earlier: "Reading", origin: "Reading | None" = None) -> Numbers:
        """csw is the window's switches, and wt_us its mean run-queue wait for one slice.

        The counters start at `origin`. Without one they run over the task's life, and tell little but its age.
        """
        wait_us = (self.wait_ns - earlier.wait_ns) / max(self.slices - earlier.slices, 1) / 1000
        values = self.values | {"csw": self.switches - earlier.switches, "wt_us": round(wait_us, 3)}
        if origin:
            values |= {FEATURES[at]: values[FEATURES[at]] - origin.values[FEATURES[at]] for at in COUNTERS}
        return logged(np.array([values[name] for name in FEATURES], float))


def require_procfs() -> None:
    if sys.platform != "linux" or not all(Path("/proc/self", name).exists() for name in ("sched", "schedstat")):
        raise InputError(
            "Measuring tasks needs Linux with /proc/PID/sched and /proc/PID/schedstat, which this system lacks. "
            "Some sandboxes hide them."
        )


def watch(pid: int, window_ms: float | None = None) -> Numbers:
    """The state of a process's main thread over one window. With `window_ms`, the counters start with that window."""
    require_procfs()
    try:
        return _state(pid, window_ms)
    except OSError as error:
        raise _no_such_process(pid, error.strerror) from error


def watching(pid: int, window_ms: float | None, interval_seconds: float) -> Iterator[Numbers]:
    """A state in each interval, until the process ends. Another that gets its pid is not taken for it."""
    try:
        process = psutil.Process(pid)
        while True:
            due, state_F = time.monotonic() + interval_seconds, _state(pid, window_ms)
            if not _lives(process):
                return
            yield state_F
            while (left := due - time.monotonic()) > 0 and _lives(process):
                time.sleep(min(left, _POLL_SECONDS))
    except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        return


def require_process(pid: int) -> None:
    require_procfs()
    try:
        Reading.of(pid)
        if not _lives(psutil.Process(pid)):
            raise _no_such_process(pid, "it has ended")
    except (OSError, psutil.NoSuchProcess) as error:
        raise _no_such_process(pid, getattr(error, "strerror", "it has ended")) from error


def _no_such_process(pid: int, cause: str | None) -> InputError:
    return InputError(f"--pid {pid}: there is no such process to read ({cause}).")


def _lives(process: psutil.Process) -> bool:
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def _state(pid: int, window_ms: float | None) -> Numbers:
    before = Reading.of(pid)
    time.sleep(window_ms / 1000 if window_ms else WINDOW_SECONDS)
    return Reading.of(pid).state_since(before, before if window_ms else None)
