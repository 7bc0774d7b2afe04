"""Block diffusion: a row's clean tokens and a noisy copy of its blocks, side by side in one pass.

The clean copy is causal, and gives the next-token loss. A noisy block sees itself and the clean tokens
before it. Prediction is shifted there too: a block's first input is the clean token that precedes it,
its *anchor*, and its last token is no input at all.

    clean      BOS a  b  c  d  e        noisy, blocks of 3    BOS a  ?  | c  ?  e
    predicts   a   b  c  d  e  f                              a   b  c  | d  e  f

Shapes: B rows, T positions, L clean and noisy tokens, N blocks, K tokens in a block, S scored tokens.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from staticfire.data.corpus.rows import TokenRows
from staticfire.data.tokenizer import SpecialIds
from staticfire.engine.task import Share, padded_size, round_up
from staticfire.models.hybrid.objective import Scoring, masked_counts, random_ranks, stratified
from staticfire.models.hybrid.transformer import HybridTransformer, by_head
from staticfire_kernels import block_attention


@dataclass(frozen=True)
class BlockBatch(Scoring):
    inputs_BL: Tensor
    positions_BL: Tensor
    horizons_BL: Tensor
    blocks_BL: Tensor
    ratios_BL: Tensor
    ar_fraction: float

    def hidden(self, model: HybridTransformer) -> Tensor:
        # Only training has steady shapes. FlexAttention would be compiled again for each shape of an evaluation.
        flex = model.flex_attention and torch.is_grad_enabled()
        masked = block_attention(self.horizons_BL, self.blocks_BL, "auto" if flex else "dense", fixed_shapes=True)
        attention = functools.partial(_attend, masked)
        return model.under([attention] * len(model.blocks), self.inputs_BL, self.positions_BL, self.ratios_BL)

    def mode_weights(self) -> tuple[float, float]:
        return self.ar_fraction, 1 - self.ar_fraction


def _attend(attention: Callable[[Tensor, Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(*by_head(q, k, v)).transpose(1, 2)


@dataclass(frozen=True)
class BlockRows:
    """Clean rows and their noisy blocks, on the CPU. The blocks are in the order of their rows."""

    clean: TokenRows
    ar_fraction: float
    rows_N: NDArray[np.intp]
    anchors_N: NDArray[np.intp]
    """The position of each block's first input."""
    targets_NK: NDArray[np.int64]
    real_NK: NDArray[np.bool_]
    """Which places hold real tokens. The other places of a short block hold masks, and are not scored."""
    masked_NK: NDArray[np.bool_]
    stands_for_N: NDArray[np.float64] | float = 1.0
    """How many of its row's blocks each one counts as."""
    noisy_share: float = 1.0
    """The share of each row's blocks, rounded up, that is kept here."""

    @classmethod
    def draw(
        cls,
        clean: TokenRows,
        size: int,
        generator: np.random.Generator,
        ar_fraction: float = 0.5,
        *,
        staggered: bool = False,
        per_pass: int = 1,
        scores_filler: bool = True,
    ) -> "BlockRows":
        """Cuts each run of scored tokens into blocks, and masks some tokens of each block.

        `staggered` shortens a run's first block at random, so that each pass cuts an example in other places.
        Without `scores_filler`, the places behind an answer's end hold masks, as those of any short block do.
        """
        edges = np.diff(np.pad(clean.scored_BT, [(0, 0), (1, 1)]).astype(np.int8))
        (rows, starts) = np.nonzero(edges == 1)
        ends = np.nonzero(edges == -1)[1]
        origins = starts - staggered * generator.integers(size, size=len(starts))
        counts = -((origins - ends) // size)
        run_N = np.repeat(np.arange(len(starts)), counts)
        stops_N = origins[run_N] + size * (1 + np.arange(len(run_N)) - (np.cumsum(counts) - counts)[run_N])
        anchors_N = np.maximum(stops_N - size, starts[run_N])
        at_NK = anchors_N[:, None] + np.arange(size)
        # An answer's last block is filled with its end token. A short block would give its length away.
        closed_N = (clean.tokens_BT[rows, ends - 1] == clean.end_id)[run_N] & scores_filler
        real_NK = at_NK < np.where(closed_N, stops_N, np.minimum(stops_N, ends[run_N]))[:, None]
        targets_NK = clean.tokens_BT[rows[run_N, None], np.minimum(at_NK, ends[run_N, None] - 1)]
        masked_N = masked_counts(real_NK.sum(1), generator, per_pass)
        masked_NK = random_ranks(real_NK, generator) < masked_N[:, None]
        return cls(clean, ar_fraction, rows[run_N], anchors_N, targets_NK, real_NK, masked_NK)

    @property
    def weights_N(self) -> NDArray[np.float64]:
        """Returns the loss weight of a masked token, for each block."""
        return self.stands_for_N * self.real_NK.sum(1) / self.masked_NK.sum(1)

    def heavily_masked(self, least_ratio: float, generator: np.random.Generator) -> "BlockRows":
        """Returns the rows masked anew, over at least `least_ratio` of each block. The loss is no longer the bound.

        A block with one mask costs as much as any other, teaches one token, and does so at the highest weight.
        """
        real_N = self.real_NK.sum(1)
        fewest_N = np.ceil(least_ratio * real_N).clip(min=1)
        masked_N = fewest_N + np.floor(stratified(len(real_N), generator) * (real_N + 1 - fewest_N))
        return replace(self, masked_NK=random_ranks(self.real_NK, generator) < masked_N[:, None])

    def thinned(self, share: float, generator: np.random.Generator) -> "BlockRows":
        """Keeps a random `share` of each row's blocks, weighted up so that the mean loss stays the same."""
        all_N = np.bincount(self.rows_N)[self.rows_N]
        kept_N = np.ceil(share * all_N)
        ranks_N = np.lexsort([generator.random(len(all_N)), self.rows_N]).argsort()
        kept = ranks_N - np.searchsorted(self.rows_N, self.rows_N) < kept_N
        parts = self.rows_N, self.anchors_N, self.targets_NK, self.real_NK, self.masked_NK
        rows, anchors, targets, real, masked = (part[kept] for part in parts)
        stands_for = (all_N / kept_N)[kept]
        return BlockRows(self.clean, self.ar_fraction, rows, anchors, targets, real, masked, stands_for, share)

    def micro_batches(self, share: Share, special: SpecialIds) -> Iterator[BlockBatch]:
        clean = self.clean
        size = self.targets_NK.shape[1]
        inputs_BT = clean.inputs_BT
        lengths_B = clean.lengths_B
        shown_NK = self.real_NK & ~self.masked_NK
        weights_N = self.weights_N
        noisy_NK = np.roll(np.where(shown_NK, self.targets_NK, special.mask), 1, axis=1)
        noisy_NK[:, 0] = inputs_BT[self.rows_N, self.anchors_N]
        bounds = np.searchsorted(self.rows_N, np.arange(len(clean) + 1))
        totals_B = lengths_B + size * np.diff(bounds)
        # Room for a full row and a staggered block. Only many short answers need more, and get twice that.
        blocks = -(-inputs_BT.shape[1] // size) + (clean.end_id is not None)
        fixed = inputs_BT.shape[1] + size * math.ceil(self.noisy_share * blocks)

        for chosen in share.parts(np.argsort(totals_B, kind="stable")):
            longest = int(totals_B[chosen[chosen >= 0]].max(initial=1))
            if share.padded:
                longest = round_up(longest, fixed)
            elif share.few_shapes:
                longest = min(padded_size(longest), round_up(longest, fixed))
            shape = len(chosen), longest
            inputs_BL = np.full(shape, special.pad)
            blocks_BL = np.full(shape, -1)
            ratios_BL = np.zeros(shape)
            positions_BL, horizons_BL, targets_BL = (np.zeros(shape, np.int64) for _ in range(3))
            weights_BL = np.zeros(shape)
            for place, row in enumerate(chosen[chosen >= 0]):
                own = slice(bounds[row], bounds[row + 1])
                length = lengths_B[row]
                left = np.s_[place, :length]
                right = np.s_[place, length : totals_B[row]]
                inputs_BL[left] = inputs_BT[row, :length]
                inputs_BL[right] = noisy_NK[own].ravel()
                targets_BL[left] = clean.tokens_BT[row, :length]
                targets_BL[right] = self.targets_NK[own].ravel()
                weights_BL[left] = clean.scored_BT[row, :length]
                weights_BL[right] = (self.masked_NK[own] * weights_N[own, None]).ravel()
                positions_BL[left] = horizons_BL[left] = np.arange(length)
                positions_BL[right] = (self.anchors_N[own, None] + np.arange(size)).ravel()
                horizons_BL[right] = np.repeat(self.anchors_N[own] - 1, size)
                blocks_BL[right] = np.arange(totals_B[row] - length) // size
                ratios_BL[right] = np.repeat(1 - shown_NK[own].mean(1), size)
            causal_S, noisy_S = (np.flatnonzero(weights_BL * side) for side in (blocks_BL < 0, blocks_BL >= 0))
            scored_S = np.concatenate([causal_S, noisy_S])
            batch = BlockBatch(
                inputs_BL=torch.from_numpy(inputs_BL),
                positions_BL=torch.from_numpy(positions_BL),
                horizons_BL=torch.from_numpy(horizons_BL),
                blocks_BL=torch.from_numpy(blocks_BL),
                ratios_BL=torch.from_numpy(ratios_BL).float(),
                scored_S=torch.from_numpy(scored_S),
                targets_S=torch.from_numpy(targets_BL.ravel()[scored_S]),
                weights_S=torch.from_numpy(weights_BL.ravel()[scored_S]).float(),
                rows_S=torch.from_numpy(chosen[scored_S // shape[1]]),
                tokens_by_mode=torch.tensor([self.ar_fraction > 0, self.ar_fraction < 1]).float() * len(causal_S),
                causal_tokens=len(causal_S),
                all_tokens=max(int(clean.scored_BT.sum()), 1),
                ar_fraction=self.ar_fraction,
            )
            yield batch.in_few_shapes(inputs_BL.size) if share.few_shapes else batch
