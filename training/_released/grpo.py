"""The first release's `Grpo`, on today's objective. Its groups have TRL's layout."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from training.data.vocabulary import Vocabulary
from training.models.causal.scorer import Scorer
from training.rewards.objective import Rollout, advantages, policy_batches, policy_loss, token_weights
from training.storage import Json

RewardFunction = Callable[..., list[float]]


class Grpo:
    def __init__(
        self,
        scorer: Scorer,
        vocabulary: Vocabulary,
        reward: RewardFunction,
        generations: int,
        max_new_tokens: int,
        temperature: float,
    ) -> None:
        self._scorer, self._vocabulary, self._reward = scorer, vocabulary, reward
        self.num_generations, self.max_completion_length, self.temperature = generations, max_new_tokens, temperature

    def groups(self, rows: list[Json]) -> dict[str, Tensor]:
        """Score rows, each with `prompt_ids` and `answer_ids`. Those of a group are adjacent."""
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        answers, texts = columns["answer_ids"], list(map(self._vocabulary.decode, columns["answer_ids"]))
        rewards = self._reward(prompts=[""] * len(rows), completions=texts, completion_ids=answers, **columns)
        groups = {"advantages": torch.from_numpy(advantages(np.array(rewards, float), self.num_generations)).float()}
        for part, ids, side in (("prompt", columns["prompt_ids"], "left"), ("completion", answers, "right")):
            padded = pad_sequence(list(map(torch.tensor, ids)), True, -1, side)
            groups[f"{part}_ids"] = padded.where(padded >= 0, self._vocabulary.special.eos)
            groups[f"{part}_mask"] = (padded >= 0).long()
        return groups

    def mean_loss(self, groups: dict[str, Tensor]) -> Tensor:
        prompts, answers = (
            [ids[mask > 0].tolist() for ids, mask in zip(groups[f"{part}_ids"], groups[f"{part}_mask"], strict=True)]
            for part in ("prompt", "completion")
        )
        weights = token_weights(np.array(list(map(len, answers))), "grpo", self.max_completion_length).tolist()
        rollouts = list(map(Rollout, prompts, answers, groups["advantages"].tolist(), weights))
        (batch,) = policy_batches(self._scorer, rollouts, np.inf)
        return policy_loss(self._scorer, self._scorer.on_device(batch), self.temperature, 0)[0]  # type: ignore[arg-type]
