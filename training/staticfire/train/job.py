"""This module defines a training job, which is a config with what its flags refer to, and a stage's two builders.

The data builder turns the job's files into a corpus. The task builder decides the defaults, says what a step costs,
and builds the engine's `Task`. Neither imports torch until it builds a model. builders.py has those for text.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from staticfire.config.errors import InputError
from staticfire.config.flags import build_config, flag
from staticfire.config.results import Metric, Metrics
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.pacing import Pacer
from staticfire.data.assembly import Reads
from staticfire.data.corpus.folder import Corpus
from staticfire.data.preview import Preview
from staticfire.engine.recipe_rules import batch_for
from staticfire.engine.workload import Workload
from staticfire.models.base import Base
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.train.config import RunConfig

if TYPE_CHECKING:
    from staticfire.engine.task import Task

TOKENS_PER_PARAMETER = 20
MOST_DEFAULT_PASSES = 4
MOST_BUDGET_PASSES = 16


class Builders(NamedTuple):
    data: "type[DataBuilder]"
    task: "type[TaskBuilder]"


BUILDERS: dict[type[RunConfig], Builders] = {}
"""This maps each stage's config class to its builders. `training_stage` fills it in."""


def builders_of(kind: type[RunConfig]) -> Builders | None:
    """Returns the builders of this config's stage, or of the nearest stage whose config it extends."""
    return next((BUILDERS[each] for each in kind.__mro__ if each in BUILDERS), None)


@dataclass(frozen=True)
class TrainingJob:
    config: RunConfig
    builders: Builders
    base: Base | None = None
    """The job starts from this model."""
    teacher: Base | None = None
    """The job learns from this model."""
    row_tokens: float | None = None
    """This is the mean length of a row, if rows are examples."""
    measured: Workload | None = None
    """This is the measured workload of a model that no formula describes."""
    chosen: frozenset[str] = frozenset()
    """A budget chose these flags. They depend on speeds and prices, and so must not go into a run's name."""
    record: RunRecord | None = None
    """This is the resumed run's record. `config` then has the run's recipe, and `asked` is the command's config."""
    asked: RunConfig | None = None

    @classmethod
    def of(cls, config: RunConfig) -> "TrainingJob":
        builders = builders_of(type(config))
        assert builders, f"{type(config)} is the config of no stage"
        return cls(config, builders)

    @classmethod
    def resuming(cls, asked: RunConfig, record: RunRecord) -> "TrainingJob":
        """Returns a job with the run's own recipe and this command's limits. Its models have yet to be located."""
        job = cls.of(asked).with_recipe(record.config).with_models_of(record, Path())
        return job.but(row_tokens=record.row_tokens, measured=record.workload, record=record, asked=asked)

    @property
    def data(self) -> "DataBuilder":
        return self.builders.data(self)

    @property
    def task(self) -> "TaskBuilder":
        return self.builders.task(self)

    def but(self, **changes: Any) -> "TrainingJob":
        return dataclasses.replace(self, **changes)

    @property
    def models(self) -> dict[str, Base]:
        return {role: model for role in ("base", "teacher") if (model := getattr(self, role))}

    def with_models_of(self, record: RunRecord, data: Path) -> "TrainingJob":
        """Returns the job with the copies of the run's models that lie in this folder."""
        return self.but(**{role: Base.of_record(stored, data) for role, stored in record.models.items()})

    def with_flags(self, **flags: Any) -> "TrainingJob":
        """Returns the job with these flags changed. They are not checked."""
        return self.but(config=self.config.model_copy(update=flags))

    def with_recipe(self, recipe: Json) -> "TrainingJob":
        """Returns the job with the same limits and hardware, and another recipe."""
        config = build_config(type(self.config), recipe | self.config.given(self.config.run_flags))
        return self.but(config=config, chosen=frozenset())

    def with_chosen(self, flags: Json) -> "TrainingJob":
        """Returns the job with values for those of these flags that the user left open."""
        chosen = {name: value for name, value in flags.items() if name not in self.config.given()}
        return self.with_flags(**chosen).but(chosen=self.chosen.union(chosen))

    def as_asked(self) -> "TrainingJob":
        """Returns the job without what `with_chosen` added."""
        return self.with_flags(**dict.fromkeys(self.chosen)).but(chosen=frozenset())


