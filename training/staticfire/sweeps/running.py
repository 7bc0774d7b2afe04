"""A sweep's folder and its trials, under successive halving. Each decision follows from the trials' own folders."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from staticfire.config.console import hushed, say, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import build_config, did_you_mean
from staticfire.config.results import ACCURACY, Metric, Result
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.runs.folder import RUN_VERSION, RunFolder, RunRecord, limits_in_force, new_run_id
from staticfire.runs.promotions import require_changeable, require_unpromoted_name
from staticfire.sweeps.flags import SweepFlags, trial_stage
from staticfire.sweeps.results import SweepResult, TrialResult
from staticfire.train.cadence import pause_step
from staticfire.train.config import RunConfig
from staticfire.train.identity import derived_name, name_and_data, with_base
from staticfire.train.job import TrainingJob
from staticfire.train.limits import DEFAULT_CAP, limits_of
from staticfire.train.preparation import prepare_run

ROUNDS = (0.2, 0.5, 1.0)
"""The shares of its target at which a trial is compared with the others."""


@dataclass(frozen=True)
class Standing:
    run: str
    losses: Mapping[float, float]
    """The loss in each round that the trial has completed. Lower is better."""
    failed: bool = False
    usd: float = 0.0
    least_usd: float = 0.0
    """What another attempt needs to be of any use."""


@dataclass(frozen=True)
class Turn:
    run: str
    share: float
    max_usd: float | None
    """The run's cap, which counts what it has spent."""


def rounds_of(trials: int, halving: bool) -> list[tuple[int, float]]:
    """Returns how many trials take part in each round. The best third goes on, and at least two do."""
    if not halving or trials <= 2:
        return [(trials, 1.0)]
    counts = [max(math.ceil(trials / 3**at), 2) for at in range(len(ROUNDS))]
    return [each for at, each in enumerate(zip(counts, ROUNDS, strict=True)) if counts[at + 1 : at + 2] != [each[0]]]


def contenders(standings: Sequence[Standing], halving: bool) -> tuple[list[Standing], float]:
    """Returns the trials of the first round that is not complete, or else of the last, with that round's share."""
    running = [each for each in standings if not each.failed]
    before = 0.0
    for count, share in rounds_of(len(standings), halving):
        running = sorted(running, key=lambda each: each.losses[before])[:count] if before else running
        if any(share not in each.losses for each in running):
            break
        before = share
    return running, share


def next_turns(
    standings: Sequence[Standing], halving: bool, usd_left: float | None, parallel: int
) -> list[Turn] | None:
    """Returns the trials to run in parallel, whose caps share the money left, or None if it pays for none."""
    running, share = contenders(standings, halving)
    due = [each for each in running if share not in each.losses][:parallel]
    if usd_left is None or not due:
        return [Turn(each.run, share, None) for each in due]
    while due and (spare := usd_left - sum(each.least_usd for each in due)) <= 0:
        due.pop()
    return [Turn(each.run, share, each.usd + each.least_usd + spare / len(due)) for each in due] or None


_LONGEST_NAME = 84
_LEAST_SECONDS = 10
"""The time for loading and a few steps, beyond what an attempt needs in order to save."""


def prepare_sweep(flags: SweepFlags, trials: list[Json], workspace: Workspace) -> str:
    """Makes or finds the sweep's run and those of its trials, which share their prepared data. Returns its name."""
    whole = flags.whole()
    stage = trial_stage(flags.stage)
    if len(name := whole.run or _derived_name(flags, trials, workspace)) > _LONGEST_NAME:
        raise InputError(f"A sweep's name has at most {_LONGEST_NAME} characters. Shorten --run.")
    run = RunFolder(workspace.runs / name)
    members = [f"{name}-trial-{at:02}" for at in range(1, len(trials) + 1)]
    with workspace.claim(f"runs/{name}"):
        workspace.request_stop(name, False)
        require_unpromoted_name(name, workspace.runs)
        require_changeable(name, workspace.runs)
        earlier = None if whole.fresh else run.record()
        if earlier and (earlier.stage, earlier.config.get("trials")) != ("sweep", trials):
            raise InputError(f"Run {name} is not this sweep. Name another --run, or set it aside with --fresh.")
        for member, values in zip(members, trials, strict=True):
            config = flags.config_of(values).model_copy(update={"run": member, "fresh": whole.fresh})
            try:
                with hushed() if member != members[0] else contextlib.nullcontext():
                    prepare_run(config, workspace, stage.metrics)
            except InputError as error:
                raise InputError(f"The trial with {_words(values)}: {error}") from error
        if whole.fresh and run.path.exists():
            say(f"Set the earlier sweep aside as {run.set_aside()}.")
        first = RunFolder(workspace.runs / members[0]).record()
        assert first
        facts = {"id": earlier.id if earlier else new_run_id(), "stage": "sweep", "members": members}
        facts["limits"] = limits_in_force(whole.given(), earlier.limits if earlier else {})  # type: ignore[assignment]
        facts |= {"config": {"stage": stage.name, "trials": trials}, "main_metric": _metric(flags, first)}  # type: ignore[dict-item]
        kept = first.model_dump(include={"source", "data_name", "data_fingerprint", "train_tokens"})
        run.write_record(RunRecord.model_validate(kept | {"parameters": 0, "flops_per_token": 0} | facts))
        run.clear_result()
        workspace.commit()
    return name


