"""Train your own model with your own loss, from a Python file that defines a staticfire.Task."""

import dataclasses
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import ConfigDict, Field, model_validator

from staticfire.cloud.uploads import PATH_FLAGS
from staticfire.cloud.workflows import TrainingStage, training_stage
from staticfire.config.console import counted
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Positive, Text, build_config, flag, peek
from staticfire.config.results import Metric
from staticfire.config.storage import Json, json_sha256, seal, write_json
from staticfire.config.workspace import Workspace, files_in
from staticfire.data.cache import cached_folder
from staticfire.data.corpus.folder import CORPUS_FILE, CORPUS_VERSION, Corpus
from staticfire.data.prepare import is_prepared_name, prepared_folder
from staticfire.data.preview import Preview
from staticfire.data.readers.folders import existing_path
from staticfire.data.readers.sources import content_sha256
from staticfire.engine.flags import TARGETS, RecipeFlags, RunFlags
from staticfire.engine.workload import Workload
from staticfire.evaluation.kinds import ModelKind
from staticfire.features.custom.task import CUSTOM_KIND, TaskFile
from staticfire.models.base import base_folder
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.train.config import RunConfig
from staticfire.train.job import MOST_BUDGET_PASSES, DataBuilder, TaskBuilder, TrainingJob

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.features.custom.training import CustomTask

_DEFAULTS = {"optimizer": "adamw", "lr": 1e-3, "batch": 32}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskPreview(Preview):
    defaults: Json
    """These are the task's own flags, and its defaults for Staticfire's."""
    workload: Workload


class Config(RunConfig):
    """Task (part of the recipe)."""

    model_config = ConfigDict(extra="allow")  # the task's own flags
    stage: ClassVar[str] = "train_custom"

    task: Text | None = None
    """The Python file. With it, --help also lists the task's own flags. A named run resumes without it."""
    data: Text | None = None
    """A file or a folder, whose path the task's datasets() gets. The run keeps a copy."""

    tokens: Count | None = None
    """The target in rows. Without a target or --hours: the task's own default, or 3 passes."""
    batch: Annotated[Count, Field(le=2**20)] | None = None
    """Rows in one optimiser step. Without it: the task's own default, or 32."""
    lr: Positive | None = None
    """The peak learning rate. Without it: the task's own default, or 0.001."""
    eval_tokens: Count = 262_144
    """The most held-out rows that an evaluation scores."""

    @model_validator(mode="after")
    def _not_published(self) -> Self:
        if self.publish:
            raise ValueError("--publish writes language models. Keep this one's checkpoints with --hf-repo.")
        return self

    def files_of(self, name: str, path: Path) -> list[Path] | None:
        return TaskFile.find(path).files if name == "task" else files_in(path, hidden=False)

    def source(self) -> Json:
        paths = self.model_dump(include={"task", "data"}, exclude_none=True)
        return {name: str(Path(value).expanduser().absolute()) for name, value in paths.items()}

    def recipe(self) -> Json:
        return self.model_dump(exclude={*RunFlags.model_fields, "task", "data"})


class CustomData(DataBuilder):
    """Copies the task's code and its data into one folder."""

    config: Config
    asked: Config

    def prepare(self, workspace: Workspace) -> Corpus:
        if kept := self._kept(workspace):
            return kept
        about, files = _inputs(self.asked, self.job.record)
        key = about["train"]["sha256"][:12]
        return Corpus.open(cached_folder(workspace, "task", key, lambda to, _: _write(about, files, to, False))[0])

    def preview(self, workspace: Workspace, seconds: float, sample_in: Path | None = None) -> Preview:
        if kept := self._kept(workspace):
            return self.preview_of(kept)
        with tempfile.TemporaryDirectory(prefix="staticfire-") as scratch:
            folder = (sample_in or Path(scratch)) / "sample-000000000000"
            _write(*_inputs(self.asked, self.job.record), folder, True)
            preview = self.preview_of(Corpus.open(folder))
        return preview if sample_in else dataclasses.replace(preview, sample=None)

    def preview_of(self, corpus: Corpus) -> Preview:
        """Builds the model and the data sets, and takes a pass over two rows."""
        task = CustomBuilder(self.job).build(corpus)
        file = _task_file(corpus)
        own = file.task(self.config.model_extra or {})
        rows = len(task.train_rows)
        if unknown := own.defaults.keys() - RecipeFlags.model_fields.keys():
            raise InputError(f"{file.path.name} has a default for {min(unknown)}, which is no flag of the recipe.")
        with file.blamed():
            workload = task.measure()
        note = f"{file.path.name} has {counted(rows, 'training row')}, and holds out {len(task.held_out_rows):,}."
        defaults = own.model_dump(mode="json") | own.defaults
        return TaskPreview(
            0, rows, True, note, None, corpus, False, unit="example", defaults=defaults, workload=workload
        )

    def stored_bytes(self) -> int | None:
        return sum(file.stat().st_size for file in files_in(Path(self.config.data))) if self.config.data else 0

    def _kept(self, workspace: Workspace) -> Corpus | None:
        """Returns the copy of the code and the data that a run has, if the command names no others."""
        asked = self.asked
        record = self.job.record
        if not asked.task and asked.data and is_prepared_name(asked.data):
            return Corpus.open(prepared_folder(asked.data, workspace))
        if record and not asked.source() and (workspace.data / record.data_name).is_dir():
            return Corpus.open(workspace.data / record.data_name)
        return None


