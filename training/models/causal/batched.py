"""Short answers to many prompts at once. What the prompts share is read once, and so is each prompt.

Shapes: B answers, T positions, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from training.data.vocabulary import Turn, Vocabulary
from training.errors import InputError
from training.models.causal.scorer import Scorer, continue_reading

_PROMPTS_IN_A_PASS = 64


@torch.no_grad()
def complete(
    scorer: Scorer,
    prompts: Sequence[Sequence[int]],
    stop_ids: set[int],
    most_tokens: int,
    noise_BT: NDArray[np.float64] | None = None,
    temperature: float = 1.0,
    check: Callable[[], None] = lambda: None,
) -> list[list[int]]:
    """Each answer with its end token, if it came to one. Without noise, one greedy answer to each prompt.

    The noise is uniform, one row for each answer, and the answers to a prompt are adjacent. It alone decides a
    sample, so a sample does not depend on what else is in the batch.
    """
    copies = 1 if noise_BT is None else len(noise_BT) // len(prompts)
    columns = list(zip(*prompts, strict=False))
    shared = next((at for at, column in enumerate(columns) if len(set(column)) > 1), len(columns) - 1)
    longest = max(map(len, prompts)) - shared
    rests = [[-1] * (longest + shared - len(prompt)) + list(prompt[shared:]) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in range(len(prompts) * copies)]
    with scorer.usual_attention():
        reader = _Reader(scorer.model)
        if shared:
            reader.read([list(prompts[0][:shared])])
            reader.repeat(len(prompts))
        logits_BV = reader.read(rests).repeat_interleave(copies, 0)
        reader.repeat(copies)
        for position in range(most_tokens):
            check()
            chosen = logits_BV.argmax(1) if noise_BT is None else _draw(logits_BV, temperature, noise_BT[:, position])
            for answer, token in zip(answers, tokens := chosen.tolist(), strict=True):
                answer += [token] * (not answer or answer[-1] not in stop_ids)
            if position + 1 == most_tokens or all(answer[-1] in stop_ids for answer in answers):
                break
            logits_BV = reader.read([[token] for token in tokens])
    return answers


def greedy_answers(
    scorer: Scorer,
    vocabulary: Vocabulary,
    questions: Sequence[Sequence[Turn]],
    most_tokens: int,
    check: Callable[[], None] = lambda: None,
) -> list[str]:
    answers = []
    for start in range(0, len(questions), _PROMPTS_IN_A_PASS):
        prompts = [vocabulary.prompt(turns) for turns in questions[start : start + _PROMPTS_IN_A_PASS]]
        room = getattr(scorer.model.config, "max_position_embeddings", 2**20) - max(map(len, prompts))
        answers += complete(scorer, prompts, vocabulary.stop_ids, max(min(most_tokens, room), 1), check=check)
    return [answer_text(vocabulary, answer) for answer in answers]


def answer_text(vocabulary: Vocabulary, answer: Sequence[int]) -> str:
    """Any special token but the last is kept, so that it cannot hide inside a number."""
    ended = bool(answer) and answer[-1] in vocabulary.stop_ids
    return vocabulary.tokenizer.decode(list(answer[: len(answer) - ended]), skip_special_tokens=False)


def _draw(logits_BV: Tensor, temperature: float, noise_B: NDArray[np.float64]) -> Tensor:
    if logits_BV.device.type == "mps":  # it has no float64
        logits_BV = logits_BV.cpu()
    sums_BV = (logits_BV.double() / temperature).softmax(1).cumsum(1)
    marks_B1 = torch.from_numpy(noise_B[:, None].copy()).to(sums_BV.device) * sums_BV[:, -1:]
    return torch.searchsorted(sums_BV, marks_B1, right=True)[:, 0].clamp(max=logits_BV.shape[1] - 1)


class _Reader:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: dict[str, Any] = {}
        self._mask_BT = torch.zeros(0, dtype=torch.long, device=model.device)

    def read(self, ids: list[list[int]]) -> Tensor:
        """The logits after each row. -1 is padding."""
        model = self._model
        ids_BT = torch.tensor(ids, device=model.device)
        self._mask_BT = torch.cat([self._mask_BT, (ids_BT >= 0).long()], dim=1)
        positions_BT = (self._mask_BT.cumsum(1) - 1).clamp(min=0)[:, -ids_BT.shape[1] :]
        layout = {"attention_mask": self._mask_BT, "position_ids": positions_BT}
        logits, self._cache = continue_reading(model, ids_BT.clamp(min=0), self._cache, 1, **layout)
        if not self._cache:
            raise InputError(f"A {model.config.model_type} model keeps no cache, so it cannot answer in batches.")
        return logits[:, 0]

    def repeat(self, copies: int) -> None:
        if copies > 1:
            rows = torch.arange(len(self._mask_BT), device=self._model.device).repeat_interleave(copies)
            self._mask_BT = self._mask_BT[rows]
            for cache in self._cache.values():
                cache.reorder_cache(rows)
