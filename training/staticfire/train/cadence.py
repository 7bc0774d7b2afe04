"""This module decides when the loop evaluates, and on how many tokens. No weight changes, so it may read the clock."""

import math
from dataclasses import dataclass

from staticfire.engine.flags import RunFlags

_LEAST_POINTS = 10
_LEAST_INTERVAL = 10
# These are shares of the run's tokens. Scoring a token for two objectives costs two thirds of training on it.
_SHARE_FOR_CURVE = 0.045
_SHARE_FOR_LAST = 0.05
_LEAST_TOKENS = 4096
_SHARE_OF_TIME = 0.05


@dataclass(frozen=True)
class Cadence:
    """A cadence is the evaluation schedule of a run whose target is `steps`."""

    flags: RunFlags
    steps: int
    tokens_per_step: int

    @property
    def automatic(self) -> bool:
        return "eval_every" not in self.flags.model_fields_set

    @property
    def interval(self) -> int:
        """Returns the steps between evaluations, rounded so that a small correction of the target does not move it."""
        if not self.automatic:
            return self.flags.eval_every
        most = min(max(self.steps / _LEAST_POINTS, _LEAST_INTERVAL), self.flags.eval_every)
        unit = 10 ** math.floor(math.log10(most))
        interval = max(unit * factor for factor in (1, 2, 5) if unit * factor <= most)
        return interval if self.flags.log_every > most else -(-interval // self.flags.log_every) * self.flags.log_every

    @property
    def pause_step(self) -> int | None:
        return pause_step(self.flags.pause_at, self.steps) if self.flags.pause_at else None

    @property
    def tokens_on_the_way(self) -> int:
        return self._at_most(_SHARE_FOR_CURVE * self.interval) if self.automatic else self.flags.eval_tokens

    @property
    def last_tokens(self) -> int:
        limited = self.flags.budget and "eval_tokens" not in self.flags.model_fields_set
        return self._at_most(_SHARE_FOR_LAST * self.steps) if limited else self.flags.eval_tokens

    def _at_most(self, steps: float) -> int:
        """Returns the tokens in `steps`, rounded down to a power of two so that nearby targets score the same rows."""
        tokens = max(steps * self.tokens_per_step, _LEAST_TOKENS)
        return min(2 ** math.floor(math.log2(tokens)), self.flags.eval_tokens)


def pause_step(share: float, steps: int) -> int:
    return max(round(share * steps), 1)


@dataclass
class Overhead:
    """Limits optional work, whose cost cannot be told from token counts, to a share of the time spent on steps."""

    free_seconds: float
    seconds: float = 0.0

    def allows_more(self, step_seconds: float) -> bool:
        return self.seconds < self.free_seconds + _SHARE_OF_TIME * step_seconds
