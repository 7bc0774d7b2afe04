"""This module reads a pipeline's file, and checks all that needs no look at its data or its models."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from staticfire.cloud.stage import Stage, find_stage
from staticfire.cloud.uploads import MODEL_FLAGS, map_paths
from staticfire.config.errors import InputError
from staticfire.config.flags import Flags, Positive, build_config, did_you_mean, read_settings
from staticfire.config.storage import Json
from staticfire.config.tables import Cron, Name, TomlTable, parse_table
from staticfire.data.prepare import is_path
from staticfire.engine.flags import RunName
from staticfire.features.scripts.config import ScriptFlags

GATE = "[promote]"
"""The name of the step that scores the new model against the promoted one. No step of a file can have it."""
MOST_STEPS = 100
_LONGEST_NAMES = 72  # with its key, and a trial's number, a step's run still has a valid name
_REFERENCE = re.compile(r"@([\w-]+)(?:@(best|last|\d+)|/(.*))?", re.ASCII)
_OTHER_PATHS = ("out", "requirements", "states")
_NO_STEPS = {
    "serve": "It never ends. Serve the name that [promote] gives the model instead: the server follows it.",
    "chat": "It needs a person at the terminal.",
    "pipeline": "Copy that pipeline's steps into this file.",
    "train_scheduler": "It is a pipeline itself. Write train_world_model, train_strategist and export as steps.",
}
_NOT_FOR_STEPS = {
    "dry_run": "Give the pipeline --dry-run.",
    "fresh": "Give the pipeline --fresh.",
    "finish": "A budget ends a step in time.",
    "rollback": "Change the step's flags, and it starts again.",
    "pause_at": "The next step needs a finished model.",
    "nodes": "A cluster is declared before the job is priced, so launch that stage by itself.",
}


class Reference(NamedTuple):
    """@STEP is an earlier step's model or output, @STEP@last a checkpoint, and @STEP/PATH a file in that output."""

    step: str
    checkpoint: str | None
    path: str | None

    @classmethod
    def of(cls, value: str) -> "Reference | None":
        if not value.startswith("@"):
            return None
        if not (match := _REFERENCE.fullmatch(value)) or ".." in PurePosixPath(match[3] or "").parts:
            raise InputError(
                f"{value} is no reference. Write @STEP, @STEP@last or @STEP/FILE, or ./{value} for a file."
            )
        return cls(match[1], match[2], (match[3] or "").strip("/") or None)


def map_inputs(flags: Json, change: Any) -> Json:
    """Returns the flags with `change(flag, value)` in place of each value that names a file, a model or a run."""
    others = {name: change(name, flags[name]) for name in ("run", "states") if isinstance(flags.get(name), str)}
    return map_paths(flags, change) | others


def inputs_of(flags: Json) -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []
    map_inputs(flags, lambda name, value: found.append((name, value)) or value)  # type: ignore[func-returns-value]
    return found


@dataclass(frozen=True)
class StepSpec:
    name: str
    stage_name: str
    flags: Json
    """Paths are absolute, and references are as they were written."""

    @property
    def stage(self) -> Stage[Any, Any]:
        return find_stage(self.stage_name)

    @property
    def references(self) -> list[tuple[str, Reference]]:
        return [(name, found) for name, value in inputs_of(self.flags) if (found := Reference.of(value))]

    def config(self, **more: Any) -> Any:
        """Returns the stage's config, with stand-ins for the references that a config would refuse."""
        flags = self.flags | more
        if Reference.of(str(flags.get("run"))):
            flags["run"] = "step"
        if issubclass(self.stage.config, ScriptFlags) and Reference.of(str(flags.get("data"))):
            del flags["data"]
        return build_config(self.stage.config, flags)

    def with_checked(self, given: Json) -> "StepSpec":
        """Returns the step with flags that came from its `config`, whose stand-ins are references again."""
        references = {name: self.flags[name] for name in ("run", "data") if str(self.flags.get(name)).startswith("@")}
        return replace(self, flags=given | (references if "mix" not in given else {}))

    @contextmanager
    def blamed(self, key: str | None = None) -> Iterator[None]:
        with _blaming(self.name, key):
            yield


