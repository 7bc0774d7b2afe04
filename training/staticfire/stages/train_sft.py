"""Fine-tune a model on prompts and responses, with LoRA or with all weights."""

from typing import TYPE_CHECKING, ClassVar, cast

from staticfire.cloud.workflows import training_stage
from staticfire.config.results import CAUSAL_METRICS, LANGUAGE_SAMPLES, language_lines
from staticfire.data.chat.examples import Conversations
from staticfire.data.prepare import Needs
from staticfire.features.rewards.config import TrackingConfig
from staticfire.train.causal_config import AdapterConfig

if TYPE_CHECKING:
    from staticfire.data.corpus.folder import Corpus
    from staticfire.features.rewards.tracking import TrackingTask
    from staticfire.models.causal.task import CausalTask


class Config(AdapterConfig, TrackingConfig):
    stage: ClassVar[str] = "train_sft"
    bf16_on_cpu: ClassVar[bool] = True

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(super().needs(tokenizing).vocabulary, Conversations())

    def task_type(self) -> "type[CausalTask]":
        from staticfire.features.rewards.tracking import TrackingTask

        return TrackingTask if self.metric else super().task_type()

    def build_task(self, corpus: "Corpus") -> "CausalTask":
        task = super().build_task(corpus)
        if self.metric:
            cast("TrackingTask", task).track(self)
        return task


STAGE = training_stage(Config, __doc__, CAUSAL_METRICS, sample_titles=LANGUAGE_SAMPLES, describe=language_lines)
