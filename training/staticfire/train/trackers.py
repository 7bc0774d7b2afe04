"""This module copies the metrics to TensorBoard and Weights & Biases. metrics.jsonl stays the primary record."""

import netrc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.config.extras import require_installed
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.engine.flags import RunFlags
from staticfire.runs.folder import RunFolder, RunRecord

Tracker = Callable[[Json], None]


def require_trackers(flags: RunFlags, *, installed: bool = True) -> None:
    """Raises if a tracker cannot work. `installed` also checks for its package, which Modal's image always has."""
    for name in ("tensorboard", "wandb"):
        if installed and getattr(flags, name):
            require_installed(f"--{name}", name)
    if not flags.wandb:
        return
    settings = wandb_environment()
    if "WANDB_API_KEY" not in settings and settings.get("WANDB_MODE") not in ("offline", "disabled"):
        raise InputError("--wandb needs an account. Set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline.")


def wandb_environment() -> dict[str, str]:
    """Returns the environment variables that let another machine log to Weights & Biases as this one does."""
    names = ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")
    settings = {name: value for name in names if (value := os.environ.get(name))}
    if "WANDB_API_KEY" in settings or not (Path.home() / ".netrc").is_file():
        return settings
    try:
        login = netrc.netrc().hosts.get("api.wandb.ai")
    except netrc.NetrcParseError as error:
        raise InputError(f"~/.netrc, where `wandb login` keeps its key, cannot be read: {error.msg}") from error
    return settings | ({"WANDB_API_KEY": login[2]} if login else {})


@contextmanager
def trackers(
    flags: RunFlags, run: RunFolder, record: RunRecord, step: int, workspace: Workspace
) -> Iterator[list[Tracker]]:
    with ExitStack() as stack:
        found = [_tensorboard(run.path / "tensorboard", step)] if flags.tensorboard else []
        if flags.wandb:
            found += stack.enter_context(_wandb(flags.wandb, run.name, record, workspace))
        yield found


def _tensorboard(folder: Path, first_step: int) -> Tracker:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(exist_ok=True)
    path = folder / f"events.out.tfevents.{time.time_ns()}"

    def write(**fields: Any) -> None:
        with path.open("ab") as file:  # not left open, which a volume's commit would object to
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def track(row: Json) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
        write(step=row["step"], summary={"value": values})

    write(file_version="brain.Event:2")
    write(step=first_step + 1, session_log={"status": SessionLog.START})  # hides steps that a kill undid
    return track


@contextmanager
def _wandb(project: str, name: str, record: RunRecord, workspace: Workspace) -> Iterator[list[Tracker]]:
    import wandb

    (folder := workspace.cache / "trackers").mkdir(parents=True, exist_ok=True)
    try:
        session = wandb.init(
            project=project,
            name=name,
            id=record.id,
            resume="allow",
            config=record.config,
            dir=workspace.local_copy(folder),
            settings=wandb.Settings(console="off", init_timeout=30, quiet=True),
        )
    except wandb.Error as error:
        warn(f"Training goes on without Weights & Biases, which failed to start: {error}")
        yield []
        return
    # Metrics are plotted against our own step, because theirs may never go back, and a resume can.
    session.define_metric("*", step_metric="step")
    try:
        yield [lambda row: session.log(dict(row))]
    finally:
        session.finish()
