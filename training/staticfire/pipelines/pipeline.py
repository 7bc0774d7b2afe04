"""A pipeline under way. Its state is stored as a run's record, and each step's own run says how far that step is.

A pass is one go through the steps under one budget. It lasts, over any number of commands, until it has finished.
"""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Self

from staticfire.cloud.stage import find_stage, read_evaluation
from staticfire.config.console import counted, say
from staticfire.config.errors import InputError, RunError
from staticfire.config.results import Result
from staticfire.config.storage import MANIFEST, Json, json_sha256, require_known_version
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import LEDGER_FILE, Ledger
from staticfire.costs.meter import GRACE_SECONDS, STARTUP_SECONDS
from staticfire.pipelines.budgeting import Step, allowance, conductor_usd_per_second, needed_usd, rounded_up
from staticfire.pipelines.gate import Verdict, base_to_beat, decide
from staticfire.pipelines.outputs import model_run, output_path, with_outputs
from staticfire.pipelines.results import PipelineResult, StepResult
from staticfire.pipelines.spec import GATE
from staticfire.runs.chain import Chain
from staticfire.runs.files import Files, FolderFiles
from staticfire.runs.folder import RUN_VERSION, RunFolder, RunRecord, new_run_id
from staticfire.runs.promotions import promoted_model, require_changeable, require_unpromoted_name
from staticfire.train.job import TrainingJob
from staticfire.train.targets import most_steps

PIPELINE_VERSION = 1
STAGE_NAME = "pipeline"
OUTPUTS_FOLDER = "outputs"
_MOST_TRIES = 3


class BudgetTooSmallError(InputError):
    def __init__(self, budget: float, spent: float, needed: float) -> None:
        self.budget = budget
        self.spent = spent
        self.needed = needed
        after = f", of which {spent:.2f} is spent," if spent else ""
        super().__init__(f"A budget of {budget:g} USD{after} cannot finish the pipeline. Give --budget {needed:g}.")


