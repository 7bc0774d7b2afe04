"""Teach a model what follows a scheduler's action: from a task's state and the action to its next state."""

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from staticfire.cloud.workflows import training_stage
from staticfire.config.results import CAUSAL_METRICS, Metric
from staticfire.config.storage import Json
from staticfire.data.prepare import Needs
from staticfire.features.linux_scheduler.config import SchedulerBuilder, SchedulerConfig, TransitionData
from staticfire.features.linux_scheduler.results import SAMPLE_TITLES, WorldKind, trained_world_lines

if TYPE_CHECKING:
    from staticfire.models.causal.task import CausalTask


class Config(SchedulerConfig):
    stage: ClassVar[str] = "train_world_model"

    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the adapter's inputs that training drops. Default: 0.05."""


class WorldData(TransitionData):
    def needs(self, tokenizing: bool = True) -> Needs:
        from staticfire.features.linux_scheduler.corpus import WorldCorpus

        return Needs(self.vocabulary(tokenizing), builder=WorldCorpus())


class WorldBuilder(SchedulerBuilder):
    def defaults(self) -> Json:
        return super().defaults() | ({} if self.config.all_weights else {"lora_dropout": 0.05})

    def task_type(self) -> "type[CausalTask]":
        from staticfire.features.linux_scheduler.world_model import WorldTask

        return WorldTask


STAGE = training_stage(
    Config,
    __doc__,
    [*CAUSAL_METRICS, Metric("parse_rate", "share", True, "Held-out answers that parse")],
    data=WorldData,
    task=WorldBuilder,
    sample_titles=SAMPLE_TITLES,
    describe=trained_world_lines,
    model_kind=WorldKind(),
    packages=("sklearn",),
)
