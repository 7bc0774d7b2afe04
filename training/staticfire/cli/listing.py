"""Finding runs here and on Modal, reading their history without disturbing them, and fetching their models."""

import functools
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from staticfire.cloud.stage import Stage, all_stages
from staticfire.config.console import duration, table, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import did_you_mean
from staticfire.config.results import Metric
from staticfire.config.storage import MANIFEST, DamagedError, Json, verify
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import LEDGER_FILE, OTHER_USES, USES_FILE, Attempt, Charge, Ledger
from staticfire.costs.meter import RESERVE_SECONDS, STARTUP_SECONDS
from staticfire.engine.flags import RUN_NAME
from staticfire.models.base import run_names
from staticfire.pipelines.pipeline import STAGE_NAME, Pipeline
from staticfire.runs.files import Files
from staticfire.runs.folder import SCRIPT_FOLDER, RunFolder, RunRecord
from staticfire.runs.promotions import promoted_model
from staticfire.runs.results import EVALUATIONS_FILE, model_step, read_evaluations, remember_speed

HISTORY_FILES = ["config.json", "metrics.jsonl", "ledger.json", "result.json", EVALUATIONS_FILE, USES_FILE]
_DASHBOARD = "https://modal.com/id/{}"


@dataclass(frozen=True)
class History:
    name: str
    where: str
    record: RunRecord
    rows: list[Json]
    ledger: Ledger
    result: Json | None
    evaluations: list[Json] = field(default_factory=list)
    """The evaluations of the model as it is now."""
    uses: Ledger = field(default_factory=Ledger)
    claimed: bool | None = None
    """Whether a process is writing the run, if that is known."""
    costs_known: bool = True

    @classmethod
    def read(cls, folder: Path, where: str, claimed: bool | None = None) -> "History":
        run = RunFolder(folder)
        if not (record := run.record()):
            raise InputError(f"{run.name} has no config.json.")
        result = run.result()
        evaluations = [
            each for each in read_evaluations(folder).values() if result and each["step"] == model_step(result)
        ]
        ledger, uses = (_ledger(folder, file) for file in (LEDGER_FILE, USES_FILE))
        if ledger and claimed is False and where == "local":
            ledger.settle_lost(time.time(), STARTUP_SECONDS)
        known = bool(ledger and uses)
        return cls(
            run.name,
            where,
            record,
            run.metrics(),
            ledger or Ledger(),
            result,
            evaluations,
            uses or Ledger(),
            claimed,
            known,
        )

    @property
    def status(self) -> str:
        if self.result:
            return self.result["status"]
        if not self.ledger.attempts:
            was_killed = self.pipeline and self.where == "local"  # on Modal, its next conductor may be starting
            return "running" if self.claimed else "lost" if was_killed else "waiting"
        last = self.ledger.attempts[-1]
        gone = self.claimed is False or time.time() - last.started - last.seconds > RESERVE_SECONDS
        return "lost" if last.outcome == "running" and gone and not self.claimed else last.outcome

    @functools.cached_property
    def pipeline(self) -> Pipeline | None:
        return Pipeline.of_record(self.record, self.name) if self.record.stage == STAGE_NAME else None

    @property
    def stage(self) -> Stage[Any, Any] | None:
        """The run's stage, or None if the package that has it is not installed here."""
        return all_stages().get(self.record.stage)

    @property
    def metrics(self) -> Sequence[Metric]:
        return self.record.metrics or (self.stage.metrics if self.stage else ())

    def latest(self, name: str) -> float | None:
        """Returns a metric as it was last measured. A finished run's held-out metrics are those of its model."""
        if self.result and self.result.get("model_step") and name in self.result["metrics"]:
            return self.result["metrics"][name]
        return next((row[name] for row in reversed(self.rows) if name in row), None)

    def held_out(self) -> Json | None:
        """Returns the main held-out metric, as it was last measured."""
        metric = self.record.main_metric or next((each for each in self.metrics if each.held_out), None)
        value = metric and self.latest(metric.name)
        return {"metric": metric.name, "value": value} if metric and value is not None else None

    def seconds_left(self) -> float | None:
        """Returns the seconds of training that are left, at the recent speed."""
        rates = [row["tokens_per_second"] for row in self.rows[-10:] if row.get("tokens_per_second")]
        if self.status == "finished" or not (rates and self.record.schedule):
            return None
        steps = self.record.schedule.steps - self.rows[-1]["step"]
        return round(max(steps, 0) * self.record.tokens_per_step / statistics.median(rates), 1)

    def paid_entries(self) -> list[Attempt | Charge]:
        paid = [attempt for attempt in self.ledger.attempts if not attempt.rehearsed]
        return [*paid, *self.ledger.charges, *self.uses.charges]

    def overview(self) -> Json:
        facts = self._overview()
        if not (pipeline := self.pipeline):
            return facts
        facts |= {"step": len(pipeline.steps) - len(pipeline.waiting), "steps": len(pipeline.steps)}
        error = (self.result or {}).get("error")
        return (
            facts
            | {"usd" if pipeline.rented else "rehearsed_usd": round(pipeline.usd, 6)}
            | ({"error": error} if error else {})
        )

    def _overview(self) -> Json:
        # A running attempt's reservation is not spent yet.
        unspent = self.status == "running" and self.ledger.attempts and not self.ledger.attempts[-1].rehearsed
        call = next((attempt.call for attempt in reversed(self.ledger.attempts)), None)
        usd = ((unspent and self.latest("usd")) or self.ledger.usd()) + self.uses.usd()
        return {
            "run": self.name,
            "where": self.where,
            "stage": self.record.stage,
            "status": self.status,
            "step": self.result.get("step", 0) if self.result else self.latest("step") or 0,
            "steps": self.record.schedule.steps if self.record.schedule else None,
            "losses": {name: self.latest(name) for name in ("ar_loss", "diffusion_loss")},
            "metrics": {
                metric.name: value for metric in self.metrics if (value := self.latest(metric.name)) is not None
            },
            "held_out": self.held_out(),
            "lr": self.record.config.get("lr"),
            "started": min((attempt.started for attempt in self.ledger.attempts), default=None),
            "seconds_left": self.seconds_left(),
            "dashboard": call and _DASHBOARD.format(call),
            "usd": round(usd, 6) if self.costs_known else None,
            "rehearsed_usd": round(self.ledger.usd(rehearsed=True), 6),
        }


