"""Fine-tune a model on prompts and responses, with LoRA or with all weights."""

from typing import TYPE_CHECKING, ClassVar, cast

from training.data.chat.conversations import Conversations
from training.data.prepare import Needs
from training.jobs.causal_config import AdapterConfig
from training.jobs.workflows import training_stage
from training.results import CAUSAL_METRICS, LANGUAGE_SAMPLES, language_lines
from training.rewards.config import TrackingConfig

if TYPE_CHECKING:
    from training.data.corpus.folder import Corpus
    from training.models.causal.task import CausalTask
    from training.rewards.tracking import TrackingTask


class Config(AdapterConfig, TrackingConfig):
    stage: ClassVar[str] = "train_sft"
    bf16_on_cpu: ClassVar[bool] = True

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(super().needs(tokenizing).vocabulary, Conversations())

    def task_type(self) -> "type[CausalTask]":
        from training.rewards.tracking import TrackingTask

        return TrackingTask if self.metric else super().task_type()

    def build_task(self, corpus: "Corpus") -> "CausalTask":
        task = super().build_task(corpus)
        if self.metric:
            cast("TrackingTask", task).track(self)
        return task


STAGE = training_stage(Config, __doc__, CAUSAL_METRICS, sample_titles=LANGUAGE_SAMPLES, describe=language_lines)
