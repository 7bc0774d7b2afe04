"""Write a model for plain transformers and llama.cpp, and publish it."""

from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from staticfire.cloud.launch import inference_flags
from staticfire.cloud.paid_calls import EXPORT
from staticfire.cloud.stage import Requirements, register
from staticfire.cloud.workflows import CpuStage
from staticfire.config.extras import require_installed
from staticfire.config.flags import Positive, Text
from staticfire.config.results import Result
from staticfire.config.workspace import Workspace
from staticfire.engine.flags import Repo
from staticfire.exporting.exporting import (
    EXPORT_FOLDER,
    export_model,
    export_name,
    file_sizes,
    is_current,
    publish,
    require_exportable,
)
from staticfire.exporting.gguf_file import TYPES
from staticfire.runs.hub_store import require_publishable
from staticfire.train.inference import ModelFlags


class Config(ModelFlags):
    """Export."""

    out: Text | None = None
    """The folder to write. Without it: export/ in the run's folder."""
    gguf: Text | None = None
    """Also write GGUF files of these types, separated by commas: F16, Q8_0, Q4_K_M."""
    publish: Repo | None = None
    """Upload all of it, with its card, to this Hub repo, OWNER/NAME."""
    public: bool = False
    """Let that repo be public. Without it, a new repo is private and a public one is refused."""
    replace: bool = False
    """Let it overwrite a repo that holds another model."""
    keep_current: bool = False
    """Write nothing if the folder holds an export of this very model, with these GGUF types."""
    max_usd: Positive | None = None
    """On Modal, stop before the command has cost this much. Without it: 2."""
    dry_run: bool = False
    """Check the model, the folder, llama.cpp and the write access, and write nothing."""

    @field_validator("gguf")
    @classmethod
    def _known_types(cls, value: str | None) -> str | None:
        types = list(dict.fromkeys(name.strip().upper() for name in (value or "").split(",")))
        if value and not set(types) <= set(TYPES):
            raise ValueError(f"choose from {', '.join(TYPES)}, and separate them by commas")
        return value and ",".join(types)

    @model_validator(mode="after")
    def _has_a_place(self) -> Self:
        if self.model and not self.out:
            raise ValueError("Only a run has a folder for its export. With --model, give --out.")
        if self.public and not self.publish:
            raise ValueError("--public is for --publish. Name the repo, or drop it.")
        return self


class ExportResult(Result):
    stage: str = "export"
    checkpoint: int | None = None
    folder: str
    files: dict[str, int] = Field(default_factory=dict)
    """This maps each file's name to its size in bytes."""
    kept: bool = False
    published: str | None = None

    def lines(self) -> list[str]:
        if self.dry_run:
            return [f"Nothing stands in the way of an export to {self.folder}. Nothing was written."]
        weights = {name: size for name, size in self.files.items() if name.endswith((".gguf", ".safetensors"))}
        return [
            f"{self.folder} is up to date:" if self.kept else f"Wrote {self.folder}, and checked it by loading it:",
            *(f"  {name}  {size / 1e6:,.1f} MB" for name, size in weights.items()),
            *([f"Published to {self.published}."] if self.published else []),
        ]


def export(config: Config, workspace: Workspace) -> ExportResult:
    config = config.pinned(workspace)
    found = config.finished(workspace)
    run = config.run_folder(workspace)
    out = run.path / EXPORT_FOLDER if run and not config.out else Path(str(config.out)).expanduser()
    types = config.gguf.split(",") if config.gguf else []
    if types:
        require_installed("--gguf", "gguf")
    require_exportable(found, types, out)
    if config.publish:
        require_publishable(config.publish, export_name(found, run), config.replace, create=False, public=config.public)
    result = ExportResult(
        run=config.run, folder=str(out), **config.model_dump(include={"checkpoint"}, exclude_none=True)
    )
    if config.dry_run:
        return result.but(dry_run=True)
    if config.keep_current and is_current(out, found, types):
        result = result.but(files=file_sizes(out), kept=True)
    else:
        result = result.but(**export_model(found, run, types, out, workspace))
    if not config.publish:
        return result
    return result.but(published=publish(out, config.publish, export_name(found, run), config.replace, config.public))


STAGE = register(
    CpuStage(
        name="export",
        about=__doc__,
        config=Config,
        run=export,
        result=ExportResult,
        requires=Requirements(EXPORT),
        check=inference_flags,
    )
)
