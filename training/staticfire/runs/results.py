"""What a run reports: the result of its last attempt (result.json), and its evaluations (evaluations.json)."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from staticfire.config.console import counted, duration, warn
from staticfire.config.errors import InputError
from staticfire.config.results import ACCURACY, Metric, Metrics, Record, Result, of_source
from staticfire.config.storage import Json, read_json, write_json
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import Limits
from staticfire.costs.plan import gpu_of_device
from staticfire.engine.stopping import Stop
from staticfire.migrations.runs import upgrade_result
from staticfire.runs.folder import CURVE_FIGURES, RUN_VERSION, RunFolder, RunRecord

EVALUATIONS_FILE = "evaluations.json"
EVALUATIONS_VERSION = 1
NOT_METRICS = {"step", "tokens", "lr", "grad_norm", "tokens_per_second", "seconds", "usd", "samples", CURVE_FIGURES}


class Speed(Record):
    """What an attempt measured, for later estimates."""

    device: str
    processes: int
    tokens_per_second: float
    tokens_per_step: int
    flops_per_token: float


class RunResult(Result):
    """The result of a training stage. `metrics` has the latest of each, and the held-out ones are of its model."""

    step: int
    """The last step that is safe in a checkpoint."""
    steps: int | None
    tokens: int
    speed: Speed | None = None
    seconds: float
    usd: float
    usd_is_rehearsed: bool
    rows: dict[str, int] | None = None
    passes: dict[str, float] = {}
    """Of a mix or of large data: how often it has gone over what was read of each source."""
    model: str | None = None
    """The folder of the finished model."""
    samples: dict[str, str] = {}
    published: str | None = None
    best_step: int | None = None
    """The best checkpoint, if the run has diverged or has ended worse than that."""
    model_step: int | None = None
    """The step whose weights are in `model`."""
    finish_usd: float | None = None
    """What --finish would cost, if it has paused at its cap."""
    declared_metrics: Sequence[Metric] = ()
    unit: str = "token"

    @property
    def spent(self) -> str:
        cost = f", {self.usd:.4f} USD{' (rehearsed)' if self.usd_is_rehearsed else ''}" if self.usd else ""
        return duration(self.seconds) + cost

    def lines(self, describe: Callable[[Metrics], list[str]] | None = None) -> list[str]:
        target = f" of {self.steps:,}" if self.steps else ""
        progress = f"at step {self.step:,}{target}: {counted(self.tokens, self.unit)}, {self.spent}"
        lines = [f"Run {self.run} {self.status} {progress}. {self.message}".rstrip()]
        if self.status == "finished":
            if self.best_step and self.best_step == self.model_step:
                lines.append(f"Its model is that of step {self.best_step:,}, which does better on held-out data.")
            lines += [*(describe(self.metrics) if describe else self._held_out()), *self._by_source()]
            if describe and (accuracy := self.metrics.get(ACCURACY.name)) is not None:
                lines.append(f"{ACCURACY.label}: {accuracy:.3f}. `evaluate --metric` compares that with the base.")
            lines.append(f"Model: {self.model}")
        if skipped := self.metrics.get("skipped_steps"):
            lines.append(f"{skipped:,} step(s) overflowed fp16, and were skipped.")
        return lines + ([f"Published to {self.published}."] if self.published else [])

    def _by_source(self) -> list[str]:
        lines = []
        for label, passes in self.passes.items() if len(self.passes) > 1 else ():
            causal, diffusion = (self.metrics.get(of_source(f"{m}_bits_per_byte", label)) for m in ("ar", "diffusion"))
            bits = diffusion if causal is None else causal
            lines.append(
                f"  {label}: {'' if bits is None else f'{bits:.3f} bits per byte, '}{counted(passes, 'pass')}."
            )
        return lines

    def _held_out(self) -> list[str]:
        shown = [metric for metric in self.declared_metrics if metric.held_out and metric.name in self.metrics]
        return [f"{m.label}: {self.metrics[m.name]:.4g}" + (f" ({m.unit})" if m.unit else "") for m in shown]


def run_result(run: RunFolder, record: RunRecord, ledger: Ledger, limits: Limits, outcome: Result) -> RunResult:
    step = run.checkpoints.newest_step()
    rows = [row for row in run.metrics() if row["step"] <= step]
    # The first row of an attempt includes its warm-up, and earlier attempts may have had other hardware.
    first_step = ledger.attempts[-1].from_step if ledger.attempts else 0
    rates = [row["tokens_per_second"] for row in rows if row["step"] > first_step and "tokens_per_second" in row][1:]
    speed = rates and Speed(
        device=record.execution.get("name", ""),
        processes=record.execution.get("processes", 1),
        tokens_per_second=statistics.median(rates),
        tokens_per_step=record.tokens_per_step,
        flops_per_token=record.flops_per_token,
    )
    facts: Json = {
        "format_version": RUN_VERSION,
        "run": run.name,
        "step": step,
        "steps": record.schedule.steps if record.schedule else None,
        "tokens": step * record.tokens_per_step,
        "unit": record.unit,
        "metrics": {name: value for row in rows for name, value in row.items() if name not in NOT_METRICS},
        "declared_metrics": record.metrics,
        **({"rows": record.rows} if record.rows else {}),
        **({"passes": record.passes(step)} if record.sources else {}),
        "speed": speed or None,
        "seconds": round(ledger.seconds(), 1),
        "usd": round(ledger.usd(rehearsed=limits.rehearsed), 6),
        "usd_is_rehearsed": limits.rehearsed,
    }
    return RunResult.model_validate(facts | outcome.as_json() | {"metrics": facts["metrics"] | outcome.metrics})


def model_step(result: Json) -> int:
    """Returns the step whose weights a finished run's model has."""
    return result.get("model_step") or result.get("step", 0)


