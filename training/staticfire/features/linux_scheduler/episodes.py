"""The recorder's workload: a few children on one CPU, measured for a window, given nice values, and measured again.

An ordinary user can raise a nice value and never lower it. So each episode has fresh children, which begin at 0,
and action 0 is nice 10. Only the differences between them matter.

Shapes: N tasks, F features.
"""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from staticfire.config.errors import InputError, RunError
from staticfire.config.storage import Json
from staticfire.features.linux_scheduler.procfs import WINDOW_SECONDS, Reading, require_procfs
from staticfire.features.linux_scheduler.transition_folder import OTHERS, RATIOS
from staticfire.features.linux_scheduler.transitions import EXEC, WAIT, Numbers, RatioTransitions, log_ratios, plain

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
    """One transition for each child, and their pids. `decide` may take its time: the children rest meanwhile.

    With `window_counters`, the counters start at 0 with the first window.
    """
    generator, cpu = random.Random(seed), max(os.sched_getaffinity(0))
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
    """An episode under random actions, as the rows of a folder."""
    generator, began = np.random.default_rng([seed, number]), time.time_ns()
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
    before, deadline = _readings(children), time.monotonic() + seconds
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
