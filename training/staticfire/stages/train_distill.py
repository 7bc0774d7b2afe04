"""Teach a small model a larger one's answers, from prompts that have no labels."""

import dataclasses
import itertools
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from staticfire.cloud.workflows import training_stage
from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Text
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import BUILTIN_SOURCE
from staticfire.data.prepare import Needs
from staticfire.data.preview import Preview
from staticfire.engine.workload import Workload
from staticfire.features.distilling.config import METRICS, DistilledKind, DistillFlags, distilled_lines, shares_tokens
from staticfire.features.rewards.config import AnsweredPrompts
from staticfire.grading.corpus import PlainPrompts
from staticfire.grading.rows import StoredRows
from staticfire.models.base import Base, is_router
from staticfire.models.causal.workload import Dimensions
from staticfire.models.hybrid.llama_family import shape_of
from staticfire.models.saved import SavedModel, cached_values, family_of, runs_on_this_cpu
from staticfire.train.builders import AdapterBuilder
from staticfire.train.config import LONGEST_ROW, AdapterConfig
from staticfire.train.job import TrainingJob, Trial, WantedBase

if TYPE_CHECKING:
    from staticfire.features.distilling.task import DistillTask

_PROMPT_TOKENS = 1024
_THINKING_TOKENS = 4096
_ROWS_AT_PEAK = 256
"""A decoding pass reads all weights however few its rows, so a smaller batch is that much further from the peak."""


class Config(DistillFlags, AdapterConfig):
    """Teacher and prompts (part of the recipe)."""

    stage: ClassVar[str] = "train_distill"
    model_flags: ClassVar[tuple[str, ...]] = (*AdapterConfig.model_flags, "teacher")
    one_device: ClassVar[bool] = True

    teacher: Text | None = None
    """The model to learn from: OWNER/NAME[@REV] on the Hub, a folder, or a run. It is needed for a new run."""
    data: Text = BUILTIN_SOURCE
    """A file, a folder or hf:OWNER/NAME[@REV] with the prompts. It is needed for a new run."""
    seq_len: Annotated[Count, Field(ge=2, le=LONGEST_ROW)] | None = None
    """The most tokens of a prompt and its answer. Without it: what the longest prompt needs."""


def _teacher_of(job: TrainingJob) -> Base:
    if not job.teacher:
        raise InputError("--teacher is needed: the model whose answers the student learns.")
    if is_router(job.teacher.folder) or job.teacher.config.get("ar_fraction") == 0:
        raise InputError(f"{job.teacher.source} writes no text from left to right, so it cannot be a teacher.")
    return job.teacher


def _longest_answer(job: TrainingJob) -> int:
    assert isinstance(job.config, Config) and job.base
    if "max_new_tokens" in job.config.given():
        return job.config.max_new_tokens
    wanted = _THINKING_TOKENS if _teacher_of(job).thinks else job.config.max_new_tokens
    return min(wanted, Dimensions.of(job.base).context // 2)


class PromptData(AnsweredPrompts):
    config: Config

    def needs(self, tokenizing: bool = True) -> Needs:
        """A student that has the teacher's tokens and no chat template takes the teacher's."""
        teacher = _teacher_of(self.job)
        student = self.vocabulary(tokenizing)
        if student and not student.chat and teacher.vocabulary.chat and student.has_tokens_of(teacher.vocabulary):
            student = student.with_template(teacher.vocabulary.chat["template"])
        return Needs(student, builder=PlainPrompts(None))

    def longest_answer(self, data: Preview) -> int:
        return _longest_answer(self.job)


class DistillBuilder(AdapterBuilder):
    config: Config
    bf16_on_cpu = True
    has_usual_loss = False

    def teacher_asked_for(self) -> WantedBase | None:
        return WantedBase(self.config.teacher) if self.config.teacher else None

    def for_data(self, data: Preview) -> TrainingJob:
        if "max_new_tokens" in self.config.given():
            return super().for_data(data)
        return self.job.with_flags(max_new_tokens=_longest_answer(self.job)).task.for_data(data)

    def defaults(self) -> Json:
        seq_len = min(Dimensions.of(self.base).context, _PROMPT_TOKENS + self.config.max_new_tokens)
        return super().defaults() | {"seq_len": seq_len}

    def require_usable(self, corpus: Corpus) -> None:
        teacher = _teacher_of(self.job)
        if not (self.config.text_only or shares_tokens(teacher.vocabulary, corpus.vocabulary())):
            if unusable := self.config.for_distributions:
                raise InputError(f"{unusable} needs a teacher with the student's tokenizer. Drop it.")
            say("The teacher has another tokenizer or end token, so the student learns its text, not its distribution.")
        context = shape_of(teacher).longest_context if teacher.hybrid else Dimensions.of(teacher).context
        for row in itertools.chain(*(StoredRows(corpus, split, self.workload().seq_len) for split in ("train", "val"))):
            if 4 * len(row.ids) > context and (count := len(teacher.vocabulary.prompt(row.conversation))) > context:
                raise InputError(f"{row.where}: the prompt has {count:,} tokens, and the teacher reads {context:,}.")

    def workload(self) -> Workload:
        """Returns a step's cost if all answers reach the limit. The teacher's answers are spread over the passes."""
        work = super().workload()
        config = self.config
        teacher = _teacher_of(self.job)
        parameters = family_of(teacher).parameters(teacher)
        passes = max(config.epochs or (1 if config.steps or config.tokens else self.default_epochs() or 1), 1)
        answering = 2 * parameters * max(1, _ROWS_AT_PEAK / config.answer_batch) / passes
        sampling = 2 * work.parameters * max(1, _ROWS_AT_PEAK / work.batch) + 2 * parameters
        decoded = work.batch / config.answer_batch / passes + config.on_policy
        cached = config.answer_batch * min(work.seq_len, 2 * (work.row_tokens or work.seq_len)) * cached_values(teacher)
        return dataclasses.replace(
            work,
            flops_per_token=work.flops_per_token + answering + config.on_policy * sampling,
            serial_passes=1 + round(config.max_new_tokens * decoded),
            # The run ends by loading its base once more, to compare with.
            other_weight_bytes=int(2 * (parameters + work.parameters + cached)),
        )

    def build(self, corpus: Corpus) -> "DistillTask":
        from staticfire.features.distilling.task import DistillTask

        return DistillTask(*self.task_arguments(corpus), teacher=_teacher_of(self.job), flags=self.config)

    def trial(self, corpus: Corpus, workspace: Workspace) -> Trial:
        self.require_usable(corpus)
        teacher = _teacher_of(self.job)
        row = StoredRows(corpus, "train")[0]
        note = f"The price takes each answer to have {self.config.max_new_tokens:,} tokens. Shorter ones cost less."
        if not runs_on_this_cpu(teacher):
            return Trial(note, unproven=["what the teacher answers"])
        say("Asking the teacher.")
        model = SavedModel.find(teacher.source, workspace).load("cpu", workspace)
        answer = model.generate(row.conversation, temperature=0, max_new_tokens=min(self.config.max_new_tokens, 128))
        return Trial(note, {"The teacher's answer to a prompt": f"> {row.question}\n{answer.text}"})

    def shrunk(self) -> Json:
        return super().shrunk() | {"answer_batch": 2, "max_new_tokens": min(self.config.max_new_tokens, 8)}

    def can_trace(self) -> bool:
        return False


STAGE = training_stage(
    Config,
    __doc__,
    METRICS,
    data=PromptData,
    task=DistillBuilder,
    sample_titles={"answers": "A held-out prompt"},
    describe=distilled_lines,
    model_kind=DistilledKind(),
)