def under_its_limits(flags: SweepFlags, name: str, workspace: Workspace) -> SweepFlags:
    """Returns the flags with the cap that the prepared sweep has stored."""
    record = RunFolder(workspace.runs / name).record()
    assert record
    cap = {key: value for key, value in record.limits.items() if key in ("max_usd", "gpu")}
    return build_config(SweepFlags, (DEFAULT_CAP if workspace.rented else {}) | flags.given() | cap)


def _derived_name(flags: SweepFlags, trials: list[Json], workspace: Workspace) -> str:
    first = with_base(TrainingJob.of(flags.config_of(trials[0])), workspace)
    return name_and_data(
        first, workspace, lambda data: f"sweep-{json_sha256([derived_name(first, data), trials])[:10]}"
    )[0]


def _metric(flags: SweepFlags, trial: RunRecord) -> Metric:
    name = ACCURACY.name if flags.tracked() else flags.metric
    held_out = {metric.name: metric for metric in trial.metrics if metric.held_out}
    if not (metric := held_out.get(name) if name else trial.main_metric):
        hint = did_you_mean(name or "", list(held_out))
        raise InputError(
            f"--metric must be one that is held out.{hint} The stage has: {', '.join(held_out) or 'none'}."
        )
    return metric


def _words(values: Json) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


