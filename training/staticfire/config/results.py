"""What a stage returns, and the metrics that it declares."""

import signal
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from staticfire.config.errors import DivergedError, InputError, RunError, StaticfireError
from staticfire.config.storage import Json

Metrics = dict[str, int | float | None]


@dataclass(frozen=True)
class Metric:
    """A number that a stage logs. Summaries, `runs` and `report` show the ones that are declared."""

    name: str
    unit: str = ""
    higher_is_better: bool = False
    title: str = ""
    """What people call it. Metrics with the same title share a chart."""
    variant: str = ""
    """What distinguishes it from the other metrics with the same title."""
    held_out: bool = True
    """False for one that is logged on the training batches."""
    is_proxy: bool = False
    """Whether it measures something that the finished model replaces, and so cannot say that a checkpoint is better."""

    def loss(self, value: float) -> float:
        """Returns the value, negated if necessary so that lower is better."""
        return -value if self.higher_is_better else value

    @property
    def heading(self) -> str:
        return self.title or f"{'Held-out' if self.held_out else 'Training'} {self.name}"

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.heading, self.variant]))


class Record(BaseModel):
    """A typed value that travels as JSON. Fields that were never set are left out, and unknown ones are kept."""

    model_config = ConfigDict(frozen=True, extra="allow")

    def as_json(self) -> Json:
        return self.model_dump(mode="json", exclude_unset=True, serialize_as_any=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Result(Record):
    """The outcome of a stage, as `--json` prints it. Each stage adds fields of its own."""

    status: Literal["finished", "paused", "interrupted", "failed"] = "finished"
    run: str | None = None
    metrics: Metrics = {}
    dry_run: bool = False
    reason: str | None = None
    """The limit that paused it, or the signal that interrupted it."""
    message: str = ""
    error: str | None = None
    upload_error: str | None = None
    exit_status: int | None = None

    def model_post_init(self, context: Any, /) -> None:
        self.model_fields_set.update({"status", "stage"} & type(self).model_fields.keys())

    @staticmethod
    def of_error(error: StaticfireError) -> "Result":
        return Result.model_validate(error.as_result())

    @property
    def exit_code(self) -> int:
        if self.status == "interrupted":
            return 128 + signal.Signals[str(self.reason)]
        return int(self.status == "failed" or bool(self.upload_error)) if self.exit_status is None else self.exit_status

    def exception(self) -> StaticfireError | None:
        """Returns the error that a failed result stands for."""
        if not (message := self.error or self.upload_error):
            return None
        kind = InputError if self.exit_status == 2 else DivergedError if self.reason == "diverged" else RunError
        return kind(message)

    def lines(self) -> list[str]:
        """Returns the human-readable summary."""
        return [f"{name}: {value}" for name, value in self.as_json().items()]


LANGUAGE_METRICS = (
    Metric("ar_loss", "nats a token", title="Training loss", variant="autoregressive", held_out=False),
    Metric("diffusion_loss", "nats a token", title="Training loss", variant="diffusion", held_out=False),
    Metric("ar_bits_per_byte", title="Held-out bits per byte", variant="autoregressive"),
    Metric("diffusion_bits_per_byte", title="Held-out bits per byte", variant="diffusion"),
)
ACCURACY = Metric("val_accuracy", higher_is_better=True, title="Held-out accuracy")
CAUSAL_METRICS = LANGUAGE_METRICS[::2]
LANGUAGE_SAMPLES = {"ar": "Autoregressive sample", "diffusion": "Diffusion sample"}


def of_source(metric: str, label: str) -> str:
    """Returns the name of a held-out metric of one source of a mix."""
    return f"{metric}/{label}"


def trained_modes(ar_fraction: float) -> list[Literal["ar", "diffusion"]]:
    weights: dict[Literal["ar", "diffusion"], float] = {"ar": ar_fraction, "diffusion": 1 - ar_fraction}
    return [mode for mode, weight in weights.items() if weight]


def language_lines(metrics: Metrics) -> list[str]:
    if "ar_bits_per_byte" not in metrics:
        return [f"Held-out bits per byte: {metrics['diffusion_bits_per_byte']:.3f} diffusion (an upper bound)."]
    line = f"Held-out bits per byte: {metrics['ar_bits_per_byte']:.3f}"
    if "diffusion_bits_per_byte" not in metrics:
        return [f"{line} ({metrics['ar_val_loss']:.3f} nats a token)."]
    return [f"{line} autoregressive, {metrics['diffusion_bits_per_byte']:.3f} diffusion (an upper bound)."]
