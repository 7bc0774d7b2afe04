"""A run on disk: its record (config.json), metrics, result, checkpoints and model."""

import json
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

from pydantic import BaseModel, ValidationError, model_validator

from staticfire.config.console import take_transcript, warn
from staticfire.config.errors import InputError
from staticfire.config.results import Metric
from staticfire.config.secrets import masked
from staticfire.config.storage import (
    MANIFEST,
    DamagedError,
    Json,
    is_sealed,
    read_json,
    seal,
    verify,
    write_atomically,
    write_json,
)
from staticfire.engine.schedule import Schedule
from staticfire.engine.workload import Layout, Workload
from staticfire.migrations.runs import upgrade_figures, upgrade_record, upgrade_result

STEP_FOLDER = re.compile(r"step_(\d{12})")


def folder_name(step: int) -> str:
    return f"step_{step:012}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


@dataclass(frozen=True)
class Checkpoints:
    root: Path

    def path(self, step: int) -> Path:
        return self.root / folder_name(step)

    def folders(self) -> list[Path]:
        """Returns the checkpoint folders, finished or not, oldest first."""
        return sorted(path for path in self.root.glob("step_*") if STEP_FOLDER.fullmatch(path.name))

    def steps(self) -> list[int]:
        """Returns the steps of the finished checkpoints, oldest first, without reading them."""
        return [step_of(folder) for folder in self.folders() if is_sealed(folder)]

    def newest_step(self) -> int:
        return max(self.steps(), default=0)

    def newest_sound(self) -> Path | None:
        """Returns the newest checkpoint that verifies. Newer ones are renamed if damaged, and deleted if unfinished."""
        for folder in reversed(self.folders()):
            try:
                verify(folder)
                return folder
            except DamagedError as error:
                warn(f"{error}. Going back to the checkpoint before it.")
                if is_sealed(folder):
                    taken = len(list(self.root.glob("damaged_*")))
                    folder.rename(self.root / f"damaged_{taken}_{folder.name}")
                else:
                    shutil.rmtree(folder)
        return None

    def resume_point(self) -> Path | None:
        """Returns the checkpoint to resume from, or None if there never was one. Only the user may start again."""
        folder = self.newest_sound()
        if folder is None and any(self.root.glob("damaged_*")):
            raise InputError(f"Every checkpoint in {self.root} is damaged. Restore one, or start again with --fresh.")
        return folder

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields an empty folder and then seals it. A failure, such as a full disk, touches no other checkpoint."""
        folder = self.path(step)
        folder.mkdir(parents=True)
        try:
            yield folder
            seal(folder)
        except BaseException:
            shutil.rmtree(folder)
            raise

    def prune(self, keep: int, best: int | None = None) -> None:
        for folder in (folder for folder in self.folders()[:-keep] if step_of(folder) != best):
            (folder / MANIFEST).unlink(missing_ok=True)  # first, so that half a folder never looks finished
            shutil.rmtree(folder)


def no_checkpoint(name: str, step: int, steps: list[int]) -> InputError:
    kept = f"It has those of steps {', '.join(map(str, steps))}." if steps else "It has none."
    return InputError(f"Run {name} has no checkpoint of step {step}. {kept}")


RUN_VERSION = 1
LOG_FILE = "log.txt"
CURVE_FIGURES = "curve"
"""In the last step's row of metrics, whose evaluation is larger than the others: its figures on their rows."""
SCRIPT_FOLDER = "script"
"""What a run of run_script has in place of checkpoints and a model."""


class Timing(BaseModel):
    """How `--hours` became a target."""

    hours: float
    seconds_per_step: float


class Rollback(BaseModel):
    step: int
    lr: float