class CustomBuilder(TaskBuilder):
    config: Config

    def checked(self) -> TrainingJob:
        if not self.config.task:
            return self.job
        own = build_config(_flags_of(TaskFile.find(self.config.task)), self.config.model_extra or {})
        return self.job.with_flags(**own.model_dump(mode="json", exclude_unset=True))

    def for_data(self, data: Preview) -> TrainingJob:
        assert isinstance(data, TaskPreview)
        has_target = self.config.hours or self.config.given().keys() & set(TARGETS)
        defaults = {name: value for name, value in data.defaults.items() if not (has_target and name in TARGETS)}
        given = {name: value for name, value in self.config.given().items() if name in self.config.recipe()}
        return self.job.with_recipe(_DEFAULTS | defaults | given).but(row_tokens=1.0, measured=data.workload)

    def default_epochs(self) -> float | None:
        return 3

    def most_passes(self) -> float:
        return MOST_BUDGET_PASSES

    def target_tokens(self, parameters: int, train_tokens: float) -> float | None:
        return super().target_tokens(10**15, train_tokens)  # no rule of tokens a parameter applies

    def workload(self) -> Workload:
        assert self.job.measured and self.config.batch
        return dataclasses.replace(
            self.job.measured,
            batch=self.config.batch,
            optimizer=self.config.optimizer,
            low_memory=self.config.low_memory,
        )

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        return _task_file(corpus).task_class().metrics

    def main_metric(self, declared: Sequence[Metric]) -> Metric | None:
        """Returns the task's own held-out metric if it has one, and otherwise the held-out loss."""
        return super().main_metric([each for each in declared if each not in _METRICS]) or super().main_metric(declared)

    def build(self, corpus: Corpus) -> "CustomTask":
        from staticfire.features.custom.training import CustomTask

        data = corpus.folder / corpus.meta["data"] if corpus.meta["data"] else None
        return CustomTask(
            _task_file(corpus), dict(self.config.model_extra or {}), data, self.config.seed, self.config.batch or 1
        )

    def describe_checkpoint(self, corpus: Corpus, run: RunFolder, folder: Path) -> None:
        self.build(corpus).describe_model(folder)

    def shrunk(self) -> Json:
        return {"batch": min(self.config.batch or 2, 2)}

    def can_trace(self) -> bool:
        return False

    def load_model(self, folder: Path) -> object:
        from staticfire.features.custom.training import load_model

        return load_model(folder)


def _flags_of(file: TaskFile) -> type[Flags]:
    reserved = {*Config.model_fields, *PATH_FLAGS, "command", "config", "help", "json"}
    if taken := (own := file.task_class()).model_fields.keys() & reserved:
        fix = "Set it in `defaults`" if min(taken) in RecipeFlags.model_fields else "Choose another name"
        raise InputError(f"{file.path.name} declares {flag(min(taken))}, which is Staticfire's own flag. {fix}.")
    return own


def _task_file(corpus: Corpus) -> TaskFile:
    return TaskFile.find(corpus.folder / corpus.meta["task"])


def _inputs(asked: Config, record: RunRecord | None) -> tuple[Json, dict[str, Path]]:
    """Returns the corpus.json of a folder that holds the code and the data, and that folder's files."""
    if "task" not in (source := (record.source if record else {}) | asked.source()):
        raise InputError("--task is needed: a Python file that defines a staticfire.Task. examples/ has two.")
    file = TaskFile.find(source["task"])
    root = existing_path(source["data"]) if "data" in source else None
    data = {f"data/{path.relative_to(root.parent).as_posix()}": path for path in files_in(root)} if root else {}
    if root and not data:
        raise InputError(f"--data {root} holds no file.")
    files = {f"code/{name}": path for name, path in zip(file.hashes, file.files, strict=True)} | data
    digest = json_sha256({name: content_sha256(path) for name, path in files.items()})
    parts = {"train": {"sha256": digest, "shards": list(data)}, "val": {"sha256": "", "shards": []}}
    about = {"format_version": CORPUS_VERSION, "vocab_size": 0, "task": f"code/{file.path.name}", **parts}
    return about | {"data": root and f"data/{root.name}"}, files


def _write(about: Json, files: dict[str, Path], folder: Path, link_data: bool) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if link_data and name in about["train"]["shards"]:
            (folder / name).symlink_to(path)
        else:
            shutil.copyfile(path, folder / name)
    write_json(folder / CORPUS_FILE, about)
    seal(folder)


class _CustomKind(ModelKind):
    writes_text = False
    is_evaluated = False
    examples = CUSTOM_KIND

    def load(self, name: str, device: "Where", workspace: Workspace) -> object:
        from staticfire.engine.placement import Placement
        from staticfire.features.custom.training import load_model

        folder = base_folder(name, workspace)
        assert folder, "only a folder on this machine tells its kind"
        return load_model(folder).to(Placement.of(device).device)


class _CustomStage(TrainingStage[Config]):
    def flag_groups(self, words: Sequence[str]) -> list[type[Flags]]:
        return [Config, *([_flags_of(TaskFile.find(task))] if (task := peek(words, "task")) else [])]


_METRICS = [Metric("loss", held_out=False), Metric("val_loss", title="Held-out loss")]
STAGE = training_stage(
    Config, __doc__, _METRICS, data=CustomData, task=CustomBuilder, model_kind=_CustomKind(), kind=_CustomStage
)
