"""Modal as a platform, through the deployed app's GPU functions.

One key of the shared Dict says which call is the job. The supervisor and the container each put it if it is absent, so
the job is found even if the supervisor died just after spawning it. Giving the job up puts a mark there instead.
"""

from collections.abc import Callable
from pathlib import Path

import modal
from modal.exception import NotFoundError

from staticfire.campaign.platforms.platform import JobRequest, JobStatus, NotDeployedError
from staticfire.campaign.spec import Campaign, PlatformSpec
from staticfire.campaign.state import Job
from staticfire.cloud.on_modal import APP, ENDINGS, NETWORK_ERRORS, VolumeFiles, modal_errors, shared_dict
from staticfire.cloud.stage import find_stage
from staticfire.config.errors import RunError
from staticfire.config.flags import build_config
from staticfire.config.storage import MANIFEST, Json, write_json
from staticfire.costs import prices
from staticfire.costs.host import gpu_host, host_environment
from staticfire.costs.ledger import LEDGER_FILE, Ledger
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.runs.folder import RunFolder
from staticfire.train.job import TrainingJob
from staticfire.train.limits import host_to_train

LATEST_JOB_KEY = "campaign-job/latest"
"""In the shared Dict: the campaign that last started a job in the deployed app, and that job's deadline."""
_GIVEN_UP = "given up"
_PRICES = "/srv/staticfire/runs/{}/prices.json"


class ModalPlatform:
    has_heartbeat = True

    def __init__(self, spec: PlatformSpec, campaign: Campaign) -> None:
        self._gpu = str(spec.gpu)
        self._rate = campaign.usd_per_second[spec.name]
        self._shared = shared_dict()
        self._campaign = campaign.spec.name
        self._function_name = str(find_stage(str(campaign.spec.stage)).requires.function)
        self._data = VolumeFiles("staticfire-data")
        self._runs = VolumeFiles("staticfire-runs")
        self._prices = campaign.prices
        self._host = gpu_host(prices.parse_gpus(self._gpu)[1])

    def check(self) -> None:
        self._function()

    def quota(self) -> None:
        return None

    def deliver(self, order: JobRequest, run: Path, find_input: Callable[[str], Path]) -> None:
        self.check()
        for name in order.inputs:
            if MANIFEST not in self._data.names(name):
                self._data.send(find_input(name), name)
        if record := RunFolder(run).record():  # for the `start` that follows
            asked = build_config(find_stage(order.stage).config, order.flags | {"gpu": self._gpu})
            self._host = host_to_train(TrainingJob.resuming(asked, record))
        write_json(run / "prices.json", self._prices)
        self._runs.send(run, order.job.id)

    def start(self, order: JobRequest) -> None:
        job = order.job
        count = prices.parse_gpus(self._gpu)[1]
        limits = {"gpu": self._gpu, "processes": count, "max_usd": job.usd, "prices": _PRICES.format(job.id)}
        call = {"stage": order.stage, "flags": order.flags | limits, "launch": job.id, "deadline": order.pause_at}
        with modal_errors():
            function = self._function().with_options(gpu=self._gpu, env={**host_environment()}, **self._host.options())
            self._shared.put(LATEST_JOB_KEY, (self._campaign, job.deadline))
            spawned = function.spawn(call | {"only_call": _key(job)})
            self._shared.put(_key(job), spawned.object_id, skip_if_exists=True)

    def look(self, job: Job) -> JobStatus:
        with modal_errors():
            call_id = self._shared.get(_key(job))
        answer = {} if call_id in (None, _GIVEN_UP) else answer_of(call_id)
        content = self._runs.read_bytes(f"{job.id}/{LEDGER_FILE}")
        ledger = Ledger.model_validate_json(content) if content else Ledger()
        if answer is None:
            return JobStatus("running", f"{len(ledger.attempts)}/{ledger.seconds()}" if content else "")
        if not (call_id or content):
            return JobStatus("absent")
        # A container that never wrote its ledger may have been billed for starting.
        return JobStatus(
            "ended", "", ledger.usd() or STARTUP_SECONDS * self._rate, ledger.charged_seconds(), answer.get("result")
        )

    def stop(self, job: Job, force: bool) -> None:
        with modal_errors():
            if force:
                self._shared.put(_key(job), _GIVEN_UP, skip_if_exists=True)
            if (call_id := self._shared.get(_key(job))) not in (None, _GIVEN_UP):
                modal.FunctionCall.from_id(call_id).cancel(terminate_containers=force)

    def run_files(self, job: Job, scratch: Path) -> VolumeFiles:
        return VolumeFiles("staticfire-runs", job.id)

    def clear(self, job: Job) -> None:
        self._runs.remove(job.id)

    def _function(self) -> modal.Function:  # type: ignore[type-arg]
        with modal_errors():
            try:
                return modal.Function.from_name(APP, self._function_name).hydrate()
            except NotFoundError as error:
                raise NotDeployedError("Jobs need Modal's deployed app. Run `staticfire deploy`.") from error


def _key(job: Job) -> str:
    return f"campaign-job/{job.id}"


def answer_of(call_id: str) -> Json | None:
    """Returns what a Modal call returned, or a result that says why it did not. Returns None while it runs."""
    with modal_errors():
        try:
            return modal.FunctionCall.from_id(call_id).get(timeout=0)
        except ENDINGS as error:
            return {"result": {"status": "interrupted", "message": f"Modal ended it: {error!r}."}}
        except TimeoutError:
            return None
        except (modal.Error, ConnectionError, *NETWORK_ERRORS):
            raise
        except Exception as error:  # noqa: BLE001 - the job's own, raised again here after its last retry
            return {"result": RunError(f"It crashed with {error!r}.").as_result()}
