"""This module prepares a run on a CPU: it finds, fetches, rolls back or creates it, and reads the data it needs."""

import functools
import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from staticfire.config.console import hushed, say, warn
from staticfire.config.errors import InputError, UnreachableError
from staticfire.config.flags import build_config
from staticfire.config.results import Metric
from staticfire.config.storage import DamagedError, Json, verify
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.data.assembly import reads_for_rows, reads_for_tokens
from staticfire.data.corpus.folder import Corpus, Portion
from staticfire.data.prepare import is_tokenized
from staticfire.migrations.reading import TODAY
from staticfire.models.saved import stage_base
from staticfire.runs.folder import Rollback, RunFolder, RunRecord, limits_in_force, new_run_id, no_checkpoint, step_of
from staticfire.runs.hub_store import HubStore, Listing, require_publishable, stage_upload
from staticfire.runs.promotions import require_changeable, require_unpromoted_name
from staticfire.runs.results import EVALUATIONS_FILE, RunResult, run_result, stop_outcome
from staticfire.train.budget import Market, budgeted, fitted_to_its_data
from staticfire.train.config import RunConfig
from staticfire.train.identity import (
    derived_name,
    different_data,
    name_and_data,
    require_nothing_to_continue,
    require_same_recipe,
    run_of_earlier_data,
    with_base,
    with_pinned_base,
)
from staticfire.train.job import DataBuilder, TrainingJob
from staticfire.train.limits import DEFAULT_CAP, limits_of
from staticfire.train.supervisor import with_advice
from staticfire.train.targets import first_schedule, most_steps, retargeted

SPARE_FOR_SPEED = 2.0
"""Where --budget or --hours sets the target, the machine may prove this much faster than it was estimated to be."""


def with_exact_size(asked: TrainingJob, corpus: Corpus, workspace: Workspace) -> Corpus:
    """Reads all of the data, if the target is a pass or more over all of it."""
    if not corpus.is_assembled or all(portion.whole for portion in corpus.portions) or is_fixed(asked.config):
        return corpus
    size = sum(portion.size for portion in corpus.portions)
    with hushed():
        task = asked.task.for_data(asked.data.preview_of(corpus)).task
    targets = [task.target_tokens(task.workload().parameters, each) for each in (size, 2 * size)]
    if targets[0] == targets[1] or (targets[0] or 0) < size:
        return corpus
    return asked.data.read_further(corpus, reads_for_tokens(corpus, None), workspace)


def is_fixed(asked: RunConfig) -> bool:
    """Returns whether --data is tokenised already. Such data is used as it is, whatever the target."""
    return "data" in (given := asked.given()) and is_tokenized(given["data"])


def with_enough_data(
    job: TrainingJob,
    data: DataBuilder,
    record: RunRecord,
    corpus: Corpus,
    step: int,
    market: Callable[[], Market],
    workspace: Workspace,
) -> RunRecord:
    """Returns the record of a run at `step`, with data that lasts until its target."""
    before = list(map(Portion.of, record.sources))
    reads = [portion.reads for portion in before]
    if not all(portion.whole for portion in before):
        work = job.task.workload()
        spare = 1.0
        steps = record.schedule.steps if record.schedule else market().steps(job, record.train_tokens)
        if (job.config.budget and not record.finishing) or not record.schedule:
            most = most_steps(job, record.train_tokens) if job.config.budget else math.inf
            spare = max(min(SPARE_FOR_SPEED, most / max(steps, 1)), 1)
        reads = reads_for_rows(corpus, before, step * work.batch, math.ceil(steps) * work.batch, work.seq_len, spare)
    if before and reads != [portion.reads for portion in corpus.portions]:
        corpus = data.read_further(corpus, reads, workspace)
        record = record.model_copy(update={"sources": corpus.meta["sources"]})
    return record.model_copy(update={"data_name": corpus.name})


