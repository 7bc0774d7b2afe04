"""This module prices an evaluation, and holds the result of its dry run. It needs no torch."""

import functools

from staticfire.config.results import Result
from staticfire.costs.answering import AnsweringPlan, AnsweringWork, answering_table
from staticfire.evaluation.kinds import EvaluationFlags
from staticfire.models.base import Base
from staticfire.models.decoding.flags import MOST_CUDA_SLOTS, USUAL_ANSWER
from staticfire.models.saved import cached_values, family_of

FEW_ROWS = {"eval_rows": 4, "eval_tokens": 256, "max_new_tokens": 8}
"""With these flags, a CPU is done with an evaluation in seconds."""

USUAL_PROMPT_TOKENS = 256
_CHOICES_OF_A_TASK = 4


def answering_work(model: Base, prompts: int, prompt_tokens: int, new_tokens: int) -> AnsweringWork:
    """Describes the work of so many prompts, each with so many tokens."""
    return AnsweringWork(
        parameters=family_of(model).parameters(model),
        cached_values=cached_values(model),
        prompts=prompts,
        prompt_tokens=prompts * prompt_tokens,
        new_tokens=prompts * new_tokens,
        slots=MOST_CUDA_SLOTS,
    )


def evaluation_work(config: EvaluationFlags, model: Base, rows: int | None = None) -> AnsweringWork:
    """Estimates the work from the flags' limits, and from the `rows` that the data has if those are known."""
    work = functools.partial(answering_work, model)
    answer = min(config.max_new_tokens or USUAL_ANSWER, USUAL_ANSWER)
    models = 2 if config.against or config.metric else 1
    if config.tasks:
        rows = min(filter(None, [rows, config.limit and config.limit * len(config.tasks.split(","))]), default=10_000)
        return work(models * rows, _CHOICES_OF_A_TASK * USUAL_PROMPT_TOKENS, answer)
    if config.metric:
        return work(models * min(filter(None, [rows, config.limit, config.eval_rows])), USUAL_PROMPT_TOKENS, answer)
    # A hybrid model is scored in both modes, and at several speeds of decoding.
    passes = models * (16 if model.hybrid else 1)
    return work(max(passes * config.eval_tokens // USUAL_PROMPT_TOKENS, 1), USUAL_PROMPT_TOKENS, 1)


class EvaluationDryRun(Result):
    stage: str = "evaluate"
    proved: str
    gpu: str
    plans: list[AnsweringPlan]
    prices_date: str
    usd: float = 0.0

    def lines(self) -> list[str]:
        return [
            self.proved,
            "",
            *answering_table(self.plans),
            f"Prices of {self.prices_date}, at assumed speeds and lengths, with start-up. A launch uses {self.gpu}.",
        ]
