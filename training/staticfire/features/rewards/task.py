"""Runs GRPO on a user's prompts and reward functions. In a dry run, it tries those on the base's answers."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from staticfire.config.console import counted, hushed, say
from staticfire.config.errors import RewardError
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.order import shuffled
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.engine.task import Share
from staticfire.features.rewards.policy import Groups, PolicyBatch, PolicyTask, Questions, equal_groups
from staticfire.features.rewards.tracking import (
    accuracy_metrics,
    mean_mark,
    metric_grader,
    shown,
    shown_samples,
    some_rows,
)
from staticfire.grading.corpus import stored_functions
from staticfire.grading.flags import MetricFlags, PolicyFlags
from staticfire.grading.grader import Grader, Marks
from staticfire.grading.rows import PromptRow, StoredRows
from staticfire.models.base import Base, with_weights
from staticfire.models.causal.loading import load_model
from staticfire.models.causal.model import CausalModel
from staticfire.models.causal.scorer import Scorer
from staticfire.models.causal.task import vocabulary_in_training
from staticfire.models.saved import family_of, runs_on_this_cpu
from staticfire.train.job import Trial


class RewardTask(PolicyTask):
    if_rewards_are_equal = "the task is learnt, or too hard, or the reward is at fault: --dry-run shows its marks"

    def __init__(self, *arguments: Any, policy: PolicyFlags, marking: MetricFlags) -> None:
        """`arguments` are those of a `CausalTask`."""
        functions = stored_functions(corpus := arguments[1])
        self._names = [f"reward/{each.name}" for each in functions if functions[1:]]
        super().__init__(*arguments, policy, ["reward", "length", "truncated", *self._names])  # type: ignore[call-arg]
        self._train, self._val = (StoredRows(corpus, split, self._seq_len) for split in ("train", "val"))
        self._grader = Grader(functions, marking.reward_timeout)
        self._metric = metric_grader(marking)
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
        """Scores greedy answers to held-out prompts."""
        asked = some_rows(self._val, most_tokens, self.policy.max_new_tokens)
        vocabulary = self.vocabulary
        prompts = [row.ids for row in asked]
        at_once = rows * self.policy.generations
        answers = self.writer.complete(prompts, self._room(asked), at_once=at_once, check=check)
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
        each = dict(zip(self._names, marks.each_BF.T, strict=False))
        return {"reward": marks.total_B, "length": lengths_B, "truncated": marks.cut_B} | each


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except RewardError as error:
        raise RewardError(
            f"{error}\nEvery finished step is saved. If the cause has passed, repeat the command. An edited file or "
            "row makes a new run, and --base with this run's name starts that from these weights."
        ) from error


_MOST_GROUPS = 16
_LEAST_GROUPS = 2
_SECONDS = 45.0


def try_rewards(
    base: Base, corpus: Corpus, seq_len: int, policy: PolicyFlags, timeout: float, workspace: Workspace
) -> Trial:
    if not runs_on_this_cpu(base):
        parameters = family_of(base).parameters(base)
        return Trial(
            warnings=[
                f"The base has about {parameters / 1e9:.1f}B parameters, too many to answer on this machine, so the "
                "reward has marked only a random model's text. Before a long run, try --steps 5 on the GPU, and "
                "see that `equal_groups` is well under 1."
            ],
            unproven=["that the reward tells the base's answers apart"],
        )
    say("Drawing real answers from the base, and marking them.")
    stored = StoredRows(corpus, "train", seq_len)
    vocabulary = vocabulary_in_training(corpus, base)
    size = policy.generations
    with hushed():
        scorer = Scorer(load_model(with_weights(base).folder, workspace).eval(), seq_len)
    writer = CausalModel(scorer, vocabulary, True, seq_len, seq_len)
    rows: list[PromptRow] = []
    answers = list[list[int]]()
    deadline = time.monotonic() + _SECONDS
    for place in evenly_spaced(len(stored), _MOST_GROUPS):
        if len(rows) >= _LEAST_GROUPS and time.monotonic() > deadline:
            break
        rows.append(row := stored[place])
        most = min(policy.max_new_tokens, seq_len + 1 - len(row.ids))
        noise_BT = np.random.default_rng(place).random((size, most))
        answers += writer.complete([row.ids], most, noise_BT=noise_BT, temperature=policy.temperature)
    with closing(Grader(stored_functions(corpus), timeout)) as grader:
        marks = grader.mark(rows, answers, vocabulary)

    equal = equal_groups(marks.total_B, size)
    ranks_B = np.nan_to_num(marks.total_B, nan=-np.inf)
    ends = {"Best": int(ranks_B.argmax()), "Worst": int(np.where(np.isnan(marks.total_B), np.inf, ranks_B).argmin())}
    cut = float(marks.cut_B.mean())
    trial = Trial(
        note=f"The base gave {size} answers to each of {counted(len(rows), 'prompt')}. "
        f"In {int((~equal).sum())} of those groups the rewards differ, and only such a group teaches.",
        samples={
            f"{end} answer": shown(rows[at // size], marks.texts[at], marks.total_B[at]) for end, at in ends.items()
        },
        figures={"groups": len(rows), "equal_groups": float(equal.mean()), "truncated": cut},
    )
    warnings = []
    if equal.all():
        warnings.append(
            f"All rewards are equal within each of the {len(rows)} groups that were drawn, so this run may learn "
            f"nothing. {_why_equal(marks.total_B)}"
        )
    if cut > 0.5:
        warnings.append(f"{cut:.0%} of the answers were cut off by --max-new-tokens {policy.max_new_tokens}.")
    return dataclasses.replace(trial, warnings=warnings)


def _why_equal(rewards_B: "np.typing.NDArray[np.float64]") -> str:
    if np.isnan(rewards_B).all():
        return "The reward returned None for every answer."
    return (
        "Check the reward against the answers shown. If they are all wrong, give partial credit, use easier prompts, "
        "or begin with train_sft. If they are all right, use harder ones."
    )
