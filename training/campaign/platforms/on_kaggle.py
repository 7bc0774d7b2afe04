"""Kaggle: a private kernel for each job, with its code, checkpoint and data attached as private data sets."""

import importlib.util
import json
import math
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from training.campaign.files import FolderFiles
from training.campaign.platforms.kaggle_account import KaggleAccount
from training.campaign.platforms.platform import Order, Sight
from training.campaign.platforms.session import OUTCOME_FILE
from training.campaign.spec import PlatformSpec
from training.campaign.state import Job, Quota
from training.storage import Json, json_sha256

_EVERY_STAGE = ("filelock", "huggingface_hub", "numpy", "pydantic", "rich", "safetensors", "tokenizers", "jinja2")
_WITH_A_BASE = ("peft", "scikit-learn", "scipy", "transformers")


class KagglePlatform:
    has_heartbeat = False

    def __init__(self, spec: PlatformSpec) -> None:
        self._tpu, self.account = spec.accelerator == "tpu", KaggleAccount()
        self._files: dict[str, str] = {}

    def check(self) -> None:
        self.quota()

    def quota(self) -> Quota:
        return self.account.quota(self._tpu)

    def deliver(self, order: Order, run: Path, find_input: Callable[[str], Path]) -> None:
        """Each input is uploaded once for the campaign."""
        paths = {
            f"{name}/{path.relative_to(folder).as_posix()}": path
            for name in order.inputs
            for folder in [find_input(name)]
            for path in folder.rglob("*")
            if path.is_file()
        }
        self._files = {f"{json_sha256(name)[:16]}.bin": name for name in paths}
        with tempfile.TemporaryDirectory(dir=run.parent) as scratch:
            if not self.account.has_dataset(slug := _inputs_slug(order.job)):
                (folder := Path(scratch, "inputs")).mkdir()
                for flat, name in self._files.items():
                    (folder / flat).symlink_to(paths[name])
                self.account.create_dataset(slug, folder)
            (folder := Path(scratch, "job")).mkdir()
            with tarfile.open(folder / "job.bin", "w") as archive:
                archive.add(run, f"runs/{order.job.id}")
                for package in ("training", "staticfire_kernels"):
                    for path in (root := _package_folder(package)).rglob("*.py"):
                        archive.add(path, f"code/{package}/{path.relative_to(root).as_posix()}")
            self.account.create_dataset(_slug(order.job), folder)
        for slug in (_inputs_slug(order.job), _slug(order.job)):
            self.account.await_dataset(slug)

    def start(self, order: Order) -> None:
        # Asking for the device by name makes a machine that came without one an error, and not a slow job.
        hardware = (
            {"device": "xla"} if self._tpu else {"device": "cuda", "processes": 1 + (order.stage != "train_strategist")}
        )
        script = Path(__file__).with_name("kernel.py").read_text(encoding="utf-8")
        told: Json = {"stage": order.stage, "flags": order.flags | hardware, "files": self._files}
        told |= {"pause_at": order.pause_at, "deadline": order.job.deadline, "packages": self._packages(order)}
        told["environment"] = {"PJRT_DEVICE": "TPU"} if self._tpu else {}
        settings = {
            "code_file": "kernel.py",
            "machine_shape": "TpuV5E8" if self._tpu else "NvidiaTeslaT4",
            "enable_tpu" if self._tpu else "enable_gpu": True,
            "enable_internet": True,  # for pip
            "dataset_sources": [f"{self.account.user}/{slug}" for slug in (_inputs_slug(order.job), _slug(order.job))],
        }
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "kernel.py").write_text(f"{script}\n\nmain(json.loads({json.dumps(told)!r}))\n", "utf-8")
            self.account.push(
                _slug(order.job), Path(scratch), settings, math.ceil(order.job.deadline - time.time()) + 300
            )

    def look(self, job: Job) -> Sight:
        if not (status := self.account.status(_slug(job))):
            return Sight("absent")
        if status[0] in ("queued", "running", "cancel_requested", "new_script"):
            return Sight("running")
        with tempfile.TemporaryDirectory() as scratch:
            self.account.download(_slug(job), Path(scratch), f"^{OUTCOME_FILE}$")
            if (path := Path(scratch, OUTCOME_FILE)).exists():
                return Sight("ended", **json.loads(path.read_bytes()))
        return Sight(
            "ended", result={"status": "interrupted", "message": f"Kaggle ended it: {' '.join(status).strip()}."}
        )

    def stop(self, job: Job, force: bool) -> None:
        """Kaggle has no way to. The kernel stops itself."""

    def run_files(self, job: Job, scratch: Path) -> FolderFiles:
        self.account.download(_slug(job), scratch / "output", "^run/")
        return FolderFiles(scratch / "output" / "run")

    def clear(self, job: Job) -> None:
        self.account.delete_kernel(_slug(job))
        self.account.delete_dataset(_slug(job))

    def _packages(self, order: Order) -> dict[str, str]:
        """Kaggle's own torch stays, if it is new enough: it suits that machine's driver."""
        lines = (_package_folder("images") / "versions.txt").read_text().splitlines()
        pins = {line.split("==")[0]: line for line in lines}
        names = [
            *_EVERY_STAGE,
            *_WITH_A_BASE * (len(order.inputs) > 1),
            *("datasets", "trl") * (order.stage == "train_strategist"),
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
    """Without importing it."""
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent
