"""Trains a student on a teacher's answers, and on its own samples, against the teacher's distribution or its text.

Shapes: S scored tokens, X the teacher's width or else its vocabulary, V the vocabulary that both models have.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from staticfire.config.console import hushed
from staticfire.config.storage import json_sha256
from staticfire.config.workspace import Workspace
from staticfire.costs.host import CPU_HOST
from staticfire.costs.plan import gpu_of_device
from staticfire.costs.prices import Host, Prices
from staticfire.data.corpus.folder import SplitName
from staticfire.data.corpus.rows import TokenRows
from staticfire.engine.placement import Placement
from staticfire.engine.task import CacheAccess, Share
from staticfire.features.answers import Answers, Kept
from staticfire.features.distilling.config import DISTILLED_KIND, DistillFlags, shares_tokens
from staticfire.features.distilling.teacher import Pair, Teacher, in_students_tokens
from staticfire.grading.rows import PromptRow, StoredRows
from staticfire.models.base import Base, read_about
from staticfire.models.causal.loading import load_model
from staticfire.models.causal.model import CausalModel
from staticfire.models.causal.packing import CausalBatch
from staticfire.models.causal.scorer import Scorer, nats_and_misses
from staticfire.models.causal.task import CausalTask
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.language_model import LanguageModel
from staticfire.models.saved import SavedModel
from staticfire_kernels.divergence import divergence, linear_divergence

_MOST_HELD_OUT = 1000


class Lesson(NamedTuple):
    """A lesson is one answer to learn from."""

    student: Pair
    teacher: Pair
    states_SX: Tensor | None = None
    """The teacher's states, if it kept them as it wrote the answer."""


@dataclass(frozen=True, kw_only=True)
class DistillBatch(CausalBatch):
    states_SX: Tensor | None
    teacher_pairs: Sequence[Pair]
    """Without states, the teacher reads these when the loss is taken, so that only one micro-batch's exist at once."""