def rolled_back(asked: RunConfig, run: RunFolder, record: RunRecord) -> RunRecord:
    """Rolls the run back, and returns its new record. The same rollback again only resumes, unless it diverged anew."""
    assert asked.rollback and record.schedule
    step = asked.rollback
    rollback = Rollback(step=asked.rollback, lr=asked.lr or record.config["lr"])
    if rollback == record.rollback and (run.result() or {}).get("reason") != "diverged":
        say(f"The run was rolled back to step {step:,} already, and goes on from where it is now.")
        return record
    if step not in (steps := run.checkpoints.steps()):
        raise no_checkpoint(run.name, step, steps)
    verify(run.checkpoints.path(step))

    (aside := run.path / f"rolled_back_{len(list(run.path.glob('rolled_back_*')))}").mkdir()
    for name in ("config.json", "metrics.jsonl"):
        if (run.path / name).exists():
            shutil.copyfile(run.path / name, aside / name)
    later = [folder for folder in reversed(run.checkpoints.folders()) if step_of(folder) > step]
    ended = [run.path / "result.json", run.model, run.path / EVALUATIONS_FILE]
    for path in ended + later:
        if path.exists():
            path.rename(aside / path.name)
    run.amend_log(step, {})
    say(f"Rolled back to step {step:,}, with a peak learning rate of {rollback.lr:g}. What came later is in {aside}.")

    schedule = record.schedule.before(step + 1)
    if not record.finishing and (target := record.schedule.steps) > schedule.steps:  # it was raised later
        schedule = schedule.extended(step, target)
    finishing = record.finishing and schedule == record.schedule
    # Under a new id, so that a store's later checkpoints are not taken for this run's.
    changes = {"id": new_run_id(), "rollback": rollback, "schedule": schedule, "finishing": finishing}
    return record.model_copy(update=changes | {"config": record.config | {"lr": rollback.lr}})


@dataclass(frozen=True)
class PreparedRun:
    config: RunConfig
    """This config names the run and has no recipe, which is in config.json now. Repeating it only ever resumes."""
    result: RunResult | None
    """This is set if there is nothing to train, so that no GPU need be started."""


def prepare_run(config: RunConfig, workspace: Workspace, metrics: Sequence[Metric] = ()) -> PreparedRun:
    """Prepares the run that the config describes. `metrics` are those that the stage declares."""
    return prepare_job(TrainingJob.of(config), workspace, metrics)


def prepare_job(asked: TrainingJob, workspace: Workspace, metrics: Sequence[Metric] = ()) -> PreparedRun:
    asked = asked.task.checked()
    config = asked.config
    corpus = None
    if config.publish:
        require_publishable(config.publish, config.run, config.replace)
    if not (name := config.run):
        asked = _as_new(asked, workspace)
        name, corpus = name_and_data(asked, workspace, functools.partial(derived_name, asked))
        if config.publish:
            require_publishable(config.publish, name, config.replace)
    run = RunFolder(workspace.runs / name)
    with workspace.claim(f"runs/{name}"), workspace.scratch(f"runs/{name}") as scratch:
        workspace.request_stop(name, False)
        require_unpromoted_name(name, workspace.runs)
        if config.fresh or config.rollback:
            require_changeable(name, workspace.runs)
        hub = _reach_hub(config, run)
        limits = limits_in_force(config.given(), {})
        if config.fresh:
            asked = asked if corpus else _as_new(asked, workspace)
            record = _create(asked, corpus or asked.data.prepare(workspace), workspace)  # before anything moves
            if run.path.exists():
                say(f"Set the earlier run aside as {run.set_aside()}.")
        else:
            if hub:
                _catch_up(asked, run, *hub, scratch)
            limits = stored_limits(config, run)
            asked = asked.but(config=(config := config.model_copy(update=limits)))
            record = _find_or_create(asked, run, workspace, corpus)
        if workspace.rented and not config.max_usd:
            config = config.model_copy(update=DEFAULT_CAP)
        record.limits = limits
        job = TrainingJob.resuming(config, record)
        record.metrics = list(dict.fromkeys([*metrics, *record.metrics]))
        record.main_metric = job.task.main_metric(record.metrics)
        run.write_record(record)
        if hub and (step := run.checkpoints.newest_step()) > max(hub[1].steps(record.id), default=0):
            say(f"Uploading step {step} to {config.hf_repo}, which does not have it yet.")
            hub[0].push(record.id, stage_upload(run.checkpoints.path(step), scratch, hub[1].steps(record.id)))
        result = _result_without_training(job, run, record, workspace)
        workspace.commit()
    done = {"run": name, "fresh": False, "rollback": None}
    return PreparedRun(build_config(type(config), config.given(config.run_flags) | done), result)


