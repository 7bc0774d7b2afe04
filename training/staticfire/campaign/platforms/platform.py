"""What every platform offers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from staticfire.campaign.state import Job, Quota
from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.runs.files import Files


class NotDeployedError(InputError):
    """Modal's app is not deployed. This does not stop a plan, which people want to see before they deploy."""


@dataclass(frozen=True)
class JobRequest:
    """All that a job is given."""

    job: Job
    stage: str
    flags: Json
    """The stage's flags. They name the run by the job's id."""
    pause_at: float
    """The Unix time at which the job pauses, early enough to save before its deadline."""
    inputs: list[str]
    """The names of its prepared data and its base."""
    hung_seconds: float | None = None
    """A job that no supervisor can stop is ended by its own machine, after this long without a heartbeat."""
    assembled: str | None = None
    """The name of the input that was assembled from the inputs before it, if there is one."""

    @property
    def has_base(self) -> bool:
        return len(self.inputs) > 1 and self.inputs[-1] != self.assembled


@dataclass(frozen=True)
class JobStatus:
    phase: Literal["absent", "running", "ended"]
    beat: str = ""
    """A heartbeat value, which changes while the job makes progress."""
    usd: float = 0.0
    seconds: float | None = None
    result: Json | None = None
    """The job's result, or None if it ended without one."""

    def lived(self, job: Job, now: float) -> float:
        """Returns the seconds that an ended job ran: all the time since its launch, if its platform does not say."""
        return self.seconds if self.seconds is not None else (now - job.started) * (self.phase != "absent")


class Progress(NamedTuple):
    """What a running job last reported about itself. None of it is verified or stored."""

    phase: str
    """queued, installing, starting, training or ending."""
    time: float
    step: int | None = None
    tokens_per_second: float | None = None
    saved_step: int | None = None


@runtime_checkable
class ReportsProgress(Protocol):
    """A platform whose running jobs can be followed, although their checkpoints cannot be collected yet."""

    def progress(self, job: Job) -> Progress | None:
        """Returns the job's last report, or None if it is not running or has reported nothing."""


class Platform(Protocol):
    """A place that runs jobs. Its methods raise UnreachableError to try later, and InputError if that will not help."""

    has_heartbeat: bool
    """Whether a running job's progress and files can be seen."""

    def check(self) -> None:
        """Refuses a platform that this supervisor cannot use. It changes nothing."""

    def quota(self) -> Quota | None: ...

    def deliver(self, order: JobRequest, run: Path, find_input: Callable[[str], Path]) -> None:
        """Puts the run and its inputs on the platform. This is the slow part of a launch, and starts nothing."""

    def start(self, order: JobRequest) -> None:
        """Starts the job, which is the quick part of a launch. If it raises, the job may have started all the same."""

    def look(self, job: Job) -> JobStatus:
        """Returns the job's status. It finds the job by its id alone."""

    def stop(self, job: Job, force: bool) -> None:
        """Stops the job, as far as the platform can. With `force`, a job that has not started yet never will."""

    def run_files(self, job: Job, scratch: Path) -> Files:
        """Returns the files of the job's run folder."""

    def clear(self, job: Job) -> None: ...
