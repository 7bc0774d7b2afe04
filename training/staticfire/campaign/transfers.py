"""The supervisor's work with files: beginning a run, and carrying it between the store and the platforms.

In the store, a checkpoint is a sealed run folder with that checkpoint, and the run's best one if that is another.
Its name is never used twice.
"""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from staticfire.campaign.spec import Campaign, Spec
from staticfire.campaign.state import Job, Saved, State
from staticfire.campaign.stores.store import Store
from staticfire.cloud.stage import find_stage
from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, UnreachableError
from staticfire.config.storage import MANIFEST, DamagedError, Json, copy_folder, is_sealed, json_sha256, seal, verify
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Attempt, Charge, Ledger
from staticfire.models.base import base_folder
from staticfire.runs.files import Files, fetch_sealed
from staticfire.runs.folder import STEP_FOLDER, RunFolder, RunRecord, best_row, folder_name
from staticfire.train.job import TrainingJob
from staticfire.train.limits import limits_of
from staticfire.train.preparation import prepare_run

CHECKPOINTS = "checkpoints"
INPUTS = "inputs"
_OF_THE_TARGET = ("schedule", "config", "data_name", "sources")


@dataclass(frozen=True)
class Transfers:
    campaign: Campaign
    store: Store
    workspace: Workspace

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        key = f"cache/carrying-{self.campaign.spec.name}"
        with self.workspace.claim(key, wait=True), self.workspace.scratch(key) as folder:
            yield folder

    def require_unused_store(self) -> None:
        spec = self.campaign.spec
        self.store.check()
        if self.store.names(CHECKPOINTS):
            raise InputError(
                f"The store has checkpoints of {spec.name} and no state, so it was not started from zero. Restore "
                "its state, or give the campaign another name."
            )

    def begin(self, record: RunRecord | None = None) -> State:
        """Prepares the data unless a `record` has it, stores the inputs, and returns the campaign's first state."""
        spec = self.campaign.spec
        parent = parent_tokens(spec, self.workspace)
        config = spec.config(tokens=own_tokens(spec, parent), run=f"campaign-{uuid.uuid4().hex[:10]}")
        if not record:
            prepare_run(config, self.workspace, find_stage(config.stage).metrics)
            record = (run := RunFolder(self.workspace.runs / str(config.run))).record()
            shutil.rmtree(run.path)
        assert record and record.schedule
        self.store_inputs(record)
        return State(
            id=str(config.run).removeprefix("campaign-"),
            recipe=self.campaign.recipe,
            record=record.model_dump(mode="json"),
            steps=record.schedule.steps,
            tokens_per_step=record.tokens_per_step,
            parent_tokens=parent,
            save_seconds=limits_of(TrainingJob.resuming(config, record), rented=False).save_seconds,
        )

    def store_inputs(self, record: RunRecord) -> None:
        """Uploads the run's data and base to the store, except those that have been verified there before."""
        for name in input_names(record.model_dump()):
            mark = (
                self.workspace.cache / "stored" / json_sha256([self.campaign.spec.store, self.campaign.spec.name, name])
            )
            if not (mark.exists() and MANIFEST in self.store.names(f"{INPUTS}/{name}")):
                say(f"Putting {name} in the store.")
                with self.scratch() as scratch:
                    self._send_checked(self.workspace.data / name, f"{INPUTS}/{name}", scratch)
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def find_input(self, name: str) -> Path:
        """Returns an input's folder in this workspace, after fetching it from the store if need be."""
        if not is_sealed(folder := self.workspace.data / name):
            say(f"Fetching {name} from the store.")
            try:
                fetch_sealed(self.store, f"{INPUTS}/{name}", folder)
            except DamagedError as error:
                raise InputError(f"In the store, {error}. Restore it.") from error
        verify(folder, hashes=False)
        return folder

    def run_to_continue(self, state: State, scratch: Path) -> Path:
        """Returns a run folder at the newest verified checkpoint. Raises DamagedError if that arrives damaged."""
        run = RunFolder(scratch / "run")
        if state.checkpoints:
            fetch_sealed(self.store, f"{CHECKPOINTS}/{state.checkpoints[-1].name}", run.path)
            (run.path / MANIFEST).unlink()
        record = RunRecord.model_validate(state.record)
        stored = run.record()
        if not stored:
            run.write_record(record)
        elif stored.schedule != record.schedule:  # the target has been raised since
            run.write_record(stored.model_copy(update={name: getattr(record, name) for name in _OF_THE_TARGET}))
            run.clear_result()
            shutil.rmtree(run.model, ignore_errors=True)
        return run.path

    def collect(self, files: Files, job: Job, state: State, scratch: Path) -> Saved | None:
        """Stores the job's newest checkpoint if it is beyond the state's, or an earlier one if it keeps failing."""
        steps = sorted(
            (int(match[1]) for name in files.names(CHECKPOINTS) if (match := STEP_FOLDER.fullmatch(name))), reverse=True
        )
        steps = [step for step in steps if MANIFEST in files.names(f"{CHECKPOINTS}/{folder_name(step)}")]
        whole = steps[:1] == [state.steps] and MANIFEST in files.names("model") and "result.json" in files.names("")
        ranks = ([(state.steps, True)] if whole else []) + [(step, False) for step in steps]
        step, finished = next(iter(ranks[job.bad_copies // 2 :]), (0, False))
        if (step, finished) <= state.rank:
            return None
        run = RunFolder(scratch / "parcel")
        fetch_sealed(files, f"{CHECKPOINTS}/{folder_name(step)}", run.checkpoints.path(step))
        for name in ("config.json", "metrics.jsonl", *(["result.json"] if finished else [])):
            if not files.fetch(name, run.path / name):
                raise DamagedError(f"The job's {name} is missing")
        if finished:
            fetch_sealed(files, "model", run.model)
        if not (record := run.record()) or record.id != state.record["id"] or (finished and not run.result()):
            raise DamagedError("The job's config.json or result.json is not of this campaign")
        run.amend_log(step, {})
        best = best_row(run.metrics(), steps, record.main_metric)
        if best and best["step"] != step:
            _fetch_best(files, best["step"], run, last_try=job.bad_copies > 0)
        seal(run.path)
        saved = Saved(name=f"{folder_name(step)}-{job.id}-{uuid.uuid4().hex[:6]}", step=step, finished=finished)
        self._send_checked(run.path, f"{CHECKPOINTS}/{saved.name}", scratch)
        return saved

    def prune(self, state: State) -> None:
        """Removes the checkpoints that the state has outlived, and frees their storage. It is safe to repeat."""

        def outlived(name: str) -> bool:
            return bool((match := STEP_FOLDER.match(name)) and state.outlived(name, int(match[1])))

        for name in filter(outlived, self.store.names(CHECKPOINTS)):
            self.store.remove(f"{CHECKPOINTS}/{name}")
        self.store.free_removed(CHECKPOINTS, lambda name: outlived(name) and f"-{state.id}-" in name)

    def install(self, state: State) -> Path:
        """Makes the newest checkpoint an ordinary run of this workspace, under the campaign's name."""
        if not state.checkpoints:
            raise InputError("The campaign has no checkpoint yet.")
        run = RunFolder(self.workspace.runs / self.campaign.spec.name)
        record = RunRecord.model_validate(state.record)
        with self.workspace.claim(f"runs/{run.name}"), self.scratch() as scratch:
            if (
                (there := run.record())
                and there.id == record.id
                and (run.checkpoints.newest_step(), is_sealed(run.model)) >= state.rank
            ):
                return run.path
            fetched = RunFolder(self.run_to_continue(state, scratch))
            for name in input_names(state.record):
                self.find_input(name)
            (ledger := _ledger(state)).write(fetched.path)
            if result := fetched.result():
                costs = {"usd": round(ledger.usd(), 6), "seconds": round(ledger.seconds(), 1)}
                fetched.write_result(result | costs | {"run": run.name, "model": str(run.model)})
            if run.path.exists():
                say(f"Set the earlier run aside as {run.set_aside()}.")
            copy_folder(fetched.path, run.path)
            self.workspace.commit()
        return run.path

    def _send_checked(self, folder: Path, name: str, scratch: Path) -> None:
        self.store.send(folder, name)
        try:
            with tempfile.TemporaryDirectory(dir=scratch) as copy:
                fetch_sealed(self.store, name, Path(copy))
        except DamagedError as error:  # the source is sound, so this is worth trying again
            raise UnreachableError(f"The upload arrived damaged, and does not count: {error}.") from error


def _fetch_best(files: Files, step: int, run: RunFolder, last_try: bool) -> None:
    try:
        fetch_sealed(files, f"{CHECKPOINTS}/{folder_name(step)}", run.checkpoints.path(step))
    except DamagedError as error:
        if not last_try:
            raise
        warn(f"{error}. That was the best checkpoint so far, and the campaign goes on without it.")
        shutil.rmtree(run.checkpoints.path(step), ignore_errors=True)


def input_names(record: Json) -> list[str]:
    others = (name for source in record.get("sources", ()) for name in source["folders"])
    models = [record[role]["name"] for role in ("base", "teacher") if record.get(role)]
    return list(dict.fromkeys([*others, record["data_name"], *models]))


def parent_tokens(spec: Spec, workspace: Workspace) -> int:
    """Returns the tokens that the base was trained on: those of the run that made it, and of that run's parents."""
    if spec.parent_tokens is not None or "base" not in spec.flags:
        return spec.parent_tokens or 0
    folder = base_folder(spec.flags["base"], workspace)
    total = 0
    while folder and folder.name == "model" and (result := RunFolder(folder.parent).result()):
        total += result["tokens"]
        base = (record := RunFolder(folder.parent).record()) and record.base
        folder = Path(base["source"]) if base and base["pretrained"] else None
    if not total:
        say("The base is no run of this machine, so none of its tokens are counted. parent_tokens counts them.")
    return total


def own_tokens(spec: Spec, parent: int) -> int:
    if parent >= (spec.tokens or 0):
        raise InputError(f"The parent has {parent:,} tokens already, and the target is {spec.tokens:,}. Raise tokens.")
    return (spec.tokens or 0) - parent


def _ledger(state: State) -> Ledger:
    attempts = [
        Attempt(
            id=job.id,
            launch=state.id,
            started=job.started,
            gpu=job.platform,
            usd_per_second=job.usd / max(job.seconds, 1),
            from_step=job.from_step,
            to_step=job.to_step,
            seconds=job.seconds,
            charged_seconds=max(job.seconds, 1),
            outcome="lost" if job.outcome == "lost" else "finished" if job.to_step == state.steps else "paused",
        )
        for job in state.jobs
    ]
    cron = [
        Charge(id=f"cron-{week}", launch=state.id, purpose="cron", started=week, seconds=1, usd_per_second=usd)
        for week, usd in state.cron_usd.items()
    ]
    return Ledger(attempts=attempts, charges=cron)
