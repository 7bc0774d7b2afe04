"""What a training stage's config tells the shared code, whatever its model. text_config.py implements it for text."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from pydantic import PrivateAttr, field_validator, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import build_config, flag
from staticfire.config.results import Metric, Metrics
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.pacing import Pacer
from staticfire.costs.prices import checked_gpus
from staticfire.data.assembly import Reads
from staticfire.data.corpus.folder import Corpus
from staticfire.data.preview import Preview
from staticfire.engine.flags import RecipeFlags, RunFlags
from staticfire.engine.recipe_rules import batch_for
from staticfire.engine.workload import Workload
from staticfire.models.base import Base
from staticfire.runs.folder import RunFolder, RunRecord

if TYPE_CHECKING:
    from staticfire.engine.task import Task

TOKENS_PER_PARAMETER = 20
MOST_DEFAULT_PASSES = 4
MOST_BUDGET_PASSES = 16


class WarmStart(NamedTuple):
    """Training that comes before a run's first step, with an optimiser and a schedule of its own."""

    build_task: "Callable[[], Task]"
    steps: int
    lr: float


@dataclass(frozen=True)
class Trial:
    """What the dry run learns by trying the real model, beyond the rehearsal."""

    note: str = ""
    samples: dict[str, str] = field(default_factory=dict)
    """By their titles."""
    figures: Metrics = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unproven: list[str] = field(default_factory=list)


