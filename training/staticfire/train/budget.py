"""This module turns a budget into seconds, tokens and, with --size auto, a model size. See docs/budgets.md."""

import dataclasses
import math
from collections.abc import Callable

from staticfire.config.console import counted, say
from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.costs.pacing import seconds_for_steps
from staticfire.costs.plan import plan_for
from staticfire.costs.prices import Prices
from staticfire.data.preview import Preview
from staticfire.engine.schedule import Schedule
from staticfire.runs.folder import RunRecord
from staticfire.runs.results import known_speeds
from staticfire.train.config import RunConfig
from staticfire.train.job import TOKENS_PER_PARAMETER, TrainingJob
from staticfire.train.limits import limits_of
from staticfire.train.targets import SHARE_OF_HOURS_FOR_STEPS, most_steps

SURVEY_SECONDS = 2.0
"""The data is read for this long to estimate its size before it is prepared."""
# Muennighoff et al. (2023), "Scaling Data-Constrained Language Models": a repeated token is worth less each time.
_REPEATS_TO_LOSE_ITS_WORTH = 15.4
_LOSS_EXPONENT = 0.35  # from the same paper, for parameters and for tokens alike
_FEWEST_TOKENS_PER_PARAMETER = 2  # on a small text, doubling the model past this gained about 1% in held-out loss
_LOCAL_SHARE_OF_PEAK = 0.6
_WIDTH_AT_HALF_THAT = 96


@dataclasses.dataclass(frozen=True)
class Market:
    """A market is the hardware that a job would run on, described by its speed and whether it is billed."""

    tokens_per_second: Callable[[TrainingJob], float]
    """This estimates a job's speed, and returns zero if the job does not fit in memory."""
    rented: bool
    usd_spent: float = 0.0

    @classmethod
    def on_modal(cls, prices: Prices, workspace: Workspace, usd_spent: float = 0.0) -> "Market":
        speeds = known_speeds(workspace)

        def speed(job: TrainingJob) -> float:
            return plan_for(job.task.workload(), None, job.config, prices, speeds).speed

        return cls(speed, True, usd_spent)

    @classmethod
    def here(cls, config: RunConfig, workspace: Workspace, ledger: Ledger | None = None) -> "Market":
        """Describes the machine that will train a run which is prepared in this workspace."""
        spent = ledger.usd(rehearsed=not workspace.rented) if ledger else 0.0
        if workspace.rented:
            return cls.on_modal(Prices.load(config.prices), workspace, spent)
        from staticfire.engine.hardware import choose_hardware

        flops = choose_hardware(config.device, config.precision).product_flops() * _LOCAL_SHARE_OF_PEAK

        def speed(job: TrainingJob) -> float:
            work = job.task.workload()  # narrow matrix products are slow
            return flops * work.width / (work.width + _WIDTH_AT_HALF_THAT * (work.width > 1)) / work.flops_per_token

        return cls(speed, False, spent)

    def seconds(self, job: TrainingJob) -> float:
        """Returns the time for steps within --budget and --hours. The job has its recipe filled in."""
        seconds = (job.config.hours or math.inf) * 3600 * SHARE_OF_HOURS_FOR_STEPS
        if job.config.budget and job.config.gpu:
            return min(seconds, seconds_for_steps(limits_of(job, self.rented), self.usd_spent))
        return seconds

    def steps(self, job: TrainingJob, train_tokens: float, taken: int = 0) -> float:
        """Returns the target that the limits and the data allow. It is infinite if neither sets an end."""
        speed = self.tokens_per_second(job) / job.task.workload().tokens_per_step
        most = most_steps(job, train_tokens) if job.config.budget or job.config.has_target else math.inf
        return min(taken + (speed and speed * self.seconds(job)), most)


def has_choices(job: TrainingJob) -> bool:
    return bool(job.task.shapes() or (job.config.budget and not job.config.batch and not job.task.default_epochs()))


