"""This module sets up the loop in each training process: the layout, a warm start, the timing probe and the resume."""

import dataclasses
import functools
import importlib.metadata
import platform
import shutil
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from staticfire import __version__
from staticfire.config.console import counted, say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import DamagedError, Json, is_sealed, verify
from staticfire.data.corpus.folder import Corpus
from staticfire.engine import cpu
from staticfire.engine.distributed import ProcessGroup
from staticfire.engine.hardware import Hardware, deterministic_kernels, is_out_of_memory
from staticfire.engine.schedule import Schedule
from staticfire.engine.stopping import Supervisor
from staticfire.engine.task import UsesCache
from staticfire.engine.trainer import GroupOutOfMemory, Trainer
from staticfire.engine.workload import Layout, leanest
from staticfire.models.four_bit import count_parameters
from staticfire.runs.folder import RunFolder, RunRecord, Timing
from staticfire.train.cadence import Cadence
from staticfire.train.compilation import Compilation
from staticfire.train.cpu_settings import set_for_cpu
from staticfire.train.divergence import DivergenceWatch
from staticfire.train.job import AttemptSpec, WarmStart
from staticfire.train.loop import Loop
from staticfire.train.recorder import Recorder, restore
from staticfire.train.targets import timed_steps


@dataclass(frozen=True)
class _Quiet:
    """Supervises a warm start, and keeps its steps, which are not the run's, from the ledger, trackers and Hub."""

    outer: Supervisor

    def check(self, step: int) -> None:
        self.outer.check(step)

    def seconds_used(self) -> float:
        return self.outer.seconds_used()

    def spare_seconds(self) -> float:
        return self.outer.spare_seconds()

    def keep_alive(self) -> None:
        self.outer.keep_alive()

    def logged(self, row: Json) -> Json:
        return row

    def saved(self, checkpoint: Path) -> None:
        self.outer.commit()

    def commit(self) -> None:
        self.outer.commit()


def warm_weights(
    warm: WarmStart, spec: AttemptSpec, supervisor: Supervisor, hardware: Hardware, layout: Layout
) -> Path:
    """Returns the warm start's weights, training them first if need be, as for a run that came from the Hub."""
    config = spec.config
    run = RunFolder(spec.run.path / "warm_start")
    try:
        if is_sealed(run.model) and verify(run.model):
            return run.model / "model.safetensors"
    except DamagedError as error:
        warn(f"{error}. Training the warm start again.")
    run.path.mkdir(exist_ok=True)
    trainer = Trainer.build(warm.build_task, config, hardware, layout)
    quiet = _Quiet(supervisor)
    rows = counted(config.batch or 0, "row")
    say(f"Warm start: {counted(warm.steps, 'step')} of {rows}, at a learning rate of {warm.lr:g}.")
    if checkpoint := run.checkpoints.resume_point():
        restore(trainer, checkpoint)
        say(f"Resuming it from step {trainer.step}.")
    with closing(Recorder(run, quiet, config.keep_checkpoints, True)) as recorder:
        recorder.write_log = spec.run.write_log
        unpaused = config.model_copy(update={"pause_at": None})  # which is a share of the run's own steps
        Loop(trainer, Schedule.plan(config, warm.steps), warm.lr, unpaused, quiet, recorder).train()
    shutil.rmtree(run.checkpoints.root)
    supervisor.commit()
    return run.model / "model.safetensors"


_PROBE_STEPS = 10
_PROBE_SECONDS = 10.0


def train(
    spec: AttemptSpec, corpus_folder: Path, supervisor: Supervisor, hardware: Hardware, group: ProcessGroup
) -> Json:
    """Trains to the target, and returns what the run's result says of its model."""
    advice = "Its checkpoints are intact. Use a larger GPU, --low-memory, a smaller model or a shorter --seq-len."
    job = spec.job
    record = spec.record
    job = job.with_models_of(record, corpus_folder.parent)
    if record.execution.get("deterministic") and "deterministic" not in job.config.given():
        job = job.with_flags(deterministic=True)
    steps = record.schedule.steps if record.schedule else None
    with (
        set_for_cpu(hardware, job, steps, record.execution) as hardware,
        deterministic_kernels() if job.config.deterministic else nullcontext(),
        hardware.needing_memory(advice),
    ):
        try:
            return _train(dataclasses.replace(spec, job=job), corpus_folder, supervisor, hardware, group)
        except (RuntimeError, MemoryError) as error:
            if group.world_size > 1 and is_out_of_memory(error):
                raise GroupOutOfMemory from error
            raise