class DataBuilder(ABC):
    """Prepares a job's data. A subclass declares the type of its `config`."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self.config = job.config
        self.asked = job.asked or job.config

    @abstractmethod
    def prepare(self, workspace: Workspace) -> Corpus:
        """Puts all that training reads into one folder of the workspace."""

    @abstractmethod
    def preview(self, workspace: Workspace, seconds: float, sample_in: Path | None = None) -> Preview:
        """Checks the data for about `seconds`. With `sample_in`, it also prepares a sample in that folder."""

    @abstractmethod
    def preview_of(self, corpus: Corpus) -> Preview:
        """Describes data that is prepared already."""

    def rough_preview(self, workspace: Workspace) -> Preview:
        """Returns the least that choosing a GPU needs to know of the data."""
        return self.preview(workspace, 0)

    def identity(self, corpus: Corpus) -> str:
        """Returns what the data adds to a run's derived name."""
        return corpus.fingerprint

    def read_further(self, corpus: Corpus, reads: Reads, workspace: Workspace) -> Corpus:
        """Tokenises more of data that is too large to be prepared before its target is known."""
        return corpus

    def as_read_for(self, records: Sequence[RunRecord], workspace: Workspace) -> Iterator[Corpus]:
        """Yields the data as it was read for these runs, which began under earlier rules, if it is their data."""
        return iter(())

    def stored_bytes(self) -> int | None:
        """Returns the size of the prepared data, unless that follows from its tokens."""
        return None

    def base_named(self) -> str | None:
        """Returns the model that the data names as the one to train."""
        return None


class WarmStart(NamedTuple):
    """A warm start is training before a run's first step, with an optimiser and a schedule of its own."""

    build_task: "Callable[[], Task]"
    steps: int
    lr: float


class WantedBase(NamedTuple):
    name: str
    pretrained: bool = True
    """This is false if only the model's architecture is wanted."""


@dataclass(frozen=True)
class Trial:
    """A trial holds what the dry run learns by trying the real model, beyond its few rehearsed steps."""

    note: str = ""
    samples: dict[str, str] = field(default_factory=dict)
    """The keys are the samples' titles."""
    figures: Metrics = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unproven: list[str] = field(default_factory=list)