@contextmanager
def _blaming(step: str, key: str | None = None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        where = step if step == GATE else f"Step {step}"
        raise InputError(f"{where}{f', {key}' if key else ''}: {error}") from error


class _File(TomlTable):
    name: Name | None = None
    budget: Positive | None = None
    schedule: Cron | None = None
    cron_usd: Positive | None = None
    step: Annotated[list[Json], Field(min_length=1, max_length=MOST_STEPS)]
    promote: Json | None = None


class _StepHead(TomlTable):
    name: Name
    stage: str


class _GateHead(TomlTable):
    run: Annotated[str, Field(pattern="^@")]
    name: RunName = Field(alias="as")


@dataclass(frozen=True)
class PipelineSpec:
    path: Path
    name: str
    steps: list[StepSpec]
    """If the file has [promote], the last is the step that scores the model."""
    promote_as: str | None = None
    budget: float | None = None
    schedule: str | None = None
    cron_usd: float | None = None

    @classmethod
    def read(cls, path: Path, shared: Mapping[str, Any] | None = None) -> "PipelineSpec":
        """Reads the file. Each step gets those of the `shared` flags that its stage has."""
        values = read_settings(path, "--file")
        if isinstance(values.get("step"), dict):
            raise InputError(f"{path}: write each step as [[step]], with two brackets.")
        file = parse_table(_File, values, path)
        name = file.name or parse_table(_StepHead, {"name": path.stem, "stage": ""}, path).name
        folder = path.absolute().parent
        steps: list[StepSpec] = []
        for number, table in enumerate(file.step, 1):
            head = parse_table(_StepHead, _taken(table, "name", "stage"), f"{path}, step {number}")
            with _blaming(head.name, "name"):
                _require_new_name(name, head.name, steps)
            steps.append(_step(head.name, head.stage, table, folder, shared or {}))
        promote_as = None
        if file.promote is not None:
            gate = parse_table(_GateHead, _taken(file.promote, "run", "as"), f"{path}, {GATE}")
            promote_as = gate.name
            steps.append(_gate(file.promote | {"run": gate.run}, folder, shared or {}))
        if promote_as == name:
            raise InputError(f"{GATE}, as: {name} is the pipeline's own name. Give the model another.")
        for at, step in enumerate(steps):
            _require_earlier(step, steps[:at], steps[at:])
        return cls(path, name, steps, promote_as, file.budget, file.schedule, file.cron_usd)

    @property
    def requirements(self) -> str | None:
        """Returns the requirements of the scripts, which share one image on Modal."""
        scripts = (step for step in self.steps if issubclass(step.stage.config, ScriptFlags))
        if len(files := {step.flags.get("requirements") for step in scripts}) > 1:
            raise InputError("On Modal a pipeline's scripts share one image. Give them all the same requirements.")
        return next(iter(files), None)

    def as_file(self) -> Json:
        """Returns the values of a file that `read` turns into this pipeline."""
        tables = [
            {"name": step.name, "stage": step.stage_name}
            | {"trial_stage" if name == "stage" else name: value for name, value in step.flags.items()}
            for step in self.steps
            if step.name != GATE
        ]
        gate = {"as": self.promote_as} | self.steps[-1].flags if self.promote_as else None
        values = {"name": self.name, "budget": self.budget, "step": tables, "promote": gate}
        return {name: value for name, value in values.items() if value is not None}


def _taken(table: Json, *keys: str) -> Json:
    return {key: table.pop(key) for key in keys if key in table}


def _require_new_name(pipeline: str, name: str, earlier: list[StepSpec]) -> None:
    if any(step.name == name for step in earlier):
        raise InputError("an earlier step has that name. Give each its own.")
    if len(pipeline) + len(name) > _LONGEST_NAMES:
        raise InputError(f"with the pipeline's name it has more than {_LONGEST_NAMES} characters. Shorten either.")


def _gate(table: Json, folder: Path, shared: Mapping[str, Any]) -> StepSpec:
    if not table.keys() & {"data", "tasks"}:
        raise InputError(f"{GATE} needs data or tasks: rows that you trust, on which it scores both models.")
    if taken := table.keys() & {"against", "model", "checkpoint"}:
        raise InputError(
            f"{GATE}, {min(taken)}: it compares the step's own model with the promoted one. Drop that key."
        )
    return _step(GATE, "evaluate", table, folder, shared)


def _step(name: str, stage_name: str, table: Json, folder: Path, shared: Mapping[str, Any]) -> StepSpec:
    with _blaming(name, "stage"):
        stage = find_stage(stage_name)
        if stage_name in _NO_STEPS:
            raise InputError(f"{stage_name} cannot be a step. {_NO_STEPS[stage_name]}")
    flags = {key.replace("-", "_"): value for key, value in table.items()}
    if "config" in flags:
        with _blaming(name, "config"):
            flags = read_settings(folder / str(flags.pop("config")), "config") | flags
    if stage_name == "sweep" and "trial_stage" in flags:
        flags["stage"] = flags.pop("trial_stage")
    for key in flags.keys() & _NOT_FOR_STEPS.keys():
        with _blaming(name, key):
            raise InputError(f"a step cannot have that. {_NOT_FOR_STEPS[key]}")
    if stage.makes_run and "run" in flags:
        with _blaming(name, "run"):
            raise InputError("the pipeline names its steps' runs. [promote] gives a model a name that lasts.")
    flags |= {key: value for key, value in shared.items() if _takes(stage, key)}
    with _blaming(name), contextlib.chdir(folder):  # a config reads some files itself, such as a schema
        step = StepSpec(name, stage_name, _located(flags, folder))
        config: Flags = step.config()
        return step.with_checked(config.given())


def _takes(stage: Stage[Any, Any], flag: str) -> bool:
    return flag in stage.config.model_fields or stage.name == "sweep"


def _located(flags: Json, folder: Path) -> Json:
    def located(flag: str, value: str) -> str:
        path = str(folder / os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
        if flag == "run" or Reference.of(value) or not is_path(value):
            return value
        return path if flag not in MODEL_FLAGS or os.path.lexists(path.partition("@")[0]) else value

    others = {name: located(name, flags[name]) for name in _OTHER_PATHS if isinstance(flags.get(name), str)}
    return map_inputs(flags, located) | others


def _require_earlier(step: StepSpec, earlier: list[StepSpec], others: list[StepSpec]) -> None:
    names = [each.name for each in earlier]
    for flag, reference in step.references:
        with step.blamed(flag):
            if any(each.name == reference.step for each in others):
                raise InputError(f"@{reference.step} does not come before this step. Steps run in the file's order.")
            if reference.step not in names:
                raise InputError(f"there is no step {reference.step!r}.{did_you_mean(reference.step, names)}")