class RunRecord(BaseModel):
    """A run's record, which is stored as config.json."""

    format_version: int = RUN_VERSION
    stage: str
    id: str
    """Tells apart the runs that have had one name. A later start sorts later."""
    config: Json
    """Every flag of the recipe, with the defaults filled in."""
    source: Json
    """The data flags as they were given, from which the data can be prepared again."""
    data_name: str
    data_fingerprint: str
    train_tokens: int
    parameters: int
    flops_per_token: float
    reading_rules: int = 1
    """The rules by which its files became tokens. It keeps them, so that it resumes on the same tokens."""
    sources: list[Json] = []
    """Of a mix or of large data: each source's weight, and how far it has been read."""
    base: Json | None = None
    """The model that it started from: its source, its identity, its config, and its copy's name."""
    teacher: Json | None = None
    """The model that it learns from, described like its base."""
    row_tokens: float | None = None
    """The mean length of a row, if rows are examples."""
    rows: dict[str, int] | None = None
    """How many examples there are, and how many of them are truncated and dropped."""
    schedule: Schedule | None = None
    """None until the timing probe has run."""
    timing: Timing | None = None
    execution: Json = {}
    """How the last attempt ran: its device, precision and layout."""
    versions: dict[str, str] = {}
    metrics: list[Metric] = []
    """The metrics that its stage declared. A run of the first release has none, and takes its stage's."""
    unit: str = "token"
    """What its `tokens` count."""
    workload: Workload | None = None
    """The measured workload, for a model that no formula describes."""
    main_metric: Metric | None = None
    """The held-out metric by which one checkpoint or run is better than another."""
    curve_tokens: int | None = None
    """How many held-out tokens its evaluations on the way score. It stays, so that they can be compared."""
    budget: float | None = None
    """The highest --budget that it has had."""
    limits: Json = {}
    """The limits that the user gave last, and the GPU that they were priced on. They hold until others are given."""
    finishing: bool = False
    """Whether --finish has set its target."""
    rollback: Rollback | None = None
    """The latest rollback."""
    members: list[str] = []
    """The runs that it consists of: a sweep's trials."""

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: Json) -> Json:
        return upgrade_record(stored)

    def layout(self) -> Layout:
        stored: Json = {
            field.name: self.execution[field.name] for field in fields(Layout) if field.name in self.execution
        }
        stored["fast_paths"] = tuple(stored.get("fast_paths", ()))
        return Layout(**stored)

    def passes(self, steps: int) -> dict[str, float]:
        """Returns, for each source, how many passes these steps make over what has been read of it."""
        weights = sum(source["weight"] for source in self.sources)
        trained = {each["label"]: steps * self.tokens_per_step * each["weight"] / weights for each in self.sources}
        return {each["label"]: trained[each["label"]] / each["reads"][-1][1] for each in self.sources}

    @property
    def models(self) -> dict[str, Json]:
        return {role: model for role in ("base", "teacher") if (model := getattr(self, role))}

    @property
    def data_folders(self) -> list[str]:
        """Returns the names of the folders in the workspace's data that hold the run's tokens."""
        return list(dict.fromkeys([*(name for each in self.sources for name in each["folders"]), self.data_name]))

    @property
    def tokens_per_step(self) -> int:
        return round(self.config.get("batch", 0) * (self.row_tokens or self.config.get("seq_len", 0)))


def limits_in_force(given: Json, stored: Json) -> Json:
    """Returns a command's own limits, with those of its run for each kind of limit that it leaves out."""
    money = given if given.keys() & {"budget", "max_usd"} else stored
    limits: Json = {name: money[name] for name in ("budget", "max_usd") if name in money}
    if limits and (gpu := given.get("gpu") or stored.get("gpu")):
        limits["gpu"] = gpu
    return limits | ({"hours": hours} if (hours := given.get("hours") or stored.get("hours")) else {})


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{time.time_ns() % 10**9:09}-{uuid.uuid4().hex[:4]}"


