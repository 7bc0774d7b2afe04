"""The stages that use a trained model share these flags, which find the model and choose its device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import field_validator, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Positive, Text, did_you_mean
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.prices import checked_gpus
from staticfire.engine.flags import Precision, RunName, SecretFlags, WritingDevice
from staticfire.models.base import run_names
from staticfire.models.of_runs import CheckpointFlag, announce, checkpoint_step, model_of_run, split_step
from staticfire.models.saved import SavedModel
from staticfire.runs.folder import RunFolder
from staticfire.runs.promotions import promoted_model

if TYPE_CHECKING:
    from staticfire.engine.hardware import Hardware
    from staticfire.engine.placement import Placement


class ModelFlags(SecretFlags):
    """Model."""

    run: RunName | None = None
    """A run, which stands for its best model by its held-out figure, or a promoted name. RUN@STEP works too."""
    model: Text | None = None
    """Instead, a model's folder, or OWNER/NAME[@REV] on the Hub."""
    checkpoint: CheckpointFlag | None = None
    """Use this checkpoint of the run: best, last, or the number of a step."""

    @model_validator(mode="before")
    @classmethod
    def _run_at_checkpoint(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(values.get("run"), str)):
            return values
        name, checkpoint = split_step(values["run"])
        if checkpoint is not None and values.get("checkpoint"):
            raise ValueError(f"--run {values['run']} names a checkpoint already. Drop --checkpoint.")
        return values if checkpoint is None else values | {"run": name, "checkpoint": checkpoint}

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if bool(self.run) == bool(self.model):
            raise ValueError("Name the model with either --run or --model. `runs` lists the runs.")
        if self.checkpoint and not self.run:
            raise ValueError("--checkpoint is a step of a run. Name that with --run.")
        return self

    def models(self) -> list["ModelFlags"]:
        """Returns the flags of each model that the command names."""
        return [self]

    def resolved(self, workspace: Workspace) -> Self:
        """Returns the config with the run that a promoted name stands for now."""
        if not (promoted := self.run and promoted_model(self.run, workspace.runs)):
            return self
        checkpoint = self.checkpoint or split_step(promoted.model)[1]
        return self.model_copy(update={"run": promoted.run, "checkpoint": checkpoint})

    def run_folder(self, workspace: Workspace) -> RunFolder | None:
        name = self.resolved(workspace).run
        if name and not (workspace.runs / name).is_dir():
            raise no_such_run(name, run_names(workspace))
        return RunFolder(workspace.runs / name) if name else None

    def pinned(self, workspace: Workspace) -> Self:
        """Returns the config pinned to one run and checkpoint, since both may change meanwhile, and prints which."""
        config = self.resolved(workspace)
        if not (run := config.run_folder(workspace)):
            return self
        announce(run.name, folder := model_of_run(run, workspace, config.checkpoint))
        return config.model_copy(update={"checkpoint": checkpoint_step(folder)})

    def model_name(self, workspace: Workspace) -> str:
        """Returns --model, or else the folder of the run's model."""
        config = self.resolved(workspace)
        run = config.run_folder(workspace)
        return str(model_of_run(run, workspace, config.checkpoint) if run else self.model)

    def finished(self, workspace: Workspace) -> SavedModel:
        return SavedModel.find(self.model_name(workspace), workspace)


class InferenceFlags(ModelFlags):
    """Hardware."""

    usual_precision: ClassVar[Precision] = "auto"

    device: WritingDevice = "auto"
    """auto, cpu, mps, cuda or cuda:N. auto takes the first of CUDA, MPS and the CPU."""
    precision: Precision | None = None
    """The type of the matrices and the cache. Without it: 16 bits to write text on CUDA, and otherwise fp32."""
    gpu: Text | None = None
    """The Modal GPU. Without it: L4."""
    max_usd: Positive | None = None
    """On Modal, stop before the command has cost this much. Without it: 1."""

    _known_gpu = field_validator("gpu")(checked_gpus)

    def check_inputs(self) -> None:
        """Checks, before a launch, those inputs that can be checked without the model."""

    def flags_for(self, found: SavedModel) -> Json:
        """Returns the flags with the model's local copy in place of its name, so that a GPU downloads nothing."""
        return self.given() | ({"model": str(found.base.folder)} if self.model else {})

    def hardware(self) -> "Hardware":
        from staticfire.engine.hardware import choose_hardware

        return choose_hardware(self.device, self.precision or self.usual_precision)

    @contextmanager
    def computing(self) -> Iterator["Placement"]:
        """Yields the placement to load the model with. Code inside the block runs in the chosen precision."""
        from staticfire.engine.placement import Placement

        hardware = self.hardware()
        advice = "Use a larger GPU, or shorter text."
        if hardware.precision == "fp32" and hardware.device.type == "cuda":
            advice = f"--precision auto halves the weights. {advice}"
        with hardware.needing_memory(advice), hardware.autocast():
            yield Placement.on(hardware)


def no_such_run(name: str, known: list[str]) -> InputError:
    return InputError(f"There is no run {name!r}.{did_you_mean(name, known) or ' `runs` lists them.'}")
