"""This module tokenises large data in many containers, with the platform's `map`, within the preparing job's cap."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from staticfire.cloud.calls import Answer, Backend, Job
from staticfire.cloud.paid_calls import TOKENIZE, HelperTime, environment_of
from staticfire.cloud.uploads import unpack_uploads
from staticfire.config.console import counted, say
from staticfire.config.errors import InputError, RunError, StaticfireError
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.host import cpu_host
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.preparing import MOST_CONTAINERS
from staticfire.costs.watchdog import Watchdog
from staticfire.data.pieces.rest import on_this_machine
from staticfire.data.pieces.worker import PieceJob, write_pieces

_SECONDS_TO_STOP = 10
OUT_OF_MONEY = (
    "The work on the CPU reached --max-usd before its end. Raise that, or give it less. What is tokenised is kept."
)


def paid_seconds(job: Job, backend: Backend) -> float:
    """Returns what is left of the job's money, in seconds of one container."""
    return (job.paid_until or math.inf) - time.time() - HelperTime(backend, job).seconds()


@dataclass(frozen=True)
class Spreader:
    """Spreads tokenising over containers. A container that prepares data has one as its `Workspace.spread`."""

    job: Job
    backend: Backend
    workspace: Workspace
    watchdog: Watchdog

    def __call__(self, jobs: Sequence[Json], workers: int | None) -> Iterator[None]:
        left = paid_seconds(self.job, self.backend)
        affordable = left / (3 * (STARTUP_SECONDS + _SECONDS_TO_STOP)) - 1
        if (containers := int(min(len(jobs), workers or MOST_CONTAINERS, MOST_CONTAINERS, affordable))) < 2:
            yield from on_this_machine(jobs, None)
            return
        # All of them, and this one, may run until then.
        until = time.time() + left / (containers + 1) - STARTUP_SECONDS - _SECONDS_TO_STOP
        calls = [Job(stage=self.job.stage, launch=self.job.launch, state=each) for each in jobs]
        calls = [call.but(paid_until=until) if until < math.inf else call for call in calls]
        say(f"Tokenising in {counted(containers, 'container')}.")
        self.workspace.commit()
        failure = None
        with HelperTime(self.backend, self.job).running(containers, until + _SECONDS_TO_STOP):
            for answer in self.backend.map(TOKENIZE, calls, cpu_host(), containers, environment_of(self.job)):
                failure = failure or (answer.result and answer.result.exception())
                self.workspace.reload_data()
                yield
        if self.job.paid_until:
            self.watchdog.arm(max(paid_seconds(self.job, self.backend), _SECONDS_TO_STOP))
        if failure:
            raise failure


def tokenize_in_container(arguments: Json, backend: Backend) -> Json:
    """Tokenises one share of the data. It returns a failure, and bad input makes later shares return at once."""
    job = Job.model_validate(arguments)
    pieces = PieceJob.model_validate(job.state)
    until = job.paid_until or math.inf
    failed = f"failed/{job.launch}/{Path(pieces.folder).name}"
    if (first := backend.shared.get(failed)) is not None and first < pieces.start.part:
        return Answer().as_json()
    workspace = backend.workspace(job.launch)
    workspace.reload_data()
    unpack_uploads(job.state, workspace)
    try:
        with closing(Watchdog()) as watchdog, closing(write_pieces(pieces)) as batches:
            if job.paid_until and time.time() < until:
                watchdog.arm(until - time.time() + _SECONDS_TO_STOP)
            if time.time() >= until or any(time.time() >= until for _ in batches):
                raise RunError(OUT_OF_MONEY)
    except StaticfireError as error:
        if isinstance(error, InputError):
            backend.shared.put(failed, pieces.start.part, skip_if_exists=True)
        return Answer(result=Result.of_error(error)).as_json()
    finally:
        workspace.commit()
    return Answer().as_json()