class Pipeline(Chain):
    format_version: int = PIPELINE_VERSION
    name: str
    steps: list[Step]
    rented: bool
    runs_folder: str
    budget: float | None = None
    """This is None only on this machine, where the steps then run without a price."""
    budget_of_file: float | None = None
    promote_as: str | None = None
    fresh: bool = False
    new_pass: bool = False

    launch: str | None = None
    """The command that has the pipeline. It is None until the plan has been joined with what is stored."""
    salt: str = ""
    """--fresh changes this, and so the names of all runs."""
    made: list[str] = []
    """The runs of this pass and of all earlier ones."""
    other_usd: float = 0
    """What this pass has spent on conductors, and on steps that the file no longer has."""
    current: str | None = None
    """The promoted model that the new one is scored against."""
    rival: str | None = None
    verdict: Verdict | None = None
    outcome: Result | None = None
    """How the command ended."""

    # What is stored.

    @classmethod
    def of_record(cls, record: RunRecord, name: str) -> "Pipeline":
        if record.stage != STAGE_NAME:
            raise InputError(f"{name} is a {record.stage} run. Give the pipeline another name.")
        return cls.model_validate(require_known_version(record.config, name, PIPELINE_VERSION))

    @classmethod
    def stored(cls, name: str, runs: Files) -> "Pipeline | None":
        with tempfile.TemporaryDirectory() as scratch:
            record = RunFolder(runs.download(name, ["config.json"], Path(scratch, name))).record()
        return cls.of_record(record, name) if record else None

    def store(self, workspace: Workspace) -> None:
        run = RunFolder(workspace.runs / self.name)
        earlier = run.record()
        facts = {"stage": STAGE_NAME, "id": earlier.id if earlier else new_run_id(), "members": self.made}
        unused = {"source": {}, "data_name": "", "data_fingerprint": "", "train_tokens": 0, "parameters": 0}
        run.write_record(
            RunRecord.model_validate({"config": self.model_dump(mode="json"), "flops_per_token": 0} | facts | unused)
        )
        if self.outcome:
            run.write_result({"format_version": RUN_VERSION} | self.result())
        else:
            run.clear_result()
        run.write_log()
        workspace.commit()

    # Starting, and starting again.

    def joined(self, earlier: "Pipeline | None", runs: Files, exists: Callable[[str], bool]) -> Self:
        """Returns this plan with what earlier commands have done. Raises if the budget cannot finish it."""
        earlier = None if self.fresh else earlier
        joined = self.model_copy(deep=True)
        joined.salt = earlier.salt if earlier else self.salt
        before = {(step.name, step.key): step.model_copy() for step in (earlier.steps if earlier else ())}
        for step in before.values():
            _settle(step, runs, self.rented)
        for step in joined.steps:
            joined._recall(step, before.get((step.name, step.key)), runs, exists)
        joined.made = list(dict.fromkeys([*(earlier.made if earlier else ()), *(s.run for s in joined.steps if s.run)]))
        if earlier and joined.steps[-1].name == GATE and joined.steps[-1].status == "finished":
            joined.current, joined.rival, joined.verdict = earlier.current, earlier.rival, earlier.verdict
        is_as_planned = False
        if earlier and not (joined.waiting and (self.new_pass or earlier.has_finished)):
            is_as_planned = all((step.name, step.key) in before for step in joined.waiting)
            joined._continue_pass(earlier, before)
        joined._require_enough(is_as_planned)
        return joined

    def _require_enough(self, is_as_planned: bool) -> None:
        """A pass that goes on as it was planned has been accepted before, so it only has to be able to start."""
        if not (self.budget and self.waiting):
            return
        needed = self.usd + needed_usd(self.waiting, self.rented)
        can_start = allowance(self.waiting, self.budget - self.usd, self.budget, self.rented) is not None
        if needed > self.budget and not (is_as_planned and can_start):
            raise BudgetTooSmallError(self.budget, self.usd, rounded_up(needed))

    def _recall(self, step: Step, earlier: Step | None, runs: Files, exists: Callable[[str], bool]) -> None:
        """Names the step's run, and marks the step as finished if what it made is still there."""
        result = earlier.result if earlier and earlier.status == "finished" else None
        if find_stage(step.stage).makes_run:
            step.run = f"{self.name}-{step.name}-{json_sha256([step.key, self.salt])[:8]}"
            step.usd_before = _usd_of_run(step.run, runs, self.rented)
            is_published = not (repo := step.flags.get("publish")) or (result or {}).get("published") == repo
            own = _finished_result(step.stage, step.run, runs)
            result = (result or own) if own and is_published else None
            step.publishes_only = bool(own) and not is_published
        elif result and (path := output_path(step.stage, result, Path(self.runs_folder))) and not exists(path):
            result = None
        if result:
            step.status, step.result, step.reused = "finished", result, True
            step.note = earlier.note if earlier else ""

    def _continue_pass(self, earlier: "Pipeline", before: dict[tuple[str, str], Step]) -> None:
        for step in self.steps:
            if old := before.get((step.name, step.key)):
                step.reused = step.reused and old.reused
                step.usd = min(old.usd, step.usd_before) if step.run else old.usd  # its run may have been removed
                step.usd_before -= step.usd if step.run else 0
        self.other_usd += earlier.other_usd + sum(old.usd for old in before.values()) - sum(s.usd for s in self.steps)

    @contextmanager
    def held(self, workspace: Workspace, launch: str) -> Iterator[Self]:
        run = RunFolder(workspace.runs / self.name)
        runs = FolderFiles(workspace.runs)
        require_unpromoted_name(self.name, workspace.runs)
        with workspace.claim(f"runs/{self.name}"):
            stored = None if self.fresh and not _has_launch(run, launch) else Pipeline.stored(self.name, runs)
            if stored and stored.launch == launch:  # a later conductor, or one that is run again
                pipeline = self.model_validate(stored.model_dump())
            elif self.launch:
                raise RunError(f"Another command has taken over the pipeline {self.name}, so this one stops.")
            else:
                require_changeable(self.name, workspace.runs)
                if busy := [name for name in (stored.made if stored else ()) if workspace.is_claimed(f"runs/{name}")]:
                    raise InputError(f"Its step {busy[0]} is still running. Wait for that, or `stop {self.name}`.")
                pipeline = self.joined(stored, runs, lambda path: Path(path).exists())
                pipeline.launch = launch
                workspace.request_stop(self.name, False)
                if self.fresh and run.path.exists():
                    say(f"Set the earlier pipeline aside as {run.set_aside()}.")
            if self.rented and pipeline.waiting:
                pipeline.other_usd += STARTUP_SECONDS * conductor_usd_per_second()
            for step in pipeline.steps:
                step.ended = None
            pipeline.store(workspace)
            try:
                yield pipeline
            except BaseException as error:
                if not isinstance(error, Exception):
                    _note_interruption(self.name, workspace)
                raise

    # From one step to the next.

    @property
    def waiting(self) -> list[Step]:
        return [step for step in self.steps if step.status != "finished"]

    @property
    def usd(self) -> float:
        return self.other_usd + sum(step.usd for step in self.steps)

    @property
    def has_finished(self) -> bool:
        return not self.waiting and bool(self.verdict or not self.promote_as)

    def title(self) -> str:
        step = self.waiting[0]
        money = f", with up to {step.allowed:.4g} USD" if step.allowed else ""
        return f"{step.name}: {step.stage}{money}"

    def prepared(self, workspace: Workspace) -> Self:
        pipeline = self.model_copy(deep=True)
        for step in pipeline.steps:
            if step.run and step.began and step.status != "running":
                step.usd = _usd_of_run(step.run, FolderFiles(workspace.runs), self.rented) - step.usd_before
                step.note = step.note or _shortening(step, workspace)
        if not pipeline.outcome:
            pipeline.store(workspace)  # first, so that a step's result outlives a failure of what follows
            try:
                pipeline._go_on(workspace)
            except InputError as error:
                pipeline.outcome = Result.of_error(error)
        pipeline.store(workspace)
        return pipeline

    def _go_on(self, workspace: Workspace) -> None:
        """Gives the next step its turn, or else ends the command."""
        if not self.waiting:
            if self.promote_as and not self.verdict:
                score = read_evaluation(self.steps[-1].result or {}).score()
                assert score
                verdict = decide(self._flags(self.steps[-1])["run"], self.promote_as, self.current, score, workspace)
                self.verdict = verdict.but(usd=self.steps[-1].usd)
                say(verdict.message)
            self.outcome = Result()
        elif (step := self.waiting[0]).status == "running":
            return
        elif workspace.stop_is_requested(self.name):
            self.outcome = Result(status="paused", reason="stop", message="The same command continues it.")
        elif not self._give_money(step):
            amount = rounded_up(self.usd + needed_usd(self.waiting, self.rented) + step.estimate.need)
            message = f"What is left does not pay for {step.name}. --budget {amount:g} continues it."
            self.outcome = Result(status="paused", reason="budget", message=message)
        else:
            flags = self._flags(step)
            if step.name == GATE:
                self.current = found.model if (found := promoted_model(str(self.promote_as), workspace.runs)) else None
                self.rival = self.current or (None if "metric" in flags else base_to_beat(flags["run"], workspace))
            step.status, step.began = "running", time.time()

    def _give_money(self, step: Step) -> bool:
        if not (self.budget and step.estimate.usd_per_second):
            return True
        step.allowed = allowance(self.waiting, self.budget - self.usd, self.budget, self.rented)
        return step.allowed is not None

    def next_stage(self) -> tuple[str, Json] | None:
        if self.outcome:
            return None
        step = self.waiting[0]
        flags = self._flags(step) | ({"against": self.rival} if step.name == GATE and self.rival else {})
        if step.allowed is not None:
            cap = max(step.allowed + (step.usd + step.usd_before if step.run else 0), 1e-9)
            flags |= {"max_usd": cap} | ({"gpu": step.estimate.gpu} if step.estimate.gpu else {})
            # A finished run is only called to publish it, and a budget could raise its target.
            flags |= {"budget": cap} if find_stage(step.stage).trains and not step.publishes_only else {}
        return step.stage, flags

    def _flags(self, step: Step) -> Json:
        finished = {each.name: (each.stage, each.result) for each in self.steps if each.result}
        flags = with_outputs(step.flags, finished, Path(self.runs_folder)) | ({"run": step.run} if step.run else {})
        own = Path(self.runs_folder, self.name, OUTPUTS_FOLDER, f"{step.name}-{step.key[:8]}")
        if "out" in flags and self.rented:  # the laptop fetches it from there
            flags["out"] = str(own / PurePosixPath(flags["out"]).name)
        elif step.stage == "generate" and "prompts" in flags:
            flags.setdefault("out", f"{own}.jsonl")
        return flags

    def after(self, result: Json) -> Self:
        pipeline = self.model_copy(deep=True)
        step = pipeline.waiting[0]
        step.result = result
        step.status = "failed" if result.get("upload_error") else result["status"]
        spent = result.get("usd", 0) if self.rented else 0
        if step.run:
            spent = max(result.get("usd", 0) - step.usd - step.usd_before, 0)  # `prepared` then reads its ledger
        step.usd += spent
        if self.rented:  # a step's price includes the conductor, but not while that waits for a card
            waited = time.time() - (step.began or 0) - spent / step.estimate.usd_per_second
            pipeline.other_usd += max(waited, 0) * conductor_usd_per_second()
        if step.status == "finished":
            return pipeline
        if _has_reached_its_cap(step, spent) and step.tries < _MOST_TRIES - 1:
            step.status = "paused"
            step.tries += 1
            return pipeline
        pipeline.outcome = _outcome_of(step, Result.model_validate(result))
        return pipeline

    # What is shown.

    def result(self) -> Json:
        outcome = self.outcome.as_json() if self.outcome else {}
        results = [step.result for step in self.steps if step.result and step.name != GATE]
        facts: Json = {"run": self.name, "usd": round(self.usd, 6), "budget": self.budget, "promotion": self.verdict}
        facts |= {"usd_is_rehearsed": bool(self.budget and not self.rented)}
        facts |= {"promoted": bool(self.verdict and self.verdict.promoted)}
        facts |= {"metrics": next((each["metrics"] for each in reversed(results) if each.get("metrics")), {})}
        steps = [self._shown(step) for step in self.steps if step.name != GATE]
        return PipelineResult.model_validate(facts | outcome | {"steps": steps}).as_json()

    def _shown(self, step: Step) -> StepResult:
        result = step.result or {}
        is_done = step.status == "finished"
        return StepResult(
            name=step.name,
            stage=step.stage,
            run=step.run or result.get("run"),
            status=step.status,
            usd=round(step.usd, 6),
            gpu=step.estimate.gpu if self.budget else None,
            reused=step.reused,
            output=output_path(step.stage, result, Path(self.runs_folder)) if is_done else None,
            figure=_figure(step.stage, result) if is_done else "",
            note=step.note,
            result=step.result,
        )


