"""This module defines the messages between the laptop and a job's containers, and the backend that carries them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Protocol

from staticfire.cloud.volume_workspace import SharedDict
from staticfire.config.console import say
from staticfire.config.errors import RunError
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.meter import CRASHES_WITHOUT_PROGRESS, STARTUP_SECONDS
from staticfire.costs.prices import LEG_SECONDS, Host
from staticfire.runs.files import Files
from staticfire.train.rented_gpu import CudaStartError


class Job(Record):
    """Every function in modal_app.py takes a job as its argument."""

    stage: str
    flags: Json = {}
    launch: str
    """All calls that one command makes share this id."""
    leg: int = 0
    """This counts the job's conductors: a call may last a day at most, so a longer run is handed on."""
    leg_seconds: float = LEG_SECONDS
    deadline: float | None = None
    timeout: int | None = None
    """A container whose cap is its timeout has this many seconds."""
    host: Host | None = None
    container: int = 0
    """This counts the containers that were tried before, in which CUDA did not start or which were preempted."""
    only_call: str | None = None
    """A campaign's supervisor finds the job's call under this key of the shared dict."""
    rates: Json = {}
    """These are Modal's live prices, as the laptop found them."""
    paid_until: float | None = None
    """A container without a GPU has used up its money at this Unix time."""
    prepare_only: bool = False
    """A campaign sets this to end the job once its run is prepared."""
    state: Json = {}
    """This holds a chain between conductors, the files for a container to tokenise, or an endpoint."""
    later_flags: list[Json] = []
    """The job also needs credentials and uploads for these flags: of later stages, trials, or a resumed run's data."""


class Answer(Record):
    """Every function in modal_app.py returns an answer."""

    result: Result | None = None
    flags: Json = {}
    """Preparation returns these flags for the GPU container, which also gets this `host`."""
    host: Host | None = None
    next_call: str | None = None
    """The call with this id continues the job."""
    no_cuda: str | None = None
    """This says why CUDA did not start in a container."""
    was_preempted: bool = False
    seconds: float = 0
    """This is how long our code ran in a container whose cap is its timeout."""


@dataclass(frozen=True, kw_only=True)
class WebFunction:
    """A web function answers HTTP in at most one container, and is deployed as an app of its own."""

    app: str
    launch: str
    gpu: str
    host: Host
    idle_seconds: int
    inputs: int
    """Its container takes this many requests at once."""
    env: Mapping[str, str] = field(repr=False)
    secret: str | None
    """This names a Modal secret of the user's, whose variables are added to `env`."""
    proxy_auth: bool


class Backend(Protocol):
    """A backend is a serverless platform that runs jobs. Its functions are named as in modal_app.py."""

    home: PurePosixPath
    """Containers mount the volumes here."""
    data: Files
    runs: Files
    shared: SharedDict
    functions: dict[str, Any]

    def default_gpu(self, function: str) -> str: ...

    def spawn(
        self, function: str, job: Job, host: Host | None, gpu: str | None, timeout: int | None, env: Mapping[str, str]
    ) -> str:
        """Starts a call and returns its id. Without a `host`, the function is called just as it was declared."""

    def map(
        self, function: str, jobs: Sequence[Job], host: Host, containers: int, env: Mapping[str, str]
    ) -> Iterator[Answer]:
        """Calls the function for each job, in so many containers at most, and yields the answers as they come."""

    def wait(self, call_id: str, if_timed_out: str | None = None) -> Answer: ...

    def require_secret(self, name: str, variable: str | None = None) -> None: ...

    def deploy(self, function: str, web: WebFunction) -> str:
        """Deploys the app from the laptop, replacing any of that name and its containers. Returns the URL."""

    def stop_app(self, name: str) -> None: ...

    def retire_container(self) -> None:
        """Has this container finish its inputs and end. Later inputs wait for another container."""

    def tag(self, launch: str) -> None:
        """Tags, from the laptop, all that this command starts, so that its bill can be found."""

    def call_id(self) -> str:
        """Returns the id of the call that this container serves, which stays the same across retries."""

    def workspace(self, launch: str, deadline: float | None = None) -> Workspace:
        """Returns this container's view of the volumes, with the runs freshly reloaded."""

    def interruption(self, signal_name: str) -> BaseException:
        """Returns the exception to raise after that signal, so that the platform does not take the job for done."""


def reporting_no_cuda(work: Callable[[], Answer]) -> Answer:
    """Runs a function that Modal does not retry. If CUDA does not start, the answer tells `until_cuda_starts` so."""
    started = time.monotonic()
    try:
        return work().but(seconds=time.monotonic() - started)
    except CudaStartError as error:
        return Answer(no_cuda=str(error), seconds=time.monotonic() - started)


def until_cuda_starts(seconds: int, call: Callable[[int, int], Answer]) -> Answer:
    """Tries containers until one has CUDA and is not preempted, and takes the time of the others out of `seconds`.

    `call(number, timeout)` runs one container and returns its answer.
    """
    number = 0
    while (answer := call(number, seconds)).no_cuda or answer.was_preempted:
        seconds = int(seconds - STARTUP_SECONDS - answer.seconds)
        number += 1
        if answer.no_cuda and (number >= CRASHES_WITHOUT_PROGRESS or seconds < STARTUP_SECONDS):
            return Answer(result=Result.of_error(CudaStartError(answer.no_cuda).after(number)))
        if seconds < STARTUP_SECONDS:
            return Answer(result=Result.of_error(RunError("The job was interrupted near its cap. Launch it again.")))
        say(f"{answer.no_cuda or 'The container was preempted.'} Trying another.")
    return answer
