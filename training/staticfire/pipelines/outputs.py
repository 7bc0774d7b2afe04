"""This module finds what a finished step has made, and puts it in place of the references to it."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from staticfire.cloud.stage import find_stage
from staticfire.cloud.uploads import MODEL_FLAGS
from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.pipelines.spec import Reference, map_inputs

_OUTPUT_FIELDS = ("out", "folder", "files", "model", "answers")
"""The first of these that a result has is the path that @NAME stands for."""


def model_run(stage: str, result: Json) -> str | None:
    """Returns the run that holds the step's model, if it trained one."""
    return result.get("best") if stage == "sweep" else result.get("run") if find_stage(stage).trains else None


def output_path(stage: str, result: Json, runs: Path | PurePosixPath) -> str | None:
    if run := model_run(stage, result):
        return str(runs / run / "model")
    return next((result[name] for name in _OUTPUT_FIELDS if isinstance(result.get(name), str)), None)


def with_outputs(flags: Json, finished: Mapping[str, tuple[str, Json]], runs: Path | PurePosixPath) -> Json:
    """Returns the flags without references. `finished` has each earlier step's stage and result."""

    def output(flag: str, value: str) -> str:
        if not (reference := Reference.of(value)):
            return value
        stage, result = finished[reference.step]
        run = model_run(stage, result)
        if run and flag in ("run", *MODEL_FLAGS) and not reference.path:
            return f"{run}@{reference.checkpoint}" if reference.checkpoint else run
        if not (path := output_path(stage, result, runs)):
            raise InputError(f"{value}: the result of {stage} names no output, as `out` or as `folder`.")
        return f"{path}/{reference.path}" if reference.path else path

    flags = map_inputs(flags, output)
    if "/" in str(flags.get("run")):  # a folder, which only --model takes
        flags["model"] = flags.pop("run")
    return flags