def record_failure(name: str, error: Result, workspace: Workspace) -> None:
    """Stores why a scheduled pass could not begin, so that `runs` shows it."""
    with workspace.claim(f"runs/{name}"):
        stored = Pipeline.stored(name, FolderFiles(workspace.runs))
        pipeline = stored or Pipeline(name=name, steps=[], rented=workspace.rented, runs_folder=str(workspace.runs))
        say(f"error: {error.error}")
        pipeline.outcome = error
        pipeline.store(workspace)


def _has_launch(run: RunFolder, launch: str) -> bool:
    return run.recipe().get("launch") == launch


def _note_interruption(name: str, workspace: Workspace) -> None:
    """Stores when a turn was interrupted. A conductor that is run again goes on with that turn all the same."""
    pipeline = Pipeline.stored(name, FolderFiles(workspace.runs))
    assert pipeline
    for step in pipeline.steps:
        step.ended = time.time() if step.status == "running" else None
    pipeline.store(workspace)


def _settle(step: Step, runs: Files, rented: bool) -> None:
    """Brings the spending of an earlier command's step up to date. Its turn may have been lost."""
    if step.run:
        step.usd = max(
            _usd_of_run(step.run, runs, rented) - step.usd_before, step.usd if step.status != "running" else 0
        )
    elif step.status == "running" and step.allowed:
        seconds = step.ended - (step.began or 0) + STARTUP_SECONDS + GRACE_SECONDS if step.ended else math.inf
        step.usd += min(step.allowed, seconds * step.estimate.usd_per_second)


