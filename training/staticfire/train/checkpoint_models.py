"""How a stage that trains on the loop makes a model from one of its checkpoints."""

from dataclasses import dataclass
from pathlib import Path

from staticfire.config.errors import InputError
from staticfire.config.storage import Json, is_sealed
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.models.base import reopen_base
from staticfire.models.saved import stage_base
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.train.config import RunConfig
from staticfire.train.identity import resumed


@dataclass(frozen=True)
class CheckpointModels:
    kind: type[RunConfig]

    def config_of(self, record: RunRecord) -> Json:
        return resumed(self.kind.model_construct(), record).trained_config()

    def write(self, run: RunFolder, record: RunRecord, folder: Path, workspace: Workspace) -> None:
        if not is_sealed(data := workspace.data / record.data_name):
            raise InputError(
                f"A checkpoint needs the tokenizer in its run's prepared data, and {data} is gone. Repeat the "
                f"training command of {run.name}, which prepares it again."
            )
        base = stage_base(reopen_base(record.base, workspace), workspace) if record.base else None
        resumed(self.kind.model_construct(), record).having(base).describe_checkpoint(Corpus.open(data), run, folder)
