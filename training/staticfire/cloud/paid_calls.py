"""This module makes each of a conductor's calls once, and times and charges those that keep no ledger of their own."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from staticfire.cloud.calls import Answer, Backend, Job
from staticfire.cloud.launch import credentials
from staticfire.cloud.stage import find_stage
from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import build_config
from staticfire.costs.ledger import LEDGER_FILE, OTHER_USES, USES_FILE, Charge, Ledger
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import CONDUCTOR_HOST, Host, Prices
from staticfire.train.limits import LEAST_CPU_SECONDS, host_on_cpu

CONDUCTOR = "conduct"
PREPARE = "prepare_on_cpu"
EXPORT = "export_on_cpu"
CLUSTER = "train_on_cluster"
"""These name the functions in modal_app.py that several stages share."""
TOKENIZE = "tokenize_on_cpu"
"""PREPARE maps this function over large data."""
_UNSEEN_SECONDS = 5  # for shutting down, and for the conductor's own start


def spawn_once(
    backend: Backend,
    function: str,
    job: Job,
    step: str,
    host: Host | None,
    gpu: str | None = None,
    timeout: int | None = None,
) -> str:
    """Starts a call or returns the existing one, so that a conductor rerun after preemption does not pay twice."""
    key = f"call/{job.launch}/{job.leg}/{step}"
    if not (call_id := backend.shared.get(key)):
        environment = environment_of(job) if function in (CONDUCTOR, PREPARE) else credentials(job.flags)
        backend.shared.put(key, call_id := backend.spawn(function, job, host, gpu, timeout, environment))
    return call_id


def environment_of(job: Job) -> dict[str, str]:
    """Returns the credentials of all of a job's parts."""
    return {name: value for flags in (job.flags, *job.later_flags) for name, value in credentials(flags).items()}


def spawn_conductor(backend: Backend, job: Job) -> str:
    return spawn_once(backend, CONDUCTOR, job, "conduct", CONDUCTOR_HOST)


@dataclass(frozen=True)
class HelperTime:
    """Records the time of the helper containers that a call starts. It outlives the call, which may be killed."""

    backend: Backend
    job: Job

    def seconds(self) -> float:
        """Returns the total seconds. Each container counts for as long as any in its batch ran."""
        spans = self.backend.shared.get(self._key) or []
        return sum(count * (min(end, time.time()) - start + _UNSEEN_SECONDS) for count, start, end in spans)

    @contextmanager
    def running(self, containers: int, at_most_until: float) -> Iterator[None]:
        started = time.time()
        earlier = [(count, start, min(end, started)) for count, start, end in self.backend.shared.get(self._key) or []]
        self.backend.shared.put(self._key, [*earlier, (containers, started, at_most_until)])
        yield
        self.backend.shared.put(self._key, [*earlier, (containers, started, time.time())])

    @property
    def _key(self) -> str:
        return f"helpers/{self.job.launch}/{self.job.leg}"


@dataclass(frozen=True)
class PaidCall:
    """Runs and charges one step of a job. A rerun conductor finds the same start time, and does not charge twice."""

    backend: Backend
    job: Job
    step: str

    def on_cpu(self, function: str, most_usd: float) -> tuple[Answer, Charge]:
        job = self.job
        workspace = self.backend.workspace(self.job.launch)
        host = host_on_cpu(build_config(find_stage(job.stage).config, job.flags), workspace)
        rate = Prices.load(job.flags.get("prices")).cpu_usd_per_second(host)
        started = self._started()
        say(f"The CPU's part of {job.stage} has {host}, at {3600 * rate:.2f} USD an hour.")
        # A container that is killed at that time is followed by one that says why.
        job = job.but(paid_until=started + max(most_usd / rate - STARTUP_SECONDS, LEAST_CPU_SECONDS))
        answer = self.backend.wait(spawn_once(self.backend, function, job, self.step, host))
        helpers = HelperTime(self.backend, job).seconds() if function == PREPARE else 0
        return answer, self._charge(started, rate, math.inf, helpers)

    def on_gpu(self, function: str, host: Host | None, timeout: int) -> tuple[Answer, Charge]:
        gpu = self.job.flags["gpu"]
        started = self._started()
        call_id = spawn_once(self.backend, function, self.job, self.step, host, gpu, timeout)
        answer = self.backend.wait(call_id, "It reached --max-usd before its end. Raise that, or give it less.")
        # The wait for a free GPU is not billed.
        most = answer.seconds + STARTUP_SECONDS if answer.seconds else timeout + 2 * STARTUP_SECONDS
        return answer, self._charge(started, Prices.load().usd_per_second(gpu, host=host), most)

    def _started(self) -> float:
        self.backend.shared.put(key := f"started/{self._id}", time.time(), skip_if_exists=True)
        return self.backend.shared.get(key)

    @property
    def _id(self) -> str:
        return f"{self.job.launch}/{self.job.leg}/{self.step}"

    def _charge(self, started: float, usd_per_second: float, most_seconds: float, more: float = 0) -> Charge:
        seconds = min(time.time() - started + _UNSEEN_SECONDS, most_seconds) + more
        self.backend.shared.put(key := f"seconds/{self._id}", seconds, skip_if_exists=True)
        facts = {"id": self._id, "launch": self.job.launch, "purpose": f"{self.job.stage}: {self.step}"}
        return Charge(**facts, started=started, seconds=self.backend.shared.get(key), usd_per_second=usd_per_second)


def enter(charge: Charge, backend: Backend, run: str | None, under_its_cap: bool = False) -> None:
    """Records a charge once: in the run's ledger, among the run's uses, or among the uses that belong to no run."""
    if backend.shared.get(key := f"entered/{charge.id}"):
        return
    workspace = backend.workspace(charge.launch)
    name = run if run and (workspace.runs / run).is_dir() else OTHER_USES
    own = under_its_cap and name == run

    def write(file: str) -> None:
        (workspace.runs / name).mkdir(exist_ok=True)
        (ledger := Ledger.read(workspace.runs / name, file)).merge(Ledger(charges=[charge]))
        ledger.write(workspace.runs / name, file)
        workspace.commit()

    if own:
        try:
            with workspace.claim(f"runs/{name}"):
                write(LEDGER_FILE)
        except InputError:  # another command has the run, so this one will not get to train it
            own = False
    if not own:
        with workspace.claim(f"runs/{name}/uses", wait=True):
            write(USES_FILE)
    backend.shared.put(key, True)
