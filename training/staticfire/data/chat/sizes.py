"""How long examples are, and what a row length leaves of them."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from staticfire.config.errors import InputError

PAIRS = "preferences"
"""The kind of corpus that has two rows for each example: the chosen conversation, and then the rejected one."""


@dataclass(frozen=True)
class ExampleSizes:
    """The lengths of examples, in tokens. An example's first token is never predicted, and is not counted."""

    _LOSSES: ClassVar[str] = (
        "Of {rows:,} {which}rows, {truncated:,} are truncated to {seq_len:,} tokens, and {dropped:,} are left out "
        "because the prompt alone fills that."
    )

    lengths: NDArray[np.int64]
    prompts: NDArray[np.int64]
    """The tokens before the first token of an answer."""

    def of_kind(self, kind: str | None, whole_pairs: bool = True) -> "ExampleSizes":
        return (WholePairSizes if whole_pairs else PairSizes)(self.lengths, self.prompts) if kind == PAIRS else self

    def kept(self, seq_len: int) -> NDArray[np.intp]:
        """Returns the indices of the examples that have something to score."""
        return np.flatnonzero(self.prompts < seq_len)

    def kept_lengths(self, seq_len: int) -> NDArray[np.int64]:
        return self.lengths[self.kept(seq_len)].clip(max=seq_len)

    def losses(self, seq_len: int) -> dict[str, int]:
        dropped = len(self.lengths) - len(self.kept(seq_len))
        truncated = int((self.lengths > seq_len).sum()) - dropped
        return {"rows": len(self.lengths), "truncated": truncated, "dropped": dropped}

    def warning(self, seq_len: int, adjustable: bool = True, which: str = "") -> str | None:
        """Returns a warning if `seq_len` cuts or drops rows. `adjustable` says whether the command has --seq-len."""
        counts = self.losses(seq_len)
        if not counts["truncated"] + counts["dropped"]:
            return None
        advice = f" The longest has {self.lengths.max():,}; --seq-len raises the limit." if adjustable else ""
        return self._LOSSES.format(**counts, seq_len=seq_len, which=which) + advice

    def require_scored(self, seq_len: int, which: str) -> None:
        if not len(self.kept(seq_len)):
            raise InputError(
                f"Nothing is left to score: every {which} prompt fills the {seq_len:,} tokens of a row by itself. "
                f"The shortest has {self.prompts.min():,}. Raise --seq-len."
            )


class PairSizes(ExampleSizes):
    """The sizes of the rows of preference pairs. `prompts` counts the prefix that a pair's two rows share.

    So both are kept or neither is, and a pair is left out if the row length would hide every difference.
    """

    _LOSSES = (
        "Of {rows:,} {which}pairs, {truncated:,} have an answer that is cut at {seq_len:,} tokens, and {dropped:,} are "
        "left out because their answers do not differ by then."
    )

    def kept_lengths(self, seq_len: int) -> NDArray[np.int64]:
        """Returns the length of each kept pair, with the shared prefix counted once."""
        return super().kept_lengths(seq_len).reshape(-1, 2).sum(1) - self.prompts[self.kept(seq_len)[::2]]

    def losses(self, seq_len: int) -> dict[str, int]:
        return ExampleSizes(self.lengths.reshape(-1, 2).max(1), self.prompts[::2]).losses(seq_len)

    def require_scored(self, seq_len: int, which: str) -> None:
        if not len(self.kept(seq_len)):
            raise InputError(
                f"Nothing is left to score: no {which} pair has answers that differ within the {seq_len:,} tokens of a "
                f"row. The earliest difference is at token {self.prompts.min() + 1:,}. Raise --seq-len."
            )


class WholePairSizes(PairSizes):
    """Keeps only the pairs that fit the row. A preference is about whole answers, and may not hold for cut ones."""

    _LOSSES = "Of {rows:,} {which}pairs, {dropped:,} are left out because they do not fit in {seq_len:,} tokens."

    def kept(self, seq_len: int) -> NDArray[np.intp]:
        return np.flatnonzero(np.repeat(self.lengths.reshape(-1, 2).max(1) <= seq_len, 2))

    def losses(self, seq_len: int) -> dict[str, int]:
        pairs = len(self.lengths) // 2
        return {"rows": pairs, "truncated": 0, "dropped": pairs - len(self.kept(seq_len)) // 2}

    def require_scored(self, seq_len: int, which: str) -> None:
        if not len(self.kept(seq_len)):
            raise InputError(
                f"Nothing is left to score: no {which} pair fits the {seq_len:,} tokens of a row. The shortest has "
                f"{self.lengths.reshape(-1, 2).max(1).min():,}. Raise --seq-len."
            )
