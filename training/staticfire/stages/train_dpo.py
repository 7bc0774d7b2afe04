"""Tune a model to prefer chosen answers to rejected ones, by direct preference optimisation."""

from typing import TYPE_CHECKING, ClassVar

from staticfire.cloud.workflows import training_stage
from staticfire.config.console import say
from staticfire.config.flags import Positive
from staticfire.config.results import LANGUAGE_SAMPLES
from staticfire.data.chat.sizes import PairSizes
from staticfire.data.corpus.folder import Corpus
from staticfire.data.prepare import Needs
from staticfire.data.preview import Preview
from staticfire.engine.workload import Workload
from staticfire.features.preferences.results import PREFERENCE_METRICS, PreferenceKind, preference_lines
from staticfire.features.preferences.rows import Pairs
from staticfire.features.preferences.workload import PairWorkload
from staticfire.train.causal_config import AdapterConfig

if TYPE_CHECKING:
    from staticfire.features.preferences.task import PreferenceTask

_SHARE_OF_SUPERVISED_LR = 0.1


class Config(AdapterConfig):
    """Preferences (part of the recipe)."""

    stage: ClassVar[str] = "train_dpo"
    bf16_on_cpu: ClassVar[bool] = True
    has_usual_loss: ClassVar[bool] = False

    beta: Positive = 0.1
    """Scales the log-likelihood ratios in the loss. A higher value keeps the model closer to its reference."""

    def default_epochs(self) -> float | None:
        return 1

    def default_lr(self, workload: Workload) -> float:
        return float(f"{_SHARE_OF_SUPERVISED_LR * super().default_lr(workload):.2g}")

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(super().needs(tokenizing).vocabulary, Pairs())

    def preview_of(self, corpus: Corpus) -> Preview:
        data = super().preview_of(corpus)
        seq_len = self.for_data(data).workload().seq_len
        if warning := PairSizes(**vars(corpus.sizes("val"))).warning(seq_len, which="held-out "):
            say(f"warning: {warning}")
        return data

    def workload(self) -> Workload:
        return PairWorkload.of(super().workload())

    def build_task(self, corpus: Corpus) -> "PreferenceTask":
        from staticfire.features.preferences.task import PreferenceTask

        return PreferenceTask(*self.task_arguments(corpus), beta=self.beta)


STAGE = training_stage(
    Config,
    __doc__,
    PREFERENCE_METRICS,
    sample_titles=LANGUAGE_SAMPLES,
    describe=preference_lines,
    model_kind=PreferenceKind(),
)
