"""This module defines `Stage`, and keeps the registry of the stages that this process knows.

Runners, reports and campaigns ask a `Stage`. This base class runs on the local runner alone; workflows.py has
the kinds that also run on Modal.
"""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from staticfire.cloud.calls import Answer, Backend, Job
from staticfire.cloud.uploads import default_data, upload_inputs
from staticfire.config.console import printable
from staticfire.config.errors import InputError
from staticfire.config.extras import naming_missing_extras, require_installed
from staticfire.config.flags import F, Flags, did_you_mean
from staticfire.config.results import Metric, Result
from staticfire.config.storage import Json, full_disk_errors
from staticfire.config.workspace import Workspace
from staticfire.evaluation.accuracy import AccuracyEvaluation
from staticfire.evaluation.benchmarks import TasksEvaluation
from staticfire.evaluation.kinds import Evaluation, ModelKind

ENTRY_POINT_GROUP = "staticfire.stages"
R = TypeVar("R", bound=Result)
S = TypeVar("S", bound="Stage[Any, Any]")
_REGISTERED: dict[str, "Stage[Any, Any]"] = {}


@dataclass(frozen=True)
class Requirements:
    function: str | None = None
    """This function in modal_app.py does the stage's work, and declares its image and its default GPU."""
    gpu: bool = False
    packages: tuple[str, ...] = ()
    """The stage imports these packages beyond those that pre-training does."""


@dataclass(frozen=True, kw_only=True)
class Stage(Generic[F, R]):
    name: str
    about: str | None
    """This is the stage's line in `--help`."""
    config: type[F]
    run: Callable[[F, Workspace], R]
    result: type[Result]
    """A result that comes from a file or from a container is parsed as this type."""
    requires: Requirements = Requirements()
    metrics: Sequence[Metric] = ()
    sample_titles: Mapping[str, str] = field(default_factory=dict)
    model_kind: ModelKind | None = None
    """This says how the stage's models are evaluated and loaded, unless they are plain language models."""
    recurs: bool = False
    """If true, a campaign may run the stage again whenever its data changes."""
    prints: bool = False
    """If true, the stage writes its result to standard output while it runs."""

    trains: ClassVar[bool] = False
    """If true, the stage uses the training loop, so a campaign can move its checkpoints between platforms."""
    makes_run: ClassVar[bool] = False
    """If true, --run names a run that the stage makes, and whose ledger enforces its cap."""

    def __call__(self, config: F, workspace: Workspace) -> R:
        require_installed(self.name, *self.requires.packages)
        advice = "Nothing that was stored is lost. Free some disk space, and repeat the command."
        with full_disk_errors(advice), naming_missing_extras(self.name):
            return self.run(config, workspace)

    @property
    def runs_on_modal(self) -> bool:
        return type(self).start is not Stage.start

    def flag_groups(self, words: Sequence[str]) -> list[type[Flags]]:
        """Returns the flags that a command line with these words may use."""
        return [self.config]

    def read(self, result: Result) -> Result:
        """Gives a result from a container the stage's own type. A failure has only the common fields."""
        return result if result.error else self.result.model_validate(result.as_json())

    def summary(self, result: Result) -> str:
        return printable("\n".join(result.lines()))

    def functions(self, config: F) -> frozenset[str]:
        """Returns the names of the functions in modal_app.py that a launch may call."""
        return frozenset()

    def image_flags(self, config: F) -> Json:
        """Returns the flags that decide a script's image, which has to be declared before the launch."""
        return {"requirements": config.given().get("requirements")}

    def upload(self, config: F, backend: Backend) -> Json:
        """Uploads the job's files, and returns the flags that name them in a container."""
        return upload_inputs(default_data(config) | config.given(), backend.data, backend.home / "data", config)

    def start(self, config: F, job: Job, backend: Backend) -> str:
        """Checks the job on the laptop, uploads its files, and returns the id of its first call."""
        raise self._local_only()

    def conduct(self, job: Job, backend: Backend) -> Answer | Job:
        """Calls the stage's functions from the conductor. Returns the last answer, or a job for a new conductor."""
        raise self._local_only()

    def conclude(self, config: F, result: Result, backend: Backend) -> Result:
        """Finishes the launch on the laptop, given the job's last result."""
        return result

    def on_cpu(self, config: F, workspace: Workspace) -> Answer:
        """Does the stage's work in a container without a GPU."""
        return Answer(result=self.run(config, workspace))

    def on_gpu(self, config: F, workspace: Workspace) -> Result:
        """Does the stage's work in a GPU container, with the flags that `on_cpu` returned."""
        return self.run(config, workspace)

    def _local_only(self) -> InputError:
        return InputError(f"{self.name} runs on the local runner alone.")


def register(stage: S) -> S:
    """Makes a stage known to the runners, to reports and to campaigns."""
    known = _REGISTERED.get(stage.name, stage)
    if known.config.__module__ != stage.config.__module__:  # a notebook may run the same cell again
        raise InputError(f"{known.config.__module__} has a stage named {stage.name} already. Choose another name.")
    _REGISTERED[stage.name] = stage
    return stage


def all_stages() -> Mapping[str, Stage[Any, Any]]:
    """Returns the built-in stages and those of installed packages, by name."""
    _load_stages()
    return _REGISTERED


def find_stage(name: str) -> Stage[Any, Any]:
    if name not in (stages := all_stages()):
        raise InputError(f"There is no stage {name!r}.{did_you_mean(name, list(stages))}")
    return stages[name]


def model_kind(about: Json) -> ModelKind:
    """Finds the kind of a model from its staticfire.json."""
    kinds = {stage.model_kind.examples: stage.model_kind for stage in all_stages().values() if stage.model_kind}
    return kinds.get(about.get("examples")) or ModelKind()


def read_evaluation(stored: Json, kind: ModelKind | None = None) -> Evaluation:
    """Parses a stored evaluation. Those of the first release name no model kind, so `kind` gives their stage's."""
    if "figures" in stored:
        return TasksEvaluation.model_validate(stored)
    if "metric" in stored:
        return AccuracyEvaluation.model_validate(stored)
    return (kind or model_kind(stored)).evaluation.model_validate(stored)


@functools.cache
def _load_stages() -> None:
    """Registers the built-in stages by importing them, and then those of installed packages."""
    importlib.import_module("staticfire.stages")
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        register(entry.load())