@dataclass
class Sweep:
    """A prepared sweep, for whoever holds the claim on its run."""

    flags: SweepFlags
    name: str
    workspace: Workspace
    failures: dict[str, str] = field(default_factory=dict)
    """The errors of this command's trials. The next command tries those again, unless they diverged."""

    def __post_init__(self) -> None:
        self._run = RunFolder(self.workspace.runs / self.name)
        self._whole = self.flags.whole()
        record = self._run.record()
        assert record and record.main_metric
        self._record = record
        self._metric = record.main_metric
        self._rehearsed = bool(self._whole.gpu) and not self.workspace.rented

    def next_turns(self, parallel: int) -> list[Turn] | Result:
        """Returns the trials to run now, or the sweep's outcome if there are none."""
        standings = [self._standing(name) for name in self._record.members]
        cap = self._whole.max_usd if self._whole.gpu else None
        turns = next_turns(standings, self.flags.halving, cap and cap - self._usd(standings), parallel)
        if turns is None:
            message = f"It is close to --max-usd {cap:g}. A higher cap continues it."
            return Result(status="paused", reason="max_usd", message=message)
        if all(each.failed for each in standings):
            return Result(status="failed", error=f"Every trial has failed. The first: {self._error(standings[0].run)}")
        if turns and self.workspace.stop_is_requested(self.name):
            return Result(
                status="paused", reason="stop", message="`stop` has asked for that. The same command continues it."
            )
        return turns or Result()

    def config_of(self, turn: Turn) -> RunConfig:
        """Returns a turn's config for `train_run`. It has no recipe flags, because the run stores its recipe."""
        flags = self._whole.given() | {"fresh": None, "dry_run": None, "run": turn.run, "max_usd": turn.max_usd}
        return build_config(trial_stage(self.flags.stage).config, flags | {"pause_at": turn.share % 1 or None})

    def announce(self, turn: Turn) -> None:
        values = self._record.config["trials"][self._record.members.index(turn.run)]
        say(f"== {turn.run} ({_words(values)}), to {turn.share:.0%} of its target")

    def after(self, turn: Turn, result: Result) -> Result | None:
        """Takes in a trial's result. Returns an outcome if that ends the sweep."""
        if result.error:
            warn(f"{turn.run} has failed, and the sweep goes on without it. {result.error}")
            self.failures[turn.run] = result.error
        elif result.reason in ("pause_at", None) and turn.share not in self._standing(turn.run).losses:
            self.failures[turn.run] = f"It has no {self._metric.name} to be compared by."
        elif result.status == "interrupted" or result.reason == "stop":
            return Result.model_validate(result.model_dump(include={"status", "reason", "message"}))
        return None

    def conclude(self, outcome: Result) -> SweepResult:
        """Ranks the trials, and stores and returns the sweep's result."""
        standings = [self._standing(name) for name in self._record.members]
        running = contenders(standings, self.flags.halving)[0]
        ranked = sorted(standings, key=lambda s: (s.failed, -len(s.losses), s.losses.get(max(s.losses, default=0), 0)))
        trials = [self._trial_result(each, each in running) for each in ranked]
        best = RunFolder(self.workspace.runs / trials[0].run) if trials[0].status == "finished" else None
        facts = {
            "format_version": RUN_VERSION,
            "run": self.name,
            "metric": self._metric.name,
            "best": best and best.name,
            "metrics": (best.result() or {}).get("metrics", {}) if best else {},
            "trials": trials,
            "step": 0,
            "seconds": round(sum(trial.seconds for trial in trials), 1),
            "usd": round(self._usd(standings), 6),
            "usd_is_rehearsed": self._rehearsed,
        }
        self._run.write_result((result := SweepResult.model_validate(facts | outcome.as_json())).as_json())
        self.workspace.commit()
        return result

    def _usd(self, standings: list[Standing]) -> float:
        return Ledger.read(self._run.path).usd(rehearsed=self._rehearsed) + sum(each.usd for each in standings)

    def _error(self, name: str) -> str | None:
        result = RunFolder(self.workspace.runs / name).result() or {}
        return self.failures.get(name) or (result["error"] if result.get("reason") == "diverged" else None)

    def _standing(self, name: str) -> Standing:
        run = RunFolder(self.workspace.runs / name)
        if not ((record := run.record()) and record.schedule):
            raise InputError(f"The trial {name} has gone. Repeat the command, which makes it again.")
        ledger = Ledger.read(run.path)
        if not self.workspace.is_claimed(f"runs/{name}"):
            ledger.settle_lost(time.time(), STARTUP_SECONDS)
        saved = run.checkpoints.newest_step()
        result = run.result() or {}
        finished = result.get("status") == "finished"
        values = {
            row["step"]: row[self._metric.name] for row in run.metrics() if row.get(self._metric.name) is not None
        }
        losses = {}
        if finished and result.get("best_step"):  # its model is not that of its last step
            values[saved] = result["metrics"][self._metric.name]
        for share in ROUNDS:
            step = pause_step(share, record.schedule.steps)
            # One that was trained on by hand has no evaluation at that very step.
            later = [value for at, value in values.items() if step <= at <= saved]
            if later and (finished or step < record.schedule.steps):
                losses[share] = self._metric.loss(later[0] if share < 1 else later[-1])
        limits = limits_of(TrainingJob.resuming(self.config_of(Turn(name, 1, None)), record), self.workspace.rented)
        least = limits.smallest_useful_usd() + _LEAST_SECONDS * limits.usd_per_second
        return Standing(name, losses, bool(self._error(name)), ledger.usd(rehearsed=self._rehearsed), least)

    def _trial_result(self, standing: Standing, goes_on: bool) -> TrialResult:
        run = RunFolder(self.workspace.runs / standing.run)
        record = run.record()
        share = max(standing.losses, default=None)
        assert record and record.schedule
        status = "finished" if share == 1 else "waiting" if goes_on else "dropped"
        return TrialResult(
            run=run.name,
            values=self._record.config["trials"][self._record.members.index(run.name)],
            status="failed" if standing.failed else status,
            step=run.checkpoints.newest_step(),
            steps=record.schedule.steps,
            value=share and self._metric.loss(standing.losses[share]),
            seconds=round(Ledger.read(run.path).seconds(), 1),
            usd=round(standing.usd, 6),
            error=self._error(run.name),
        )
