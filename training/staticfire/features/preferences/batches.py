"""Prepared pairs as rows of tokens, and as micro-batches that keep each pair whole.

Shapes: P pairs, R rows (two for each pair, the chosen one first), S scored tokens, T positions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from staticfire.data.chat.sizes import PairSizes
from staticfire.data.corpus.folder import Corpus, SplitName
from staticfire.data.corpus.rows import TokenRows, evenly_spaced
from staticfire.engine.task import Share
from staticfire.models.causal.packing import CausalBatch, causal_batches, in_few_shapes


class PairSplit:
    """The pairs of one split that differ within `seq_len` tokens, cut to that length."""

    def __init__(self, corpus: Corpus, split: SplitName, seq_len: int) -> None:
        self.sizes, self._seq_len = PairSizes(**vars(corpus.sizes(split))), seq_len
        self._tokens, self._scored, self._pad = corpus.stream(split), corpus.scored(split), corpus.special_ids.pad
        lengths, kept = self.sizes.lengths, self.sizes.kept(seq_len)
        self._starts_P2 = (np.cumsum(lengths + 1) - lengths - 1)[kept].reshape(-1, 2)
        self._lengths_P2 = 1 + lengths[kept].clip(max=seq_len).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._starts_P2)

    def rows(self, pairs: Sequence[int]) -> TokenRows:
        starts_R, lengths_R = (each[list(pairs)].ravel().tolist() for each in (self._starts_P2, self._lengths_P2))
        # Packing looks for shared tokens only if some row has padding.
        tokens = np.full((len(starts_R), max(lengths_R) + 1), self._pad, np.int64)
        scored = np.zeros(tokens.shape, bool)
        for row, span in enumerate(zip(starts_R, lengths_R, strict=True)):
            tokens[row, : span[1]], scored[row, : span[1]] = self._tokens.read(*span), self._scored.read(*span)
        return TokenRows(tokens[:, 1:], tokens[:, 0], scored[:, 1:])

    def sample(self, most_tokens: int) -> list[int]:
        """All of them, or evenly spaced ones with about so many tokens."""
        return evenly_spaced(len(self), max(int(most_tokens / self.sizes.kept_lengths(self._seq_len).mean()), 1))


@dataclass(frozen=True, kw_only=True)
class PairBatch(CausalBatch):
    places_P: Tensor
    """Each pair's place in the whole batch."""
    slots_S: Tensor
    """Each scored token's place in a table with a line of `longest` for each row. Padding lies behind it."""
    longest: int
    counts: bool
    """False for what a process reads only to take part in the step."""

    def summed(self, nats_S: Tensor) -> Tensor:
        """By pair and side. Adding by index would give other bits each time on a GPU."""
        table = nats_S.new_zeros(2 * len(self.places_P) * self.longest + 1).index_copy(0, self.slots_S, nats_S)
        return table[:-1].view(-1, 2, self.longest).sum(2)


def pair_batches(rows: TokenRows, share: Share, packed: bool, seq_len: int | None = None) -> Iterator[PairBatch]:
    """`share` counts pairs as rows. If `packed`, all that a pair's rows begin with alike is read once."""
    lengths_P2 = rows.lengths_B.reshape(-1, 2)
    lengths_P = lengths_P2.sum(1) if packed else 2 * lengths_P2.max(1)
    order = np.arange(len(lengths_P)) if packed else np.argsort(lengths_P, kind="stable")
    for part in share.filled(order, lengths_P, packed):
        counts = bool((part >= 0).any())
        places_P: NDArray[np.intp] = part[part >= 0] if counts else lengths_P.argmin(keepdims=True)
        own = rows[np.arange(len(rows)).reshape(-1, 2)[places_P].ravel()]
        (batch,) = causal_batches(own, Share(len(own)), packed)
        longest = int(lengths_P2[places_P].max())
        if share.few_shapes:
            longest = seq_len or longest
            batch = in_few_shapes(batch, longest, share.tokens)
        positions_S = batch.positions_BT.expand_as(batch.ids_BT).flatten()[batch.scored_S]
        slots_S = batch.rows_S * longest + positions_S
        if batch.real_S is not None:
            slots_S[batch.real_S == 0] = len(own) * longest
        yield PairBatch(
            **vars(batch), places_P=torch.from_numpy(places_P), slots_S=slots_S, longest=longest, counts=counts
        )
