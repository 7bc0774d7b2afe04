"""Implements GRPO's advantages, its loss and its training task, for any source of rewards.

A test checks the advantages and the loss against TRL's.

Each batch of answers serves for one step, so the policy that drew them is the one being trained. The importance ratio
is then 1, and nothing is clipped.

Shapes: B answers, T positions, S tokens of all answers, N groups, G answers in a group.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from staticfire.config.console import say
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import TokenRows
from staticfire.engine.placement import Placement
from staticfire.engine.task import Share
from staticfire.grading.flags import LossType, PolicyFlags
from staticfire.models.base import Base
from staticfire.models.causal.loading import load_model
from staticfire.models.causal.packing import CausalBatch
from staticfire.models.causal.scorer import Scorer, token_nats
from staticfire.models.causal.task import CausalTask
from staticfire.models.lora import Lora, adapter_off


class Rollout(NamedTuple):
    prompt: Sequence[int]
    answer: Sequence[int]
    advantage: float
    weight: float
    """The weight of each of the answer's tokens in the step's loss."""


@dataclass(frozen=True, kw_only=True)
class PolicyBatch(CausalBatch):
    advantages_S: Tensor
    weights_S: Tensor
    reference_S: Tensor | None = None
    """The reference's negative log-probabilities, if there is a KL term."""
    totals: Tensor | None = None
    """A [sum, count] for each logged metric of the step's answers. Only the step's first batch has them."""


def advantages(rewards_B: NDArray[np.float64], generations: int) -> NDArray[np.float64]:
    """Standardises each reward within its group. NaN marks an answer with no reward, which counts for nothing."""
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
    """Builds rows with a spare column, because packing takes all-full rows for plain text, and shares no prefixes."""
    rows = TokenRows.of(examples)
    return TokenRows(np.pad(rows.tokens_BT, [(0, 0), (0, 1)]), rows.first_B, np.pad(rows.scored_BT, [(0, 0), (0, 1)]))


def policy_batches(scorer: Scorer, rollouts: Sequence[Rollout], most_tokens: float) -> Iterator[PolicyBatch]:
    for part in _parts(rollouts, most_tokens, scorer.packed):
        (batch,) = scorer.batches(sharing_rows([each[:2] for each in part]), Share(len(part)))
        advantages_S, weights_S = torch.tensor([each[2:] for each in part], dtype=torch.float32)[batch.rows_S].T
        yield PolicyBatch(**vars(batch), advantages_S=advantages_S.contiguous(), weights_S=weights_S.contiguous())


