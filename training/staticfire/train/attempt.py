"""This module makes one attempt at training a prepared run, on the accelerator and under the run's limits."""

import functools
import math
import signal
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from staticfire.config.console import printable, take_transcript, warn
from staticfire.config.errors import InputError, StaticfireError
from staticfire.config.results import Result
from staticfire.config.storage import full_disk_errors
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import CRASHES_WITHOUT_PROGRESS, Grace, Limits, Meter
from staticfire.costs.pacing import Pacer, reserve_seconds
from staticfire.costs.watchdog import Watchdog
from staticfire.data.corpus.folder import Corpus
from staticfire.engine.stopping import Stop, deferred_signals
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.runs.hub_store import HubMirror, HubStore
from staticfire.runs.results import RunResult, run_result, stop_outcome
from staticfire.train.config import RunConfig
from staticfire.train.job import AttemptSpec, TrainingJob
from staticfire.train.limits import limits_of
from staticfire.train.processes import follow_leader, train_in_processes
from staticfire.train.rented_gpu import CudaStartError, on_cuda, require_rdma
from staticfire.train.supervisor import AttemptSupervisor, interruption, with_advice
from staticfire.train.targets import most_steps
from staticfire.train.trackers import trackers


def train_run(asked: RunConfig, workspace: Workspace) -> RunResult:
    """Trains the run that `prepare_run` named. Expected failures are results; a crash is counted and raised."""
    run = RunFolder(workspace.runs / str(asked.run))
    with ExitStack() as stack:
        signals = stack.enter_context(deferred_signals())
        if workspace.cluster and workspace.cluster.rank:
            return _assist(asked, run, workspace, signals)
        stack.enter_context(workspace.claim(f"runs/{run.name}"))
        if not (record := run.record()):
            raise InputError(f"{run.path} has gone since it was opened. Repeat the command.")
        job = TrainingJob.resuming(asked, record)
        _ = take_transcript()
        meter = stack.enter_context(metering(run, limits_of(job, workspace.rented), workspace))
        supervisor = AttemptSupervisor(meter, workspace, signals, checkpoints=run.checkpoints, run=run.name)
        if workspace.grace_seconds:
            supervisor.grace = Grace(job.task.workload().checkpoint_bytes, workspace.grace_seconds)
            supervisor.grace.watch_signals()
        if asked.hf_repo:
            scratch = stack.enter_context(workspace.scratch(f"runs/{run.name}"))
            supervisor.mirror = HubMirror(HubStore(asked.hf_repo, run.name), record.id, scratch)
        try:
            outcome = outcome_of(meter, functools.partial(_train, job, run, record, workspace, supervisor))
        except BaseException:
            supervisor.finish_upload()
            _write_log(run, traceback.format_exc())
            meter.end("crashed")
            raise
        problem = supervisor.finish_upload()
        record = run.record() or record  # now with the hardware, and perhaps the target
        try:
            meter.end(outcome.status)
            outcome = with_advice(outcome, run, record, meter.ledger, meter.limits)
            run.write_result((result := run_result(run, record, meter.ledger, meter.limits, outcome)).as_json())
            _write_log(run, f"error: {result.error}" if result.error else result.lines()[0])
            workspace.commit()
        except OSError as error:
            warn(f"Could not write result.json: {error}")
        if problem:
            warn(message := f"{problem} The newest checkpoint is safe in {run.path}; repeat the command to upload it.")
            outcome = outcome.but(upload_error=message)
        return run_result(run, record, meter.ledger, meter.limits, outcome)


def _write_log(run: RunFolder, last_words: str) -> None:
    try:
        run.write_log(printable(last_words))
    except OSError as error:
        warn(f"Could not write the log: {error}")


@contextmanager
def metering(run: RunFolder, limits: Limits, workspace: Workspace) -> Iterator[Meter]:
    """Yields a meter on the run's ledger, with a watchdog that kills this process beyond what the ledger has paid."""
    ledger = Ledger.read(run.path)

    def store() -> None:
        ledger.write(run.path)
        workspace.commit()

    with closing(Watchdog()) as watchdog:
        yield Meter(ledger, limits, store, watchdog.arm, time.monotonic)