class TaskBuilder(ABC):
    """Builds a job's model and loss. A subclass declares the type of its `config`."""

    runs_on_xla: ClassVar[bool] = False
    """A task runs on XLA only if its shapes stay the same from step to step, because XLA compiles each new one."""
    bf16_on_cpu: ClassVar[bool] = False
    """If true, large matrix products dominate a step, so a CPU with bf16 instructions uses them by default."""
    merges_adapter: ClassVar[bool] = False
    """If true, a LoRA run ends by merging its adapter in host memory."""

    def __init__(self, job: TrainingJob) -> None:
        self.job = job
        self.config = job.config

    # Before the data is read.

    def checked(self) -> TrainingJob:
        """Returns the job after checking the flags that the user's own files declare."""
        return self.job

    def base_asked_for(self) -> WantedBase | None:
        return None

    def teacher_asked_for(self) -> WantedBase | None:
        return None

    def default_base(self) -> WantedBase | None:
        return None

    def adapted_base(self, base: Base, workspace: Workspace | None) -> Base:
        """Returns the base in the form that the stage trains. Without a workspace, only its config need be right."""
        return base

    def brings_tokenizer(self) -> bool:
        """Returns whether the flags or the data decide the vocabulary."""
        return False

    def shapes(self) -> list[Json]:
        """Returns the flags of each model that --size auto may choose, smallest first."""
        return []

    # Deciding the defaults.

    @abstractmethod
    def for_data(self, data: Preview) -> TrainingJob:
        """Returns the job with every default decided. The methods from `workload` on are for such a job."""

    def defaults(self) -> Json:
        """Returns values for the recipe flags that were not given."""
        return {}

    def default_epochs(self) -> float | None:
        """Returns the default epochs of fine-tuning, or None for pre-training, which goes by tokens per parameter."""
        return 3 if self.job.base and self.job.base.pretrained else None

    def default_batch(self, tokens: float, row_tokens: int) -> int:
        """Returns the rows in a step of pre-training on so many tokens."""
        return batch_for(tokens, row_tokens)

    def most_passes(self) -> float:
        """Returns the most passes over the data that a budget buys, because more would add next to nothing."""
        return self.default_epochs() or MOST_BUDGET_PASSES

    def target_tokens(self, parameters: int, train_tokens: float) -> float | None:
        """Returns the target in tokens, or None if --steps, --hours or --budget sets the target."""
        config = self.config
        if config.tokens or config.epochs:
            return config.tokens or (config.epochs or 0) * train_tokens
        if config.steps or config.hours or config.budget:
            return None
        return min(TOKENS_PER_PARAMETER * parameters, (self.default_epochs() or MOST_DEFAULT_PASSES) * train_tokens)

    # Training.

    @abstractmethod
    def workload(self) -> Workload:
        """Returns the memory and arithmetic of a step."""

    @abstractmethod
    def build(self, corpus: Corpus) -> "Task": ...

    def warm_start(self, corpus: Corpus) -> WarmStart | None:
        return None

    def build_warmed(self, corpus: Corpus, weights: Path | None) -> "Task":
        """Builds the task from the weights that its warm start ended with."""
        return self.build(corpus)

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        """Returns the metrics that depend on the flags, beside the stage's."""
        return ()

    def main_metric(self, declared: Sequence[Metric]) -> Metric | None:
        """Returns the held-out metric by which one checkpoint or run is better than another."""
        return next((metric for metric in declared if metric.held_out), None)

    def require_buildable(self) -> None:  # noqa: B027 - most tasks need no check
        """Refuses, before a GPU starts, what only building the model would show."""

    def require_usable(self, corpus: Corpus) -> None:  # noqa: B027 - as above
        """Refuses, before a GPU starts, prepared data that does not suit the job's models."""

    def require_xla(self) -> None:
        config = self.config
        if not self.runs_on_xla:
            raise InputError(f"XLA trains train_diffusion and train_lm, and not {config.stage}. Choose another device.")
        unusable = {name: getattr(config, name) for name in ("low_memory", "grad_ckpt", "compile", "fsdp")}
        if used := [flag(name) for name, value in (unusable | {"processes": config.processes > 1}).items() if value]:
            raise InputError(f"{used[0]} does not apply under XLA, where one process drives every core. Drop it.")
        if config.precision == "fp16":
            raise InputError("XLA trains in bf16 or fp32. Drop --precision.")

    # The trained model.

    def trained_config(self) -> Json:
        """Returns as much of the trained model's config.json as tells its size."""
        return self.job.base.config if self.job.base else {}

    def describe_checkpoint(self, corpus: Corpus, run: RunFolder, folder: Path) -> None:
        """Makes a folder that has a checkpoint's model.safetensors usable without the run."""
        from staticfire.engine.placement import Placement

        with Placement.of("meta").active():  # a base's weights are not needed for that
            task = self.build(corpus)
        task.describe_model(folder)

    @abstractmethod
    def load_model(self, folder: Path) -> object: ...

    # The dry run.

    @abstractmethod
    def shrunk(self) -> Json:
        """Returns recipe flags under which a CPU takes a step in a moment."""

    def can_trace(self) -> bool:
        """Returns whether a step can run on fake tensors, so that the dry run can count instead of estimate."""
        return True

    def trial(self, corpus: Corpus, workspace: Workspace) -> Trial | None:
        """Tries the real model, for a stage whose rows do not show what it will learn."""
        return None

    def require_stable(self, metrics: Metrics, corpus: Corpus) -> None:  # noqa: B027 - as above
        """Refuses a recipe whose held-out metrics show, after the dry run's few steps, that it diverges."""


@dataclass(frozen=True)
class AttemptSpec:
    """An attempt passes this to the processes that train."""

    job: TrainingJob
    run: RunFolder
    record: RunRecord
    step: int
    cache: Path
    rented: bool
    seconds_allowed: float
    """This is the time that --hours and --max-usd still allow."""
    pacer: Pacer | None = None

    @property
    def config(self) -> RunConfig:
        return self.job.config
