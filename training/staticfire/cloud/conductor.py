"""On a serverless platform the laptop launches a job, a conductor calls its steps, and other containers do the work.

The conductor is a small container of its own, because under --detach only the last call outlives the laptop.
"""

import math
import os
import time
import uuid
from collections.abc import Callable
from contextlib import closing

from staticfire.cloud.billing import use_live_rates
from staticfire.cloud.calls import Answer, Backend, Job, reporting_no_cuda
from staticfire.cloud.chains import conduct_chain, has_chain
from staticfire.cloud.paid_calls import spawn_conductor
from staticfire.cloud.spreading import OUT_OF_MONEY, Spreader, paid_seconds
from staticfire.cloud.stage import Stage, find_stage
from staticfire.cloud.uploads import unpack_uploads
from staticfire.config.console import say
from staticfire.config.errors import InputError, RunError
from staticfire.config.flags import F, build_config
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Cluster, Workspace
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import LEG_SECONDS, LIVE_RATES
from staticfire.costs.watchdog import Watchdog
from staticfire.runs.results import remember_speed

_ENDING_SECONDS = 30
"""A job that can pause does so this long before its timeout."""


def launch(
    stage: Stage[F, Result], config: F, backend: Backend, follow: Callable[[Callable[[], str]], Answer]
) -> Result:
    """Launches a stage from the laptop. `follow` starts the job and waits for the answer of its last call."""
    leg_seconds = min(float(os.environ.get("STATICFIRE_LEG_SECONDS", LEG_SECONDS)), LEG_SECONDS)
    use_live_rates()
    job = Job(stage=stage.name, launch=uuid.uuid4().hex, leg_seconds=leg_seconds, rates=LIVE_RATES)
    for name in filter(None, config.given().get("secret", "").split(",")):
        backend.require_secret(name)
    backend.tag(job.launch)
    result = follow(lambda: stage.start(config, job, backend)).result
    assert result
    if "seconds" not in (facts := result.as_json()) and facts.get("usd"):  # a run's summary has its own figure
        say(f"The command cost about {facts['usd']:.2g} USD.")
    remember_speed(result.as_json(), Workspace())
    return stage.read(stage.conclude(config, result, backend))


def conduct_job(arguments: Json, backend: Backend) -> Json:
    LIVE_RATES.update((job := Job.model_validate(arguments)).rates)
    try:
        outcome = conduct_chain(job, backend) if has_chain(job) else find_stage(job.stage).conduct(job, backend)
    except (InputError, RunError) as error:
        outcome = Answer(result=Result.of_error(error))
    return (Answer(next_call=spawn_conductor(backend, outcome)) if isinstance(outcome, Job) else outcome).as_json()


def work_on_cpu(arguments: Json, backend: Backend) -> Json:
    job = Job.model_validate(arguments)
    with closing(Watchdog()) as watchdog:
        if job.paid_until:  # a deadline, because each retry would get a timeout anew
            if (seconds := paid_seconds(job, backend)) <= 0:
                return Answer(result=Result.of_error(RunError(OUT_OF_MONEY))).as_json()
            watchdog.arm(seconds)
        return _work(job, backend, None, on_gpu=False, watchdog=watchdog).as_json()


def work_on_gpu(arguments: Json, backend: Backend, cluster: Cluster | None = None) -> Json:
    """Runs a job's GPU part in a function that the platform retries, and whose cap a ledger enforces."""
    return _work(Job.model_validate(arguments), backend, cluster, on_gpu=True).as_json()


def work_once_on_gpu(arguments: Json, backend: Backend) -> Json:
    """Runs a job's GPU part at most once, in a function whose cap is its timeout."""
    job = Job.model_validate(arguments)
    job = job.but(deadline=job.timeout and time.time() + max(job.timeout - _ENDING_SECONDS, job.timeout / 2))
    return only_once(job, backend, lambda: _work(job, backend, None, on_gpu=True)).as_json()


def only_once(job: Job, backend: Backend, work: Callable[[], Answer]) -> Answer:
    """Runs `work` only once: Modal repeats a preempted call whatever `retries` says, and the cap covers one timeout."""
    if backend.shared.put(key := f"once/{job.launch}/{job.container}", time.time(), skip_if_exists=True):
        return reporting_no_cuda(work)
    used = min(time.time() - backend.shared.get(key), job.timeout or math.inf)
    return Answer(was_preempted=True, seconds=used + STARTUP_SECONDS)


def _work(
    job: Job, backend: Backend, cluster: Cluster | None, on_gpu: bool, watchdog: Watchdog | None = None
) -> Answer:
    stage = find_stage(job.stage)
    LIVE_RATES.update(job.rates)
    try:
        if job.only_call:
            backend.shared.put(job.only_call, backend.call_id(), skip_if_exists=True)
            if backend.shared.get(job.only_call) != backend.call_id():
                raise RunError("Its campaign had given this job up before it started.")
        workspace = backend.workspace(job.launch, job.deadline)
        unpack_uploads([job.flags, [] if on_gpu else job.later_flags], workspace)
        config = build_config(stage.config, job.flags)
        workspace.cluster = cluster
        workspace.spread = Spreader(job, backend, workspace, watchdog) if watchdog else None
        answer = Answer(result=stage.on_gpu(config, workspace)) if on_gpu else stage.on_cpu(config, workspace)
    except (InputError, RunError) as error:  # returned, because the platform would retry an exception
        return Answer(result=Result.of_error(error))
    if answer.result and answer.result.status == "interrupted":
        # It is saved and committed. Returning now would report half a job as a success.
        raise backend.interruption(str(answer.result.reason))
    return answer
