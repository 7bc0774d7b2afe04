"""Train all weights of any causal language model, continued or from scratch."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from staticfire.cloud.workflows import training_stage
from staticfire.config.errors import InputError
from staticfire.config.flags import Text
from staticfire.config.results import CAUSAL_METRICS, LANGUAGE_SAMPLES, language_lines
from staticfire.config.storage import Json
from staticfire.data.chat.examples import Conversations
from staticfire.data.corpus.folder import Corpus
from staticfire.data.prepare import Needs
from staticfire.train.builders import CausalBuilder, TextData
from staticfire.train.config import CausalConfig
from staticfire.train.job import WantedBase

if TYPE_CHECKING:
    from staticfire.models.causal.task import CausalTask


class Config(CausalConfig):
    """Model and objective (part of the recipe)."""

    stage: ClassVar[str] = "train_lm"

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


class Data(TextData):
    config: Config

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(self.vocabulary(tokenizing), Conversations() if self.config.response_only else None)


class LmBuilder(CausalBuilder):
    config: Config
    bf16_on_cpu = True
    runs_on_xla = True

    def base_asked_for(self) -> WantedBase | None:
        return (
            WantedBase(self.config.architecture, pretrained=False)
            if self.config.architecture
            else super().base_asked_for()
        )

    def default_base(self) -> WantedBase | None:
        raise InputError(
            "train_lm needs a model. Give --base to continue one, or --architecture to start one from scratch, "
            "as in --architecture openai-community/gpt2."
        )

    def defaults(self) -> Json:
        return super().defaults() | {"begin_token": True}

    def build(self, corpus: Corpus) -> "CausalTask":
        task = super().build(corpus)
        task.begin_tokens = bool(self.config.begin_token) and not corpus.examples and task.vocabulary.adds_begin
        return task

    def default_epochs(self) -> float | None:
        return 1 if self.base.pretrained else None


STAGE = training_stage(
    Config, __doc__, CAUSAL_METRICS, data=Data, task=LmBuilder, sample_titles=LANGUAGE_SAMPLES, describe=language_lines
)
