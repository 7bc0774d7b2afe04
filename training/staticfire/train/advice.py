"""What a run that has ended early, or past its best, tells its user to do next."""

import math
import statistics

from staticfire.config.console import counted
from staticfire.config.results import Result
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import Limits
from staticfire.costs.pacing import BESIDES_STEPS
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.train.limits import LEAST_CPU_USD
from staticfire.train.targets import finishing_steps

_CLEARLY_WORSE = 0.03
_OPENING_AND_CLOSING_SECONDS = 20  # loading the model, and its last evaluation


def with_advice(outcome: Result, run: RunFolder, record: RunRecord, ledger: Ledger, limits: Limits) -> Result:
    if outcome.reason == "diverged":
        return _where_to_return(outcome, run, record)
    if outcome.reason == "max_usd":
        return _price_of_finishing(outcome, run, record, ledger, limits)
    return _better_checkpoint(outcome, run, record) if outcome.status == "finished" else outcome


def _where_to_return(outcome: Result, run: RunFolder, record: RunRecord) -> Result:
    best, metric = run.best_checkpoint(record.main_metric), record.main_metric
    if not (step := best["step"] if best else run.checkpoints.newest_step()):
        return outcome.but(
            error=f"{outcome.error} It has no checkpoint to return to. Start a new run with a lower --lr."
        )
    which = f"best checkpoint, with {metric.name} {best[metric.name]:.4g}," if best and metric else "last checkpoint"
    command = f"--run {run.name} --rollback {step} --lr {record.config['lr'] / 3:.2g}"
    return outcome.but(
        error=f"{outcome.error} Its {which} is step {step}. Go on from it with {command}", best_step=step
    )


def _price_of_finishing(outcome: Result, run: RunFolder, record: RunRecord, ledger: Ledger, limits: Limits) -> Result:
    if not (step := run.checkpoints.newest_step()):
        return outcome
    rates = [row["tokens_per_second"] for row in run.metrics()[-20:] if row.get("tokens_per_second")]
    seconds = record.tokens_per_step / statistics.median(rates) if rates else ledger.seconds() / step
    steps, overhead = finishing_steps(record, step) - step, limits.rented * LEAST_CPU_USD
    usd = limits.usd_per_second * (steps * seconds * BESIDES_STEPS + _OPENING_AND_CLOSING_SECONDS)
    needed = ledger.usd(rehearsed=limits.rehearsed) + 1.2 * usd + limits.smallest_useful_usd() + overhead
    usd += limits.usd_per_second * limits.startup_seconds + overhead
    command = f"--run {run.name} --finish --gpu {limits.gpu} --max-usd {math.ceil(needed * 1000) / 1000:g}"
    message = (
        f"{outcome.message} Its checkpoint can be used as it is. To end it with a decay of {counted(steps, 'step')}, "
        f"for about {usd:.2g} USD, give {command}"
    )
    return outcome.but(message=message, finish_usd=round(usd, 6))


def _better_checkpoint(outcome: Result, run: RunFolder, record: RunRecord) -> Result:
    if not (metric := record.main_metric) or metric.is_proxy or not (best := run.best_checkpoint(metric)):
        return outcome
    # The last evaluation scores more rows than those on the way, so the one before it must agree.
    latest = [row for row in run.metrics() if metric.name in row][-2:]
    lowest = metric.loss(best[metric.name])
    if min(metric.loss(row[metric.name]) for row in latest) <= lowest + _CLEARLY_WORSE * abs(lowest):
        return outcome
    message = (
        f"It was better at step {best['step']:,}, where {metric.name} was {best[metric.name]:.4g}. "
        f"--checkpoint {best['step']} uses that."
    )
    return outcome.but(message=message, best_step=best["step"])