class DistillTask(CausalTask):
    loss_names = ("distill_loss",)
    model_kind = DISTILLED_KIND

    def __init__(self, *arguments: Any, teacher: Base, flags: DistillFlags) -> None:
        """`arguments` are those of a `CausalTask`."""
        super().__init__(*arguments)
        self._flags = flags
        self._teacher_files = teacher
        self._frozen = Placement.current().freezing(True)
        self._cache: CacheAccess | None = None
        self._evaluated: list[Lesson] = []
        self._rows_at_once = 1

    def use_cache(self, cache: CacheAccess) -> None:
        self._cache = cache

    def can_capture(self) -> bool:
        return False

    def micro_batches(self, step: int, share: Share) -> Iterator[DistillBatch]:
        return iter(self.roll_out(step, step + 1, share, lambda: None))

    def roll_out(self, step: int, steps: int, share: Share, check: Callable[[], None]) -> list[DistillBatch]:
        numbers = range(step * self._batch, (step + 1) * self._batch)
        places = self._train.places(numbers, self._seed)
        own_share = self._flags.on_policy if self._learns_distribution else 0
        if math.floor((step + 1) * own_share) > math.floor(step * own_share):
            lessons = self._sampled(list(map(self._train.row, places)), numbers, check)
        else:
            lessons = [self._taught(self._train, place, check) for place in places]
        return list(self.batches(lessons, share))

    def batches(self, lessons: Sequence[Lesson], share: Share) -> Iterator[DistillBatch]:
        for batch in self.scorer.batches(TokenRows.of([each.student for each in lessons]), share):
            own = [lessons[row] for row in batch.rows_S.unique_consecutive().tolist()]
            kept = [each.states_SX for each in own if each.states_SX is not None]
            pairs = [each.teacher for each in own]
            yield DistillBatch(**vars(batch), states_SX=torch.cat(kept) if kept else None, teacher_pairs=pairs)

    def loss(self, micro_batch: Any) -> tuple[Tensor, Tensor]:
        total = self._summed_loss(micro_batch, self._flags.beta, self._flags.temperature)
        sums = torch.stack([total.detach(), total.new_full((), len(micro_batch.targets_S))])
        return total / micro_batch.all_tokens, sums[None]

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        """Scores the teacher's answers to held-out prompts. The loss is the forward KL, whichever is trained."""
        lessons = self._evaluated = []
        self._rows_at_once = rows
        tokens = 0
        while tokens < most_tokens and len(lessons) < min(len(self._val), _MOST_HELD_OUT):
            lessons.append(self._taught(self._val, len(lessons), check))
            tokens += sum(map(len, lessons[-1].student))
        nats = 0.0
        for batch in self.batches(lessons, Share(rows)):
            check()
            nats += float(self._summed_loss(self.scorer.on_device(batch), 0, 1))
        ends = self._teacher.model.vocabulary.stop_ids
        figures = {"loss": nats / sum(len(each.student[1]) for each in lessons), "prompts": len(lessons)}
        figures["truncated"] = float(np.mean([each.teacher[1][-1] not in ends for each in lessons]))
        return {f"val_{name}": value for name, value in (figures | self._agreement(self.scorer, check)).items()}

    def last_figures(self, check: Callable[[], None]) -> dict[str, float]:
        """Measures the base's agreement, and both models' speed. The base is as fast as the student once merged."""
        with hushed():
            in_4bit = bool(self._lora and self._lora.load_in_4bit)
            scorer = Scorer(load_model(self._base.folder, None, self._frozen, in_4bit).eval(), self._seq_len)
        figures = {f"base_{name}": value for name, value in self._agreement(scorer, check).items()}
        student = CausalModel(scorer, self.vocabulary, True, self._seq_len, self.context)
        lessons = self._evaluated[: self._flags.answer_batch]
        for name, model in (("student", student), ("teacher", self._teacher.model)):
            seconds = 1000 * _seconds_to_write(model, [getattr(each, name) for each in lessons], check) / len(lessons)
            figures[f"{name}_seconds_per_1000"] = seconds
            if rate := _usd_per_second(self._frozen.device):
                figures[f"{name}_usd_per_1000"] = seconds * rate
        return figures

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        row = self._val.row(0)
        taught = self._taught(self._val, 0, check)
        (own,) = self.writer.complete([row.ids], 2 * len(taught.student[1]) + 16, check=check)
        theirs = self._teacher.model.vocabulary.decode(taught.teacher[1])
        return {"answers": f"> {row.question}\nTeacher: {theirs}\nStudent: {self.vocabulary.decode(own)}"}

    @functools.cached_property
    def _teacher(self) -> Teacher:
        """Loads the teacher on first use, because describing a checkpoint does not need it."""
        files = SavedModel(self._teacher_files, read_about(self._teacher_files.folder))
        with torch.random.fork_rng(devices=[]):
            return Teacher(files.family.load(files, self._frozen, Workspace(self.corpus.folder.parents[1])))

    @functools.cached_property
    def _shares_tokens(self) -> bool:
        return shares_tokens(self._teacher.model.vocabulary, self.vocabulary)

    @property
    def _learns_distribution(self) -> bool:
        return self._shares_tokens and not self._flags.text_only

    @functools.cached_property
    def _train(self) -> Answers:
        return self._answers("train")

    @functools.cached_property
    def _val(self) -> Answers:
        return self._answers("val")

    def _answers(self, split: SplitName) -> Answers:
        teacher = self._teacher
        identity = json_sha256([self._teacher_files.identity, str(self._frozen.frozen_dtype)])[:12]
        kept: Kept = "the answer's states" if self._shares_tokens and teacher.has_states_when_decoding else "tokens"
        rows = StoredRows(self.corpus, split, self._seq_len)
        answers = Answers(teacher.model, identity, rows, self._ask, self._flags.answer_batch, kept)
        answers.cache = self._cache
        return answers

    def _ask(self, row: PromptRow) -> tuple[list[int], int]:
        prompt = self._teacher.prompt(row)
        room = min(self._seq_len + 1 - len(row.ids), self._teacher.context + 1 - len(prompt))
        return prompt, min(self._flags.max_new_tokens, room)

    def _taught(self, answers: Answers, place: int, check: Callable[[], None]) -> Lesson:
        row = answers.row(place)
        answer = answers.get(place, check)
        own = written = answer.tokens_L.tolist()
        if not self._shares_tokens:
            own = in_students_tokens(written, self._teacher.model.vocabulary, self.vocabulary)
            own = own[: self._seq_len + 1 - len(row.ids)]
        states_SX = answer.states_LD if answer.states_LD.numel() and self._learns_distribution else None
        return Lesson((row.ids, own), (self._teacher.prompt(row), written), states_SX)

    def _sampled(self, rows: Sequence[PromptRow], numbers: range, check: Callable[[], None]) -> list[Lesson]:
        prompts, room = zip(*map(self._ask, rows), strict=True)
        noise_BT = np.stack([np.random.default_rng([self._seed, number]).random(max(room)) for number in numbers])
        answers = self.writer.complete([row.ids for row in rows], room, noise_BT=noise_BT, check=check)
        # An id beyond the teacher's embedding only pads the student's.
        last = self._teacher.model.vocabulary.size - 1
        return [
            Lesson((row.ids, answer), (prompt, [min(id_, last) for id_ in answer]))
            for row, prompt, answer in zip(rows, prompts, answers, strict=True)
        ]

    def _summed_loss(self, batch: Any, beta: float, temperature: float) -> Tensor:
        scorer = self.scorer
        if not self._learns_distribution:
            return scorer.loss(batch)[0]
        teacher = self._teacher
        size = min(self.vocabulary.size, teacher.model.vocabulary.size)
        states_SX = teacher.states(batch.teacher_pairs) if batch.states_SX is None else batch.states_SX
        states_SX = states_SX / temperature
        if not scorer.fused:
            return divergence(scorer.logits(batch, slice(size)) / temperature, teacher.logits(states_SX, size), beta)
        head_VD = self.model.get_output_embeddings().weight[:size]
        hidden_SD = scorer.hidden(batch) / temperature
        return linear_divergence(hidden_SD, head_VD, lambda rows: teacher.logits(states_SX[rows], size), beta)

    def _agreement(self, scorer: Scorer, check: Callable[[], None]) -> dict[str, float]:
        """Needs no decoding: a greedy answer is the teacher's if each of the teacher's tokens is the likeliest."""
        pairs = [each.student for each in self._evaluated]
        misses = list[float]()
        for start in range(0, len(pairs), self._rows_at_once):
            check()
            misses += nats_and_misses(scorer, pairs[start : start + self._rows_at_once])[1]
        tokens = sum(len(answer) for _, answer in pairs)
        return {"agreement": misses.count(0) / len(pairs), "token_agreement": 1 - sum(misses) / tokens}


def _seconds_to_write(model: LanguageModel, pairs: Sequence[Pair], check: Callable[[], None]) -> float:
    """Times one batch of answers that are as long as these, after a short one that warms the model up."""
    for asked in ([(pairs[0][0], [0, 0])], pairs):
        batcher = model.batcher(len(asked), banned=sorted(model.vocabulary.stop_ids))
        for prompt, answer in asked:
            batcher.add(prompt, DecodingFlags(temperature=0, max_new_tokens=max(len(answer), 1)))
        started = time.perf_counter()
        batcher.finish_all(lambda changed: check())
    return time.perf_counter() - started


def _usd_per_second(device: torch.device) -> float | None:
    """Returns what Modal asks for such a device, if it rents one."""
    prices = Prices.load()
    if device.type == "cpu":
        return prices.host_usd_per_second(Host(torch.get_num_threads(), CPU_HOST.gib))
    gpu = device.type == "cuda" and gpu_of_device(torch.cuda.get_device_name(device))
    return prices.usd_per_second(gpu) if gpu else None
