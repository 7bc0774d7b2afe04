"""Kaggle: a private kernel for each job, with its code, checkpoint and data attached as private data sets."""

import contextlib
import importlib.util
import json
import math
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

from staticfire.campaign.platforms.kaggle_account import MOST_FILES_PER_DATASET, KaggleAccount, require_room_for_inputs
from staticfire.campaign.platforms.kernel import REPORT_PREFIX, REPORT_SECONDS
from staticfire.campaign.platforms.platform import JobRequest, JobStatus, Progress
from staticfire.campaign.platforms.session import OUTCOME_FILE
from staticfire.campaign.spec import KERNEL_EXIT_SECONDS, PlatformSpec
from staticfire.campaign.state import Job, Quota
from staticfire.cloud.stage import find_stage
from staticfire.config.errors import StaticfireError, UnreachableError
from staticfire.config.storage import Json, json_sha256
from staticfire.features.routing.encoder_files import ENCODER_FOLDER
from staticfire.runs.files import FolderFiles
from staticfire.train.config import RunConfig

_LAST_LINES = 3
_LONGEST_LINE = 300


def newest_progress(lines: Iterable[str], now: float) -> Progress | None:
    """Returns the newest progress report. Kaggle replays a log and then follows it, so it stops at a current report."""
    newest = None
    for report in filter(None, map(_report, lines)):
        newest = Progress(**report)
        if newest.phase == "training" and newest.time > now - REPORT_SECONDS:
            break
    return newest


def last_words(lines: Iterable[str]) -> str:
    """Returns the last lines that the job printed, without progress reports and what Kaggle prints after the script."""
    printed = []
    for line in lines:
        if not (report := _report(line)):
            if line.strip():
                printed.append(line.strip()[:_LONGEST_LINE])
        elif report["phase"] == "ending":
            break
    return " | ".join(printed[-_LAST_LINES:])


def _report(line: str) -> Json | None:
    """Returns the progress report in a log line, if any. Training writes to the same log, so text may be mixed in."""
    with contextlib.suppress(ValueError):
        report = json.loads(line.partition(REPORT_PREFIX)[2])
        if isinstance(report, dict) and report.keys() >= {"phase", "time"}:
            return {name: value for name, value in report.items() if name in Progress._fields}
    return None


_EVERY_STAGE = (
    *("filelock", "filetype", "huggingface_hub", "jinja2", "llguidance", "loky", "numpy"),
    *("psutil", "pydantic", "rich", "safetensors", "tenacity", "xopen"),
    *("tokenizers", "transformers"),  # Kaggle's own transformers does not import with a newer tokenizers
)
_WITH_A_BASE = ("math-verify", "peft", "scikit-learn", "scipy")
_OF_A_STAGE = {
    "train_router": (*_WITH_A_BASE, "onnx", "onnxruntime", "sentence-transformers"),
}
_QUEUED = ("queued", "new_script")
_RUNNING = ("running", "cancel_requested")


