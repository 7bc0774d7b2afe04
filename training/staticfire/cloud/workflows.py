"""These kinds of stage run both locally and on Modal, and each says which containers it uses there."""

import functools
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from staticfire.cloud.billing import use_live_rates
from staticfire.cloud.calls import Answer, Backend, Job, until_cuda_starts
from staticfire.cloud.launch import capped, inference_flags, inference_seconds, launch_flags, remote_record
from staticfire.cloud.paid_calls import (
    CLUSTER,
    CONDUCTOR,
    EXPORT,
    PREPARE,
    PaidCall,
    enter,
    spawn_conductor,
    spawn_once,
)
from staticfire.cloud.stage import R, Requirements, Stage, register
from staticfire.config.console import printable, say, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import F
from staticfire.config.results import Metric, Metrics, Result
from staticfire.config.storage import Json, is_sealed
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Charge, Ledger
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Prices, parse_gpus
from staticfire.data.corpus.folder import Corpus
from staticfire.evaluation.kinds import ModelKind
from staticfire.exporting.exporting import publish_run
from staticfire.models.base import reopen_base
from staticfire.models.of_runs import WRITERS
from staticfire.models.saved import stage_base
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.runs.results import RunResult
from staticfire.train.attempt import train_run
from staticfire.train.builders import TextData
from staticfire.train.config import RunConfig, TrainingConfig
from staticfire.train.dry_run import DryRun, prove_and_price
from staticfire.train.job import BUILDERS, Builders, DataBuilder, TaskBuilder, TrainingJob, builders_of
from staticfire.train.limits import DEFAULT_MAX_USD, host_of_run, inference_host, publishing_usd
from staticfire.train.preparation import prepare_run
from staticfire.train.quote import best_gpu
from staticfire.train.rented_gpu import on_cuda
from staticfire.train.trackers import require_trackers

C = TypeVar("C", bound=RunConfig)


@dataclass(frozen=True)
class CheckpointModels:
    kind: type[RunConfig]

    def config_of(self, record: RunRecord) -> Json:
        return TrainingJob.resuming(self.kind.model_construct(), record).task.trained_config()

    def write(self, run: RunFolder, record: RunRecord, folder: Path, workspace: Workspace) -> None:
        if not is_sealed(data := workspace.data / record.data_name):
            raise InputError(
                f"A checkpoint needs the tokenizer in its run's prepared data, and {data} is gone. Repeat the "
                f"training command of {run.name}, which prepares it again."
            )
        base = stage_base(reopen_base(record.base, workspace), workspace) if record.base else None
        job = TrainingJob.resuming(self.kind.model_construct(), record).but(base=base)
        job.task.describe_checkpoint(Corpus.open(data), run, folder)


@dataclass(frozen=True, kw_only=True)
class CpuStage(Stage[F, R]):
    """A CPU stage needs no GPU, and does all its work in one CPU container on Modal."""

    check: Callable[..., Json]
    """This checks the job on the laptop and uploads its inputs. It is `launch_flags` or `inference_flags`."""

    def functions(self, config: F) -> frozenset[str]:
        return frozenset({CONDUCTOR, str(self.requires.function)})

    def start(self, config: F, job: Job, backend: Backend) -> str:
        flags = self.check(config, None, backend.data, backend.runs, backend.home)
        capped(flags.get("max_usd"), self.name)
        return spawn_conductor(backend, job.but(flags=flags))

    def conduct(self, job: Job, backend: Backend) -> Answer:
        answer, charge = PaidCall(backend, job, "run").on_cpu(str(self.requires.function), _cap(job))
        return _charged(answer, [charge], job, backend)


def _cap(job: Job) -> float:
    return job.flags.get("max_usd") or DEFAULT_MAX_USD


def _charged(answer: Answer, charges: list[Charge], job: Job, backend: Backend) -> Answer:
    """Records the charges of a command that trains nothing, and adds their total to its result."""
    assert answer.result
    for charge in charges:
        enter(charge, backend, job.flags.get("run"))
    return Answer(result=answer.result.but(usd=round(sum(charge.usd for charge in charges), 6)))


def prepare_on_cpu(job: Job, backend: Backend) -> Answer:
    """Prepares a run within its cap, but reserves the cost of starting a GPU container that finds the money gone."""
    workspace = backend.workspace(job.launch)
    prices = Prices.load(job.flags.get("prices"))
    named = None if job.flags.get("fresh") else job.flags.get("run")
    spent = Ledger.read(workspace.runs / named).usd() if named else 0
    rate = 0 if job.prepare_only else prices.usd_per_second(job.flags["gpu"], job.flags.get("nodes", 1))
    most_usd = _cap(job) - spent - 2 * STARTUP_SECONDS * rate
    if job.prepare_only:  # its cap is for this call alone, and nothing will run on the GPU that it names
        job = job.but(flags={"gpu": "L4"} | {name: value for name, value in job.flags.items() if name != "max_usd"})
    prepared, charge = PaidCall(backend, job, "prepare").on_cpu(PREPARE, most_usd)
    run = prepared.flags.get("run") or (prepared.result and prepared.result.run) or job.flags.get("run")
    enter(charge, backend, run, under_its_cap=not prepared.result)
    if job.prepare_only:
        return Answer(result=(prepared.result or Result(run=run)).but(usd=charge.usd))
    return prepared