def outcome_of(meter: Meter, work: Callable[[], Result]) -> Result:
    """Turns the expected ways in which an attempt ends early into results."""
    try:
        with full_disk_errors("The checkpoints are intact. Free some disk space, and repeat the command."):
            return work()
    except Stop as stop:
        return stop_outcome(stop)
    except CudaStartError as error:
        if (containers := meter.earlier_crashes + 1) < CRASHES_WITHOUT_PROGRESS:
            raise  # so that the platform tries another container
        return Result.of_error(error.after(containers))
    except StaticfireError as error:
        return Result.of_error(error)


def _train(
    job: TrainingJob, run: RunFolder, record: RunRecord, workspace: Workspace, supervisor: AttemptSupervisor
) -> Result:
    run.clear_result()
    meter = supervisor.meter
    step = run.checkpoints.newest_step()
    meter.begin(workspace.launch_id or uuid.uuid4().hex, step, time.time(), workspace.call_id)
    supervisor.require_wanted()
    if workspace.rented:
        job = job.but(config=_on_rented_gpus(job.config, workspace))
    config = job.config
    allowed = min(meter.seconds_left, (config.hours or math.inf) * 3600 - meter.seconds)
    spec = AttemptSpec(
        job, run, record, step, workspace.cache, workspace.rented, allowed, _pacer(job, record, meter.limits)
    )
    if config.device == "xla":  # the recipe is known by now
        job.task.require_xla()
    corpus = _local_inputs(record, workspace, supervisor.between_files)
    with trackers(config, run, record, step, workspace) as supervisor.trackers:
        if config.processes > 1 or workspace.cluster:
            trained = train_in_processes(spec, corpus, supervisor, workspace)
        else:
            # Importing torch takes seconds, which the meter counts by now.
            from staticfire.engine.distributed import ProcessGroup
            from staticfire.engine.hardware import choose_hardware
            from staticfire.train.training import train

            trained = train(spec, corpus, supervisor, choose_hardware(config.device, config.precision), ProcessGroup())
    supervisor.upload_inherited()
    return Result.model_validate({"model": str(run.model)} | trained)


def _pacer(job: TrainingJob, record: RunRecord, limits: Limits) -> Pacer | None:
    config = job.config
    if not (record.schedule and limits.max_usd and limits.usd_per_second and (config.budget or config.finish)):
        return None
    if record.finishing:  # whatever is left may go to the decay
        return Pacer(record.schedule.steps, 0)
    return Pacer(int(most_steps(job, record.train_tokens)), reserve_seconds(limits))


def _on_rented_gpus(config: RunConfig, workspace: Workspace) -> RunConfig:
    config = on_cuda(config, config.processes)
    if workspace.cluster and config.device == "cuda":
        require_rdma()
    return config


def _local_inputs(record: RunRecord, workspace: Workspace, after_each_file: Callable[[], None]) -> Path:
    """Makes the corpus and the models available side by side on local disk, and returns the corpus folder."""
    for name in {model["name"] for model in record.models.values()}:
        workspace.local_copy(workspace.data / name, after_each_file)
    corpus = Corpus.open(workspace.data / record.data_name)
    for folder in map(corpus.beside, corpus.other_folders):
        workspace.local_view(folder, {path.name for path in folder.glob("*.bin")}, after_each_file)
    return workspace.local_view(corpus.folder, corpus.shard_names, after_each_file)


def _assist(config: RunConfig, run: RunFolder, workspace: Workspace, signals: list[signal.Signals]) -> RunResult:
    """Runs the workers of a cluster node other than the first. Only the first node's result counts."""
    record = run.record()
    assert record
    _on_rented_gpus(config, workspace)
    follow_leader(config.processes, _local_inputs(record, workspace, lambda: None), workspace)
    outcome = stop_outcome(interruption(signals)) if signals else Result()
    return run_result(run, record, Ledger(), Limits(), outcome)
