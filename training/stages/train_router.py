"""Train a model, and a TF-IDF classifier beside it, to route a query to its slug."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self, cast

from pydantic import Field, model_validator

from training.data.prepare import Needs
from training.engine.workload import Workload
from training.flags import Text
from training.jobs.causal_config import AdapterConfig
from training.jobs.workflows import training_stage
from training.results import CAUSAL_METRICS
from training.routing.results import HIT_AT_1, RouterKind, trained_router_lines
from training.routing.rows import Routes
from training.runs.folder import RunFolder
from training.storage import Json

if TYPE_CHECKING:
    from training.data.corpus.folder import Corpus
    from training.models.causal.task import CausalTask
    from training.routing.task import RouterTask


class Config(AdapterConfig):
    """Routes (part of the recipe)."""

    stage: ClassVar[str] = "train_router"

    query_field: Text | None = None
    """The column that holds the query. Without it: query or text."""
    slug_field: Text | None = None
    """The column that holds the slug. Without it: slug, category or label."""
    query_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of a query's tokens that are left out, so that no slug hangs on one word. Default: 0.15."""

    @model_validator(mode="after")
    def _own_columns(self) -> Self:
        if self.text_field:
            raise ValueError("A router's columns are named by --query-field and --slug-field. Drop --text-field.")
        return self

    def defaults(self) -> Json:
        return super().defaults() | {"query_dropout": 0.15} | ({} if self.all_weights else {"lora_rank": 32})

    def default_epochs(self) -> float | None:
        return 10

    def default_lr(self, workload: Workload) -> float:
        return float(f"{0.7 * super().default_lr(workload):.2g}")

    def needs(self, tokenizing: bool = True) -> Needs:
        # A chat template's system prompt would be longer than most queries.
        vocabulary = super().needs(tokenizing).vocabulary
        return Needs(vocabulary and vocabulary.without_template(), Routes(self.query_field, self.slug_field))

    def task_type(self) -> "type[RouterTask]":
        from training.routing.task import RouterTask

        return RouterTask

    def build_task(self, corpus: "Corpus") -> "CausalTask":
        task = cast("RouterTask", super().build_task(corpus))
        task.query_dropout = self.query_dropout
        return task

    def describe_checkpoint(self, corpus: "Corpus", run: RunFolder, folder: Path) -> None:
        """The probe is fitted to the model's states, so this needs the weights."""
        task = self.task_type()(*self.task_arguments(corpus))
        task.fit_probe_to(folder / "model.safetensors")
        task.describe_model(folder)

    def load_model(self, folder: Path) -> object:
        from training.routing.router import Router

        return Router.load(folder)


STAGE = training_stage(
    Config,
    __doc__,
    [*CAUSAL_METRICS, HIT_AT_1],
    sample_titles={"routes": "Held-out queries"},
    describe=trained_router_lines,
    model_kind=RouterKind(),
)
