"""What the configs of the stages that generate or mark answers have in common."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

from staticfire.config.console import say
from staticfire.config.results import ACCURACY, Metric
from staticfire.config.workspace import Workspace
from staticfire.costs.prices import parse_gpus
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.corpus.folder import Corpus
from staticfire.data.preview import Preview
from staticfire.engine.flags import RunFlags
from staticfire.grading.corpus import require_loading
from staticfire.grading.flags import MetricFlags, TrackingFlags, parse_functions
from staticfire.grading.rows import Prompts, StoredRows, require_reference
from staticfire.runs.folder import RunRecord
from staticfire.train.text_config import TrainingConfig


def require_one_device(flags: RunFlags, what: str = "GRPO") -> None:
    if flags.processes > 1 or parse_gpus(flags.gpu or "auto")[1] > 1:
        raise ValueError(f"{what} runs on one device. Drop --processes, and ask for a single --gpu.")


class AnsweringConfig(TrainingConfig):
    """For a stage whose rows are prompts. A row counts as its prompt and the longest answer."""

    @abstractmethod
    def longest_answer(self) -> int: ...

    def data_identity(self, corpus: Corpus) -> str:
        return corpus.fingerprint

    def preview_data(
        self, asked: Self, record: RunRecord | None, workspace: Workspace, seconds: float, sample_in: Path | None
    ) -> Preview:
        return self._with_answers(super().preview_data(asked, record, workspace, seconds, sample_in))

    def preview_of(self, corpus: Corpus) -> Preview:
        data = self._with_answers(Preview.of(corpus))
        if warning := data.sizes and data.sizes.warning(self.for_data(data).workload().seq_len):
            say(f"warning: {warning}")  # not in a rehearsal, whose estimate has it
        return data

    def _with_answers(self, data: Preview) -> Preview:
        assert data.sizes
        sizes = ExampleSizes(data.sizes.prompts + self.longest_answer(), data.sizes.prompts)
        return dataclasses.replace(data, sizes=sizes, train_tokens=int((sizes.lengths + 1).sum()))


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
