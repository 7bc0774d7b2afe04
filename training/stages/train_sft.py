"""Fine-tune a model on prompts and responses, with LoRA or with all weights."""

from typing import ClassVar

from training.data.chat.conversations import Conversations
from training.data.prepare import Needs
from training.jobs.causal_config import AdapterConfig
from training.jobs.workflows import training_stage
from training.results import CAUSAL_METRICS, LANGUAGE_SAMPLES, language_lines


class Config(AdapterConfig):
    stage: ClassVar[str] = "train_sft"

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(super().needs(tokenizing).vocabulary, Conversations())


STAGE = training_stage(Config, __doc__, CAUSAL_METRICS, sample_titles=LANGUAGE_SAMPLES, describe=language_lines)
