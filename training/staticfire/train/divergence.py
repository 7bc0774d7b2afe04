"""This module detects a run that has diverged although its loss is finite. A passing spike does not count."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from staticfire.config.errors import DivergedError

_PATIENCE_STEPS = 30
_PATIENCE_AT_THE_END = 10


@dataclass
class DivergenceWatch:
    loss_names: tuple[str, ...]
    vocab_size: int = 0
    _name: str | None = None
    _first: float = 0.0
    _sound_step: int = 0
    _rows_above: int = 0

    @property
    def alarmed(self) -> bool:
        return self._rows_above > 0

    def replay(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Takes in the rows that earlier attempts logged."""
        for row in rows:
            self._take(row)

    def check(self, row: Mapping[str, Any], last: bool) -> None:
        patience = _PATIENCE_AT_THE_END if last else _PATIENCE_STEPS
        if self._take(row) and self._rows_above > 1 and row["step"] - self._sound_step >= patience:
            raise DivergedError(
                f"The run has diverged, so it has stopped. Its {self._name} has been above {self._ceiling:.3g} since "
                f"step {self._sound_step:,}, and is {row[str(self._name)]:,.4g} at step {row['step']:,}. If that is "
                "as it should be, give --no-stop-diverged."
            )

    @property
    def _ceiling(self) -> float:
        """This is the highest healthy loss: three times the first, and for ar_loss at most twice that of guessing."""
        guessing = math.log(self.vocab_size) if self._name == "ar_loss" and self.vocab_size else math.inf
        return min(self._first + max(2 * abs(self._first), 1), 2 * guessing)

    def _take(self, row: Mapping[str, Any]) -> bool:
        if not self._name and (found := [name for name in self.loss_names if name.endswith("loss") and name in row]):
            self._name, self._first = found[0], row[found[0]]
        if not self._name or self._name not in row:
            return False
        if row[self._name] > self._ceiling:
            self._rows_above += 1
        else:
            self._rows_above = 0
            self._sound_step = row["step"]
        return True
