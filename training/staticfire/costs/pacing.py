"""Keeps a run's target within its budget as the real speed shows. Nothing here reads a clock, so tests simulate one."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import STARTUP_SECONDS, Limits

BESIDES_STEPS = 1.05
"""The factor on training time that allows for periodic evaluations and checkpoints."""
MOST_RESERVED_SHARE = 0.08
_RESTART_SECONDS = STARTUP_SECONDS + 60  # and loading the model
_SAMPLE_SECONDS = 2.0
_TRUSTED_TIMINGS = 8


def reserve_seconds(limits: Limits) -> float:
    """Returns the time that a budget leaves unplanned, so that a run preempted near its end can restart and finish."""
    seconds = limits.max_usd / limits.usd_per_second if limits.max_usd and limits.usd_per_second else 0.0
    return (
        min(3 * _RESTART_SECONDS + 0.03 * seconds, MOST_RESERVED_SHARE * seconds) if limits.rented else 0.02 * seconds
    )


def seconds_for_steps(limits: Limits, usd_spent: float = 0.0) -> float:
    """Returns the seconds that a budget leaves for training, after starting, saving, evaluating and the reserve."""
    paid = limits.seconds_affordable(Ledger()) - usd_spent / limits.usd_per_second
    return max(paid - limits.save_seconds - reserve_seconds(limits), 0) / BESIDES_STEPS


@dataclass
class Pacer:
    """Times the steps of one attempt, and corrects the run's target to what the budget can pay for."""

    most_steps: int
    reserve: float
    _timings: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    _warm: bool = False
    _longest_evaluation: float = 0.0

    def timed_step(self, seconds: float) -> None:
        if self._warm:
            self._timings.append(seconds)
        self._warm = True

    def timed_evaluation(self, seconds: float) -> None:
        self._longest_evaluation = max(self._longest_evaluation, seconds)

    def target(self, step: int, steps: int, spare_seconds: float, closing_steps: float = 0) -> int:
        """Returns the target to go on with. `closing_steps` is the last evaluation's work, in steps."""
        if not self._timings:
            self.reserve = min(self.reserve, max(spare_seconds, 0) / 2)  # an earlier loss may have eaten into it
            return steps
        # The slowest two may have compiled something.
        seconds = statistics.fmean(sorted(self._timings)[: max(len(self._timings) - 2, 1)])
        spare = spare_seconds - self.reserve - 2 * self._longest_evaluation - _SAMPLE_SECONDS - closing_steps * seconds
        affordable = min(step + max(math.floor(spare / (seconds * BESIDES_STEPS)), 1), max(self.most_steps, step + 1))
        if len(self._timings) < _TRUSTED_TIMINGS and spare > 2 * _TRUSTED_TIMINGS * seconds:
            return steps
        slack = max(0.1 * (steps - step), self.reserve / 4 / seconds)
        too_far = affordable < steps - slack or steps > self.most_steps
        # Near the end the rate is almost zero, and further steps would teach nothing.
        too_near = affordable > steps + max(slack, 0.02 * steps) and step < 0.9 * steps
        return affordable if too_far or too_near else steps
