"""Tune a model to prefer chosen answers to rejected ones, by direct preference optimisation."""

import dataclasses
from typing import TYPE_CHECKING, ClassVar

from staticfire.cloud.workflows import training_stage
from staticfire.config.console import say
from staticfire.config.flags import Positive
from staticfire.config.results import LANGUAGE_SAMPLES
from staticfire.data.corpus.folder import Corpus
from staticfire.data.prepare import Needs
from staticfire.data.preview import Preview
from staticfire.engine.flags import RunFlags
from staticfire.engine.workload import Layout, Memory, Workload
from staticfire.features.preferences.results import PREFERENCE_METRICS, PreferenceKind, preference_lines
from staticfire.features.preferences.rows import Pairs
from staticfire.train.builders import AdapterBuilder, TextData
from staticfire.train.config import AdapterConfig

if TYPE_CHECKING:
    from staticfire.features.preferences.task import PreferenceTask


class PairWorkload(Workload):
    """In DPO a row is a pair of answers. Each side may take `seq_len` tokens, so memory is planned for twice that."""

    @classmethod
    def of(cls, tuning: Workload) -> "PairWorkload":
        """Derives the workload from SFT's on the same tokens. Every step counts a reference pass, like the first."""
        lora = bool(tuning.frozen_parameters)
        head = tuning.vocab_size * tuning.width
        # A trained head has its logits computed again in the backward pass.
        besides = 2 * (tuning.hidden_parameters + head) + (0 if lora else 2 * head)
        changed = dataclasses.replace(
            tuning,
            flops_per_token=tuning.flops_per_token + besides,
            serial_passes=2,
            other_weight_bytes=0 if lora else 4 * tuning.parameters,
        )
        return cls(**vars(changed))

    def memory(self, layout: Layout, device_type: str, item_bytes: int) -> Memory:
        return self._whole_pairs().memory(layout, device_type, item_bytes)

    def layout(
        self, memory_bytes: float, device_type: str, item_bytes: int, flags: RunFlags, processes: int = 1
    ) -> Layout | None:
        return self._whole_pairs().layout(memory_bytes, device_type, item_bytes, flags, processes)

    def _whole_pairs(self) -> Workload:
        return dataclasses.replace(Workload(**vars(self)), seq_len=2 * self.seq_len)


_SHARE_OF_SUPERVISED_LR = 0.8
"""Much less learns little in one pass, and more spoils the answers. docs/performance.md has the figures."""


class Config(AdapterConfig):
    """Preferences (part of the recipe)."""

    stage: ClassVar[str] = "train_dpo"

    beta: Positive = 0.1
    """Scales the log-likelihood ratios in the loss. A higher value keeps the model closer to its reference."""


class PairData(TextData):
    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(self.vocabulary(tokenizing), Pairs())

    def preview_of(self, corpus: Corpus) -> Preview:
        data = super().preview_of(corpus)
        seq_len = self.row_length(data)
        if warning := corpus.example_sizes("val").warning(seq_len, which="held-out "):
            say(f"warning: {warning}")
        return data


class DpoBuilder(AdapterBuilder):
    config: Config
    bf16_on_cpu = True
    needs_chat_template = True
    has_usual_loss = False

    def default_epochs(self) -> float | None:
        return 1

    def default_lr(self) -> float:
        return float(f"{_SHARE_OF_SUPERVISED_LR * super().default_lr():.2g}")

    def workload(self) -> Workload:
        return PairWorkload.of(super().workload())

    def build(self, corpus: Corpus) -> "PreferenceTask":
        from staticfire.features.preferences.task import PreferenceTask

        return PreferenceTask(*self.task_arguments(corpus), beta=self.config.beta)


STAGE = training_stage(
    Config,
    __doc__,
    PREFERENCE_METRICS,
    data=PairData,
    task=DpoBuilder,
    sample_titles=LANGUAGE_SAMPLES,
    describe=preference_lines,
    model_kind=PreferenceKind(),
)