class RunConfig(RecipeFlags, RunFlags):
    """The config of any stage that trains on the loop. Its recipe is every flag that changes the weights."""

    stage: ClassVar[str]
    traceable: ClassVar[bool] = True
    """Whether its step can run on shapes alone, which lets the dry run count instead of estimate."""
    runs_on_xla: ClassVar[bool] = False
    """Whether its shapes stay the same from step to step. XLA compiles each new one."""
    bf16_on_cpu: ClassVar[bool] = False
    """Whether its time goes to large products, so that a CPU with bf16 instructions uses them unasked."""
    merges_adapter: ClassVar[bool] = False
    """Whether a LoRA run ends by merging its adapter in host memory."""
    run_flags: ClassVar[type[RunFlags]] = RunFlags
    """Its flags that are not part of the recipe."""

    # What the flags point at. Preparing the run finds these, and config.json keeps them.
    _start: Base | None = PrivateAttr(None)
    _row_tokens: float | None = PrivateAttr(None)
    _measured: Workload | None = PrivateAttr(None)
    _chosen: frozenset[str] = PrivateAttr(frozenset())

    _known_gpu = field_validator("gpu")(checked_gpus)

    @model_validator(mode="after")
    def _whole_nodes(self) -> Self:
        if self.nodes > 1 and not (self.gpu or "").endswith(":8"):
            raise ValueError("Each node of a cluster takes all its GPUs. With --nodes, give a --gpu such as H100:8.")
        return self

    # The data. `asked` is the config as the command gave it, and `record` that of the run which it resumes.

    @abstractmethod
    def prepare_data(self, asked: Self, record: RunRecord | None, workspace: Workspace) -> Corpus:
        """Puts all that training reads into one folder of the workspace."""

    @abstractmethod
    def preview_data(
        self, asked: Self, record: RunRecord | None, workspace: Workspace, seconds: float, sample_in: Path | None
    ) -> Preview:
        """Checks the data for about `seconds`. With `sample_in`, it also prepares a sample in that folder."""

    @abstractmethod
    def preview_of(self, corpus: Corpus) -> Preview: ...

    @abstractmethod
    def source(self) -> Json:
        """The flags from which the data can be prepared again, with absolute paths."""

    @abstractmethod
    def recipe(self) -> Json: ...

    @abstractmethod
    def for_data(self, data: Preview) -> Self:
        """Returns the config with every default decided. The methods below are for such a config."""

    @abstractmethod
    def workload(self) -> Workload:
        """The memory and arithmetic of a step. This must not import torch."""

    @abstractmethod
    def build_task(self, corpus: Corpus) -> "Task": ...

    @abstractmethod
    def shrunk(self) -> Json:
        """Recipe flags under which a CPU takes a step in a moment, for the dry run."""

    @abstractmethod
    def load_model(self, folder: Path) -> object: ...

    def checked(self) -> Self:
        """Checks those flags that only the user's own files can explain."""
        return self

    def rough_preview(self, workspace: Workspace) -> Preview:
        """The least that choosing a GPU needs to know of the data."""
        return self.preview_data(self, None, workspace, 0, None)

    def data_identity(self, corpus: Corpus) -> str:
        """What the data adds to a run's derived name."""
        return corpus.fingerprint

    def read_further(
        self, asked: Self, record: RunRecord | None, corpus: Corpus, reads: Reads, workspace: Workspace
    ) -> Corpus:
        """Tokenises more of data that is too large to be prepared before its target is known."""
        return corpus

    def earlier_data(self, records: Sequence[RunRecord], workspace: Workspace) -> Corpus | None:
        """The data as an earlier release read it, if that is what one of these runs began with."""
        return None

    def input_bytes(self) -> int | None:
        """The size of the prepared data, unless that follows from its tokens."""
        return None

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        """Those that depend on the flags, beside the stage's."""
        return ()

    def main_metric(self, declared: Sequence[Metric]) -> Metric | None:
        """The held-out metric by which one checkpoint or run is better than another."""
        return next((metric for metric in declared if metric.held_out), None)

    def shapes(self) -> list[Json]:
        """The flags of each model that --size auto may choose, smallest first."""
        return []

    def trained_config(self) -> Json:
        """As much of the trained model's config.json as tells its size. This must not import torch."""
        return self.start.config if self.start else {}

    def describe_checkpoint(self, corpus: Corpus, run: RunFolder, folder: Path) -> None:
        """Makes a folder that has a checkpoint's model.safetensors usable without the run."""
        from staticfire.engine.placement import Placement

        with Placement.of("meta").active():  # a base's weights are not needed for that
            task = self.build_task(corpus)
        task.describe_model(folder)

    def warm_start(self, corpus: Corpus) -> WarmStart | None:
        return None

    def continue_task(self, corpus: Corpus, weights: Path | None) -> "Task":
        """Builds the task from the weights that its warm start ended with."""
        return self.build_task(corpus)

    def can_trace(self) -> bool:
        return self.traceable

    def require_xla(self) -> None:
        if not self.runs_on_xla:
            raise InputError(f"XLA trains train_diffusion and train_lm, and not {self.stage}. Choose another device.")
        unusable = {name: getattr(self, name) for name in ("low_memory", "grad_ckpt", "compile", "fsdp")}
        if used := [flag(name) for name, value in (unusable | {"processes": self.processes > 1}).items() if value]:
            raise InputError(f"{used[0]} does not apply under XLA, where one process drives every core. Drop it.")
        if self.precision == "fp16":
            raise InputError("XLA trains in bf16 or fp32. Drop --precision.")

    def require_buildable(self) -> None:
        """Refuses, before a GPU starts, what only building the model would show."""

    def trial(self, corpus: Corpus, workspace: Workspace) -> Trial | None:
        """For a stage whose rows do not show what it will learn."""
        return None

    def require_stable(self, metrics: Metrics, corpus: Corpus) -> None:
        """Refuses a recipe whose held-out metrics show, after the dry run's few steps, that it diverges."""

    def start_asked_for(self) -> tuple[str, bool] | None:
        """The model that the flags name, and whether its weights are wanted."""
        return None

    def start_by_default(self) -> tuple[str, bool] | None:
        return None

    def start_named_by_data(self) -> str | None:
        return None

    def brings_tokenizer(self) -> bool:
        """Whether the flags or the data decide the vocabulary."""
        return False

    def default_epochs(self) -> float | None:
        """The target of a job that fine-tunes. None is pre-training, which goes by tokens a parameter."""
        return 3 if self.start and self.start.pretrained else None

    def default_batch(self, tokens: float, row_tokens: int) -> int:
        """The rows in a step of pre-training on so many tokens."""
        return batch_for(tokens, row_tokens)

    def most_passes(self) -> float:
        """Where a budget stops buying, because further passes over the data would add next to nothing."""
        return self.default_epochs() or MOST_BUDGET_PASSES

    def target_tokens(self, parameters: int, train_tokens: float) -> float | None:
        """None if --steps, --hours or --budget sets the target."""
        if self.tokens or self.epochs:
            return self.tokens or (self.epochs or 0) * train_tokens
        if self.steps or self.hours or self.budget:
            return None
        return min(TOKENS_PER_PARAMETER * parameters, (self.default_epochs() or MOST_DEFAULT_PASSES) * train_tokens)

    @property
    def has_target(self) -> bool:
        return bool(self.steps or self.tokens or self.epochs)

    @property
    def start(self) -> Base | None:
        return self._start

    @property
    def row_tokens(self) -> float | None:
        """The mean length of a row, if rows are examples."""
        return self._row_tokens

    @property
    def measured(self) -> Workload | None:
        """The workload of a model that no formula describes."""
        return self._measured

    def with_base(self, start: Base | None, row_tokens: float | None = None, measured: Workload | None = None) -> Self:
        config = self.model_copy()
        config._start = start
        config._row_tokens = row_tokens or self.row_tokens
        config._measured = measured or self.measured
        return config

    def with_chosen(self, flags: Json) -> Self:
        """With values for those of these flags that the user left open."""
        chosen = {name: value for name, value in flags.items() if name not in self.given()}
        config = self.model_copy(update=chosen)
        config._chosen = self._chosen.union(chosen)
        return config

    def as_asked(self) -> Self:
        """Without what `with_chosen` added, which depends on speeds and prices, and so must not name a run."""
        config = self.model_copy(update=dict.fromkeys(self._chosen))
        config._chosen = frozenset()
        return config

    def with_recipe(self, recipe: Json) -> Self:
        """Returns a config with these limits and this hardware, and another recipe."""
        config = build_config(type(self), recipe | self.given(self.run_flags))
        return config.with_base(self.start, self.row_tokens, self.measured)


@dataclass(frozen=True)
class AttemptSpec:
    """What an attempt hands to the processes that train."""

    config: RunConfig
    run: RunFolder
    record: RunRecord
    step: int
    cache: Path
    rented: bool
    seconds_allowed: float
    """By --hours and --max-usd."""
    pacer: Pacer | None = None