def _usd_of_run(name: str, runs: Files, rented: bool) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(runs.download(name, ["config.json", LEDGER_FILE], Path(scratch, name)))
        (ledger := Ledger.read(run.path)).settle_lost(time.time(), STARTUP_SECONDS)
        members = record.members if (record := run.record()) else []
    return ledger.usd(rehearsed=not rented) + sum(_usd_of_run(member, runs, rented) for member in members)


def _finished_result(stage: str, name: str, runs: Files) -> Json | None:
    with tempfile.TemporaryDirectory() as scratch:
        result = RunFolder(runs.download(name, ["config.json", "result.json"], Path(scratch, name))).result()
    if not result or result["status"] != "finished":
        return None
    return None if (run := model_run(stage, result)) and MANIFEST not in runs.names(f"{run}/model") else result


def _has_reached_its_cap(step: Step, spent: float) -> bool:
    """Returns whether more of the budget would help. A stage without a ledger fails at its cap, and does not pause."""
    assert step.result
    if not step.allowed or step.allowed >= step.own_cap - step.usd_before - step.usd + spent:
        return False
    return step.result.get("reason") == "max_usd" or (
        not step.run and step.status == "failed" and spent > step.allowed / 2
    )


def _outcome_of(step: Step, result: Result) -> Result:
    where = step.name if step.name == GATE else f"Step {step.name}"
    if error := result.error or result.upload_error:
        return Result(status="failed", error=f"{where}: {error}", exit_status=result.exit_code, reason=result.reason)
    if result.reason == "max_usd":
        cure = "its own cap" if step.own_cap < math.inf else "--budget"
        message = f"{where} has used up its money. Raise {cure} to continue it."
        return Result(status="paused", reason="budget", message=message)
    return Result(status=result.status, reason=result.reason, message=f"{where}: {result.message}")


def _shortening(step: Step, workspace: Workspace) -> str:
    """Returns a note if the budget has ended a run before the target that its flags ask for."""
    stage = find_stage(step.stage)
    if not (stage.trains and step.status == "finished" and step.allowed) or step.estimate.flexible:
        return ""
    record = RunFolder(workspace.runs / str(step.run)).record()
    assert record and record.schedule
    asked = most_steps(TrainingJob.resuming(stage.config.model_construct(), record), record.train_tokens)
    if record.schedule.steps >= asked or "hours" in step.flags:
        return ""
    return f"The budget paid for {record.schedule.steps:,} of its {counted(asked, 'step')}."


def _figure(stage: str, result: Json) -> str:
    if stage == "evaluate":
        score = read_evaluation(result).score()
        return f"{score.metric} {score.value:.4g}" if score else ""
    declared = [each["name"] for each in result.get("declared_metrics", ()) if each["held_out"]]
    names = [result["metric"]] if stage == "sweep" else declared
    name = next((name for name in names if result["metrics"].get(name) is not None), None)
    return f"{name} {result['metrics'][name]:.4g}" if name else ""
