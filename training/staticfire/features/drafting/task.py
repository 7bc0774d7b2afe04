"""Distils a drafter from its base's own answers. The base only generates those, and is in no training pass.

Every block is wholly masked, as in decoding.

Shapes are those of models/drafter/network.py, and N is the teacher's likeliest tokens.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from staticfire.config.errors import InputError
from staticfire.config.storage import json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus, SplitName
from staticfire.engine.placement import Placement
from staticfire.engine.task import CacheAccess, Share
from staticfire.features.answers import Answer, Answers
from staticfire.features.drafting.config import ANCHORS, DrafterFlags
from staticfire.features.drafting.timing import prompt_ids
from staticfire.grading.rows import PromptRow, StoredRows
from staticfire.models.drafter.files import write_model
from staticfire.models.drafter.network import Drafter, DrafterShape, Tables, candidates, first_places
from staticfire.models.saved import SavedModel

_TEACHER_TOKENS = 8
_SHARE_OF_GREEDY_TOKEN = 0.5
"""The greedy token's share of a target. The rest is the base's distribution, which tells more per generated token."""
_LATER_DRAFT_WEIGHT = 0.8
"""The factor by which each later draft's loss shrinks, because a draft counts only if all before it are accepted."""


@dataclass(frozen=True)
class DraftBatch:
    tokens_BL: Tensor
    states_BLD: Tensor
    anchors_BA: Tensor
    real_BAK: Tensor
    """Whether the answer is long enough to have a token at each draft's position."""
    all_drafts: float
    """The weights of the whole batch, summed."""


