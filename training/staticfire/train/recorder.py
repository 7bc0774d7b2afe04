"""This module saves and restores a trainer's state. A background thread writes checkpoints and metrics in order.

The device keeps working through a checkpoint. And because commits happen on that thread too, no file is
ever open during one, which a Modal volume would refuse.
"""

import shutil
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from staticfire.config.errors import RunError
from staticfire.config.results import Metric
from staticfire.config.storage import Json, read_json, seal, write_json
from staticfire.engine.compiling import CompileHeartbeat
from staticfire.engine.distributed import is_sharded, own_part, own_part_of, whole
from staticfire.engine.stopping import Supervisor
from staticfire.engine.trainer import Trainer
from staticfire.migrations.runs import upgrade_checkpoint
from staticfire.runs.folder import RunFolder

CHECKPOINT_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    """A snapshot copies the trainer's state to host memory, so that training can go on while it is written."""

    files: dict[str, dict[str, Tensor]]
    state: Json

    @classmethod
    def take(cls, trainer: Trainer, extra: Json) -> "Snapshot":
        """Copies the trainer's state. Every process must call this, and only the leader keeps the tensors."""
        files: dict[str, dict[str, Tensor]] = {}
        for file, tensors in _tensors(trainer).items():
            for name, tensor in tensors.items():
                values = whole(tensor.detach())
                if trainer.group.leads:
                    files.setdefault(file, {})[name] = values.to("cpu", copy=True).contiguous()
        numbers = {name: tensor.tolist() for name, tensor in _numbers(trainer).items()}
        return cls(files, {"format_version": CHECKPOINT_VERSION, "step": trainer.step} | numbers | extra)

    def write(self, folder: Path) -> None:
        for file, tensors in self.files.items():
            try:
                save_file(tensors, folder / file)
            except SafetensorError as error:  # which is how it reports a full disk
                raise OSError(f"{folder / file}: {error}") from error
        write_json(folder / "state.json", self.state)


@torch.no_grad()
def restore(trainer: Trainer, folder: Path) -> None:
    """Restores the trainer from a checkpoint. Only the leader reads it, because other machines may not see it."""
    state = _load(trainer, folder, _tensors(trainer))
    for name, tensor in _numbers(trainer).items():
        # A task may log more than it did when the checkpoint was written. Its new figures come last.
        (tensor[: len(state[name])] if name == "loss_totals" else tensor).copy_(torch.tensor(state[name]))
    trainer.step = state["step"]


def load_weights(trainer: Trainer, folder: Path) -> None:
    """Loads only a checkpoint's weights, to evaluate them. The trainer cannot continue from there."""
    _load(trainer, folder, {"model.safetensors": _tensors(trainer)["model.safetensors"]})


@torch.no_grad()
def _load(trainer: Trainer, folder: Path, files: dict[str, dict[str, Tensor]]) -> Json:
    group = trainer.group
    state = group.follow(lambda: _read_state(folder, files))
    for file, tensors in files.items():
        stored = safe_open(folder / file, "pt") if group.leads else None
        for name, tensor in tensors.items():
            values = (
                torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) if is_sharded(tensor) else tensor
            )
            if stored is not None:
                values.copy_(stored.get_tensor(name))
            group.broadcast(values.detach())
            if is_sharded(tensor):
                own_part(tensor).copy_(own_part_of(values, tensor))
    return state


def _tensors(trainer: Trainer) -> dict[str, dict[str, Tensor]]:
    return {
        "model.safetensors": trainer.optimizer.parameters | trainer.buffers(),
        "optimizer.safetensors": trainer.optimizer.state,
    }


def _numbers(trainer: Trainer) -> dict[str, Tensor]:
    scale = trainer.loss_scale
    scaling = {
        "loss_scale": scale.value,
        "loss_scale_good_steps": scale.good_steps,
        "skipped_steps": scale.skipped_steps,
    }
    return {"loss_totals": trainer.loss_totals} | scaling


def _read_state(folder: Path, files: dict[str, dict[str, Tensor]]) -> Json:
    state = read_json(folder / "state.json", CHECKPOINT_VERSION)
    for file, tensors in files.items():
        with safe_open(folder / file, "pt") as stored:
            if unmatched := set(stored.keys()) ^ set(tensors):
                raise RunError(f"{folder / file} belongs to another model: only one of them has {min(unmatched)}.")
    return upgrade_checkpoint(state)


class Recorder:
    """Writes a run's files on a background thread. In a process group, only the `active` recorder does anything."""

    def __init__(self, run: RunFolder, supervisor: Supervisor, keep_checkpoints: int, active: bool) -> None:
        self.run = run
        self._supervisor = supervisor
        self._keep = keep_checkpoints
        self._active = active
        self.best_by: Metric | None = None
        """This held-out metric ranks the checkpoints. The best one is never pruned."""
        self.write_log: Callable[[], None] = run.write_log
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._pending: deque[Future[None]] = deque()
        self._alive_at = time.monotonic()
        self._heartbeat = CompileHeartbeat(lambda: self.submit(supervisor.keep_alive))

    def submit(self, write: Callable[[], None]) -> None:
        if self._active:
            self._pending.append(self._thread.submit(write))

    def poll(self) -> None:
        """Raises the error of any failed write, and shows the supervisor that the loop is alive."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        if time.monotonic() - self._alive_at >= 1:
            self._alive_at = time.monotonic()
            self.submit(self.write_log)
            self.submit(self._supervisor.keep_alive)

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        self._heartbeat.close()
        self.submit(self.write_log)
        self._thread.shutdown()
        self.wait()

    def rewind(self, step: int) -> None:
        self.submit(lambda: self.run.amend_log(step, {}))

    def log(self, row: Json) -> None:
        self.submit(lambda: self.run.log(self._supervisor.logged(row)))

    def amend(self, row: Json) -> None:
        self.submit(lambda: self.run.amend_log(row["step"], self._supervisor.logged(row)))

    def checkpoint(self, snapshot: Snapshot) -> None:
        def write() -> None:
            step = snapshot.state["step"]
            try:
                with self.run.checkpoints.writing(step) as folder:
                    snapshot.write(folder)
            except OSError as error:
                raise RunError(
                    f"Could not write the checkpoint of step {step}: {error}. Earlier checkpoints are intact. "
                    "Free some disk space, and repeat the command."
                ) from error
            self._supervisor.saved(folder)
            best = self.run.best_checkpoint(self.best_by)
            self.run.checkpoints.prune(self._keep, best["step"] if best else None)

        self.submit(write)

    def model(self, step: int, describe: Callable[[Path], None]) -> None:
        """Writes model/ from the checkpoint of this step."""

        def write() -> None:
            folder = self.run.model
            if folder.exists():  # from before the target was raised
                shutil.rmtree(folder)
            folder.mkdir()
            shutil.copyfile(self.run.checkpoints.path(step) / "model.safetensors", folder / "model.safetensors")
            describe(folder)
            seal(folder)

        self.submit(write)
