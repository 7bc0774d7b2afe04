"""Teach a small drafter to guess a frozen model's next tokens, so that the same text comes faster."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from staticfire.cloud.workflows import training_stage
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Text
from staticfire.config.results import Metric, Metrics
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import BUILTIN_SOURCE
from staticfire.data.prepare import Needs
from staticfire.data.preview import Preview
from staticfire.engine.workload import Workload
from staticfire.features.drafting.config import DrafterFlags
from staticfire.features.drafting.evaluation import DrafterKind
from staticfire.features.rewards.config import AnsweredPrompts
from staticfire.grading.corpus import PlainPrompts
from staticfire.grading.rows import StoredRows
from staticfire.models.base import read_about
from staticfire.models.drafter.files import write_model
from staticfire.models.hybrid.llama_family import shape_of, unsupported_feature
from staticfire.models.hybrid.shape import ModelShape
from staticfire.models.saved import SavedModel
from staticfire.runs.folder import RunFolder
from staticfire.train.builders import TextTaskBuilder
from staticfire.train.config import DEFAULT_BASE, LONGEST_ROW, TrainingConfig
from staticfire.train.job import Trial, WantedBase

if TYPE_CHECKING:
    from staticfire.features.drafting.task import DrafterTask
    from staticfire.models.drafter.network import DrafterShape

_PROMPT_TOKENS = 1024
_EPOCHS = 4
_LR_AT_WIDTH_256 = {"muon": 4e-3, "adamw": 1e-3}


class Config(DrafterFlags, TrainingConfig):
    """Prompts (part of the recipe)."""

    stage: ClassVar[str] = "train_drafter"
    one_device: ClassVar[bool] = True

    data: Text = BUILTIN_SOURCE
    """A file, a folder or hf:OWNER/NAME[@REV] with the prompts. It is needed for a new run."""
    batch: Annotated[Count, Field(le=2**20)] | None = None
    """Answers in one optimiser step. Without it: 4."""
    seq_len: Annotated[Count, Field(ge=2, le=LONGEST_ROW)] | None = None
    """The most tokens of a prompt and its answer. Without it: what the longest prompt needs."""
    eval_tokens: Count = 16_384
    """An evaluation takes as many held-out prompts as would have this many tokens in the longest answers."""


class PromptData(AnsweredPrompts):
    config: Config

    def needs(self, tokenizing: bool = True) -> Needs:
        if self.config.chat_template:
            raise InputError("The base stays as it is, with its own chat template. Drop --chat-template.")
        return Needs(self.vocabulary(tokenizing), builder=PlainPrompts(None))

    def longest_answer(self, data: Preview) -> int:
        return self.config.max_new_tokens


class DrafterBuilder(TextTaskBuilder):
    config: Config

    @property
    def _frozen(self) -> SavedModel:
        assert self.job.base
        return SavedModel(self.job.base, read_about(self.job.base.folder))

    @property
    def _base_shape(self) -> ModelShape:
        assert self.job.base
        if not self.job.base.hybrid and (feature := unsupported_feature(self.job.base.config)):
            raise InputError(
                f"{self.job.base.source} has {feature}. A drafter needs a Llama, Qwen2, Qwen3 or Mistral model, or a "
                "train_diffusion run."
            )
        if self.job.base.config.get("ar_fraction") == 0:
            raise InputError(f"{self.job.base.source} was trained with --ar-fraction 0, so it has no causal mode.")
        return shape_of(self.job.base)

    def default_base(self) -> WantedBase | None:
        return WantedBase(DEFAULT_BASE)

    def defaults(self) -> Json:
        base = self._base_shape
        seq_len = min(base.longest_context, _PROMPT_TOKENS + self.config.max_new_tokens)
        return {
            "vocab_size": base.vocab_size,
            "seq_len": seq_len,
            "batch": 4,
            "d_model": self.config.drafter_sizes(base)[2],
        }

    def longest_row(self) -> int:
        return min(self._base_shape.longest_context, LONGEST_ROW)

    def default_epochs(self) -> float | None:
        return _EPOCHS

    def default_lr(self) -> float:
        return float(f"{_LR_AT_WIDTH_256[self.config.optimizer] * (256 / self.workload().width) ** 0.75:.2g}")

    def require_consistent(self) -> None:
        if (self.config.seq_len or 0) > (context := self._base_shape.longest_context):
            raise InputError(
                f"--seq-len {self.config.seq_len} is more than the model's {context:,} positions. Lower it."
            )

    def workload(self) -> Workload:
        """Returns a step's cost. With --steps or --tokens the passes are unknown, so every answer counts as new."""
        values = self.defaults() | self.config.given()
        passes = max(self.config.epochs or (1 if self.config.steps or self.config.tokens else _EPOCHS), 1)
        return self.config.drafter_workload(
            self._base_shape, values["seq_len"], values["batch"], self.job.row_tokens, passes
        )

    def build(self, corpus: Corpus) -> "DrafterTask":
        from staticfire.features.drafting.task import DrafterTask

        work = self.workload()
        return DrafterTask(
            self._frozen, corpus, self._shape(), self.config, (work.seq_len, work.batch, work.tokens_per_step)
        )

    def describe_checkpoint(self, corpus: Corpus, run: RunFolder, folder: Path) -> None:
        write_model(self._frozen, self._shape(), folder)

    def trial(self, corpus: Corpus, workspace: Workspace) -> Trial:
        row = StoredRows(corpus, "train")[0]
        tokenizer = corpus.vocabulary().tokenizer
        shown = tokenizer.decode(row.ids, skip_special_tokens=False) if self._frozen.answers else row.question
        tokens = self.config.max_new_tokens
        note = f"The drafter learns the base's own answers. The price takes each to have {tokens} tokens."
        return Trial(note, {"A prompt, as the base gets it": shown}, unproven=["how many drafts the base accepts"])

    def shrunk(self) -> Json:
        return {"batch": 1, "answer_batch": 2, "max_new_tokens": min(self.config.max_new_tokens, 8)}

    def can_trace(self) -> bool:
        return False

    def load_model(self, folder: Path) -> object:
        workspace = Workspace(folder.parents[2])
        return SavedModel.find(str(folder), workspace).load("cpu", workspace).prepared_drafter

    def _shape(self) -> "DrafterShape":
        from staticfire.models.drafter.network import DrafterShape

        return DrafterShape(*self.config.drafter_sizes(self._base_shape))


def _describe(metrics: Metrics) -> list[str]:
    return [
        f"Held-out greedy answers take {metrics['val_tokens_per_pass']:.2f} tokens a pass, if every draft is verified.",
        "`evaluate` times that on a machine, and `generate --mode speculative` uses it.",
    ]


_METRICS = [
    Metric("val_tokens_per_pass", higher_is_better=True, title="Tokens a pass"),
    Metric("draft_loss", "nats a draft", title="Loss", variant="training", held_out=False),
    Metric("val_draft_loss", "nats a draft", title="Loss", variant="held out"),
    Metric("first_draft_accuracy", higher_is_better=True, title="First drafts that are right", held_out=False),
]
STAGE = training_stage(
    Config,
    __doc__,
    _METRICS,
    data=PromptData,
    task=DrafterBuilder,
    sample_titles={"answers": "The base's answer to a held-out prompt"},
    describe=_describe,
    model_kind=DrafterKind(),
)
