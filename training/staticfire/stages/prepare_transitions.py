"""Turn KernelX's raw state_transitions.jsonl into a folder of training, validation and test transitions."""

from pathlib import Path

from staticfire.cloud.stage import Stage, register
from staticfire.config.flags import Flags, Text
from staticfire.config.workspace import Workspace
from staticfire.data.flags import Encoding
from staticfire.features.linux_scheduler.results import TransitionsResult


class Config(Flags):
    """Transitions."""

    data: Text
    """The raw file, or the folder that has it as state_transitions.jsonl."""
    out: Text
    """The folder to write."""
    base: Text | None = None
    """The model that the folder should name as the base to train."""
    encoding: Encoding | None = None
    """The file's encoding, if it is neither UTF-8 nor marked by a byte-order mark."""
    dry_run: bool = False
    """Read, check and split all of it, and write nothing."""


def prepare_transitions(config: Config, workspace: Workspace) -> TransitionsResult:
    from staticfire.data.readers.decoding import DataFile
    from staticfire.data.readers.folders import existing_path
    from staticfire.features.linux_scheduler.splits import read_raw, split_in_time, write_splits
    from staticfire.features.linux_scheduler.transition_folder import require_free

    require_free(out := Path(config.out).expanduser())
    path = existing_path(config.data)
    result = TransitionsResult(stage="prepare_transitions", rows={})
    rows = read_raw(DataFile(path / "state_transitions.jsonl" if path.is_dir() else path, config.encoding))
    if config.dry_run:
        return result.but(dry_run=True, rows={name: len(part) for name, part in split_in_time(rows).items()})
    return result.but(**write_splits(rows, out, {"model": {"name": config.base}} if config.base else {}))


STAGE = register(
    Stage(name="prepare_transitions", about=__doc__, config=Config, run=prepare_transitions, result=TransitionsResult)
)