class DrafterTask:
    loss_names = ("draft_loss", "first_draft_accuracy")

    def __init__(
        self, base: SavedModel, corpus: Corpus, shape: DrafterShape, flags: DrafterFlags, sizes: tuple[int, int, int]
    ) -> None:
        """`sizes` are the row length, the rows of a step and its tokens."""
        self._base = base
        self._shape = shape
        self._seed = flags.seed
        self._most_tokens = flags.max_new_tokens
        seq_len, self._batch, self.tokens_per_step = sizes
        placement = Placement.current()
        writer = base.family.load(base, placement, Workspace(corpus.folder.parents[1]))
        if not (network := writer.prepared_network):
            raise InputError(f"{base.base.source} cannot be decoded on a static cache, which drafting needs.")
        self._vocabulary = writer.vocabulary
        self._matrices = (network.embedding_VD.detach(), network.head_VD.detach())
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(flags.seed)
            self.model = Drafter(shape)

        def ask(row: PromptRow) -> tuple[list[int], int]:
            prompt = prompt_ids(writer, row)
            return prompt, max(min(flags.max_new_tokens, seq_len + 1 - len(prompt)), 1)

        def answers(split: SplitName) -> Answers:
            identity = json_sha256([base.base.identity, str(placement.frozen_dtype)])[:12]
            rows = StoredRows(corpus, split, seq_len)
            return Answers(writer, identity, rows, ask, flags.answer_batch, "all states")

        self._train = answers("train")
        self._val = answers("val")

    def use_cache(self, cache: CacheAccess) -> None:
        self._train.cache = self._val.cache = cache

    def buffers(self) -> dict[str, Tensor]:
        return dict(self.model.named_buffers())

    def hidden_matrices(self) -> list[str]:
        layers = self.model.named_modules()
        return [f"{name}.weight" for name, layer in layers if isinstance(layer, nn.Linear) and name != "ask"]

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.layers

    def configure(self, *, compiled: bool, grad_ckpt: bool) -> None:
        """Does nothing, because the drafter is too small to gain from compiling or gradient checkpointing."""

    def micro_batches(self, step: int, share: Share) -> list[DraftBatch]:
        return self.roll_out(step, step + 1, share, lambda: None)

    def roll_out(self, step: int, steps: int, share: Share, check: Callable[[], None]) -> list[DraftBatch]:
        numbers = range(step * self._batch, (step + 1) * self._batch)
        count = len(self._train)
        answers = [self._train.get(place, check) for place in self._train.places(numbers, self._seed)]
        if not step:
            self._measure_offsets(answers)
        if new := [each.tokens_L[each.start :] for n, each in zip(numbers, answers, strict=True) if n < count]:
            self.model.counts_V += torch.cat(new).bincount(minlength=self._shape.vocab_size).to(self._device)
        generator = np.random.default_rng([self._seed, step])
        anchors = [generator.permutation(_anchors_of(answer))[:ANCHORS] for answer in answers]
        return list(self._batches(answers, anchors, share.rows))

    def loss(self, micro_batch: DraftBatch) -> tuple[Tensor, Tensor]:
        total, right_BAK = self._scored(micro_batch, self.model.tables(*self._matrices))
        real_BAK = micro_batch.real_BAK
        sums = [total.detach(), (real_BAK * self._weights_K).sum(), right_BAK[..., 0].sum(), real_BAK[..., 0].sum()]
        return total / micro_batch.all_drafts, torch.stack([each.float() for each in sums]).view(2, 2)

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        """Drafts after every token of some held-out answers, which tells what greedy decoding would accept."""
        count = min(len(self._val), max(most_tokens // self._most_tokens, 1))
        tables = self.model.tables(*self._matrices)
        nats = 0.0
        weight = 0.0
        tokens = 0
        passes = 0
        for place in range(count):
            answer = self._val.get(place, check)
            accepted = list[int]()
            anchors = _anchors_of(answer)
            for part in np.split(anchors, range(ANCHORS * rows, len(anchors), ANCHORS * rows)):
                check()
                (batch,) = self._batches([answer], [part], 1, self._device)
                total, right_BAK = self._scored(batch, tables)
                nats = nats + float(total)
                weight = weight + float((batch.real_BAK * self._weights_K).sum())
                accepted += right_BAK[0].cumprod(-1).sum(-1).tolist()
            tokens += (length := len(answer.tokens_L) - answer.start)
            passes += passes_for(accepted, length)
        return {"val_tokens_per_pass": tokens / passes, "val_draft_loss": nats / (weight or 1)}

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        answer = self._val.get(0, check)
        text = self._vocabulary.decode(answer.tokens_L[answer.start :].tolist())
        return {"answers": f"> {self._val.row(0).question}\n{text}"}

    def describe_model(self, folder: Path) -> None:
        write_model(self._base, self._shape, folder)

    @property
    def _device(self) -> torch.device:
        return self._matrices[0].device

    @functools.cached_property
    def _weights_K(self) -> Tensor:
        return _LATER_DRAFT_WEIGHT ** torch.arange(self._shape.block_size, device=self._device)

    def _measure_offsets(self, answers: Sequence[Answer]) -> None:
        states_ND = torch.cat([answer.states_LD for answer in answers])
        for kind, x_ND in enumerate([states_ND, *(matrix[:: 1 + len(matrix) // 8192] for matrix in self._matrices)]):
            scale_D, centre_D = torch.std_mean(x_ND.float(), 0, correction=0)
            self.model.centres_3D[kind] = centre_D
            self.model.scales_3D[kind] = scale_D + scale_D.mean() / 10 + 1e-6

    def _batches(
        self,
        answers: Sequence[Answer],
        anchors: Sequence[NDArray[np.int64]],
        rows: int,
        device: torch.device | None = None,
    ) -> Iterator[DraftBatch]:
        size = self._shape.block_size
        anchors_BA = torch.zeros(len(answers), max(1, *map(len, anchors)), dtype=torch.int64)
        real_BAK = torch.zeros(*anchors_BA.shape, size, dtype=torch.bool)
        for row, (answer, own) in enumerate(zip(answers, anchors, strict=True)):
            anchors_BA[row, : len(own)] = own_A = torch.from_numpy(own)
            real_BAK[row, : len(own)] = own_A[:, None] + 1 + torch.arange(size) < len(answer.tokens_L)
        weights = max(float((real_BAK * _LATER_DRAFT_WEIGHT ** torch.arange(size)).sum()), 1)
        for start in range(0, len(answers), rows):
            own_rows = slice(start, start + rows)
            tokens, states, _ = zip(*answers[own_rows], strict=True)
            padded = pad_sequence(list(tokens), batch_first=True), pad_sequence(list(states), batch_first=True)
            tokens_BL, states_BLD, *places = (x.to(device) for x in (*padded, anchors_BA[own_rows], real_BAK[own_rows]))
            yield DraftBatch(tokens_BL, states_BLD, places[0], places[1], weights)

    def _scored(self, batch: DraftBatch, tables: Tables) -> tuple[Tensor, Tensor]:
        """Returns the weighted sum of the drafts' cross-entropies, and whether each draft is the base's own token."""
        tokens_BL = batch.tokens_BL
        size = self._shape.block_size
        positions_L = torch.arange(tokens_BL.shape[1], device=self._device)
        rows_B11 = torch.arange(len(tokens_BL), device=self._device)[:, None, None]
        ahead_BAK = (batch.anchors_BA[..., None] + 1 + torch.arange(size, device=self._device)).clamp(
            max=len(positions_L) - 1
        )
        truth_BAK = tokens_BL[rows_B11, ahead_BAK]
        targets_BAKN, places_BAKN = (x[rows_B11, ahead_BAK] for x in self._teacher(batch, tables))
        # A token that is neither frequent nor in the text so far cannot be drafted.
        reached_BAKN = places_BAKN <= self._shape.frequent_tokens + batch.anchors_BA[..., None, None]
        memories_BLM = self.model.memories(tables, batch.states_BLD, tokens_BL, positions_L)
        nats = []
        right = []
        for k, (odds_BAC, drafts_BA) in enumerate(
            self.model.odds(tables, memories_BLM, tokens_BL, batch.anchors_BA, truth_BAK)
        ):
            other_BA1 = 1 - odds_BAC.sum(-1, keepdim=True)
            odds_BAN = torch.where(reached_BAKN[:, :, k], odds_BAC.gather(-1, places_BAKN[:, :, k]), other_BA1)
            nats.append(-(targets_BAKN[:, :, k] * (odds_BAN.clamp(min=0) + 1e-6).log()).sum(-1))
            right.append(drafts_BA == truth_BAK[..., k])
        total = (torch.stack(nats, -1) * batch.real_BAK * self._weights_K).sum()
        return total, torch.stack(right, -1) & batch.real_BAK

    @torch.no_grad()
    def _teacher(self, batch: DraftBatch, tables: Tables) -> tuple[Tensor, Tensor]:
        """Returns each position's target probabilities and their candidates, (B, L, N). The greedy token is last."""
        head_VD = self._matrices[1]
        candidates_BC = candidates(tables, batch.tokens_BL)
        firsts_BC = first_places(candidates_BC, len(head_VD))
        states_BLD = batch.states_BLD.to(head_VD.dtype)
        logits_BLC = torch.cat(
            [F.linear(states_BLD, head_VD[tables.frequent_F]), states_BLD @ head_VD[batch.tokens_BL].mT], -1
        )
        repeated_BC = firsts_BC != torch.arange(firsts_BC.shape[1], device=self._device)
        logits_BLC = logits_BLC.float().masked_fill(repeated_BC[:, None], -torch.inf)
        likeliest_BLN, places_BLN = logits_BLC.topk(min(_TEACHER_TOKENS, self._shape.frequent_tokens))
        soft_BLN = (1 - _SHARE_OF_GREEDY_TOKEN) * likeliest_BLN.softmax(-1)
        greedy_BL1 = firsts_BC[:, self._shape.frequent_tokens :, None]
        return F.pad(soft_BLN, (0, 1), value=_SHARE_OF_GREEDY_TOKEN), torch.cat([places_BLN, greedy_BL1], -1)


def passes_for(accepted: Sequence[int], length: int) -> int:
    """Returns the passes that an answer of this length takes. `accepted` counts the drafts kept after each token."""
    passes = 1
    written = 1
    while written < length:
        passes = passes + 1
        written = written + 1 + accepted[written - 1]
    return passes


def _anchors_of(answer: Answer) -> NDArray[np.int64]:
    """Returns the positions whose next token is one of the answer's, and not its last."""
    return np.arange(answer.start, len(answer.tokens_L) - 1)