@dataclass(frozen=True, kw_only=True)
class InferenceStage(Stage[Any, R]):
    """An inference stage uses a model on one GPU. That container's timeout enforces its cap."""

    prepare: Callable[[Any, Workspace], Json]
    """This does on a CPU all that needs no GPU, and returns the flags for `run`."""
    requires: Requirements = Requirements("use_on_gpu", gpu=True)  # noqa: RUF009 - it is frozen
    recurs: bool = True

    def functions(self, config: Any) -> frozenset[str]:
        return frozenset({CONDUCTOR, PREPARE, str(self.requires.function)})

    def start(self, config: Any, job: Job, backend: Backend) -> str:
        return spawn_conductor(backend, job.but(flags=self.launch_flags(config, backend)))

    def launch_flags(self, config: Any, backend: Backend) -> Json:
        gpu = backend.default_gpu(str(self.requires.function))
        return inference_flags(config, gpu, backend.data, backend.runs, backend.home)

    def conduct(self, job: Job, backend: Backend) -> Answer:
        kept = 3 * STARTUP_SECONDS * Prices.load().usd_per_second(job.flags["gpu"])
        prepared, charge = PaidCall(backend, job, "prepare").on_cpu(PREPARE, _cap(job) - kept)
        charges = [charge]

        def call(number: int, seconds: int) -> Answer:
            attempt = PaidCall(
                backend, job.but(flags=prepared.flags, container=number, timeout=seconds), f"use-{number}"
            )
            answer, charge = attempt.on_gpu(str(self.requires.function), prepared.host, seconds)
            charges.append(charge)
            return answer

        try:
            seconds = 0 if prepared.result else inference_seconds(prepared.flags, prepared.host, charge.usd)
        except InputError as error:
            prepared = Answer(result=Result.of_error(error))
        return _charged(prepared if prepared.result else until_cuda_starts(seconds, call), charges, job, backend)

    def on_cpu(self, config: Any, workspace: Workspace) -> Answer:
        config = config.pinned(workspace)
        return Answer(flags=self.prepare(config, workspace), host=inference_host(config, workspace))

    def on_gpu(self, config: Any, workspace: Workspace) -> Result:
        return self.run(on_cuda(config), workspace)


@dataclass(frozen=True, kw_only=True)
class ResumableStage(Stage[F, R]):
    """A resumable stage prepares a run on a CPU, and makes attempts at it on a GPU under the ledger's cap."""

    makes_run: ClassVar[bool] = True

    def conduct(self, job: Job, backend: Backend) -> Answer | Job:
        deadline = time.time() + job.leg_seconds
        if job.leg == 0:
            if (prepared := prepare_on_cpu(job, backend)).result:
                return self._published(prepared.result, job, backend)
            job = job.but(flags=prepared.flags, host=prepared.host)
        function, host = (CLUSTER, None) if job.flags.get("nodes", 1) > 1 else (str(self.requires.function), job.host)
        call_id = spawn_once(backend, function, job.but(deadline=deadline), "train", host, job.flags["gpu"])
        result = backend.wait(call_id).result
        assert result
        return job.but(leg=job.leg + 1) if result.reason == "deadline" else self._published(result, job, backend)

    def _published(self, result: Result, job: Job, backend: Backend) -> Answer:
        if (repo := job.flags.get("publish")) and result.status == "finished":
            replace = job.flags.get("replace", False)
            export = job.but(stage="export", flags={"run": result.run, "publish": repo, "replace": replace})
            kept = publishing_usd(Prices.load(job.flags.get("prices")))
            spent = result.as_json()["usd"]
            answer, charge = PaidCall(backend, export, "publish").on_cpu(EXPORT, max(_cap(job) - spent, kept))
            enter(charge, backend, result.run, under_its_cap=True)
            result = result.but(usd=round(spent + charge.usd, 6))
            exported = answer.result
            assert exported
            result = result.but(upload_error=exported.error) if exported.error else result.but(published=repo)
        return Answer(result=result)


