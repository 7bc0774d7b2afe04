"""Fine-tune a model on prompts and responses, with LoRA or with all weights."""

from typing import TYPE_CHECKING, ClassVar, cast

from staticfire.cloud.workflows import training_stage
from staticfire.config.results import CAUSAL_METRICS, LANGUAGE_SAMPLES, language_lines
from staticfire.data.corpus.folder import Corpus
from staticfire.features.rewards.config import TrackingBuilder, TrackingConfig
from staticfire.train.builders import AdapterBuilder, ConversationData
from staticfire.train.config import AdapterConfig

if TYPE_CHECKING:
    from staticfire.features.rewards.tracking import TrackingTask
    from staticfire.models.causal.task import CausalTask


class Config(AdapterConfig, TrackingConfig):
    stage: ClassVar[str] = "train_sft"


class SftBuilder(AdapterBuilder, TrackingBuilder):
    config: Config
    bf16_on_cpu = True
    needs_chat_template = True

    def task_type(self) -> "type[CausalTask]":
        from staticfire.features.rewards.tracking import TrackingTask

        return TrackingTask if self.config.metric else super().task_type()

    def build(self, corpus: Corpus) -> "CausalTask":
        task = super().build(corpus)
        if self.config.metric:
            cast("TrackingTask", task).track(self.config)
        return task


STAGE = training_stage(
    Config,
    __doc__,
    CAUSAL_METRICS,
    data=ConversationData,
    task=SftBuilder,
    sample_titles=LANGUAGE_SAMPLES,
    describe=language_lines,
)
