"""This module turns --steps, --tokens, --epochs, --hours or --finish into a learning-rate schedule."""

import math

from staticfire.config.console import counted, say
from staticfire.config.errors import InputError
from staticfire.engine.flags import TARGETS
from staticfire.engine.schedule import Schedule
from staticfire.runs.folder import RunRecord, Timing
from staticfire.train.config import RunConfig
from staticfire.train.job import MOST_DEFAULT_PASSES, TOKENS_PER_PARAMETER, TrainingJob

SHARE_OF_HOURS_FOR_STEPS = 0.9  # the rest is for evaluations, checkpoints and a slower machine
_DECAY_SHARE = 0.1


def target_steps(job: TrainingJob, train_tokens: float) -> int | None:
    """Returns the target in steps, or None to leave it to a timing probe."""
    workload = job.task.workload()
    if (tokens := job.task.target_tokens(workload.parameters, train_tokens)) is None:
        return job.config.steps
    if not (job.config.tokens or job.config.epochs):
        passes = job.task.default_epochs() or MOST_DEFAULT_PASSES
        by_size = tokens == TOKENS_PER_PARAMETER * workload.parameters
        why = f"{TOKENS_PER_PARAMETER} tokens a parameter" if by_size else f"{counted(passes, 'pass')} over the data"
        say(f"No target was given, so it is {why}.")
    return math.ceil(round(tokens / (workload.batch * (workload.row_tokens or workload.seq_len)), 6))


def most_steps(job: TrainingJob, train_tokens: float) -> float:
    """Returns the most steps that a budget may buy: the run's target, if it has one, or else a number of passes."""
    if job.config.has_target:
        return math.inf if job.config.epochs and math.isinf(train_tokens) else target_steps(job, train_tokens) or 0
    steps = job.task.most_passes() * train_tokens / job.task.workload().tokens_per_step
    return steps if math.isinf(steps) else math.ceil(steps)


def finishing_steps(record: RunRecord, step: int) -> int:
    """Returns the target that --finish gives a run at `step`."""
    assert record.schedule
    return (
        record.schedule.steps if record.finishing else min(step + math.ceil(_DECAY_SHARE * step), record.schedule.steps)
    )


def first_schedule(job: TrainingJob, train_tokens: float) -> Schedule | None:
    return Schedule.plan(job.config, steps) if (steps := target_steps(job, train_tokens)) else None


def timed_steps(timing: Timing, seconds_used: float) -> int:
    seconds = (timing.hours * 3600 - seconds_used) * SHARE_OF_HOURS_FOR_STEPS
    return max(int(seconds / timing.seconds_per_step), 1)


def retargeted(record: RunRecord, asked: RunConfig, step: int, seconds_used: float) -> RunRecord:
    """Returns the record of a run at `step`, with the target that is `asked` for now."""
    job = TrainingJob.resuming(asked, record)
    if asked.finish:
        return _finishing(record, step)
    schedule = record.schedule
    timing = record.timing
    recipe = record.config
    target = {name: getattr(asked, name) for name in TARGETS}
    steps = None
    if asked.budget:  # a target is only its ceiling
        return record.model_copy(update={"config": recipe | target}) if any(target.values()) else record
    if any(target.values()):
        timing = None
        recipe = recipe | target
        steps = target_steps(job.with_recipe(recipe), record.train_tokens)
    elif schedule and timing and asked.hours and asked.hours > timing.hours:
        timing = Timing(hours=asked.hours, seconds_per_step=timing.seconds_per_step)
        steps = max(step + timed_steps(timing, seconds_used), schedule.steps)

    if schedule is None:
        schedule = Schedule.plan(job.config, steps) if steps else first_schedule(job, record.train_tokens)
    elif steps and steps < schedule.steps:
        raise InputError(
            f"The run's target is {counted(schedule.steps, 'step')}, and this command's is {steps:,}. A target "
            "can only be raised: leave it out to resume, end the run early with --finish, name another --run, or set "
            "the run aside with --fresh."
        )
    elif steps and steps > schedule.steps:
        say(f"Raising the target from {schedule.steps:,} to {steps:,} steps.")
        schedule = schedule.extended(step, steps) if step else Schedule.plan(job.config, steps)
    finishing = record.finishing and schedule == record.schedule
    return record.model_copy(update={"schedule": schedule, "timing": timing, "config": recipe, "finishing": finishing})


def _finishing(record: RunRecord, step: int) -> RunRecord:
    if not (step and record.schedule):
        raise InputError("The run has no checkpoint yet, so there is nothing to finish. Drop --finish.")
    if (steps := finishing_steps(record, step)) == record.schedule.steps:
        return record.model_copy(update={"finishing": True})
    say(f"Finishing at step {steps:,}, after a decay of {counted(steps - step, 'step')}.")
    return record.model_copy(update={"schedule": record.schedule.corrected(step, steps), "finishing": True})
