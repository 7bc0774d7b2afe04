"""What passes between the laptop and the containers of a job, and the interface that Modal implements for that."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Protocol

from staticfire.cloud.files import Files
from staticfire.cloud.volume_workspace import SharedDict
from staticfire.config.console import say
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.meter import CRASHES_WITHOUT_PROGRESS, STARTUP_SECONDS
from staticfire.costs.prices import LEG_SECONDS, Host
from staticfire.train.rented_gpu import CudaStartError


class Job(Record):
    """The argument of every function in modal_app.py."""

    stage: str
    flags: Json = {}
    launch: str
    """Shared by all calls that one command makes."""
    leg: int = 0
    """Counts the job's conductors: a call may last a day at most, so a longer run is handed on."""
    leg_seconds: float = LEG_SECONDS
    deadline: float | None = None
    host: Host | None = None
    container: int = 0
    """Counts the containers that were tried because CUDA did not start."""
    only_call: str | None = None
    """For a campaign's job, the shared key under which its supervisor finds the call."""
    rates: Json = {}
    """Modal's live prices, as the laptop found them."""
    paid_until: float | None = None
    """The Unix time at which a container without a GPU has used up its money."""
    prepare_only: bool = False
    """For a campaign: the job ends once its run is prepared."""
    state: Json = {}
    """What a pipeline hands from one conductor to the next, the files for a container to tokenise, or an endpoint."""
    later_flags: list[Json] = []
    """Other flags whose credentials and uploads it needs: of later stages, of trials, or a resumed run's data."""


class Answer(Record):
    """What every function in modal_app.py returns."""

    result: Result | None = None
    flags: Json = {}
    """After preparing: the flags for the GPU, which also gets this `host`."""
    host: Host | None = None
    next_call: str | None = None
    """The id of the call that carries the job on."""
    no_cuda: str | None = None
    """Why CUDA did not start in a container."""
    seconds: float = 0
    """How long our code ran in a container whose cap is its timeout."""


@dataclass(frozen=True, kw_only=True)
class WebFunction:
    """A function that answers HTTP in one container at most, as an app of its own."""

    app: str
    launch: str
    gpu: str
    host: Host
    idle_seconds: int
    inputs: int
    """The requests that its container takes at once."""
    env: Mapping[str, str] = field(repr=False)
    secret: str | None
    """The name of one of the user's, which adds to `env`."""
    proxy_auth: bool


class Backend(Protocol):
    """A serverless platform. A function is named as in modal_app.py."""

    home: PurePosixPath
    """Where containers mount the volumes."""
    data: Files
    runs: Files
    shared: SharedDict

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
        """On the laptop: replaces the app of that name, with its containers. Returns the URL."""

    def stop_app(self, name: str) -> None: ...

    def tag(self, launch: str) -> None:
        """On the laptop: marks all that this command starts, so that its bill can be found."""

    def call_id(self) -> str:
        """In a container: the id of the call that it serves, which retries keep."""

    def workspace(self, launch: str, deadline: float | None = None) -> Workspace:
        """In a container: its view of the volumes, with the runs as they are now."""

    def interruption(self, signal_name: str) -> BaseException:
        """What a container raises after that signal, so that the platform does not take the job for done."""


def reporting_no_cuda(work: Callable[[], Answer]) -> Answer:
    """Runs a function that Modal does not retry. If CUDA does not start, the answer tells `until_cuda_starts` so."""
    started = time.monotonic()
    try:
        return work().but(seconds=time.monotonic() - started)
    except CudaStartError as error:
        return Answer(no_cuda=str(error), seconds=time.monotonic() - started)


def until_cuda_starts(seconds: int, call: Callable[[int, int], Answer]) -> Answer:
    """Tries containers until CUDA starts in one, and takes the time of the others out of `seconds`.

    `call(number, timeout)` runs one container and returns its answer.
    """
    number = 0
    while (answer := call(number, seconds)).no_cuda:
        seconds = int(seconds - STARTUP_SECONDS - answer.seconds)
        number = number + 1
        if number == CRASHES_WITHOUT_PROGRESS or seconds < STARTUP_SECONDS:
            return Answer(result=Result.of_error(CudaStartError(answer.no_cuda).after(number)))
        say(f"{answer.no_cuda} Trying another.")
    return answer
