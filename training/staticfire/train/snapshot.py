"""A trainer's state as files. They are the same whatever the device and the number of processes."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from staticfire.config.errors import RunError
from staticfire.config.storage import Json, read_json, write_json
from staticfire.engine.distributed import is_sharded, own_part, own_part_of, whole
from staticfire.engine.trainer import Trainer

CHECKPOINT_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    """A copy in host memory, so that training can go on while it is written."""

    files: dict[str, dict[str, Tensor]]
    state: Json

    @classmethod
    def take(cls, trainer: Trainer, extra: Json) -> "Snapshot":
        """Every process takes part, and only the leader keeps the tensors."""
        files: dict[str, dict[str, Tensor]] = {}
        for file, tensors in _tensors(trainer).items():
            for name, tensor in tensors.items():
                values = whole(tensor.detach())
                if trainer.team.leads:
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
    """Only the leader reads the folder: other machines may not see it."""
    team, files = trainer.team, _tensors(trainer)
    state = team.follow(lambda: _read_state(folder, files))
    for file, tensors in files.items():
        stored = safe_open(folder / file, "pt") if team.leads else None
        for name, tensor in tensors.items():
            values = (
                torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) if is_sharded(tensor) else tensor
            )
            if stored is not None:
                values.copy_(stored.get_tensor(name))
            team.broadcast(values.detach())
            if is_sharded(tensor):
                own_part(tensor).copy_(own_part_of(values, tensor))
    for name, tensor in _numbers(trainer).items():
        # A task may log more than it did when the checkpoint was written. Its new figures come last.
        (tensor[: len(state[name])] if name == "loss_totals" else tensor).copy_(torch.tensor(state[name]))
    trainer.step = state["step"]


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
    return {"skipped_steps": 0.0} | state  # which older checkpoints lack
