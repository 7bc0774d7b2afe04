"""What every Modal launch can refuse on the laptop."""

from pathlib import Path

from training.cloud.remote import RemoteVolume
from training.engine.flags import RUN_NAME
from training.errors import InputError
from training.flags import did_you_mean
from training.storage import MANIFEST
from training.workspace import Workspace


def require_finished(name: str, runs: RemoteVolume) -> None:
    if name not in (known := runs.names("")):
        local = f" For the one on this machine, give the folder {Workspace().runs / name / 'model'}."
        hint = local if (Workspace().runs / name).exists() else did_you_mean(name, known) or " `runs` lists them."
        raise InputError(f"There is no run {name!r} on Modal.{hint}")
    if MANIFEST not in runs.names(f"{name}/model"):
        raise InputError(f"Run {name} has no finished model on Modal yet. `runs` shows how far it is.")


def is_remote_run(value: str, runs: RemoteVolume) -> bool:
    """Raises if it can only be a run, and Modal has no such finished one."""
    if is_run := bool(RUN_NAME.fullmatch(value)) and not Path(value).exists():
        require_finished(value, runs)
    return is_run


def require_modal_device(device: str) -> None:
    if device in ("mps", "xla") or device.removesuffix(":0").startswith("cuda:"):
        raise InputError(f"A Modal container has no --device {device}. Drop it, and choose with --gpu.")
