"""GRPO on a user's prompts and reward functions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from staticfire.config.errors import RewardError
from staticfire.data.corpus.order import shuffled
from staticfire.engine.task import Share
from staticfire.features.rewards.objective import PolicyBatch
from staticfire.features.rewards.policy import Groups, PolicyTask, Questions
from staticfire.features.rewards.tracking import accuracy_metrics, mean_mark, metric_grader, shown_samples, some_rows
from staticfire.grading.corpus import stored_functions
from staticfire.grading.flags import MetricFlags, PolicyFlags
from staticfire.grading.grader import Grader, Marks
from staticfire.grading.rows import PromptRow, StoredRows
from staticfire.models.causal.batched import greedy_ids


class RewardTask(PolicyTask):
    if_rewards_are_equal = "the task is learnt, or too hard, or the reward is at fault: --dry-run shows its marks"

    def __init__(self, *arguments: Any, policy: PolicyFlags, marking: MetricFlags) -> None:
        """`arguments` are those of a `CausalTask`."""
        functions = stored_functions(corpus := arguments[1])
        self._names = [f"reward/{each.name}" for each in functions if functions[1:]]
        super().__init__(*arguments, policy, ["reward", "length", "truncated", *self._names])  # type: ignore[call-arg]
        self._train, self._val = (StoredRows(corpus, split, self._seq_len) for split in ("train", "val"))
        self._grader, self._metric = Grader(functions, marking.reward_timeout), metric_grader(marking)
        self.latest_samples = ""

    def roll_out(self, step: int, steps: int, share: Share, check: Callable[[], None]) -> list[PolicyBatch]:
        vars(self._grader.state).update(global_step=step, max_steps=steps, epoch=step * self._batch / len(self._train))
        with _advising():
            return super().roll_out(step, steps, share, check)

    def groups(self, questions: Questions, check: Callable[[], None]) -> Groups:
        rows = [self._train[shuffled(number, len(self._train), self._seed)] for number in questions.numbers]
        answers = self.draw([row.ids for row in rows], self._room(rows), self.noise(questions), check)
        marks = self._grader.mark(rows, answers, self.vocabulary, check)
        prompts = [row.ids for row in rows for _ in range(self.policy.generations)]
        return Groups(prompts, answers, marks.total_B, self._figures(answers, marks))

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        """With greedy answers."""
        asked, vocabulary = some_rows(self._val, most_tokens, self.policy.max_new_tokens), self.vocabulary
        prompts, at_once = [row.ids for row in asked], rows * self.policy.generations
        answers = greedy_ids(self.scorer, prompts, vocabulary.stop_ids, self._room(asked), at_once, check)
        with _advising():
            marks = self._grader.mark(asked, answers, vocabulary, check)
        self.latest_samples = shown_samples(asked, marks)
        means = marks.logged | {name: mean_mark(values) for name, values in self._figures(answers, marks).items()}
        metrics = {f"val_{name}": mean for name, mean in means.items() if mean is not None}
        return metrics | (
            accuracy_metrics(self._metric.mark(asked, answers, vocabulary, check)) if self._metric else {}
        )

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        return {"answers": self.latest_samples}

    def _room(self, rows: Sequence[PromptRow]) -> list[int]:
        return [min(self.policy.max_new_tokens, self._seq_len + 1 - len(row.ids)) for row in rows]

    def _figures(self, answers: Sequence[Sequence[int]], marks: Marks) -> dict[str, Any]:
        lengths_B = np.array(list(map(len, answers)))
        truncated_B = np.array([answer[-1] not in self.vocabulary.stop_ids for answer in answers])
        each = dict(zip(self._names, marks.each_BF.T, strict=False))
        return {"reward": marks.total_B, "length": lengths_B, "truncated": truncated_B} | each


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except RewardError as error:
        raise RewardError(
            f"{error}\nEvery finished step is saved. If the cause has passed, repeat the command. An edited file or "
            "row makes a new run, and --base with this run's name starts that from these weights."
        ) from error
