"""This module has the flags that training stages share. A config only checks flags; job.py builds things from them."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from staticfire.config.flags import Count, Flags, Text
from staticfire.config.storage import Json
from staticfire.costs.prices import checked_gpus, parse_gpus
from staticfire.data.flags import BUILTIN_SOURCE, DataFlags, write_mix
from staticfire.data.prepare import is_path
from staticfire.engine.flags import RecipeFlags, RunFlags
from staticfire.models.base import hub_reference
from staticfire.models.lora import LoraFlags
from staticfire.models.of_runs import CheckpointFlag

DEFAULT_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_ROW = 2**17


class RunConfig(RecipeFlags, RunFlags):
    """The config of any stage that trains on the loop."""

    stage: ClassVar[str]
    run_flags: ClassVar[type[RunFlags]] = RunFlags
    """This class holds the stage's flags that are not part of the recipe."""
    one_device: ClassVar[bool] = False
    """This is true if the stage cannot spread a step over several processes."""

    _known_gpu = field_validator("gpu")(checked_gpus)

    @model_validator(mode="after")
    def _possible_hardware(self) -> Self:
        if self.one_device and (self.processes > 1 or parse_gpus(self.gpu or "auto")[1] > 1):
            raise ValueError(f"{self.stage} runs on one device. Drop --processes, and ask for a single --gpu.")
        if self.nodes > 1 and not (self.gpu or "").endswith(":8"):
            raise ValueError("Each node of a cluster takes all its GPUs. With --nodes, give a --gpu such as H100:8.")
        return self

    def recipe(self) -> Json:
        """Returns every flag that changes the weights, but for those that locate the base and the data."""
        return self.model_dump(exclude=set(self.run_flags.model_fields))

    def source(self) -> Json:
        """Returns the flags from which the data can be prepared again, with absolute paths."""
        return {}


class BaseFlags(Flags):
    """Starting point (part of the recipe)."""

    base: Text | None = None
    """The model to start from: OWNER/NAME[@REV] on the Hub, a folder, or a run."""
    checkpoint: CheckpointFlag | None = None
    """If that is a run, start from this checkpoint of it: best, last, or the number of a step. Without it: best."""

    @model_validator(mode="after")
    def _checkpoint_of_a_run(self) -> Self:
        if self.checkpoint and (not self.base or hub_reference(self.base)):
            raise ValueError("--checkpoint is a step of the run that --base names. To return to one, use --rollback.")
        return self


class TrainingConfig(DataFlags, BaseFlags, RunConfig):
    """The config of a stage that trains a language model on tokenised text."""

    model_flags: ClassVar[tuple[str, ...]] = ("base", "architecture", "checkpoint")
    """These flags name models. A model is part of the recipe, but the spelling of its name is not."""
    other_sources: ClassVar[tuple[str, ...]] = ()
    """The content of these flags goes into the prepared data, like that of the data flags."""

    def recipe(self) -> Json:
        others = {*self.run_flags.model_fields, *DataFlags.model_fields, *self.model_flags, *self.other_sources}
        return self.model_dump(exclude=others - {"vocab_size"})

    def source(self) -> Json:
        def absolute(value: str) -> str:
            return str(Path(value).expanduser().absolute()) if is_path(value) else value

        source = {name: value for name, value in self.given(DataFlags).items() if name != "workers"}
        mixed = write_mix(each._replace(data=absolute(each.data)) for each in self.ingredients())
        paths = {name: absolute(source[name]) for name in ("val_data", "tokenizer", "chat_template") if name in source}
        return source | paths | ({"mix": mixed} if self.mix else {"data": absolute(self.data)})


class CausalConfig(TrainingConfig):
    """Rows and loss (part of the recipe)."""

    seq_len: Annotated[Count, Field(ge=2, le=LONGEST_ROW)] | None = None
    """The most tokens in a row. Without it: the longest example, or 1024 of text, within the model's context."""
    balance_loss: Annotated[float, Field(ge=0, le=10)] | None = None
    """The weight of a mixture's load-balancing loss. Without it: the base's router_aux_loss_coef, up to 0.02."""


class AdapterConfig(LoraFlags, CausalConfig):
    """Weights to train (part of the recipe)."""

    data: Text = BUILTIN_SOURCE
    """A file, a folder or hf:OWNER/NAME[@REV] with the rows. It is needed for a new run."""
    all_weights: bool = False
    """Train every weight, and no adapter."""
    lora_expert_rank: Annotated[int, Field(ge=0, le=1024)] | None = None
    """The rank for each expert of a mixture, or 0. Without it: --lora-rank divided by the experts of a token."""
    lora_tokens: bool | None = None
    """Also train the rows of those tokens of the chat template that the base never learnt. A new run does."""

    @model_validator(mode="after")
    def _adapter_or_not(self) -> Self:
        if self.all_weights and any(value for name, value in self if name.startswith("lora_")):
            raise ValueError("--all-weights trains no adapter. Drop it, or the LoRA flags.")
        if self.all_weights and self.load_in_4bit:
            raise ValueError("--load-in-4bit freezes the base, and --all-weights trains it. Drop one.")
        return self
