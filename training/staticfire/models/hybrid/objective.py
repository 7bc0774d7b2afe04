"""The two objectives: next-token loss, and the masked-diffusion (MDLM) bound over whole rows.

Both predict shifted: the output at position i-1 predicts token i, with a BOS in front. Unshifted, a
small model's diffusion half learns nothing for a long time while the combined loss hides it.

Shapes: B rows, T positions, S scored tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from staticfire.data.corpus.rows import TokenRows, lengths_of
from staticfire.data.tokenizer import SpecialIds
from staticfire.engine.task import Share, padded_size, repeated, round_up
from staticfire.models.hybrid.transformer import HybridTransformer
from staticfire_kernels import linear_cross_entropy

LOWEST_RATIO = 0.001


@dataclass(frozen=True)
class Scoring:
    """What the loss needs of a micro-batch. It is found on the CPU, so that a GPU need not report back."""

    scored_S: Tensor
    """Flat positions, the causal ones first."""
    targets_S: Tensor
    weights_S: Tensor
    rows_S: Tensor
    """Each token's row in the whole batch."""
    tokens_by_mode: Tensor
    causal_tokens: int | Tensor
    all_tokens: int | Tensor
    """The tokens of the whole batch, without prompts and padding."""

    def hidden(self, model: HybridTransformer) -> Tensor:
        raise NotImplementedError

    def mode_weights(self) -> tuple[float, float] | None:
        """Returns the weights of the two objectives, where each scores every token."""
        return None

    @property
    def noisy_S(self) -> Tensor:
        return torch.arange(len(self.scored_S), device=self.scored_S.device) >= self.causal_tokens

    def in_few_shapes(self, positions: int) -> Self:
        """Pads the scored tokens to a multiple of a sixteenth of `positions`, with repeated tokens of weight zero."""
        size = round_up(len(self.scored_S), -(-positions // 16))
        return replace(
            self,
            scored_S=repeated(self.scored_S, size),
            targets_S=repeated(self.targets_S, size),
            weights_S=F.pad(self.weights_S, (0, size - len(self.weights_S))),
            rows_S=repeated(self.rows_S, size),
            causal_tokens=torch.tensor(self.causal_tokens),
            all_tokens=torch.tensor(self.all_tokens),
        )


@dataclass(frozen=True)
class MicroBatch(Scoring):
    inputs_BT: Tensor
    ratios_B: Tensor
    causal_rows: int

    def hidden(self, model: HybridTransformer) -> Tensor:
        return model(self.inputs_BT, self.causal_rows, self.ratios_B)


@dataclass(frozen=True)
class Rows:
    """Clean rows and their noise, on the CPU."""

    tokens_BT: NDArray[np.int64]
    ratios_B: NDArray[np.float64]
    """The mask ratio of each row, which is 0 for a causal row."""
    uniform_BT: NDArray[np.float64]
    """A token is masked where this is below its row's ratio."""
    examples: TokenRows | None = None
    """Says which tokens are scored. Without it: all but padding, behind a BOS."""
    scores_filler: bool = True
    """Whether the end tokens behind an answer are noised and scored. Otherwise they all stay masked."""

    def micro_batches(self, share: Share, special: SpecialIds) -> Iterator[MicroBatch]:
        clean = self.examples or plain_rows(self.tokens_BT, special)
        filled_BT, maskable_BT = with_end_filled(clean)
        unscored_BT = maskable_BT & ~clean.scored_BT & (not self.scores_filler)
        # Causal rows go first, so that at most one micro-batch mixes the modes. Rows of a like length
        # go together. Processes take turns, so that each has a like mix.
        order = np.lexsort([clean.lengths_B * (self.ratios_B == 0), self.ratios_B > 0])
        for chosen in share.parts(order):
            empty_B1 = chosen[:, None] < 0
            ratios_B1 = np.where(empty_B1, 1, self.ratios_B[chosen, None])
            causal_B1 = ratios_B1 == 0
            tokens_BT = filled_BT[chosen]
            counted_BT = clean.scored_BT[chosen] & ~empty_B1
            masked_BT = (maskable_BT & ~unscored_BT)[chosen] & ~empty_B1 & (self.uniform_BT[chosen] < ratios_B1)
            hidden_BT = masked_BT | (unscored_BT[chosen] & ~causal_B1)
            inputs_BT = np.roll(np.where(hidden_BT, special.mask, tokens_BT), 1, axis=1)
            inputs_BT[:, 0] = clean.first_B[chosen]
            length = lengths_of(counted_BT).max() if causal_B1.all() and not share.padded else None
            if length and share.few_shapes:
                length = padded_size(int(length))
            row_S, position_S = np.nonzero(masked_BT | (counted_BT & causal_B1))
            inputs_BT = inputs_BT[:, :length].copy()
            causal_tokens = int((counted_BT & causal_B1).sum())
            batch = MicroBatch(
                inputs_BT=torch.from_numpy(inputs_BT),
                ratios_B=torch.from_numpy(ratios_B1[:, 0]).float(),
                scored_S=torch.from_numpy(row_S * inputs_BT.shape[1] + position_S),
                targets_S=torch.from_numpy(tokens_BT[row_S, position_S]),
                weights_S=torch.from_numpy(1 / np.where(causal_B1, 1, ratios_B1)[row_S, 0]).float(),
                rows_S=torch.from_numpy(chosen[row_S]),
                tokens_by_mode=torch.tensor([causal_tokens, counted_BT.sum() - causal_tokens], dtype=torch.float32),
                causal_rows=int(causal_B1.sum()),
                causal_tokens=causal_tokens,
                all_tokens=max(int(clean.scored_BT.sum()), 1),
            )
            yield batch.in_few_shapes(inputs_BT.size) if share.few_shapes else batch


def plain_rows(tokens_BT: NDArray[np.int64], special: SpecialIds) -> TokenRows:
    return TokenRows(tokens_BT, np.full(len(tokens_BT), special.bos), tokens_BT != special.pad)


def with_end_filled(rows: TokenRows) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the tokens with the end token repeated after each answer, and those that noise may mask.

    Visible padding would give an answer's length away. So the rest of its row is end tokens, which
    the diffusion mode learns to predict like any other.
    """
    if rows.end_id is None:
        return rows.tokens_BT, rows.scored_BT
    last_B = rows.lengths_B - 1
    closed_B = rows.tokens_BT[np.arange(len(rows)), last_B] == rows.end_id
    filler_BT = closed_B[:, None] & (np.arange(rows.tokens_BT.shape[1]) > last_B[:, None])
    return np.where(filler_BT, rows.end_id, rows.tokens_BT), rows.scored_BT | filler_BT


def training_rows(
    tokens_BT: NDArray[np.int64], seed: int, step: int, ar_fraction: float, examples: TokenRows | None = None
) -> Rows:
    rows, length = tokens_BT.shape
    # A row is causal when the running count of causal rows is due to rise, so that the share holds
    # over steps however small the batch.
    share = Fraction(ar_fraction).limit_denominator(10**6)
    due = [row * share.numerator // share.denominator for row in range(step * rows, (step + 1) * rows + 1)]
    noisy_B = np.diff(due) == 0
    generator = np.random.Generator(np.random.PCG64([seed, step]))
    ratios_B = np.zeros(rows)
    ratios_B[noisy_B] = LOWEST_RATIO + (1 - LOWEST_RATIO) * stratified(int(noisy_B.sum()), generator)
    return Rows(tokens_BT, ratios_B, generator.random((rows, length)), examples)


def held_out_rows(
    tokens_BT: NDArray[np.int64], noise_draws: int, pad_id: int, examples: TokenRows | None = None, per_pass: int = 1
) -> Rows:
    """Returns each row once causally and `noise_draws` times masked, with noise that no flag changes.

    The end tokens that fill a row stay masked and are not scored. They are no part of the answer, and
    can be a hundred times as many as the tokens by which its nats are divided.
    """
    generator = np.random.Generator(np.random.PCG64(0))
    count = len(tokens_BT)
    copies = np.tile(np.arange(count), 1 + noise_draws)
    real_BT = (examples.scored_BT if examples else tokens_BT != pad_id)[copies]
    lengths_B = real_BT.sum(1).clip(min=1)
    masked_B = np.pad(masked_counts(lengths_B[count:], generator, per_pass), (count, 0))
    uniform_BT = (random_ranks(real_BT, generator) + 0.5) / lengths_B[:, None]
    return Rows(tokens_BT[copies], masked_B / lengths_B, uniform_BT, examples and examples[copies], scores_filler=False)


def masked_counts(lengths: NDArray[np.int64], generator: np.random.Generator, per_pass: int = 1) -> NDArray[np.int64]:
    """Returns how many of each group's n tokens to mask. Weighted by n over that count, their loss is the bound.

    Over the full range of t, the bound gives every count from 1 to n the same weight. So this has the
    mean of masking with probability t, without the large variance of a few tokens at 1 / t. With
    `per_pass`, the counts are those that a sampler meets when it reveals so many tokens at a time,
    and the loss bounds that sampler's.
    """
    revealed = lengths - np.ceil(stratified(len(lengths), generator) * lengths).astype(np.int64).clip(min=1)
    return lengths - revealed // per_pass * per_pass


def random_ranks(real_BT: NDArray[np.bool_], generator: np.random.Generator) -> NDArray[np.int64]:
    """Returns a random order of each row's real tokens. The others come after them."""
    return np.where(real_BT, generator.random(real_BT.shape), 1).argsort(1).argsort(1)


def stratified(count: int, generator: np.random.Generator) -> NDArray[np.float64]:
    """Returns one number from each of `count` equal parts of the range from 0 to 1, in random order."""
    return (np.argsort(generator.random(count)) + generator.random(count)) / count


def hybrid_loss(
    model: HybridTransformer, batch: Scoring, mask_id: int, nats_out_S: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the micro-batch's part of the mean loss, and [nats, tokens] for the causal and the masked tokens."""
    weights_S = batch.weights_S
    noisy_S = batch.noisy_S
    if modes := batch.mode_weights():
        weights_S = torch.where(noisy_S, weights_S * modes[1], weights_S * modes[0])
    nats_S = torch.empty_like(weights_S) if nats_out_S is None else nats_out_S
    total = linear_cross_entropy(
        batch.hidden(model).flatten(0, 1).index_select(0, batch.scored_S),
        model.head_VD,
        batch.targets_S,
        weights_S,
        banned_id=mask_id if mask_id < len(model.head_VD) else None,
        all_scored=True,
        losses_out=nats_S,
    )
    nats = torch.where(torch.stack([~noisy_S, noisy_S]), nats_S.mul_(batch.weights_S), 0).sum(1)
    return total / batch.all_tokens, torch.stack([nats, batch.tokens_by_mode], dim=1)