def stop_outcome(stop: Stop) -> Result:
    return Result(status=stop.status, reason=stop.reason, message=stop.message)


def read_evaluations(folder: Path) -> dict[str, Json]:
    """Returns a run's evaluations by the data's name. Each has the `step` of the model that it measured."""
    path = folder / EVALUATIONS_FILE
    stored = read_json(path, EVALUATIONS_VERSION)["evaluations"] if path.exists() else {}
    return {label: upgrade_result(each, RunFolder(folder).recipe()) for label, each in stored.items()}


def store_evaluation(run: RunFolder, result: Json, workspace: Workspace) -> None:
    step = result.get("checkpoint") or model_step(run.result() or {})
    with workspace.claim(f"cache/evaluations-{run.name}", wait=True):
        label = result["data"] + (f", by {result['metric']}" if "metric" in result else "")
        label += f", against {result['against']}" if result.get("against") else ""
        evaluations = read_evaluations(run.path) | {label: result | {"step": step}}
        write_json(run.path / EVALUATIONS_FILE, {"format_version": EVALUATIONS_VERSION, "evaluations": evaluations})
        workspace.commit()


def remember_speed(result: Json, workspace: Workspace) -> None:
    """Keeps a Modal run's speed on this machine, where a dry run finds it without an account."""
    if result.get("speed"):
        (folder := workspace.cache / "speeds").mkdir(parents=True, exist_ok=True)
        write_json(folder / f"{result['run']}.json", {"format_version": RUN_VERSION, "speed": result["speed"]})


def remember_check(report: Json, workspace: Workspace) -> None:
    """Keeps the speeds that `make gpu-check` has measured, so that a dry run prices that card by them."""
    for name, result in report.get("benchmarks", {}).items():
        if (speed := result.get("speed")) and (gpu := gpu_of_device(speed["device"])):
            remember_speed({"run": f"gpu-check.{gpu}.{name}", "speed": speed}, workspace)


def known_speeds(workspace: Workspace) -> list[Json]:
    speeds = []
    for path in [*workspace.runs.glob("*/result.json"), *workspace.cache.glob("speeds/*.json")]:
        try:
            speeds.append(read_json(path, RUN_VERSION).get("speed"))
        except InputError as error:
            warn(f"{error}. The estimate does without it.")
    return [speed for speed in speeds if speed]