def policy_loss(scorer: Scorer, batch: PolicyBatch, temperature: float, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the batch's part of the loss, and each token's negative log-probability and KL estimate."""
    nats_S = token_nats(scorer, batch, temperature)
    ratios_S = (nats_S.detach() - nats_S).exp()
    kl_S = torch.zeros_like(nats_S)
    if batch.reference_S is not None:  # the k3 estimate, whose gradient the ratio makes unbiased too
        kl_S = (gap_S := nats_S - batch.reference_S).expm1() - gap_S
    loss = (batch.weights_S * ratios_S * (beta * kl_S - batch.advantages_S)).sum()
    return loss, nats_S.detach(), kl_S.detach()


def _parts(rollouts: Sequence[Rollout], most_tokens: float, packed: bool) -> Iterator[list[Rollout]]:
    """Splits rollouts into micro-batches. If packed, answers share their prompt's tokens. Otherwise padding counts."""
    part: list[Rollout] = []
    tokens = longest = 0
    for each in rollouts:
        whole = len(each.prompt) + len(each.answer)
        tokens += len(each.answer) if part and part[-1].prompt == each.prompt else whole
        longest = max(longest, whole)
        if part and (tokens if packed else longest * (len(part) + 1)) > most_tokens:
            yield part
            part = []
            tokens = whole
            longest = whole
        part.append(each)
    yield part


_STEPS_BEFORE_WARNING = 3


@dataclass(frozen=True)
class Questions:
    """Names prompts that are answered together. Generation has to wait for the weights of their step."""

    numbers: tuple[int, ...]
    """The numbers of these rows, counted over the whole run."""


@dataclass(frozen=True)
class Groups:
    """Holds answers with their rewards. The answers to one prompt are adjacent."""

    prompts: list[list[int]]
    answers: list[list[int]]
    rewards_B: NDArray[np.float64]
    figures: dict[str, NDArray[Any]]
    """Values whose means are logged."""
    imposed_B: NDArray[np.bool_] | None = None
    """Marks answers that the policy did not choose. It has nothing to unlearn, so their advantage is at least 0."""


class PolicyTask(CausalTask, ABC):
    if_rewards_are_equal: ClassVar[str]
    """The advice for a run that learns nothing."""

    def __init__(
        self,
        base: Base,
        corpus: Corpus,
        seq_len: int,
        batch: int,
        tokens_per_step: int,
        lora: Lora | None,
        seed: int,
        policy: PolicyFlags,
        figures: Sequence[str],
    ) -> None:
        super().__init__(base, corpus, seq_len, batch, tokens_per_step, lora, seed)
        self.policy = policy
        self._equal_steps = 0
        self._reference = self.scorer
        self._figure_names = tuple(dict.fromkeys([*figures, "equal_groups"]))
        self.loss_names = (*self._figure_names, "answer_nats", *(["kl"] if policy.beta else []))
        if policy.beta and not lora:
            frozen = load_model(base.folder, None, Placement.current().freezing(True))
            self._reference = Scorer(frozen.eval().requires_grad_(False), seq_len)

    @abstractmethod
    def groups(self, questions: Questions, check: Callable[[], None]) -> Groups:
        """Returns a group of answers to each question, as a function of the weights, the seed and the row's number."""

    def noise(self, questions: Questions, spare: int = 0) -> NDArray[np.float64]:
        """Returns the uniform random numbers that sample each answer, with `spare` more for other choices."""
        shape = self.policy.generations, self.policy.max_new_tokens + spare
        return np.concatenate([np.random.default_rng([self._seed, each]).random(shape) for each in questions.numbers])

    def draw(
        self,
        prompts: Sequence[Sequence[int]],
        most_tokens: int | Sequence[int],
        noise_BT: NDArray[np.float64],
        check: Callable[[], None],
    ) -> list[list[int]]:
        training = self.model.training
        self.model.eval()
        try:
            return self.writer.complete(
                prompts, most_tokens, noise_BT=noise_BT, temperature=self.policy.temperature, check=check
            )
        finally:
            self.model.train(training)

    def micro_batches(self, step: int, share: Share) -> Iterator[Questions]:  # type: ignore[override]
        for part in share._replace(padded=False).parts(step * self._batch + np.arange(self._batch)):
            yield Questions(tuple(part.tolist()))

    def roll_out(self, step: int, steps: int, share: Share, check: Callable[[], None]) -> list[PolicyBatch]:
        drawn = [self.groups(questions, check) for questions in self.micro_batches(step, share)]
        return self._batches(drawn, share.tokens or share.rows * self._seq_len, check)

    def loss(self, micro_batch: Any) -> tuple[Tensor, Tensor]:
        if isinstance(micro_batch, Questions):  # from a loop that knows nothing of `roll_out`
            (drawn,) = self._batches([self.groups(micro_batch, lambda: None)], math.inf, lambda: None)
            loss, totals = self.loss(self.scorer.on_device(drawn))
            return loss * len(micro_batch.numbers) / self._batch, totals
        loss, *own_S = policy_loss(self.scorer, micro_batch, self.policy.temperature, self.policy.beta)
        own = [torch.stack([each.sum(), each.new_full((), len(each))]) for each in own_S[: 1 + bool(self.policy.beta)]]
        figures = loss.new_zeros(len(self._figure_names), 2) if micro_batch.totals is None else micro_batch.totals
        return loss, torch.cat([figures, torch.stack(own)])

    def _batches(self, drawn: list[Groups], most_tokens: float, check: Callable[[], None]) -> list[PolicyBatch]:
        policy = self.policy
        rewards_B = np.concatenate([each.rewards_B for each in drawn])
        prompts = [p for each in drawn for p in each.prompts]
        answers = [a for each in drawn for a in each.answers]
        advantages_B = advantages(rewards_B, policy.generations)
        if imposed := [each.imposed_B for each in drawn if each.imposed_B is not None]:
            advantages_B = np.where(np.concatenate(imposed), advantages_B.clip(min=0), advantages_B)
        weights_B = token_weights(np.array(list(map(len, answers))), policy.loss_type, policy.max_new_tokens)
        rollouts = list(map(Rollout, prompts, answers, advantages_B.tolist(), weights_B.tolist()))
        # An answer with no advantage has no gradient. One is kept, so that the optimiser has zeros to step with.
        rollouts = [each for each in rollouts if each.advantage or policy.beta] or rollouts[:1]
        batches = []
        for batch in policy_batches(self.scorer, rollouts, most_tokens):
            check()
            batches.append(dataclasses.replace(batch, reference_S=self._reference_nats(batch)))

        figures = {name: np.concatenate([each.figures[name] for each in drawn]) for name in drawn[0].figures}
        figures["equal_groups"] = equal_N = equal_groups(rewards_B, policy.generations)
        self._watch(bool(equal_N.all()))
        totals = [[np.nansum(figures[name]), (~np.isnan(figures[name])).sum()] for name in self._figure_names]
        return [dataclasses.replace(batches[0], totals=torch.tensor(totals, dtype=torch.float32)), *batches[1:]]

    @torch.no_grad()
    def _reference_nats(self, batch: PolicyBatch) -> Tensor | None:
        if not self.policy.beta:
            return None
        with adapter_off(self.model):
            return token_nats(self._reference, self.scorer.on_device(batch), self.policy.temperature)

    def _watch(self, all_equal: bool) -> None:
        self._equal_steps = (self._equal_steps + 1) * all_equal
        if self._equal_steps == _STEPS_BEFORE_WARNING:
            say(  # `say` is silent in a rehearsal, whose model may have learnt nothing
                f"warning: All rewards of a group are equal in every group of the last {self._equal_steps} steps, so "
                f"they taught nothing. If `equal_groups` in the metrics stays near 1, {self.if_rewards_are_equal}."
            )