def stored_limits(config: RunConfig, run: RunFolder) -> Json:
    """Returns the limits under which a command resumes a run."""
    limits = limits_in_force(config.given(), run.limits())
    if "budget" in limits and "gpu" not in limits:  # a budget means nothing without a price
        gpu = next((attempt.gpu for attempt in reversed(Ledger.read(run.path).attempts) if attempt.gpu), None)
        return limits | {"gpu": gpu} if gpu else {name: value for name, value in limits.items() if name != "budget"}
    return limits


def _as_new(asked: TrainingJob, workspace: Workspace) -> TrainingJob:
    return fitted_to_its_data(with_base(asked, workspace), workspace)


def _find_or_create(asked: TrainingJob, run: RunFolder, workspace: Workspace, corpus: Corpus | None) -> RunRecord:
    if record := run.record():
        return _resume(asked.as_asked(), run, record, workspace, corpus)
    if run.checkpoints.folders():
        raise InputError(f"{run.path} has checkpoints but no config.json. Restore it, or start again with --fresh.")
    require_nothing_to_continue(asked.config)
    asked = asked if corpus else _as_new(asked, workspace)
    record = _create(asked, corpus or asked.data.prepare(workspace), workspace)
    if not asked.config.run and (earlier := run_of_earlier_data(asked, record, workspace)):
        warn(
            f"The data has changed since this command made run {earlier}, so {run.name} starts from the beginning. "
            f"To go on with the old data instead, give --run {earlier} and no --data. To build on it, give "
            f"--base {earlier}."
        )
    return record


def _create(asked: TrainingJob, corpus: Corpus, workspace: Workspace) -> RunRecord:
    corpus = with_exact_size(asked, corpus, workspace)
    data = asked.data.preview_of(corpus)
    job = asked.task.for_data(data)
    job.task.require_buildable()
    job.task.require_usable(corpus)
    config = job.config
    work = job.task.workload()
    train_tokens = int(data.trained_tokens(work.seq_len) or 0)
    record = RunRecord(
        stage=config.stage,
        id=new_run_id(),
        config=config.recipe(),
        source=asked.config.source(),
        data_name=corpus.name,
        data_fingerprint=corpus.fingerprint,
        train_tokens=train_tokens,
        reading_rules=TODAY.number,
        sources=[each | {"whole": each["whole"] or is_fixed(asked.config)} for each in corpus.meta.get("sources", ())],
        row_tokens=job.row_tokens,
        rows=data.sizes.losses(work.seq_len) if data.sizes else None,
        parameters=work.parameters,
        flops_per_token=work.flops_per_token,
        schedule=None if config.budget else first_schedule(job, train_tokens),
        metrics=list(job.task.own_metrics(corpus)),
        unit=data.unit,
        workload=job.measured,
        **_staged_models(job, workspace),
    )
    market = functools.cache(lambda: Market.here(config, workspace))
    record = budgeted(record, job, 0, market()) if config.budget else record
    return with_enough_data(job, asked.data, record, corpus, 0, market, workspace)


