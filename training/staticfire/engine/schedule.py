"""The learning-rate schedule: a function of the step, which never reads the clock."""

import dataclasses
import math
from dataclasses import dataclass

from staticfire.engine.flags import Decay, RecipeFlags

_TRAPEZOID_DECAY_SHARE = 0.7


@dataclass(frozen=True)
class Schedule:
    """Warm-up, then decay to zero at the target.

    A new target leaves the steps already taken as they were. After a raise the rate moves, over one warm-up's
    length, to the curve that the new target would have had all along. After a correction, what was left of the
    curve is stretched or squeezed to end at the new target.
    """

    decay: Decay
    cycles: int
    warmup_steps: int
    targets: list[list[int]]
    """[first step, target] for the original target and for each later one."""
    corrections: tuple[int, ...] = ()
    """The first steps of those targets that are corrections."""

    @classmethod
    def plan(cls, flags: RecipeFlags, steps: int) -> "Schedule":
        return cls(flags.decay, flags.cycles, min(math.ceil(flags.warmup * steps), steps - 1), [[0, steps]])

    @property
    def steps(self) -> int:
        return self.targets[-1][1]

    def before(self, step: int) -> "Schedule":
        """Returns the schedule without the targets that were set at this step or later."""
        targets = [target for target in self.targets if target[0] < step]
        return dataclasses.replace(self, targets=targets, corrections=tuple(at for at in self.corrections if at < step))

    def extended(self, at_step: int, steps: int) -> "Schedule":
        earlier = self.before(at_step)
        return dataclasses.replace(earlier, targets=[*earlier.targets, [at_step, steps]])

    def corrected(self, at_step: int, steps: int) -> "Schedule":
        """Returns the schedule with its remaining curve rescaled to end at `steps`. It needs 0 < at_step < steps."""
        schedule = self.extended(at_step, steps)
        if schedule.targets[-2][1] <= at_step:  # nothing is left of that curve
            return schedule
        return dataclasses.replace(schedule, corrections=(*schedule.corrections, at_step))

    def factor(self, step: int) -> float:
        """Returns the share of the peak rate for the update that follows `step` finished ones."""
        index = max(index for index, (first, _) in enumerate(self.targets) if first <= step)
        at = float(step)
        while (first := self.targets[index][0]) in self.corrections:
            at = first + (at - first) * (self.targets[index - 1][1] - first) / (self.targets[index][1] - first)
            index -= 1
        steps = self.targets[index][1]
        # After a correction, a raised target may still be below the first, and even below its warm-up.
        warmup = min(self.warmup_steps, self.warmup_steps * steps // self.targets[0][1])
        factor = self._curve(at, steps, warmup)
        if first and at - first < warmup:
            before = self.factor(first - 1)
            return before + (factor - before) * min(at - first + 1, warmup) / warmup
        return factor

    def _curve(self, step: float, steps: int, warmup: int) -> float:
        if step < warmup:
            return min(step + 1, warmup) / warmup
        done = step - warmup
        length = steps - warmup
        if self.decay == "linear":
            return 1 - done / length
        if self.decay == "trapezoid":
            return min((1 - done / length) / _TRAPEZOID_DECAY_SHARE, 1)
        if self.decay == "restarts":
            done = done * self.cycles % length
        return (1 + math.cos(math.pi * done / length)) / 2
