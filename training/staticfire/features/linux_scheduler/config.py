"""The flags that the stages which train on transitions have in common, and those of GRPO."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Positive, Text, flag, parse_count
from staticfire.data.flags import BUILTIN_SOURCE
from staticfire.data.prepare import is_tokenized
from staticfire.data.preview import Preview
from staticfire.features.linux_scheduler.transition_folder import FOLDER_FILES, SETTINGS_FILE, TransitionFolder
from staticfire.train.builders import AdapterBuilder, TextData
from staticfire.train.config import AdapterConfig
from staticfire.train.job import TrainingJob, WantedBase


class GrpoFlags(Flags):
    """Warm start and GRPO (part of the recipe)."""

    warm_rows: Annotated[int, BeforeValidator(parse_count), Field(ge=0)] = 500
    """The rows of the warm start, which the teacher labels. 0 skips it."""
    warm_epochs: Positive = 6.0
    """The warm start's passes over them."""
    warm_lr: Positive | None = None
    """The warm start's peak learning rate. Without it: train_sft's. GRPO's is --lr."""
    generations: Annotated[Count, Field(ge=2, le=256)] = 4
    """Answers to each state. GRPO compares them with each other."""
    max_new_tokens: Annotated[Count, Field(le=256)] = 16
    """The most tokens of an answer, under --prompt numbers."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 0.7
    """At which answers are drawn."""
    explore: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The share of answers that are replaced by a random action. 0 is plain GRPO."""
    world_model: Text | None = None
    """Simulate with this train_world_model run or folder, in place of --simulator wherever it can."""


DEFAULT_SCHEDULER_BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
_FOR_OTHER_DATA = ("val_data", "text_field", "subset", "split", "verbatim", "skip_bad_rows", "chat_template")


class SchedulerConfig(AdapterConfig):
    may_mix: ClassVar[bool] = False

    data: Text = BUILTIN_SOURCE
    """A folder of transitions, or hf:OWNER/NAME[@REV] that holds one. It is needed for a new run."""
    limit: Count | None = None
    """The most training rows, evenly spaced. Without it: 50,000 for a world model, and 10,000 for a strategist."""
    eval_tokens: Count = 16_384
    """An evaluation answers the held-out rows that have about this many tokens."""

    @model_validator(mode="after")
    def _own_format(self) -> Self:
        if given := [flag(name) for name in _FOR_OTHER_DATA if name in self.given()]:
            raise ValueError(f"A folder of transitions has its own splits and columns. Drop {given[0]}.")
        return self

    def files_of(self, name: str, path: Path) -> list[Path] | None:
        return [path / file for file in FOLDER_FILES] if name == "data" and (path / SETTINGS_FILE).is_file() else None


class TransitionData(TextData):
    def base_named(self) -> str | None:
        return None if is_tokenized(self.config.data) else TransitionFolder.find(self.config.data).base


class SchedulerBuilder(AdapterBuilder):
    def default_base(self) -> WantedBase | None:
        return WantedBase(self.job.data.base_named() or DEFAULT_SCHEDULER_BASE)

    def for_data(self, data: Preview) -> TrainingJob:
        job = super().for_data(data)
        if data.sample and (longest := data.longest_example()) > (seq_len := job.task.workload().seq_len):
            raise InputError(
                f"A transition takes up to {longest} tokens, and a row has {seq_len}. Raise --seq-len, or "
                "choose a base with more positions."
            )
        return job
