"""Finds a run's best model, or builds a model from one of its checkpoints. This needs no torch.

The run may be training meanwhile, so nothing is written in its folder. A checkpoint's model goes into the cache.
"""

import gc
import re
import shutil
from pathlib import Path
from typing import Annotated, Literal, Protocol, cast

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import Count
from staticfire.config.storage import DamagedError, Json, copy_folder, full_disk_errors, is_sealed, seal, verify
from staticfire.config.workspace import Workspace
from staticfire.runs.folder import RunFolder, RunRecord, no_checkpoint
from staticfire.runs.results import model_step

MODELS_FOLDER = "models"
"""This folder of the cache holds the models that were built from checkpoints."""
_KEPT_MODELS = 2


class ModelWriter(Protocol):
    """A training stage implements this to turn its checkpoints into models."""

    def config_of(self, record: RunRecord) -> Json:
        """Returns enough of the model's config.json to tell its size. This needs no torch."""

    def write(self, run: RunFolder, record: RunRecord, folder: Path, workspace: Workspace) -> None:
        """Completes a folder that has a checkpoint's model.safetensors."""


WRITERS: dict[str, ModelWriter] = {}
"""Maps each stage's name to its writer. `training_stage` adds the entries."""


def writer_of(name: str, record: RunRecord | None) -> ModelWriter:
    if not record or record.stage not in WRITERS:
        cause = f"its stage, {record.stage}, makes none here" if record else "it has no config.json"
        raise InputError(f"Run {name} has no model: {cause}.")
    return WRITERS[record.stage]


Checkpoint = int | Literal["best", "last"]


def _parse_checkpoint(value: object) -> object:
    if isinstance(value, str) and (word := value.strip().lower()) in ("best", "last"):
        return word
    try:
        return TypeAdapter(Count).validate_python(value)
    except ValidationError:
        raise ValueError("write best, last, or the number of a step") from None


CheckpointFlag = Annotated[Checkpoint, BeforeValidator(_parse_checkpoint)]


def split_step(value: str) -> tuple[str, Checkpoint | None]:
    """Reads RUN@STEP, RUN@best and RUN@last."""
    match = re.fullmatch(r"(.+)@(?:(\d{1,12})|(best|last))", value, re.ASCII)
    if not match:
        return value, None
    return match[1], int(match[2]) if match[2] else cast(Checkpoint, match[3])


def has_finished(run: RunFolder) -> bool:
    """Returns whether model/ is up to date. After a run is extended or killed, checkpoints may be newer."""
    result = run.result() or {}
    return is_sealed(run.model) and (not run.checkpoints.newest_step() or result.get("status") == "finished")


def _step_meant(run: RunFolder, checkpoint: Checkpoint | None) -> int:
    if isinstance(checkpoint, int):
        return checkpoint
    if not has_finished(run):
        return run.checkpoints.newest_step() if checkpoint == "last" else run.best_step_so_far()
    result = run.result() or {}
    steps = {"last": result.get("step"), "best": result.get("best_step"), None: None}
    return steps[checkpoint] or model_step(result)


def checkpoint_step(folder: Path) -> int | None:
    """Returns the step of a model that `model_of_run` built from a checkpoint, and None for any other folder."""
    match = re.fullmatch(r"(.+)-step-(\d+)", folder.name)
    return int(match[2]) if match and folder.parts[-4:-2] == (MODELS_FOLDER, match[1]) else None


def model_of_run(run: RunFolder, workspace: Workspace, checkpoint: Checkpoint | None = None) -> Path:
    """Returns the folder of the run's best model, or of that `checkpoint`."""
    if has_finished(run) and _step_meant(run, checkpoint) == model_step(run.result() or {}):
        return run.model
    step = checkpoint if isinstance(checkpoint, int) else None
    record = run.record()
    writer = writer_of(run.name, record)
    assert record
    root = workspace.cache / MODELS_FOLDER / run.name / record.id
    with workspace.claim(f"cache/models-{run.name}", wait=True):
        damaged: list[int] = []
        while chosen := _step_meant(run, checkpoint):
            if damaged and not (chosen := max(set(run.checkpoints.steps()) - set(damaged), default=0)):
                break
            if is_sealed(folder := root / f"{run.name}-step-{chosen}"):
                return folder
            if chosen not in (steps := run.checkpoints.steps()):
                if chosen != _step_meant(run, checkpoint):  # the run has pruned it just now
                    continue
                raise no_checkpoint(run.name, chosen, steps)
            try:
                _write(run, record, writer, chosen, folder, workspace)
                return folder  # even if the run has saved a newer one meanwhile
            except (DamagedError, FileNotFoundError) as error:
                if is_sealed(run.checkpoints.path(chosen)):  # or else the run has pruned it just now
                    if step or has_finished(run) or isinstance(error, FileNotFoundError):
                        raise
                    warn(f"{error}. Taking the newest sound checkpoint.")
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
