"""The stages that generate or score answers share these flags and builders."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from staticfire.config.console import say
from staticfire.config.results import ACCURACY, Metric
from staticfire.config.workspace import Workspace
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.corpus.folder import Corpus
from staticfire.data.preview import Preview
from staticfire.engine.flags import RunFlags
from staticfire.grading.corpus import require_loading
from staticfire.grading.flags import MetricFlags, TrackingFlags, parse_functions
from staticfire.grading.rows import Prompts, StoredRows, require_reference
from staticfire.train.builders import TextData, TextTaskBuilder
from staticfire.train.config import TrainingConfig
from staticfire.train.job import TrainingJob


class AnsweredPrompts(TextData):
    """Reads rows that are prompts. A row counts as its prompt and the longest answer."""

    @abstractmethod
    def longest_answer(self, data: Preview) -> int: ...

    def identity(self, corpus: Corpus) -> str:
        return corpus.fingerprint

    def preview(self, workspace: Workspace, seconds: float, sample_in: Path | None = None) -> Preview:
        return self._with_answers(super().preview(workspace, seconds, sample_in))

    def preview_of(self, corpus: Corpus) -> Preview:
        data = self._with_answers(Preview.of(corpus))
        if warning := data.sizes and data.sizes.warning(self.row_length(data)):
            say(f"warning: {warning}")  # `say` is silent in a rehearsal, whose estimate has this warning
        return data

    def _with_answers(self, data: Preview) -> Preview:
        assert data.sizes
        sizes = ExampleSizes(data.sizes.prompts + self.longest_answer(data), data.sizes.prompts)
        return dataclasses.replace(data, sizes=sizes, train_tokens=int((sizes.lengths + 1).sum()))


class TrackingConfig(MetricFlags, TrainingConfig):
    run_flags: ClassVar[type[RunFlags]] = TrackingFlags


class TrackingBuilder(TextTaskBuilder):
    """Checks the --metric of a stage that tracks accuracy while it trains."""

    config: TrackingConfig

    def checked(self) -> TrainingJob:
        if self.config.metric:
            require_loading(parse_functions(self.config.metric))
        return self.job

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        if not self.config.metric:
            return super().own_metrics(corpus)
        if built_ins := Prompts.marked_by(parse_functions(self.config.metric)).built_ins:
            for row in StoredRows(corpus, "val"):
                require_reference(row.where, row.reference, built_ins)
        return [*super().own_metrics(corpus), ACCURACY]

    def main_metric(self, declared: Sequence[Metric]) -> Metric | None:
        # A classifier's held-out loss often rises while its accuracy still does.
        return ACCURACY if self.config.metric else super().main_metric(declared)