def _train(
    spec: AttemptSpec, corpus_folder: Path, supervisor: Supervisor, hardware: Hardware, group: ProcessGroup
) -> Json:
    config = spec.config
    run = spec.run
    record = spec.record
    assert config.lr
    if spec.rented and hardware.device.type != "cuda" and group.leads:
        warn(f"This container is billed for a {config.gpu}, but trains on {hardware}.")
    verify(corpus_folder, hashes=False)  # preparing the run has checked those
    corpus = Corpus.open(corpus_folder)
    group.follow(lambda: _wait_for_memory(spec, hardware, group.world_size, supervisor))
    machine = [_machine(hardware), _versions()]
    compilation = Compilation(spec.job, hardware, group, spec.cache, machine, spec.seconds_allowed)
    layout = group.follow(lambda: _choose_layout(spec, hardware, group.world_size, compilation))
    if _ran_here(record, hardware, group.world_size):
        compilation.timings = dict(record.execution.get("timings", {}))

    def describe(layout: Layout) -> None:
        choices = {"deterministic": config.deterministic, "timings": dict(compilation.timings)}
        if hardware.device.type == "cpu":
            choices |= {"cores": cpu.usable_cores(), "threads": torch.get_num_threads()}
        record.execution = _machine(hardware) | dataclasses.asdict(layout) | choices
        record.versions = _versions()

    def write_record(layout: Layout) -> None:
        describe(layout)
        group.follow(lambda: run.write_record(record))

    def new_trainer() -> Trainer:
        trainer = Trainer.build(lambda: spec.job.task.build_warmed(corpus, weights), config, hardware, layout, group)
        compilation.begin(trainer)
        return trainer

    def with_cache(trainer: Trainer, recorder: Recorder) -> Trainer:
        @contextmanager
        def cache(writing: bool) -> Iterator[Path]:
            recorder.wait()  # its thread may be committing, and no file may be open then
            yield spec.cache
            if writing:
                recorder.submit(supervisor.commit)

        if isinstance(trainer.task, UsesCache):
            trainer.task.use_cache(cache)
        return trainer

    def new_recorder() -> closing[Recorder]:
        return closing(Recorder(run, supervisor, config.keep_checkpoints, group.leads))

    write_record(layout)
    compilation.load_cache(layout)
    warm = spec.job.task.warm_start(corpus)
    weights = warm_weights(warm, spec, supervisor, hardware, layout) if warm else None
    if record.schedule is None:
        with new_recorder() as recorder:
            layout = _set_timed_target(spec, with_cache(new_trainer(), recorder), compilation, supervisor, recorder)
        write_record(layout)
    assert record.schedule

    trainer = new_trainer()
    tokens = record.schedule.steps * trainer.task.tokens_per_step
    parameters = count_parameters(trainer.task.model)
    cadence = Cadence(config, record.schedule.steps, trainer.task.tokens_per_step)
    curve_tokens = record.curve_tokens if cadence.automatic and record.curve_tokens else cadence.tokens_on_the_way
    if (parameters, trainer.layout, curve_tokens) != (record.parameters, layout, record.curve_tokens):
        record.curve_tokens = curve_tokens
        record.parameters = parameters  # the formula knows only the usual architectures
        layout = trainer.layout  # without what the task cannot do
        write_record(layout)
    trained = sum(weight.numel() for weight in trainer.optimizer.parameters.values())
    say(
        f"Run {run.name}: {parameters:,} parameters{f' ({trained:,} trained)' if trained < parameters else ''}, "
        f"{counted(record.schedule.steps, 'step')} of {counted(config.batch or 0, 'row')}, "
        f"{counted(tokens, record.unit)} ({_passes(record, tokens)})."
    )
    say(f"Training on {hardware}, with {layout}.")
    if layout.compiled:
        say("The first step compiles, which can take a minute.")
    if checkpoint := group.follow(run.checkpoints.resume_point):
        restore(trainer, checkpoint)
        say(f"Resuming from step {trainer.step}.")

    with new_recorder() as recorder:
        with_cache(trainer, recorder)
        recorder.best_by = record.main_metric
        loop = Loop(trainer, record.schedule, config.lr, config, supervisor, recorder, pacer=spec.pacer)
        loop.curve_tokens = record.curve_tokens
        loop.unit = record.unit
        loop.shown = [metric.name for metric in record.metrics]
        _watch(loop, spec, corpus.vocab_size)

        def store_layout() -> None:
            describe(trainer.layout)
            recorder.submit(functools.partial(run.write_record, record.model_copy()))

        compilation.watch(loop, store_layout)
        try:
            return loop.train()
        finally:
            if trainer.layout != record.layout():  # it ran out of memory, or a path failed
                store_layout()


def _watch(loop: Loop, spec: AttemptSpec, vocab_size: int) -> None:
    """Makes the loop stop if it diverges, and store the target whenever the budget corrects it."""
    run = spec.run
    record = spec.record
    trainer = loop.trainer

    def store(schedule: Schedule) -> None:
        record.schedule = schedule
        loop.recorder.submit(functools.partial(run.write_record, record.model_copy()))

    loop.after_correction = store
    if spec.config.stop_diverged:
        loop.divergence = DivergenceWatch(trainer.task.loss_names, vocab_size)
        loop.divergence.replay(
            trainer.group.follow(lambda: [row for row in run.metrics() if row["step"] <= trainer.step])
        )


def _machine(hardware: Hardware) -> Json:
    return {"device": hardware.device.type, "name": hardware.name, "precision": hardware.precision}


