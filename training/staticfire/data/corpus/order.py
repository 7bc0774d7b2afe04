"""Which of the data a run's row holds: a function of the seed and the row's number, with no state to save."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class Read(NamedTuple):
    """A source was read up to `tokens` when the run had taken `row` rows of it."""

    row: int
    tokens: int


def shuffled(row: int, count: int, seed: int) -> int:
    """Returns which of `count` things a run's row holds. Each pass visits them all, in a new order."""
    epoch, index = divmod(row, count)
    return permute(index, count, keyed_hash(seed, epoch, 0))


def permute(index: int, size: int, key: int) -> int:
    """Shuffles range(size) by a key, without a table. It is a Feistel network, repeated until the index is in range."""
    half = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(4):
            left, right = right, left ^ keyed_hash(key, turn, right) % (1 << half)
        index = left << half | right
        if index < size:
            return index


def keyed_hash(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest())


def within_reads(row: int, reads: Sequence[Read], ends: Sequence[int], unit: int = 1) -> tuple[int, int, int]:
    """Returns the start and end of the span that a row is drawn from, and the row's number within that span.

    `ends` says where each read ends, and `unit` is how much of a span one row takes.
    What a read adds is visited once, after all that came before it, so it changes no earlier row. Then passes over
    everything follow, until the next read.
    """
    first = 0
    start = 0
    end = ends[0]
    for read, next_end in zip(reads[1:], ends[1:], strict=True):
        if row < (next_first := max(read.row, first + (end - start) // unit)):
            break
        first = next_first
        start = end
        end = next_end
    row = row - first
    fresh = (end - start) // unit
    return (start, end, row) if row < fresh else (0, end, end // unit + row - fresh)


class Mixer:
    """Deals rows to sources in turn, so that any stretch of rows has them in the proportion of their weights."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]

    def taken(self, rows: int) -> list[int]:
        """Returns how many of the first `rows` rows each source gives."""
        counts = []
        for share in self._shares:
            counts.append(rows * share.numerator // share.denominator)
            rows -= counts[-1]
        return counts

    def source_of(self, row: int) -> tuple[int, int]:
        """Returns the row's source, and how many rows that source has given before it."""
        before = self.taken(row)
        after = self.taken(row + 1)
        return next((index, count) for index, count in enumerate(before) if after[index] > count)
