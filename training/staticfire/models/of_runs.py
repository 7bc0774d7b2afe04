"""The model of a run: the one that it finished with, or one that is made from a checkpoint. No torch here.

The run may be training meanwhile, so nothing is written in its folder. A checkpoint's model goes into the cache.
"""

import gc
import re
import shutil
from pathlib import Path
from typing import Protocol

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import DamagedError, Json, copy_folder, full_disk_errors, is_sealed, seal, verify
from staticfire.config.workspace import Workspace
from staticfire.runs.folder import RunFolder, RunRecord, no_checkpoint

MODELS_FOLDER = "models"
"""In the cache."""
_KEPT_MODELS = 2


class ModelWriter(Protocol):
    """A training stage's knowledge of its models."""

    def config_of(self, record: RunRecord) -> Json:
        """As much of its config.json as tells the model's size. This needs no torch."""

    def write(self, run: RunFolder, record: RunRecord, folder: Path, workspace: Workspace) -> None:
        """Completes a folder that has a checkpoint's model.safetensors."""


WRITERS: dict[str, ModelWriter] = {}
"""By stage. `training_stage` adds each one's."""


def writer_of(name: str, record: RunRecord | None) -> ModelWriter:
    if not record or record.stage not in WRITERS:
        cause = f"its stage, {record.stage}, makes none here" if record else "it has no config.json"
        raise InputError(f"Run {name} has no model: {cause}.")
    return WRITERS[record.stage]


def split_step(value: str) -> tuple[str, int | None]:
    """Reads RUN@STEP."""
    match = re.fullmatch(r"(.+)@(\d{1,12})", value, re.ASCII)
    return (match[1], int(match[2])) if match else (value, None)


def has_finished(run: RunFolder, step: int | None = None) -> bool:
    """Whether model/ is the model to use. After a raise or a kill, checkpoints may be newer."""
    newest = run.checkpoints.newest_step()
    result = run.result() or {}
    return is_sealed(run.model) and (not newest or result.get("status") == "finished") and step in (None, newest)


def checkpoint_step(folder: Path) -> int | None:
    """Of a model that `model_of_run` made from a checkpoint."""
    match = re.fullmatch(r"(.+)-step-(\d+)", folder.name)
    return int(match[2]) if match and folder.parts[-4:-2] == (MODELS_FOLDER, match[1]) else None


def model_of_run(run: RunFolder, workspace: Workspace, step: int | None = None) -> Path:
    """Without a `step`, the newest that is sound."""
    if has_finished(run, step):
        return run.model
    record = run.record()
    writer = writer_of(run.name, record)
    assert record
    root = workspace.cache / MODELS_FOLDER / run.name / record.id
    with workspace.claim(f"cache/models-{run.name}", wait=True):
        damaged: list[int] = []
        while chosen := step or max(set(run.checkpoints.steps()) - set(damaged), default=0):
            if is_sealed(folder := root / f"{run.name}-step-{chosen}"):
                return folder
            if chosen not in (steps := run.checkpoints.steps()):
                raise no_checkpoint(run.name, chosen, steps)
            try:
                _write(run, record, writer, chosen, folder, workspace)
                return folder  # even if the run has saved a newer one meanwhile
            except (DamagedError, FileNotFoundError) as error:
                if is_sealed(run.checkpoints.path(chosen)):  # or else the run has pruned it just now
                    if step or isinstance(error, FileNotFoundError):
                        raise
                    warn(f"{error}. Going back to the checkpoint before it.")
                    damaged.append(chosen)
    raise InputError(f"Run {run.name} has no finished model and no sound checkpoint yet. Repeat its command.")


def announce(name: str, folder: Path) -> None:
    if step := checkpoint_step(folder):
        say(f"Using the checkpoint of step {step:,} of run {name}.")


def _write(
    run: RunFolder, record: RunRecord, writer: ModelWriter, step: int, folder: Path, workspace: Workspace
) -> None:
    advice = "The run is intact. Free some disk space, and repeat the command."
    with full_disk_errors(advice), workspace.scratch(f"cache/models-{run.name}") as built:
        verify(checkpoint := run.checkpoints.path(step))
        shutil.copyfile(checkpoint / "model.safetensors", built / "model.safetensors")
        writer.write(run, record, built, workspace)
        seal(built)
        for old in sorted(folder.parents[1].glob("*/*"), key=lambda path: path.stat().st_mtime)[: 1 - _KEPT_MODELS]:
            shutil.rmtree(old)
        copy_folder(built, folder)
    gc.collect()  # a model that is still alive keeps its files open, and a volume could not commit
    workspace.commit()