def _ran_here(record: RunRecord, hardware: Hardware, processes: int) -> bool:
    return (_machine(hardware) | {"processes": processes}).items() <= record.execution.items()


def _wait_for_memory(spec: AttemptSpec, hardware: Hardware, processes: int, supervisor: Supervisor) -> None:
    if hardware.device.type != "cuda":
        return
    config = spec.config
    workload = spec.job.task.workload()

    def fits(memory_bytes: int) -> bool:
        return workload.layout(memory_bytes, "cuda", hardware.dtype.itemsize, config, processes) is not None

    def meanwhile() -> None:
        supervisor.keep_alive()
        supervisor.check(spec.step)

    hardware.wait_for_memory(fits, meanwhile)


def _choose_layout(spec: AttemptSpec, hardware: Hardware, processes: int, compilation: Compilation) -> Layout:
    config = spec.config
    earlier = spec.record.execution
    workload = spec.job.task.workload()
    device = hardware.device.type
    item_bytes = hardware.dtype.itemsize
    fixed: Json = {"micro_batch": config.micro_batch, "grad_ckpt": config.grad_ckpt, "sharded": config.fsdp}
    fixed = {name: value for name, value in fixed.items() if value is not None and (name != "sharded" or processes > 1)}
    if "micro_batch" in fixed:
        fixed |= {"micro_batch": min(config.micro_batch or 1, -(-workload.batch // processes)), "tokens": None}

    if hardware.static:  # each core holds the whole model, and its part of a micro-batch
        plain = config.model_copy(update={"grad_ckpt": False, "fsdp": False, "micro_batch": None})
        each = workload.layout(hardware.memory_bytes(), device, item_bytes, plain, hardware.cores)
        if not (each or config.micro_batch):
            raise InputError(f"The job does not fit on one core of {hardware}. Use a smaller model or --seq-len.")
        return Layout(fixed.get("micro_batch") or (each.micro_batch if each else 1) * hardware.cores)

    layout: Layout | None
    ran_here = _ran_here(spec.record, hardware, processes)
    if ran_here:
        layout = spec.record.layout()  # the same sums in the same order give the same bits
    else:
        # Processes on a CPU share its memory.
        memory = hardware.memory_bytes() / (1 if device == "cuda" else processes)
        layout = workload.layout(memory, device, item_bytes, config, processes)
        if layout is None and not config.micro_batch:
            peak = workload.memory(leanest(config, processes), device, item_bytes).peak
            raise InputError(
                f"One row at a time needs {peak / 2**30:,.1f} GiB, and {hardware.device} has about "
                f"{memory / 2**30:,.1f} to give. Use --low-memory, a smaller model or a shorter --seq-len, or "
                "try regardless with --micro-batch 1."
            )

    schedule = spec.record.schedule
    steps = compilation.steps_left(schedule.steps, spec.step) if schedule else None
    compiled = compilation.from_the_start(steps, earlier.get("device") == device and earlier["compiled"])
    timed = ran_here and earlier.get("timings")
    graphed = device == "cuda" and config.cuda_graphs and (earlier["graphed"] if timed else True)
    return dataclasses.replace(layout or leanest(config, processes), compiled=compiled, graphed=graphed, **fixed)


def _set_timed_target(
    spec: AttemptSpec, trainer: Trainer, compilation: Compilation, supervisor: Supervisor, recorder: Recorder
) -> Layout:
    """Times a few steps of a trainer that is then thrown away, and returns the layout that it has settled on."""
    record = spec.record
    group = trainer.group

    def check() -> None:
        group.follow(lambda: supervisor.check(0))

    if trainer.hardware.device.type == "cuda":
        trainer.advance(0.0, check)
        compilation.settle(trainer, None, check)
    seconds: list[float] = []  # the first step warms up
    while group.follow(lambda: len(seconds) < 2 or (len(seconds) < _PROBE_STEPS and sum(seconds[1:]) < _PROBE_SECONDS)):
        started = time.monotonic()
        trainer.advance(0.0, check)
        trainer.take_losses()  # waits for the device
        group.follow(recorder.poll)
        seconds.append(time.monotonic() - started)
    assert spec.config.hours
    timing = Timing(hours=spec.config.hours, seconds_per_step=statistics.median(seconds[1:]))
    record.timing, steps = group.follow(lambda: (timing, timed_steps(timing, supervisor.seconds_used())))
    record.schedule = Schedule.plan(spec.config, steps)
    say(f"A step takes {timing.seconds_per_step:.3g} s, so the target is {counted(steps, 'step')}.")
    return trainer.layout


def _versions() -> Json:
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "numpy", "tokenizers", "safetensors")}
    return {"python": platform.python_version(), "staticfire": __version__} | libraries


def _passes(record: RunRecord, tokens: int) -> str:
    assert record.schedule
    passes = record.passes(record.schedule.steps)
    names = {each["label"]: ("" if each["whole"] else "what was read of ") + each["label"] for each in record.sources}
    by_source = {names[label]: count for label, count in passes.items()} or {"the data": tokens / record.train_tokens}
    return ", ".join(f"{counted(count, 'pass')} over {name}" for name, count in by_source.items())
