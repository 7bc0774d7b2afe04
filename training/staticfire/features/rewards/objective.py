"""GRPO's advantages and loss. A test holds both, and the gradients, to TRL's.

Each batch of answers serves for one step, so the policy that drew them is the one being trained. The importance ratio
is then 1, and nothing is clipped.

Shapes: B answers, S tokens of all answers, N groups, G answers in a group.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from staticfire.data.corpus.rows import TokenRows
from staticfire.engine.task import Share
from staticfire.grading.flags import LossType
from staticfire.models.causal.packing import CausalBatch
from staticfire.models.causal.scorer import Scorer
from staticfire.models.causal.token_loss import token_nats


class Rollout(NamedTuple):
    prompt: Sequence[int]
    answer: Sequence[int]
    advantage: float
    weight: float
    """Of each of its tokens, in the step's loss."""


@dataclass(frozen=True, kw_only=True)
class PolicyBatch(CausalBatch):
    advantages_S: Tensor
    weights_S: Tensor
    reference_S: Tensor | None = None
    """The reference's negative log-probabilities, if there is a KL term."""
    totals: Tensor | None = None
    """A [sum, count] for each figure of the step's answers. Only its first batch has them."""


def advantages(rewards_B: NDArray[np.float64], generations: int) -> NDArray[np.float64]:
    """Each reward against those of its group. NaN is an answer that has none, and counts for nothing."""
    rewards_NG = np.ma.masked_invalid(rewards_B.reshape(-1, generations))
    scaled_NG = (rewards_NG - rewards_NG.mean(1, keepdims=True)) / (rewards_NG.std(1, ddof=1, keepdims=True) + 1e-4)
    return (np.ma.filled(scaled_NG, 0) * ~equal_groups(rewards_B, generations)[:, None]).ravel()


def equal_groups(rewards_B: NDArray[np.float64], generations: int) -> NDArray[np.bool_]:
    rewards_NG = rewards_B.reshape(-1, generations)
    return ~(np.fmax.reduce(rewards_NG, axis=1) > np.fmin.reduce(rewards_NG, axis=1))


def token_weights(lengths_B: NDArray[np.int64], loss_type: LossType, most_tokens: int) -> NDArray[np.float64]:
    per_answer = {"dapo": lengths_B.mean(), "grpo": lengths_B, "dr_grpo": most_tokens}[loss_type]
    return np.ones(len(lengths_B)) / per_answer / len(lengths_B)


def sharing_rows(examples: Sequence[tuple[Sequence[int], Sequence[int]]]) -> TokenRows:
    """With a column to spare: packing takes rows that are all full for plain text, and looks for nothing to share."""
    rows = TokenRows.of(examples)
    return TokenRows(np.pad(rows.tokens_BT, [(0, 0), (0, 1)]), rows.first_B, np.pad(rows.scored_BT, [(0, 0), (0, 1)]))


def policy_batches(scorer: Scorer, rollouts: Sequence[Rollout], most_tokens: float) -> Iterator[PolicyBatch]:
    for part in _parts(rollouts, most_tokens, scorer.packed):
        (batch,) = scorer.batches(sharing_rows([each[:2] for each in part]), Share(len(part)))
        advantages_S, weights_S = torch.tensor([each[2:] for each in part], dtype=torch.float32)[batch.rows_S].T
        yield PolicyBatch(**vars(batch), advantages_S=advantages_S.contiguous(), weights_S=weights_S.contiguous())


def policy_loss(scorer: Scorer, batch: PolicyBatch, temperature: float, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """The batch's part of the loss, and for each token its negative log-probability and its estimate of the KL."""
    nats_S = token_nats(scorer, batch, temperature)
    ratios_S, kl_S = (nats_S.detach() - nats_S).exp(), torch.zeros_like(nats_S)
    if batch.reference_S is not None:  # the k3 estimate, whose gradient the ratio makes unbiased too
        kl_S = (gap_S := nats_S - batch.reference_S).expm1() - gap_S
    loss = (batch.weights_S * ratios_S * (beta * kl_S - batch.advantages_S)).sum()
    return loss, nats_S.detach(), kl_S.detach()


def _parts(rollouts: Sequence[Rollout], most_tokens: float, packed: bool) -> Iterator[list[Rollout]]:
    """Packed, the answers to a prompt share its tokens. Otherwise padding counts."""
    part: list[Rollout] = []
    tokens = longest = 0
    for each in rollouts:
        whole = len(each.prompt) + len(each.answer)
        tokens += len(each.answer) if part and part[-1].prompt == each.prompt else whole
        longest = max(longest, whole)
        if part and (tokens if packed else longest * (len(part) + 1)) > most_tokens:
            yield part
            part, tokens, longest = [], whole, whole
        part.append(each)
    yield part
