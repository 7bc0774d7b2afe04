"""Train all weights of any causal language model, continued or from scratch."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from staticfire.cloud.workflows import training_stage
from staticfire.config.errors import InputError
from staticfire.config.flags import Text
from staticfire.config.results import CAUSAL_METRICS, LANGUAGE_SAMPLES, language_lines
from staticfire.config.storage import Json
from staticfire.data.chat.examples import Conversations
from staticfire.data.prepare import Needs
from staticfire.train.causal_config import CausalConfig

if TYPE_CHECKING:
    from staticfire.data.corpus.folder import Corpus
    from staticfire.models.causal.task import CausalTask


class Config(CausalConfig):
    """Model and objective (part of the recipe)."""

    stage: ClassVar[str] = "train_lm"
    bf16_on_cpu: ClassVar[bool] = True
    runs_on_xla: ClassVar[bool] = True

    architecture: Text | None = None
    """Start from random weights of this model: a config.json, its folder, or OWNER/NAME[@REV] on the Hub."""
    response_only: bool = False
    """Read rows as prompts and responses, and train on the responses alone."""
    begin_token: bool | None = None
    """Start each row and each document of text with the begin token, if the tokenizer adds one. A new run does."""

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        if self.base and self.architecture:
            raise ValueError("--base continues a model, and --architecture starts one from scratch. Give only one.")
        return self

    def start_asked_for(self) -> tuple[str, bool] | None:
        return (self.architecture, False) if self.architecture else super().start_asked_for()

    def start_by_default(self) -> tuple[str, bool] | None:
        raise InputError(
            "train_lm needs a model. Give --base to continue one, or --architecture to start one from scratch, "
            "as in --architecture openai-community/gpt2."
        )

    def defaults(self) -> Json:
        return super().defaults() | {"begin_token": True}

    def build_task(self, corpus: "Corpus") -> "CausalTask":
        task = super().build_task(corpus)
        task.begin_tokens = bool(self.begin_token) and not corpus.examples and task.vocabulary.adds_begin
        return task

    def default_epochs(self) -> float | None:
        return 1 if self.found_start.pretrained else None

    def needs(self, tokenizing: bool = True) -> Needs:
        start = self.found_start
        examples = Conversations() if self.response_only else None
        return Needs(start.vocabulary if start.own_tokenizer and tokenizing else None, examples)


STAGE = training_stage(Config, __doc__, CAUSAL_METRICS, sample_titles=LANGUAGE_SAMPLES, describe=language_lines)
