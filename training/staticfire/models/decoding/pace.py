"""Chooses the number of draft tokens per pass by timing. Exports carry this file, so it imports nothing but numpy.

Shapes: B rows, K drafts of a row.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_TIMINGS = 9
_ROUND = 24
"""Drafting is compared with plain decoding over this many passes."""
_LONGEST_REST = 32
_PLAIN_EVERY = 128
_STALE_AFTER = 512
"""Timings expire after this many passes, so a width that was timed in a slow spell is tried again."""


class Pace:
    """Times passes of one batch size, on this machine and as it runs.

    A pass takes the drafts that add more tokens than time. Where drafting has lost to plain decoding over a round,
    it rests, for twice as long each time.
    """

    def __init__(self) -> None:
        self._seconds: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._timed_at: dict[int, int] = {}
        self._round: list[tuple[float, float]] = []
        self._passes = self._resting = 0
        self._rest = 1

    @property
    def drafting(self) -> bool:
        """Returns whether the next pass is to have drafts. Some have none, so that plain decoding is timed too."""
        untimed = len(self._round) >= _ROUND // 2 and len(self._seconds[0]) < 3
        return not (self._resting or untimed or self._passes % _PLAIN_EVERY == _PLAIN_EVERY - 1)

    def least_chance(self, most: int) -> float:
        """Returns the chance of acceptance below which a draft token is not worth its share of a pass."""
        costs = self._costs(most)
        return float(np.clip((costs[-1] / costs[0] - 1) / most, 0.02, 0.5))

    def width(self, chances_BK: NDArray[np.float64], drafting_seconds: float) -> int:
        """Returns the number of draft tokens that gives the most expected tokens per second."""
        tokens = 1 + np.concatenate([[0], chances_BK.mean(0).cumsum()])
        costs = self._costs(chances_BK.shape[1])
        return int(np.argmax(tokens / (costs + drafting_seconds)))

    def record(self, drafts: int, seconds: float, drafting_seconds: float | None, tokens: Sequence[int]) -> None:
        """Records a pass that had `drafts` draft tokens in each row. `tokens` has the number that each row gained."""
        self._passes += 1
        self._seconds[drafts].append(seconds)
        self._timed_at[drafts] = self._passes
        for width, timed_at in self._timed_at.items():
            if self._passes - timed_at > _STALE_AFTER:
                self._seconds[width].clear()
        if drafting_seconds is None:
            self._resting = max(self._resting - 1, 0)
            return
        self._round.append((statistics.fmean(tokens), seconds + drafting_seconds))
        if len(self._round) >= _ROUND and self._seconds[0]:
            gained, spent = zip(*self._round, strict=True)
            paid = statistics.fmean(gained) * statistics.median(self._seconds[0]) > statistics.median(spent)
            self._resting = 0 if paid else _ROUND * self._rest
            self._rest = 1 if paid else min(2 * self._rest, _LONGEST_REST)
            self._round.clear()

    def _costs(self, most: int) -> NDArray[np.float64]:
        """Returns a pass's seconds by number of drafts. A width with few timings costs no more than the one below."""
        timed = [statistics.median(each) if len(each := self._seconds[n]) >= 3 else np.nan for n in range(most + 1)]
        first = next((each for each in timed if each > 0), 1.0)
        # A wider pass is never cheaper, so one slow spell cannot rule a width out for good.
        bounded = np.where(np.isnan(timed), np.nan, np.fmin.accumulate(timed[::-1])[::-1])
        return np.fmax.accumulate(np.concatenate([[np.nanmin([first, *bounded])], bounded[1:]]))
