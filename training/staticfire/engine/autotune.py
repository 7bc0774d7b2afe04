"""Timing the paths that compute the same step, on the run's own model and batch. It leaves no trace in the run."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from staticfire.config.console import warn
from staticfire.engine.graphs import CaptureError
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout

Timings = dict[str, float | None]
"""The seconds of a forward and backward pass, by `Layout.path`. None stands for a path that failed."""

_MOST_PASSES = 8
_ENOUGH_SECONDS = 0.5
_GAIN_WORTH_A_CHANGE = 0.03
# These leave room for 16-bit rounding, and for dropout, which a compiled path draws differently.
_LOSS_TOLERANCE = 0.05
_NORM_TOLERANCE = 0.25


class _Outcome(NamedTuple):
    seconds: float
    loss: float
    grad_norm: float


def time_paths(trainer: Trainer, candidates: Sequence[Layout], check: Callable[[], None]) -> Timings:
    """Times each candidate. One fails if it raises, or if its result is not that of the first which works."""
    timings: Timings = {}
    before = trainer.layout
    reference = None
    waiting = list(candidates)
    try:
        while waiting:
            layout = waiting.pop(0)
            check()
            try:
                outcome = _rehearse(trainer, layout)
                reference = reference or outcome
                _require_agreement(outcome, reference)
            except Exception as error:  # noqa: BLE001 - compilers and kernels raise all kinds, and the log shows it
                warn(f"The path '{layout.path}' failed here, so the run does without it. The cause: {error!r:.2000}")
                timings[layout.path] = None
                ungraphed = dataclasses.replace(layout, graphed=False)
                if isinstance(error, CaptureError) and ungraphed not in waiting:
                    waiting.insert(0, ungraphed)
            else:
                timings[layout.path] = outcome.seconds
    finally:
        trainer.optimizer.zero_grad()
        trainer.use_layout(before)
    return timings


def fastest(candidates: Sequence[Layout], timings: Timings) -> Layout | None:
    """Returns the first candidate, unless a later one is clearly faster, or None if all have failed."""
    best = None
    best_seconds = math.inf
    for candidate in candidates:
        failed = timings.get(candidate.path) is None
        layout = dataclasses.replace(candidate, graphed=False) if failed else candidate
        seconds = timings.get(layout.path)
        if seconds is not None and seconds < best_seconds * (1 - _GAIN_WORTH_A_CHANGE):
            best = layout
            best_seconds = seconds
    return best


def _rehearse(trainer: Trainer, layout: Layout) -> _Outcome:
    trainer.use_layout(layout)
    _, norm = trainer.rehearse()  # compiles
    assert norm is not None
    trainer.rehearse()  # captures
    torch.cuda.synchronize(trainer.hardware.device)
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < _MOST_PASSES and sum(seconds) < _ENOUGH_SECONDS):
        started = time.perf_counter()
        loss = trainer.rehearse()[0][:, 0].sum().item()
        seconds.append(time.perf_counter() - started)
    return _Outcome(min(seconds), loss, norm.item())


def _require_agreement(outcome: _Outcome, reference: _Outcome) -> None:
    if not math.isclose(outcome.loss, reference.loss, rel_tol=_LOSS_TOLERANCE):
        raise RuntimeError(f"its loss is {outcome.loss:.6g}, and the plain path's is {reference.loss:.6g}")
    overflowed = not math.isfinite(reference.grad_norm)  # under loss scaling
    if not (overflowed or math.isclose(outcome.grad_norm, reference.grad_norm, rel_tol=_NORM_TOLERANCE)):
        raise RuntimeError(f"its gradients' norm is {outcome.grad_norm:.6g}, and not {reference.grad_norm:.6g}")
