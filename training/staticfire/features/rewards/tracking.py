"""Answers held-out prompts during training, and scores the answers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from staticfire.data.corpus.rows import evenly_spaced
from staticfire.grading.flags import MetricFlags, parse_functions
from staticfire.grading.grader import Grader, Marks
from staticfire.grading.rows import PromptRow, StoredRows
from staticfire.models.causal.task import CausalTask

MOST_ROWS = 500
_SHOWN_ROWS = 3
_SHOWN_CHARACTERS = 1200
_LEAST_ANSWER_TOKENS = 32


def some_rows(stored: StoredRows, most_tokens: float, more_tokens: int = 0) -> list[PromptRow]:
    """Returns evenly spaced rows that have about `most_tokens` in all, if each grows by `more_tokens`."""
    count = min(max(int(most_tokens / (stored.mean_tokens + more_tokens)), 1), MOST_ROWS)
    return [stored[at] for at in evenly_spaced(len(stored), count)]


def mean_mark(marks_B: Any) -> float | None:
    """Returns the mean score of the answers that have one, or None if none has."""
    return None if np.isnan(marks_B).all() else float(np.nanmean(marks_B))


def shown(row: PromptRow, text: str, mark: float) -> str:
    question, text = (
        each if len(each) <= _SHOWN_CHARACTERS else f"{each[:400]} [...] {each[400 - _SHOWN_CHARACTERS :]}"
        for each in (row.question.strip(), text.strip())
    )
    return f"> {question}\n[{'no mark' if np.isnan(mark) else f'{mark:.3g}'}] {text}"


def shown_samples(rows: Sequence[PromptRow], marks: Marks) -> str:
    places = evenly_spaced(len(rows), _SHOWN_ROWS)
    return "\n\n".join(shown(rows[at], marks.texts[at], marks.total_B[at]) for at in places)


def metric_grader(flags: MetricFlags) -> Grader | None:
    return Grader(parse_functions(flags.metric), flags.reward_timeout) if flags.metric else None


def accuracy_metrics(marks: Marks) -> dict[str, float]:
    accuracy = mean_mark(marks.total_B)
    return {
        f"val_{name}": value for name, value in (marks.logged | {"accuracy": accuracy}).items() if value is not None
    }


class TrackingTask(CausalTask):
    """This fine-tuning task also measures `--metric` at each evaluation."""

    def track(self, marking: MetricFlags) -> None:
        grader = metric_grader(marking)
        self._held_out = StoredRows(self.corpus, "val", self.context - 1)
        assert grader
        self._grader = grader
        self.latest_samples = ""

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        asked = some_rows(self._held_out, most_tokens)
        most = max(2 * max(len(self.vocabulary.encode("".join(row.references))) for row in asked), _LEAST_ANSWER_TOKENS)
        prompts = [row.ids for row in asked]
        room = [min(most, self.context - len(prompt)) for prompt in prompts]
        answers = self.writer.complete(prompts, room, at_once=8 * rows, check=check)
        marks = self._grader.mark(asked, answers, self.vocabulary, check)
        self.latest_samples = shown_samples(asked, marks)
        return (
            super().evaluate(rows, most_tokens, check)
            | accuracy_metrics(marks)
            | {"val_truncated": float(marks.cut_B.mean())}
        )