def _ledger(folder: Path, file: str) -> Ledger | None:
    try:
        return Ledger.read(folder, file)
    except DamagedError as error:
        warn(f"{error} Until then, the costs of {folder.name} are unknown.")
        return None


def list_runs(
    workspace: Workspace,
    volume: Files | None,
    is_running: Callable[[str], bool] | None = None,
    billed_since: Callable[[float], dict[str, float]] | None = None,
) -> Json:
    """Lists the runs here and on Modal.

    `is_running` asks Modal whether a run is being written, and `billed_since` for each launch's USD since a Unix time.
    """
    found = []
    on_modal = []
    places = [(name, None) for name in run_names(workspace)]
    for name, remote in [*places, *((name, volume) for name in (remote_names(volume) if volume else []))]:
        try:
            history = _read(name, workspace, remote, is_running)
        except InputError as error:
            warn(str(error))
            found.append({"run": name, "where": "modal" if remote else "local", "status": "unreadable"})
            continue
        if remote and history.result:
            remember_speed(history.result, workspace)
        found.append(history.overview())
        if remote:
            on_modal.append((history, found[-1]))
    if billed_since and on_modal:
        _add_bills(on_modal, billed_since)
    other = _other_usd(volume) if volume else 0
    return {"status": "finished", "runs": found} | ({"other_usd": round(other, 6)} if other else {})


def _add_bills(runs: list[tuple[History, Json]], billed_since: Callable[[float], dict[str, float]]) -> None:
    """Adds `billed_usd` to each overview. Modal bills a whole launch, which its runs share as their ledgers do."""
    entries = [entry for run, _ in runs for entry in run.paid_entries()]
    billed = billed_since(min(entry.started for entry in entries)) if entries else {}
    totals = defaultdict[str, float](float)
    for entry in entries:
        totals[entry.launch.rstrip("+")] += entry.usd  # a chain adds + for each of its stages
    for run, overview in runs:
        own = [(entry.launch.rstrip("+"), entry.usd) for entry in run.paid_entries() if entry.usd]
        shares = [billed[launch] * usd / totals[launch] for launch, usd in own if launch in billed]
        overview["billed_usd"] = round(sum(shares), 6) if shares else None


def _other_usd(volume: Files) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        ledger = _ledger(volume.download(OTHER_USES, [USES_FILE], Path(scratch, OTHER_USES)), USES_FILE)
    return ledger.usd() if ledger else 0


def find_history(
    name: str, workspace: Workspace, volume: Files | None, is_running: Callable[[str], bool] | None = None
) -> History:
    """Returns a run's history. `modal:NAME` is the run on Modal, and otherwise a local run comes first."""
    local = run_names(workspace)
    if name in local:
        return _read(name, workspace, None)
    return _read(remote_name(name.removeprefix("modal:"), volume, local), workspace, volume, is_running)