@dataclass(frozen=True, kw_only=True)
class TrainingStage(ResumableStage[C, RunResult | DryRun]):
    """A training stage runs the shared training loop. `training_stage` makes one."""

    describe: Callable[[Metrics], list[str]] | None = None
    """This puts the held-out metrics into words, where a line for each would not do."""
    recurs: bool = True

    trains: ClassVar[bool] = True

    def read(self, result: Result) -> Result:
        return DryRun.model_validate(result.as_json()) if result.dry_run else super().read(result)

    def summary(self, result: Result) -> str:
        if not isinstance(result, RunResult):
            return super().summary(result)
        lines = []
        for name, text in result.samples.items():
            title = self.sample_titles.get(name, name)
            lines += [f"{title}:", textwrap.indent(text.strip("\n"), "  | ", lambda _: True), ""]
        result = result.but(declared_metrics=result.declared_metrics or self.metrics)
        return printable("\n".join([*lines, *result.lines(self.describe)]))

    def functions(self, config: C) -> frozenset[str]:
        if config.nodes > 1 and parse_gpus(str(config.gpu))[0] == "auto":
            raise InputError("A cluster's GPU is fixed before the job is priced. Name one, as in --gpu H100:8.")
        if config.nodes > 1 and config.device == "cpu":
            raise InputError("With --device cpu, gradients would cross a network that may be metered. Drop it.")
        trains = CLUSTER if config.nodes > 1 else str(self.requires.function)
        return frozenset({CONDUCTOR, PREPARE, trains, *([EXPORT] if config.publish else [])})

    def start(self, config: C, job: Job, backend: Backend) -> str:
        gpu = backend.default_gpu(str(self.requires.function))
        flags = launch_flags(config, gpu, backend.data, backend.runs, backend.home)
        record = remote_record(config.run, backend.runs) if config.run and not config.fresh else None
        return spawn_conductor(backend, job.but(flags=flags, later_flags=[record.source] if record else []))

    def on_cpu(self, config: C, workspace: Workspace) -> Answer:
        if (prepared := prepare_run(config, workspace, self.metrics)).result:
            return Answer(result=prepared.result)
        return Answer(flags=prepared.config.given(), host=host_of_run(prepared.config, workspace))

    def on_gpu(self, config: C, workspace: Workspace) -> Result:
        return train_run(config, workspace)


def training_stage(
    config: type[C],
    about: str | None,
    metrics: Sequence[Metric],
    *,
    data: type[DataBuilder] | None = None,
    task: type[TaskBuilder] | None = None,
    packages: tuple[str, ...] = (),
    sample_titles: Mapping[str, str] | None = None,
    describe: Callable[[Metrics], list[str]] | None = None,
    model_kind: ModelKind | None = None,
    kind: type[TrainingStage[Any]] = TrainingStage,
) -> TrainingStage[C]:
    """Makes and registers a stage that has the loop, the dry run, the cap and resuming. `config.stage` names it.

    A config that extends another stage's takes that stage's builders, unless `data` or `task` names others.
    """
    BUILDERS[config] = _builders(config, data, task)
    stage = kind(
        name=config.stage,
        about=about,
        config=config,
        run=functools.partial(train_here, metrics=metrics),
        result=RunResult,
        requires=Requirements(f"{config.stage}_on_gpu", gpu=True, packages=packages),
        metrics=metrics,
        sample_titles=sample_titles or {},
        describe=describe,
        model_kind=model_kind,
    )
    WRITERS[stage.name] = CheckpointModels(config)
    return register(stage)


def _builders(config: type[RunConfig], data: type[DataBuilder] | None, task: type[TaskBuilder] | None) -> Builders:
    if any(callable(getattr(config, name, None)) for name in ("build_task", "prepare_data", "workload", "defaults")):
        raise InputError(f"The config of {config.stage} has methods that nothing calls. They belong in its builders.")
    if inherited := builders_of(config):
        return Builders(data or inherited.data, task or inherited.task)
    if not (task and (data or issubclass(config, TrainingConfig))):
        raise InputError(f"{config.stage} needs its builders. Give training_stage a `task` and a `data`.")
    return Builders(data or TextData, task)


def train_here(config: RunConfig, workspace: Workspace, metrics: Sequence[Metric] = ()) -> RunResult | DryRun:
    """Prepares a run and trains it, both on this machine."""
    if config.dry_run:
        use_live_rates()
        return prove_and_price(config, workspace)
    require_trackers(config)
    if config.nodes > 1:
        raise InputError("--nodes needs a Modal cluster. On this machine, use --processes.")
    config = with_rehearsed_gpu(config, workspace)
    if config.device == "xla":
        TrainingJob.of(config).task.require_xla()
    if config.device not in ("auto", "cpu"):
        from staticfire.engine.hardware import choose_hardware

        choose_hardware(config.device, config.precision, config.processes)  # refuse before the data is prepared
    explain_local_price(config.gpu, config.max_usd)
    prepared = prepare_run(config, workspace, metrics)
    result = prepared.result or train_run(prepared.config, workspace)
    if config.publish and result.status == "finished":
        return result.but(**publish_run(str(result.run), config.publish, config.replace, workspace))
    return result


def with_rehearsed_gpu(config: C, workspace: Workspace) -> C:
    """Resolves --gpu for a local run. This machine is free, so a budget is spent at the price of Modal's choice."""
    auto = config.gpu.startswith("auto") if config.gpu else config.budget
    return config.model_copy(update={"gpu": best_gpu(config, workspace)}) if auto else config


def explain_local_price(gpu: str | None, max_usd: float | None) -> None:
    if gpu:
        say(f"Rehearsing the price of --gpu {gpu} on this machine. Nothing is billed.")
    elif max_usd:
        warn("This machine costs nothing, so --max-usd limits nothing. Add --gpu L4 to rehearse the cap.")
