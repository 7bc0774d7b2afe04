"""This machine as a platform. A job is a process of its own, which outlives the tick that started it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import filelock

from staticfire.campaign.platforms.platform import JobRequest, JobStatus
from staticfire.campaign.platforms.session import ORDER_FILE, OUTCOME_FILE
from staticfire.campaign.spec import PlatformSpec
from staticfire.campaign.state import Job
from staticfire.config.children import import_environment
from staticfire.config.storage import copy_folder, write_json
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.runs.files import FolderFiles

_LOCK = "alive.lock"
_OWNER = "owner"
# It holds the lock for as long as it lives. Of the job and a supervisor that gives it up, one creates the owner file.
_PROGRAM = f"""
import filelock, os, pathlib, sys
folder = pathlib.Path(sys.argv[1])
with filelock.FileLock(folder / {_LOCK!r}):
    with open(folder / {_OWNER!r}, "x") as owner:
        owner.write(str(os.getpid()))
    from staticfire.campaign.platforms.session import main
    main(folder)
"""


class LocalPlatform:
    has_heartbeat = True

    def __init__(self, spec: PlatformSpec, workspace: Workspace) -> None:
        self._device = spec.device or "auto"
        self._workspace = workspace
        self._children: list[subprocess.Popen[bytes]] = []

    def check(self) -> None:
        from staticfire.engine.hardware import choose_hardware

        self._workspace.require_writable()
        if self._device != "xla":  # a TPU belongs to the first process that opens it
            choose_hardware(self._device, "auto")

    def quota(self) -> None:
        return None

    def deliver(self, order: JobRequest, run: Path, find_input: Callable[[str], Path]) -> None:
        (data := (folder := self._folder(order.job)) / "data").mkdir(parents=True)
        for name in order.inputs:
            (data / name).symlink_to(find_input(name))
        copy_folder(run, folder / "runs" / order.job.id)
        times = {"pause_at": order.pause_at, "deadline": order.job.deadline}
        write_json(folder / ORDER_FILE, {"stage": order.stage, "flags": order.flags | {"device": self._device}} | times)

    def start(self, order: JobRequest) -> None:
        (logs := self._workspace.home / "campaigns" / "logs").mkdir(exist_ok=True)
        with (logs / f"{order.job.id}.log").open("ab") as log:
            command = [sys.executable, "-c", _PROGRAM, str(self._folder(order.job))]
            environment = os.environ | import_environment()
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )
        self._children.append(child)

    def look(self, job: Job) -> JobStatus:
        self._children = [child for child in self._children if child.poll() is None]
        if not ((folder := self._folder(job)) / _OWNER).exists():
            return JobStatus("absent")
        alive = self._is_alive(job)
        ledger = Ledger.read(folder / "runs" / job.id)
        if alive:
            return JobStatus("running", str(ledger.seconds()))
        if not (folder / OUTCOME_FILE).exists():
            return JobStatus("ended")
        return JobStatus("ended", **json.loads((folder / OUTCOME_FILE).read_bytes()))

    def stop(self, job: Job, force: bool) -> None:
        if force:
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                (self._folder(job) / _OWNER).open("x").close()
        if (owner := self._folder(job) / _OWNER).exists() and self._is_alive(job) and (pid := owner.read_text()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL if force else signal.SIGTERM)

    def run_files(self, job: Job, scratch: Path) -> FolderFiles:
        return FolderFiles(self._folder(job) / "runs" / job.id)

    def clear(self, job: Job) -> None:
        if self._folder(job).exists():
            shutil.rmtree(self._folder(job))

    def _folder(self, job: Job) -> Path:
        return self._workspace.home / "campaigns" / job.id

    def _is_alive(self, job: Job) -> bool:
        try:
            with filelock.FileLock(self._folder(job) / _LOCK, timeout=0):
                return False
        except filelock.Timeout:
            return True
