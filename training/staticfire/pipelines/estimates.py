"""This module turns each kind of stage's quote into what a pipeline sets aside for it."""

import math

from staticfire.cloud.launch import DEFAULT_INFERENCE_GPU
from staticfire.config.console import hushed
from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.costs.answering import AnsweringWork, answering_plans
from staticfire.costs.host import cpu_host
from staticfire.costs.meter import STARTUP_SECONDS, Limits
from staticfire.costs.pacing import BESIDES_STEPS, MOST_RESERVED_SHARE
from staticfire.costs.prices import Prices
from staticfire.data.preview import Preview
from staticfire.pipelines.budgeting import Estimate
from staticfire.train.budget import Market, fitted, for_data
from staticfire.train.job import TrainingJob
from staticfire.train.limits import LEAST_CPU_SECONDS, limits_of
from staticfire.train.quote import quote_job, resolve

_LOADING_SECONDS = 30
_RESTART_SECONDS = STARTUP_SECONDS + _LOADING_SECONDS
_LEAST_TRAINING_SECONDS = 30
_SLOWER_HERE = 1.5  # this machine's speed is estimated from one matrix product
_EXPORTED_PARAMETERS_PER_SECOND = 5e6


def is_flexible(job: TrainingJob) -> bool:
    """Returns whether a budget decides how much the job trains: --size auto, or pre-training without a target."""
    return bool(job.task.shapes()) or not (job.config.has_target or job.config.hours or job.task.default_epochs())


def training_estimate(
    asked: TrainingJob, data: Preview, budget: float | None, workspace: Workspace, rented: bool
) -> tuple[Estimate, TrainingJob]:
    """Returns the estimate, and the job as it would train. A flexible job is sized as if it got the whole `budget`."""
    own_budget = asked.config.budget
    flexible = bool(budget) and is_flexible(asked)
    bought = min(filter(None, [budget, asked.config.cap]), default=None) if flexible else None
    asked = asked.with_flags(gpu=asked.config.gpu or "auto", budget=bought, max_usd=None)
    if data.train_tokens is None:
        asked = asked.with_flags(epochs=None)
    with hushed():
        if not flexible:
            asked = fitted(asked, data, Market.on_modal(Prices.load(asked.config.prices), workspace))
        quote = quote_job(asked, resolve(asked, data, None), data, None, workspace)
        quote.job = quote.job.with_flags(budget=None, max_usd=None)  # the pipeline says what it needs
        plan = quote.chosen()
        market = Market.on_modal(quote.prices, workspace) if rented else Market.here(asked.config, workspace)
        job = for_data(fitted(asked.with_flags(gpu=plan.gpu), data, market), data)
    assert plan.hours and plan.usd
    limits = limits_of(job, rented)
    rate = limits.usd_per_second
    preparing = quote.preparation.usd if rented else 0
    estimate = metered_estimate(limits, preparing).model_copy(update={"flexible": flexible})
    if data.train_tokens is None and not (flexible or job.config.steps or job.config.tokens or job.config.hours):
        return with_own_cap(estimate, own_budget), job
    seconds = plan.hours[1] * 3600 - STARTUP_SECONDS
    if flexible:
        seconds = _LEAST_TRAINING_SECONDS if rented else 0
    elif not rented and quote.steps:
        tokens = quote.steps * job.task.workload().tokens_per_step
        seconds = _SLOWER_HERE * BESIDES_STEPS * tokens / market.tokens_per_second(job)
    need = _need(estimate, limits, seconds)
    priced = {"hours": plan.hours, "usd": (plan.usd[0] + preparing, plan.usd[1] + preparing), "need": need}
    priced["margin"] = _RESTART_SECONDS * rate if rented else need - estimate.least
    return with_own_cap(estimate.model_copy(update=priced), own_budget if flexible else None), job


def metered_estimate(limits: Limits, preparing: float) -> Estimate:
    """Returns the estimate for a run under these limits, of whose work nothing is known."""
    spare = limits.startup_seconds * limits.usd_per_second
    least = limits.smallest_useful_usd() - spare + preparing
    estimate = Estimate(gpu=limits.gpu, usd_per_second=limits.usd_per_second, least=least, spare=spare)
    return estimate.model_copy(update={"need": _need(estimate, limits, 0)})


def _need(estimate: Estimate, limits: Limits, seconds: float) -> float:
    """Returns the money with which a run's own budget, less its reserve, pays for so many seconds of training."""
    loading = _LOADING_SECONDS if limits.rented else 0
    cap = (estimate.least + estimate.spare + (loading + seconds) * limits.usd_per_second) / (1 - MOST_RESERVED_SHARE)
    return cap - estimate.spare


def script_estimate(limits: Limits, prices: Prices) -> Estimate:
    """Nothing tells how long a script or a sweep takes, unless it has --hours."""
    preparing = limits.startup_seconds * prices.cpu_usd_per_second(cpu_host())
    estimate = metered_estimate(limits, preparing)
    if not limits.hours:
        return with_own_cap(estimate, limits.max_usd)
    usd = estimate.least + 3600 * limits.hours * limits.usd_per_second
    return estimate.model_copy(update={"hours": (0, limits.hours), "usd": (estimate.least, usd), "need": usd})


def with_own_cap(estimate: Estimate, cap: float | None) -> Estimate:
    return estimate.model_copy(update={"need": max(estimate.need, cap - estimate.spare)}) if cap else estimate


def inference_estimate(work: AnsweringWork | None, gpu: str | None, cap: float | None, prices: Prices) -> Estimate:
    gpu = gpu or DEFAULT_INFERENCE_GPU
    if gpu not in prices.gpus:
        raise InputError("This stage uses one GPU, which it does not choose itself. Name one, such as L4.")
    rate = prices.usd_per_second(gpu)
    preparing = STARTUP_SECONDS * prices.cpu_usd_per_second(cpu_host())
    least = preparing + 2 * STARTUP_SECONDS * rate
    estimate = Estimate(gpu=gpu, usd_per_second=rate, least=least, need=least, spare=STARTUP_SECONDS * rate)
    if not work:
        return with_own_cap(estimate, cap)
    plan = next(plan for plan in answering_plans(work, prices, gpu) if plan.gpu == gpu)
    if not (plan.hours and plan.usd):
        raise InputError(f"The model does not fit on {gpu}. Give a larger gpu.")
    low, high = (usd + preparing for usd in plan.usd)
    margin = high - least + _RESTART_SECONDS * rate
    return estimate.model_copy(update={"hours": plan.hours, "usd": (low, high), "need": high, "margin": margin})


def cpu_estimate(seconds: float, usd: float | None, prices: Prices) -> Estimate:
    """Returns the estimate of a stage without a GPU. `usd` is its price, if that is more than one container's."""
    rate = prices.cpu_usd_per_second(cpu_host())
    least = (STARTUP_SECONDS + LEAST_CPU_SECONDS) * rate
    estimate = Estimate(usd_per_second=rate, least=least, need=least)
    if not math.isfinite(seconds):
        return estimate
    high = usd or seconds * rate
    priced = {"hours": (seconds / 7200, seconds / 3600), "usd": (high / 2, high), "need": max(high, least)}
    return estimate.model_copy(update=priced | {"margin": high})


def export_seconds(parameters: int, files: int) -> float:
    """Returns an assumed time for writing so many files of a model, and for reading each again."""
    return STARTUP_SECONDS + files * parameters / _EXPORTED_PARAMETERS_PER_SECOND
