"""What the configs of the stages that mark answers have in common."""

from collections.abc import Sequence
from typing import ClassVar, Self

from training.costs.prices import parse_gpus
from training.data.corpus.folder import Corpus
from training.engine.flags import RunFlags
from training.jobs.config import TrainingConfig
from training.results import ACCURACY, Metric
from training.rewards.corpus import require_loading
from training.rewards.flags import MetricFlags, TrackingFlags, parse_functions
from training.rewards.rows import Prompts, StoredRows, require_reference


def require_one_device(flags: RunFlags) -> None:
    if flags.processes > 1 or parse_gpus(flags.gpu or "auto")[1] > 1:
        raise ValueError("GRPO runs on one device. Drop --processes, and ask for a single --gpu.")


class TrackingConfig(MetricFlags, TrainingConfig):
    run_flags: ClassVar[type[RunFlags]] = TrackingFlags

    def checked(self) -> Self:
        if self.metric:
            require_loading(parse_functions(self.metric))
        return self

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        if not self.metric:
            return super().own_metrics(corpus)
        if built_ins := Prompts.marked_by(parse_functions(self.metric)).built_ins:
            for row in StoredRows(corpus, "val"):
                require_reference(row.where, row.reference, built_ins)
        return [*super().own_metrics(corpus), ACCURACY]