def read_record(path: Path) -> RunRecord:
    try:
        return RunRecord.model_validate(read_json(path, RUN_VERSION))
    except (DamagedError, ValidationError) as error:
        cause = error if isinstance(error, DamagedError) else f"{path} is damaged: fields are missing or wrong"
        raise DamagedError(f"{cause}. Restore it, or start again with --fresh.") from error


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def model(self) -> Path:
        return self.path / "model"

    def record(self) -> RunRecord | None:
        path = self.path / "config.json"
        return read_record(path) if path.exists() else None

    def recipe(self) -> Json:
        """Returns the recipe, or nothing if the record is missing or damaged, which `record` reports."""
        try:
            return record.config if (record := self.record()) else {}
        except InputError:
            return {}

    def limits(self) -> Json:
        return record.limits if (record := self.record()) else {}

    def write_record(self, record: RunRecord) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / "config.json", record.model_dump(mode="json"))

    def result(self) -> Json | None:
        try:
            return upgrade_result(read_json(self.path / "result.json", RUN_VERSION), self.recipe())
        except FileNotFoundError:
            return None
        except DamagedError as error:
            warn(f"{error}. The next attempt writes it again.")
            return None

    def write_result(self, result: Json) -> None:
        write_json(self.path / "result.json", result)

    def clear_result(self) -> None:
        (self.path / "result.json").unlink(missing_ok=True)

    def metrics(self) -> list[Json]:
        path = self.path / "metrics.jsonl"
        rows = parse_metrics(path.read_bytes(), str(path)) if path.exists() else []
        recipe = self.recipe()
        return [upgrade_figures(row, recipe) for row in rows]

    def log(self, row: Json) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def amend_log(self, step: int, values: Json) -> None:
        """Adds values to a step's row, and drops the rows after it, which a resume logs again."""
        rows = {row["step"]: row for row in self.metrics() if row["step"] <= step}
        if values:
            rows[step] = rows.get(step, {"step": step}) | values
        lines = "".join(json.dumps(row) + "\n" for row in rows.values())
        write_atomically(self.path / "metrics.jsonl", lines.encode())

    def best_checkpoint(self, metric: Metric | None) -> Json | None:
        """Returns the row of metrics of the best among the checkpoints that were evaluated."""
        return best_row(self.metrics(), self.checkpoints.steps(), metric)

    def best_step_so_far(self) -> int:
        """Returns the checkpoint that stands for an unfinished run. While the run improves, that is its newest."""
        newest = self.checkpoints.newest_step()
        metric = record.main_metric if (record := self.record()) else None
        if not (metric and not metric.is_proxy and (best := self.best_checkpoint(metric))):
            return newest
        latest = [row for row in self.metrics() if row["step"] <= newest and metric.name in row][-1]
        return newest if curve_loss(latest, metric) <= curve_loss(best, metric) else best["step"]

    def write_log(self, *more: str) -> None:
        """Appends what this process has said since the last call."""
        if lines := [*take_transcript(), *map(masked, more)]:
            with (self.path / LOG_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in lines)

    def set_aside(self) -> Path:
        stem = f"{self.name}.old-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}"
        taken = len(list(self.path.parent.glob(f"{stem}*")))
        return self.path.rename(self.path.with_name(f"{stem}-{taken}" if taken else stem))


def curve_loss(row: Json, metric: Metric) -> float:
    """Returns an evaluation's figure on the rows that all of a run's evaluations share. Lower is better."""
    return metric.loss(row.get(CURVE_FIGURES, row).get(metric.name, row[metric.name]))


def best_row(rows: list[Json], steps: Collection[int], metric: Metric | None) -> Json | None:
    """Returns the best evaluation among those of these steps. Of equal ones it takes the latest."""
    if not metric:
        return None
    evaluated = [row for row in rows if row["step"] in steps and metric.name in row]
    return min(reversed(evaluated), key=lambda row: curve_loss(row, metric), default=None)


def parse_metrics(content: bytes, name: str) -> list[Json]:
    rows = []
    # What follows the last line end is a row that a kill cut short.
    for number, line in enumerate(content.split(b"\n")[:-1], 1):
        try:
            row = json.loads(line)
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            warn(f"{name}, line {number} is damaged, and is left out.")
    return rows