def fetch_model(name: str, out: Path, volume: Files | None, export: bool = False) -> Json:
    """Downloads a run's model or export from Modal, or a script's files and output, whether or not it has finished."""
    name = remote_name(name, volume, [])
    assert volume
    is_script = not export and SCRIPT_FOLDER in volume.names(name)
    folder = f"{name}/{SCRIPT_FOLDER if is_script else 'export' if export else 'model'}"
    if MANIFEST not in (files := volume.walk(folder)) and not is_script:
        fix = "Run the export stage there first." if export else "`runs` shows how far it is."
        raise InputError(f"Run {name} has no finished {'export' if export else 'model'} on Modal yet. {fix}")
    if out.exists():
        raise InputError(f"{out} exists already. Remove it, or choose another --out.")
    with _partial(out) as partial:
        volume.download(folder, files, partial)
        if not is_script:
            verify(partial)
    return {"status": "finished", "run": name, "model": str(out)}


def runs_lines(result: Json) -> list[str]:
    if not result["runs"]:
        return ["No runs yet."]
    runs = result["runs"]
    billed = any(run.get("billed_usd") for run in result["runs"])
    header = [
        "Run",
        "Where",
        "Status",
        "Progress",
        "Latest",
        "LR",
        "Started",
        "Left",
        "USD",
        *(["Billed"] if billed else []),
    ]
    lines = table(header, [[run["run"], run["where"], run["status"], *_figures(run)][: len(header)] for run in runs])
    notes = [f"{run['run']} on Modal: {run['dashboard']}" for run in runs if run.get("dashboard")]
    notes += [f"{run['run']} has failed. {run['error']}" for run in runs if "error" in run]
    if any(run.get("stage") == STAGE_NAME for run in runs):
        notes.append("A pipeline's row counts its steps, and its USD includes those of their runs.")
    if "other_usd" in result:
        notes.append(f"Commands that belong to no run: {result.get('other_usd', 0):.2f} USD.")
    if billed:
        notes.append("USD is the ledger's estimate. Billed is Modal's figure, up to the last whole hour.")
    return lines + (["", *notes] if notes else [])


def _figures(run: Json) -> list[str]:
    if run["status"] == "unreadable":
        return ["-"] * 7
    progress = f"{run['step']:,}" + (f"/{run['steps']:,} ({run['step'] / run['steps']:.0%})" if run["steps"] else "")
    rehearsed = f" (+{run['rehearsed_usd']:.4f} rehearsed)" if run["rehearsed_usd"] else ""
    latest = [f"{name} {value:.3f}" for name, value in run["metrics"].items()][:1]
    if held_out := run["held_out"]:
        latest = [f"held out: {held_out['metric']} {held_out['value']:.3f}"]
    return [
        "-" if progress == "0" else progress,
        next(iter(latest), "-"),
        f"{run['lr']:.3g}" if run["lr"] else "-",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"])) if run["started"] else "-",
        "-" if run["seconds_left"] is None else duration(run["seconds_left"]),
        "unknown" if run["usd"] is None else f"{run['usd']:.2f}{rehearsed}",
        f"{run['billed_usd']:.2f}" if run.get("billed_usd") else "-",
    ]


def remote_names(volume: Files) -> list[str]:
    return [name for name in volume.names("") if name != OTHER_USES]


def remote_name(name: str, volume: Files | None, also_known: list[str]) -> str:
    remote = remote_names(volume) if volume else []
    if volume and name not in remote and (promoted := promoted_model(name, volume)):
        name = promoted.run
    if name not in remote or not RUN_NAME.match(name):
        hint = did_you_mean(name, also_known + remote) or " `runs` lists them."
        raise InputError(f"There is no run {name!r}{'' if also_known else ' on Modal'}.{hint}")
    return name


def _read(
    name: str, workspace: Workspace, volume: Files | None, is_running: Callable[[str], bool] | None = None
) -> History:
    if volume is None:
        return History.read(workspace.runs / name, "local", workspace.is_claimed(f"runs/{name}"))
    with tempfile.TemporaryDirectory() as scratch:
        folder = volume.download(name, HISTORY_FILES, Path(scratch) / name)
        unfinished = is_running and not (folder / "result.json").exists()
        return History.read(folder, "modal", is_running(name) if is_running and unfinished else None)


@contextmanager
def _partial(out: Path) -> Iterator[Path]:
    partial = out.with_name(f".{out.name}.partial")
    try:
        yield partial
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