def fitted(asked: TrainingJob, data: Preview, market: Market) -> TrainingJob:
    """Returns a new job with the shape and the batch that its budget and its data call for."""
    if not has_choices(asked):
        return asked
    config = asked.config
    if not (config.budget or config.hours or config.tokens or config.epochs):
        raise InputError("--size auto suits the model to a --budget, --hours, --tokens or --epochs. Give one.")
    shapes = asked.task.shapes() or [{}]
    candidates = []
    for job in map(asked.with_chosen, shapes):
        filled = for_data(job, data)
        work = filled.task.workload()
        train_tokens = data.trained_tokens(work.seq_len) or math.inf
        tokens = market.steps(filled, train_tokens) * work.tokens_per_step
        if 0 < tokens < math.inf:
            batch = job.task.default_batch(tokens, round(work.row_tokens or work.seq_len))
            rank = _rank(work.parameters, worth(tokens, train_tokens), bool(config.budget or config.hours))
            candidates.append((rank, job.with_chosen({"batch": batch})))
    smallest = asked.with_chosen(shapes[0])  # pricing it will report why it cannot work
    return min(candidates, key=lambda each: each[0])[1] if candidates else smallest


def _rank(parameters: int, tokens: float, paid_for: bool) -> tuple[int, float]:
    """Returns a sort key for a model size; lower is better.

    Without a limit on money or time the largest model would always win, so tokens per parameter decide instead.
    """
    ratio = tokens / parameters
    if paid_for and ratio >= _FEWEST_TOKENS_PER_PARAMETER:
        return 0, parameters**-_LOSS_EXPONENT + (tokens / TOKENS_PER_PARAMETER) ** -_LOSS_EXPONENT
    return 1, abs(math.log(ratio / TOKENS_PER_PARAMETER))


def for_data(job: TrainingJob, data: Preview) -> TrainingJob:
    """Returns the job with every default decided, for data that was read before its vocabulary was chosen."""
    return job.task.for_data(
        dataclasses.replace(data, vocab_size=job.config.given().get("vocab_size", data.vocab_size))
    )


def fitted_to_its_data(asked: TrainingJob, workspace: Workspace) -> TrainingJob:
    if not has_choices(asked):
        return asked
    job = fitted(asked, asked.data.preview(workspace, SURVEY_SECONDS), Market.here(asked.config, workspace))
    if asked.task.shapes():
        shape = job.config.given()
        say(f"--size auto chooses width {shape['d_model']} and {counted(shape['n_layers'], 'layer')}.")
    return job


def worth(tokens: float, train_tokens: float) -> float:
    """Returns how many unique tokens teach as much as `tokens`, which may repeat the training data."""
    if tokens <= train_tokens:
        return tokens
    repeats = (tokens / train_tokens - 1) / _REPEATS_TO_LOSE_ITS_WORTH
    return train_tokens * (1 - _REPEATS_TO_LOSE_ITS_WORTH * math.expm1(-repeats))


def budgeted(record: RunRecord, job: TrainingJob, step: int, market: Market, may_raise: bool = False) -> RunRecord:
    """Returns the record with a step target for a new or raised budget. The loop corrects it while training."""
    config = job.config
    assert config.budget
    if step and not may_raise and config.budget <= (record.budget or 0):
        return record
    most = most_steps(job, record.train_tokens)
    steps = max(int(market.steps(job, record.train_tokens, step)), 1)
    schedule = record.schedule
    changes = {"budget": max(config.budget, record.budget or 0), "timing": None}
    if not (step and schedule):
        schedule = Schedule.plan(config, steps)
    elif steps > schedule.steps:
        say(f"Raising the target from {schedule.steps:,} to {steps:,} steps.")
        schedule = schedule.extended(step, steps)
        changes = changes | {"finishing": False}
    if steps == most and not config.has_target:
        passes = counted(job.task.most_passes(), "pass")
        say(f"The budget buys more than {passes} over the data, so the run ends there. --epochs sets another ceiling.")
    return record.model_copy(update=changes | {"schedule": schedule})