class KagglePlatform:
    has_heartbeat = False

    def __init__(self, spec: PlatformSpec) -> None:
        self._tpu = spec.accelerator == "tpu"
        self.account = KaggleAccount()
        self._longest_timeout = spec.longest_kernel_timeout
        self._files: dict[str, str] = {}
        self._edition = ""

    def check(self) -> None:
        self.quota()

    def quota(self) -> Quota:
        return self.account.quota(self._tpu)

    def deliver(self, order: JobRequest, run: Path, find_input: Callable[[str], Path]) -> None:
        """Uploads the job's code, checkpoint and inputs as data sets. Each input is uploaded once per campaign."""
        paths = {
            f"{name}/{path.relative_to(folder).as_posix()}": path
            for name in order.inputs
            for folder in [find_input(name)]
            for path in folder.rglob("*")
            if path.is_file()
        }
        self._files = {f"{json_sha256(name)[:16]}.bin": name for name in sorted(paths)}
        self._edition = f"-{order.assembled[-6:]}" if order.assembled else ""  # a raised target may have read more
        sizes = [path.stat().st_size for path in [*paths.values(), *run.rglob("*")] if path.is_file()]
        require_room_for_inputs(sum(sizes))
        with tempfile.TemporaryDirectory(dir=run.parent) as scratch:
            for slug, flat_names in self._input_datasets(order.job).items():
                if not self.account.has_dataset(slug):
                    (folder := Path(scratch, slug)).mkdir()
                    for flat in flat_names:
                        (folder / flat).symlink_to(paths[self._files[flat]])
                    self.account.create_dataset(slug, folder)
            (folder := Path(scratch, "job")).mkdir()
            with tarfile.open(folder / "job.bin", "w") as archive:
                archive.add(run, f"runs/{order.job.id}")
                for package in ("staticfire", "staticfire_kernels"):
                    for path in (root := _package_folder(package)).rglob("*.py"):
                        archive.add(path, f"code/{package}/{path.relative_to(root).as_posix()}")
            self.account.create_dataset(_slug(order.job), folder)
        for slug in self._datasets(order.job):
            self.account.await_dataset(slug)

    def start(self, order: JobRequest) -> None:
        if time.time() >= order.pause_at:
            raise UnreachableError(
                "Uploading to Kaggle took the job's whole session. The next job finds the data there."
            )
        timeout = min(math.ceil(order.job.deadline - time.time()) + KERNEL_EXIT_SECONDS, self._longest_timeout)
        has_encoder = f"{order.inputs[0]}/{ENCODER_FOLDER}/config.json" in self._files.values()
        one_device = cast(type[RunConfig], find_stage(order.stage).config).one_device or (
            order.has_base and has_encoder
        )
        # Asking for the device by name makes a machine that came without one an error, and not a slow job.
        hardware = {"device": "xla"} if self._tpu else {"device": "cuda", "processes": 1 if one_device else 2}
        flags = order.flags | hardware | {"keep_checkpoints": 2}  # a kernel's output is limited
        script = Path(__file__).with_name("kernel.py").read_text(encoding="utf-8")
        told: Json = {"stage": order.stage, "flags": flags, "files": self._files}
        told |= {"pause_at": order.pause_at, "deadline": order.job.deadline, "packages": self._packages(order)}
        told |= {"hung_seconds": order.hung_seconds, "environment": {"PJRT_DEVICE": "TPU"} if self._tpu else {}}
        settings = {
            "code_file": "kernel.py",
            "machine_shape": "TpuV5E8" if self._tpu else "NvidiaTeslaT4",
            "enable_tpu" if self._tpu else "enable_gpu": True,
            "enable_internet": True,  # for pip
            "dataset_sources": [f"{self.account.user}/{slug}" for slug in self._datasets(order.job)],
        }
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "kernel.py").write_text(f"{script}\n\nmain(json.loads({json.dumps(told)!r}))\n", "utf-8")
            self.account.push(_slug(order.job), Path(scratch), settings, timeout)

    def look(self, job: Job) -> JobStatus:
        if not (status := self.account.status(_slug(job))):
            return JobStatus("absent")
        if status[0] in _QUEUED + _RUNNING:
            return JobStatus("running")
        message = f"Kaggle ended it: {' '.join(status).strip().rstrip('.')}."
        outcome: Json = {"result": {"status": "interrupted", "message": message, "see_log": True}}
        with tempfile.TemporaryDirectory() as scratch:
            self.account.download(_slug(job), Path(scratch), f"^{OUTCOME_FILE}$")
            if (path := Path(scratch, OUTCOME_FILE)).exists():
                outcome = json.loads(path.read_bytes())
        if (result := outcome["result"]) and result.pop("see_log", False):
            result["error" if "error" in result else "message"] += self._end_of_log(job)
        return JobStatus("ended", **outcome)

    def progress(self, job: Job) -> Progress | None:
        phase, _ = self.account.status(_slug(job)) or ("absent", "")
        if phase in _RUNNING:
            return newest_progress(self.account.log(_slug(job)), time.time())
        return Progress("queued", time.time()) if phase in _QUEUED else None

    def stop(self, job: Job, force: bool) -> None:
        """Does nothing, because Kaggle cannot stop a kernel. The kernel stops itself."""

    def run_files(self, job: Job, scratch: Path) -> FolderFiles:
        self.account.download(_slug(job), scratch / "output", "^run/")
        return FolderFiles(scratch / "output" / "run")

    def clear(self, job: Job) -> None:
        self.account.delete_kernel(_slug(job))
        self.account.delete_dataset(_slug(job))

    def _input_datasets(self, job: Job) -> dict[str, list[str]]:
        """Returns each input data set's files by slug. All supervisors split them alike, so none is sent twice."""
        names = list(self._files)
        most = MOST_FILES_PER_DATASET
        return {
            _inputs_slug(job) + self._edition + (f"-{start // most + 1}" if start else ""): names[start : start + most]
            for start in range(0, len(names), most)
        }

    def _datasets(self, job: Job) -> list[str]:
        return [*self._input_datasets(job), _slug(job)]

    def _end_of_log(self, job: Job) -> str:
        """Returns the end of the kernel's log, to keep a failure's cause: the log is deleted with its kernel."""
        try:
            words = last_words(self.account.log(_slug(job)))
        except StaticfireError as error:  # which must not keep the job's checkpoints from being collected
            return f" {error}"
        return f" Its log ends: {words}" if words else ""

    def _packages(self, order: JobRequest) -> dict[str, str]:
        """Returns the kernel's pip requirements. Kaggle's torch stays if it is new enough, as it suits the driver."""
        lines = (_package_folder("staticfire_images") / "versions.txt").read_text().splitlines()
        pins = {line.split("==")[0]: line for line in lines}
        names = [
            *_EVERY_STAGE,
            *(_WITH_A_BASE if order.has_base else ()),
            *(["bitsandbytes"] if order.has_base and not self._tpu else ()),
            *_OF_A_STAGE.get(order.stage, ()),
        ]
        torch = (
            {"torch": "torch==2.9.0", "torch_xla": "torch_xla[tpu]==2.9.0"} if self._tpu else {"torch": "torch>=2.9"}
        )
        return {name: pins[name] for name in names} | torch


def _slug(job: Job) -> str:
    return f"staticfire-{job.id}"


def _inputs_slug(job: Job) -> str:
    return f"staticfire-{job.id.rpartition('-')[0]}-inputs"


def _package_folder(name: str) -> Path:
    """Returns a package's folder without importing the package."""
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent
