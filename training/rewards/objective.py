"""GRPO's advantages and loss. A test holds both, and the gradients, to TRL's.

Each batch of answers serves for one step, so the policy that drew them is the one being trained. The importance ratio
is then 1 and nothing is clipped. What remains is a cross-entropy with a weight for each token, as the fused loss takes.

Shapes: B answers, S tokens of all answers, N groups, G answers in a group.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from staticfire_kernels import linear_cross_entropy
from training.data.corpus.rows import TokenRows
from training.engine.task import Share
from training.models.causal.packing import CausalBatch
from training.models.causal.scorer import Scorer
from training.models.lora_tokens import AdaptedHead
from training.rewards.flags import LossType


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


def policy_batches(scorer: Scorer, rollouts: Sequence[Rollout], most_tokens: float) -> Iterator[PolicyBatch]:
    for part in _parts(rollouts, most_tokens, scorer.packed):
        (batch,) = scorer.batches(TokenRows.of([each[:2] for each in part]), Share(len(part)))
        advantages_S, weights_S = torch.tensor([each[2:] for each in part], dtype=torch.float32)[batch.rows_S].T
        yield PolicyBatch(**vars(batch), advantages_S=advantages_S.contiguous(), weights_S=weights_S.contiguous())


def policy_loss(scorer: Scorer, batch: PolicyBatch, temperature: float, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """The batch's part of the loss, and for each token its negative log-probability and its estimate of the KL."""
    score, pull_S, kl_S = scoring(scorer, batch, temperature), batch.advantages_S, torch.zeros_like(batch.weights_S)
    if batch.reference_S is not None:
        with torch.no_grad():
            gap_S = score(batch.weights_S)[1] - batch.reference_S
        # The k3 estimate times the importance ratio, which makes its gradient unbiased too.
        pull_S, kl_S = pull_S + beta * gap_S, gap_S.expm1() - gap_S
    surrogate, nats_S = score(batch.weights_S * pull_S)
    value = (batch.weights_S * (beta * kl_S - batch.advantages_S)).sum()
    return surrogate - surrogate.detach() + value, nats_S, kl_S


def scoring(scorer: Scorer, batch: CausalBatch, temperature: float) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Runs the model once. The result takes a weight for each token, and gives the weighted loss and each one's."""
    head = scorer.model.get_output_embeddings()
    if not scorer.fused or isinstance(head, AdaptedHead):  # whose trained rows the fused loss would miss
        plain_S = F.cross_entropy(scorer.logits(batch).float() / temperature, batch.targets_S, reduction="none")
        return lambda weights_S: ((weights_S * plain_S).sum(), plain_S.detach())
    hidden_SD, head_VD = scorer.hidden(batch) / temperature, head.weight

    def fused(weights_S: Tensor) -> tuple[Tensor, Tensor]:
        nats_S = torch.empty_like(weights_S)
        total = linear_cross_entropy(hidden_SD, head_VD, batch.targets_S, weights_S, all_scored=True, losses_out=nats_S)
        return total, nats_S

    return fused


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
