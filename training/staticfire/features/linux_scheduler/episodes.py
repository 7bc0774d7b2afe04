"""Reading a task's state from /proc, and the recorder's workload, whose tasks are measured and given nice values.

An ordinary user can raise a nice value and never lower it. So each episode has fresh children, which begin at 0,
and action 0 is nice 10. Only the differences between them matter.

Shapes: N tasks, F features.
"""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from staticfire.config.errors import InputError, RunError
from staticfire.config.storage import Json
from staticfire.features.linux_scheduler.transition_folder import OTHERS, RATIOS
from staticfire.features.linux_scheduler.transitions import (
    COUNTERS,
    EXEC,
    FEATURES,
    WAIT,
    Numbers,
    RatioTransitions,
    log_ratios,
    logged,
    plain,
)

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
        static = 120 + int(stat[16])
        real_time = int(stat[37])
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
        """Returns the task's state over a window: csw is its switches, and wt_us its mean run-queue wait per slice.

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
    """Returns the state of a process's main thread over one window. With `window_ms`, the counters start with it."""
    require_procfs()
    try:
        return _state(pid, window_ms)
    except OSError as error:
        raise _no_such_process(pid, error.strerror) from error


def watching(pid: int, window_ms: float | None, interval_seconds: float) -> Iterator[Numbers]:
    """Yields a process's state in each interval until it ends. Another that reuses its pid is not taken for it."""
    try:
        process = psutil.Process(pid)
        while True:
            due = time.monotonic() + interval_seconds
            state_F = _state(pid, window_ms)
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


_PROGRAM = Path(__file__).with_name("busy_child.py")
_KINDS = {"busy": (1.0, 0.0), "bursty": (0.004, 0.003), "interactive": (0.0003, 0.002)}  # seconds of work, of sleep

Child = subprocess.Popen[bytes]


def nice_of(action: float) -> int:
    return min(round(10 + 10 * action), 19)


def require_measurable() -> None:
    require_procfs()
    if (nice := os.getpriority(os.PRIO_PROCESS, 0)) > 0:
        raise InputError(f"This process has nice {nice}, so its children could not go below that. Run it without nice.")


def episode(
    seed: str,
    decide: Callable[[Numbers], Numbers],
    window_seconds: float = WINDOW_SECONDS,
    window_counters: bool = False,
) -> tuple[RatioTransitions, list[int]]:
    """Runs one episode, and returns a transition for each child process, and their pids.

    `decide` may take its time: the children rest meanwhile. With `window_counters`, the counters start at 0 with the
    first window.
    """
    generator = random.Random(seed)
    cpu = max(os.sched_getaffinity(0))
    kinds = ["busy", *generator.choices(list(_KINDS), k=generator.randint(2, 4))]
    generator.shuffle(kinds)
    with ExitStack() as stack:
        children = [_start(kind, stack) for kind in kinds]
        _await(children)
        for child in children:
            os.sched_setaffinity(child.pid, {cpu})
            os.setpriority(os.PRIO_PROCESS, child.pid, 0)
        first = _readings(children)
        origins = first if window_counters else [None] * len(children)
        states_NF = _window(children, window_seconds, origins)
        actions_N = decide(states_NF)
        for child, action in zip(children, actions_N, strict=True):
            os.setpriority(os.PRIO_PROCESS, child.pid, nice_of(action))
        next_NF = _window(children, window_seconds, origins)
    changes_N = next_NF[:, WAIT] - states_NF[:, WAIT]
    others_N = (changes_N.sum() - changes_N) / (len(children) - 1)
    began_N = np.array([0 if window_counters else reading.values["exec_ns"] for reading in first])
    ran_us_2N = np.diff([began_N, plain(states_NF)[:, EXEC], plain(next_NF)[:, EXEC]], axis=0) / 1000
    waits_N = log_ratios(states_NF[:, WAIT], next_NF[:, WAIT])
    ratios_N2 = np.column_stack([np.full(len(children), log_ratios(*ran_us_2N).sum()), waits_N.sum() - waits_N])
    return RatioTransitions(states_NF, actions_N, next_NF, others_N, ratios_N2), [child.pid for child in children]


def recorded_rows(number: int, seed: int, window_seconds: float) -> list[Json]:
    """Runs an episode under random actions, and returns it as rows for a folder of transitions."""
    generator = np.random.default_rng([seed, number])
    began = time.time_ns()
    taken, pids = episode(f"{seed}/{number}", lambda s: generator.uniform(-1, 1, len(s)).round(2), window_seconds, True)
    columns = (values.tolist() for values in vars(taken).values())
    return [
        {"state": state, "action": action, "next_state": after, "pid": pid, "cpu": int(state[0])}
        | {OTHERS: round(others, 3), "episode": number, "timestamp": began}
        | {key: round(value, 4) for key, value in zip(RATIOS, ratios, strict=True)}
        for pid, state, action, after, others, ratios in zip(pids, *columns, strict=True)
    ]


def _start(kind: str, stack: ExitStack) -> Child:
    # Its own group keeps Ctrl-C from it. Its own session would make it an autogroup, between which nice does nothing.
    command = [sys.executable, "-I", "-S", str(_PROGRAM), *map(str, _KINDS[kind])]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, process_group=0)
    stack.enter_context(child)
    stack.callback(child.kill)
    return child


def _readings(children: list[Child]) -> list[Reading]:
    return [Reading.of(child.pid) for child in children]


def _window(children: list[Child], seconds: float, origins: Sequence[Reading | None]) -> Numbers:
    before = _readings(children)
    deadline = time.monotonic() + seconds
    for child in children:
        assert child.stdin
        child.stdin.write(f"{deadline}\n".encode())
    _await(children)  # a starved child must run to answer, so all of its wait is counted
    return np.array(list(map(Reading.state_since, _readings(children), before, origins)))


def _await(children: list[Child]) -> None:
    for child in children:
        assert child.stdout
        if not child.stdout.read(1):
            raise RunError(f"A task of the workload ended early, with status {child.wait()}.")
