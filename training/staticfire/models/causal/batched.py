"""Answers to many prompts at once.

What the prompts share is read once, and so is each prompt. An answer that has ended leaves the batch.

Shapes: B answers, T positions, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from staticfire.config.errors import InputError
from staticfire.data.chat.template import Turn
from staticfire.data.corpus.rows import TokenRows
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.task import Share
from staticfire.models.causal.scorer import Scorer, continue_reading

_PROMPTS_IN_A_PASS = 64
_LOGITS_AT_ONCE = 512
"""Rows of them."""


@torch.no_grad()
def complete(
    scorer: Scorer,
    prompts: Sequence[Sequence[int]],
    stop_ids: set[int],
    most_tokens: int | Sequence[int],
    noise_BT: NDArray[np.float64] | None = None,
    temperature: float = 1.0,
    check: Callable[[], None] = lambda: None,
    *,
    is_done: Callable[[int, list[int]], bool] = lambda place, answer: False,
) -> list[list[int]]:
    """Each answer with its end token, if it came to one. Without noise, one greedy answer to each prompt.

    The noise is uniform, one row for each answer, and the answers to a prompt are adjacent. It alone decides a
    sample, so a sample does not depend on what else is in the batch. `most_tokens` may differ by prompt.
    """
    copies = 1 if noise_BT is None else len(noise_BT) // len(prompts)
    room_B = np.broadcast_to(most_tokens, len(prompts)).repeat(copies)
    columns = list(zip(*prompts, strict=False))
    shared = next((at for at, column in enumerate(columns) if len(set(column)) > 1), len(columns) - 1)
    shared *= _skips_padding(scorer)
    longest = max(map(len, prompts)) - shared
    rests = [[-1] * (longest + shared - len(prompt)) + list(prompt[shared:]) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in room_B]
    with scorer.usual_attention():
        reader = _Reader(scorer.model)
        open_B = np.arange(len(answers))
        if shared:
            reader.read([list(prompts[0][:shared])])
            reader.keep(np.zeros(len(prompts), np.int64))
        logits_BV = reader.read(rests).repeat_interleave(copies, 0)
        rows_B = open_B // copies  # of the cache, one for each open answer
        for position in range(room_B.max()):
            check()
            drawn = (
                logits_BV.argmax(1) if noise_BT is None else _draw(logits_BV, temperature, noise_BT[open_B, position])
            )
            going = []
            for place, token in zip(open_B.tolist(), drawn.tolist(), strict=True):
                answers[place].append(token)
                going.append(not (token in stop_ids or position + 1 == room_B[place] or is_done(place, answers[place])))
            if not any(going):
                break
            reader.keep(rows_B[going])
            open_B = open_B[going]
            rows_B = np.arange(sum(going))
            logits_BV = reader.read([answers[place][-1:] for place in open_B])
    return answers


def greedy_ids(
    scorer: Scorer,
    prompts: Sequence[Sequence[int]],
    stop_ids: set[int],
    most_tokens: Sequence[int],
    at_once: int,
    check: Callable[[], None] = lambda: None,
) -> list[list[int]]:
    """To any number of prompts. Those of a like length share a pass."""
    order = np.argsort(list(map(len, prompts)), kind="stable")
    answers = list[list[int]]()
    for part in np.split(order, range(at_once, len(order), at_once)):
        room = [most_tokens[at] for at in part]
        answers += complete(scorer, [prompts[at] for at in part], stop_ids, room, check=check)
    return [answers[at] for at in np.argsort(order)]


@torch.no_grad()
def likelihoods(scorer: Scorer, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[tuple[float, bool]]:
    """For each context and continuation, the continuation's log-probability and whether greedy decoding gives it."""
    (batch,) = scorer.batches(TokenRows.of(pairs), Share(len(pairs)))
    rows_S = batch.rows_S.numpy()
    batch = scorer.on_device(batch)
    hidden = scorer.hidden(batch).split(_LOGITS_AT_ONCE) if scorer.fused else [None]
    parts = []
    for own, targets_S in zip(
        hidden, batch.targets_S.split(_LOGITS_AT_ONCE if scorer.fused else len(rows_S)), strict=True
    ):
        logits_SV = scorer.logits(batch, hidden=own).float()
        parts.append(
            torch.stack([F.cross_entropy(logits_SV, targets_S, reduction="none"), logits_SV.argmax(1) != targets_S])
        )
    nats_B, missed_B = (np.bincount(rows_S, each, len(pairs)).tolist() for each in torch.cat(parts, 1).cpu().numpy())
    return [(-nats, not missed) for nats, missed in zip(nats_B, missed_B, strict=True)]


def _skips_padding(scorer: Scorer) -> bool:
    """Whether padding may stand inside a row. A window would count it, and a recurrent layer would step over it."""
    config = scorer.model.config.get_text_config()
    return scorer.packed and not any(getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))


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

    def keep(self, rows_B: NDArray[np.int64]) -> None:
        """Goes on with these rows, of which some may be repeated."""
        if not np.array_equal(rows_B, np.arange(len(self._mask_BT))):
            rows = torch.from_numpy(rows_B).to(self._model.device)
            self._mask_BT = self._mask_BT[rows]
            for cache in self._cache.values():
                cache.reorder_cache(rows)