def _resume(
    asked: TrainingJob, run: RunFolder, record: RunRecord, workspace: Workspace, corpus: Corpus | None
) -> RunRecord:
    config = asked.config
    require_same_recipe(asked, run.name, record)
    pinned = with_pinned_base(asked, run.name, record, workspace)
    if corpus is None or corpus.fingerprint != record.data_fingerprint or record.reading_rules != TODAY.number:
        corpus = pinned.data.prepare(workspace)
    if corpus.fingerprint != record.data_fingerprint:
        raise different_data(run.name, record)
    if config.rollback:
        run.write_record(record := rolled_back(config, run, record))
    run.checkpoints.resume_point()
    ledger = Ledger.read(run.path)
    step = run.checkpoints.newest_step()
    before = record.config
    schedule = record.schedule
    record = retargeted(record, config, step, ledger.seconds())
    job = TrainingJob.resuming(config, record)
    market = functools.cache(lambda: Market.here(config, workspace, ledger))
    if config.budget and not config.finish:
        record = budgeted(record, job, step, market(), may_raise=record.config != before)
    if record.schedule != schedule:
        require_changeable(run.name, workspace.runs)
    record = with_enough_data(job, job.data, record, corpus, step, market, workspace)
    return record.model_copy(update=_staged_models(pinned, workspace))


def _staged_models(job: TrainingJob, workspace: Workspace) -> Json:
    return {role: stage_base(model, workspace).record() for role, model in job.models.items()}


def _reach_hub(config: RunConfig, run: RunFolder) -> tuple[HubStore, Listing] | None:
    if not config.hf_repo:
        return None
    store = HubStore(config.hf_repo, run.name)
    try:
        store.require_writable()
        return store, store.listing()
    except UnreachableError as error:
        if config.fresh or not run.checkpoints.newest_step():
            raise UnreachableError(f"{error} The repo may hold this run, so it was not started from zero.") from error
        warn(f"{error} Going on from the checkpoint that is here.")
        return None


def _catch_up(asked: TrainingJob, run: RunFolder, store: HubStore, listing: Listing, scratch: Path) -> None:
    """Fetches the run from the Hub, if the Hub has a later checkpoint."""
    if not (ids := listing.ids()):
        return
    local = run.record()
    sound = run.checkpoints.newest_sound()
    run_id = ids[-1]
    if local and (sound or local.id > run_id):
        if local.id < run_id:
            warn(f"{store.repo} also holds a later run named {run.name}. Going on with the one that is here.")
        run_id = local.id
    step = run.checkpoints.newest_step() if local else 0  # a download that was cut short has no config.json
    if max(listing.steps(run_id), default=0) <= step:
        return
    record = store.record(listing, run_id, scratch)
    require_same_recipe(asked, run.name, record)
    if not store.pull(listing, record, run, step, scratch) and not sound:
        raise InputError(f"Every checkpoint of {run.name} on {store.repo} is damaged. Start again with --fresh.")


def _result_without_training(
    job: TrainingJob, run: RunFolder, record: RunRecord, workspace: Workspace
) -> RunResult | None:
    earlier = run.result()
    ledger = Ledger.read(run.path)
    limits = limits_of(job, workspace.rented)
    ledger.settle_lost(time.time(), STARTUP_SECONDS)
    at_target = record.schedule and run.checkpoints.newest_step() == record.schedule.steps
    if at_target and earlier and earlier["status"] == "finished" and earlier["step"] == run.checkpoints.newest_step():
        try:
            verify(run.model)
            say(f"Run {run.name} has finished already. A higher target with --run {run.name} extends it.")
            return RunResult.model_validate(earlier | {"model": str(run.model)})
        except DamagedError as error:
            warn(f"{error}. Writing the model again from its checkpoint.")
    if refusal := limits.refusal(ledger):
        outcome = with_advice(stop_outcome(refusal), run, record, ledger, limits)
        run.write_result((result := run_result(run, record, ledger, limits, outcome)).as_json())
        return result
    return None
