"""This module wraps the stages as Python functions, and loads models. public.py offers both to users."""

import inspect
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

from staticfire.cloud.stage import R, Stage, find_stage, model_kind
from staticfire.cloud.uploads import PATH_FLAGS
from staticfire.config.errors import InputError, RunError
from staticfire.config.extras import naming_missing_extras
from staticfire.config.flags import build_config, help_text
from staticfire.config.storage import json_sha256, write_atomically
from staticfire.config.workspace import Workspace
from staticfire.engine.flags import Precision
from staticfire.engine.stopping import signals_delivered_afterwards
from staticfire.models.base import base_folder, read_about
from staticfire.models.saved import SavedModel
from staticfire.train.inference import InferenceFlags

_PATHS = (*PATH_FLAGS, "file", "out", "requirements", "states", "gguf")
_ROWS = {"data": "text", "val_data": "text", "prompts": "prompt", "queries": "query", "states": "state"}
"""These flags take a list of rows in place of a file. Each maps to the column that a row fills if it is no dict."""
_PLAIN_DATA = ("json_schema", "tools", "logit_bias")
_JOINED = {"gguf": ",".join, "lora_targets": ",".join, "args": shlex.join}


class StageFunction(Generic[R]):
    """Runs a stage on this machine, with its flags as keywords.

    A run that pauses at a limit is a result. A failure raises a StaticfireError. An interrupt saves, and then raises.
    """

    def __init__(self, stage: Stage[Any, R]) -> None:
        self.stage = stage
        self.__name__ = stage.name
        fields = stage.config.model_fields
        self.__doc__ = "\n".join(
            [str(stage.about), "", *(f"{name}: {help_text(each)}" for name, each in fields.items())]
        )
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = []
        for name, field in fields.items():
            kind: Any = field.annotation | Path if name in _PATHS else field.annotation
            kind = kind | Sequence[Any] if name in (*_ROWS, *_JOINED, *stage.config.repeatable, "choices") else kind
            kind = Any if name in _PLAIN_DATA else kind
            default = inspect.Parameter.empty if field.is_required() else field.default
            parameters.append(inspect.Parameter(name, keyword, default=default, annotation=kind))
        parameters.append(inspect.Parameter("config", keyword, default=None, annotation=str | Path | None))
        if stage.config.model_config.get("extra") == "allow":
            parameters.append(inspect.Parameter("other_flags", inspect.Parameter.VAR_KEYWORD))
        self.__signature__ = inspect.Signature(parameters, return_annotation=stage.result)

    def __call__(self, *, config: str | Path | None = None, **flags: Any) -> R:
        workspace = Workspace()
        try:
            values = {name: _as_flag(name, value, workspace) for name, value in flags.items()}
            checked = build_config(self.stage.config, values, str(config) if config else None)
            with signals_delivered_afterwards():
                result = self.stage(checked, workspace)
        except OSError as error:
            raise RunError(str(error)) from error
        if result.reason == "SIGINT":  # the caller's own handler has not raised
            raise KeyboardInterrupt
        if failure := result.exception():
            raise failure
        return result

    def __repr__(self) -> str:
        return f"<function staticfire.{self.__name__}>"


def stage_function(name: str) -> StageFunction[Any]:
    """Returns the function of any stage, such as one that another package registers."""
    return StageFunction(find_stage(name))


def load(name: str | os.PathLike[str], device: str = "auto", precision: Precision | None = None) -> Any:
    """Loads a run (RUN@STEP for one checkpoint), a model's folder, or OWNER/NAME from the Hub.

    A language model has `generate`, a router has `route`, and a train_custom run is its own torch module.
    `precision` is a language model's. Without it, one on CUDA has 16 bits.
    """
    name = os.fspath(name)
    workspace = Workspace()
    flags = build_config(InferenceFlags, {"model": name, "device": device, "precision": precision})
    if folder := base_folder(name, workspace):
        about = read_about(folder)
    elif "task" in (about := SavedModel.find(name, workspace).about):
        raise InputError(f"{name} brings code of its own. Download it and read it, and then load its folder.")
    with naming_missing_extras(name):
        return model_kind(about).open(name, flags, workspace)


def _as_flag(name: str, value: object, workspace: Workspace) -> object:
    if isinstance(value, os.PathLike):
        return str(Path(value).expanduser().absolute())  # so that it is never taken for a run or a Hub name
    if not isinstance(value, list | tuple):
        return value
    if name in _JOINED:
        return _JOINED[name](map(str, value))
    if name not in _ROWS:
        return value
    if name == "data" and value and all(isinstance(row, os.PathLike) for row in value):
        return [_as_flag(name, path, workspace) for path in value]
    if not value or any(isinstance(row, os.PathLike) for row in value):
        raise InputError(f"{name} is a list of {'paths' if value else 'nothing'}. Give rows, or one file or folder.")
    rows = [row if isinstance(row, Mapping) and _ROWS[name] != "state" else {_ROWS[name]: row} for row in value]
    try:
        content = "".join(json.dumps(row) + "\n" for row in rows)
    except TypeError as error:
        raise InputError(f"{name} has a row that is not text or plain data: {error}.") from error
    # The run's record names this file, so it stays.
    (path := workspace.cache / "rows" / json_sha256(content)[:12] / f"{name}.jsonl").parent.mkdir(
        parents=True, exist_ok=True
    )
    write_atomically(path, content.encode())
    return str(path)
