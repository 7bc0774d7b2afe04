"""This module chooses a run's execution path: whether it uses torch.compile, the task's fast paths, and CUDA graphs.

A run compiles when what is left of it repays that. On one card it then times the paths against each other, and keeps
the fastest. Elsewhere it goes by rule: a CPU run must be repeatable, and several processes must all do the same.
"""

import dataclasses
import importlib.util
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch._dynamo

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import json_sha256, read_json, write_json
from staticfire.costs.plan import seconds_at_least
from staticfire.engine import autotune, cpu
from staticfire.engine.compiling import load_compile_cache, repays_compiling, repays_on_cpu, store_compile_cache
from staticfire.engine.distributed import ProcessGroup
from staticfire.engine.hardware import Hardware
from staticfire.engine.task import OnPolicy
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout
from staticfire.train.job import TrainingJob
from staticfire.train.loop import Loop
from staticfire.train.recorder import Recorder

TIMINGS_VERSION = 1
LEAST_TIMED_STEPS = 200
"""Paths are timed only if this many steps remain, because timing one takes about ten steps."""


class Compilation:
    def __init__(
        self,
        job: TrainingJob,
        hardware: Hardware,
        group: ProcessGroup,
        cache: Path,
        machine: object,
        seconds_allowed: float = math.inf,
    ) -> None:
        """`machine` describes everything besides the model that decides which kernels are built."""
        self._config = job.config
        self._workload = job.task.workload()
        self._has_rows = bool(job.row_tokens)
        self._hardware = hardware
        self._group = group
        self._deadline = time.monotonic() + seconds_allowed
        key = json_sha256([machine, repr(self._workload)])[:24]
        self._kernels_file = cache / "compiled" / key
        self._timings_file = cache / "timings" / f"{job.config.stage}-{key}.json"
        self._cached = self._kernels_file.exists()
        self._remembered = self._read_timings()
        self._stored_graphs = _graphs_compiled()
        self.timings: autotune.Timings = {}
        """The run chose its path by these timings. A path that is among them is not timed again."""

    def steps_left(self, target: int, step: int) -> int:
        """Returns the steps that could repay compiling: those left before the target, or before --pause-at."""
        return round(target * (self._config.pause_at or 1)) - step

    def from_the_start(self, steps: int | None, compiled_before: bool = False) -> bool:
        """Returns whether to compile from the first step. A run that times its paths starts uncompiled."""
        if self._config.compile is not None:
            return self._config.compile
        return compiled_before or (not self._times_paths and self._pays(steps))

    def begin(self, trainer: Trainer) -> None:
        """Turns on all fast paths before a compiled multi-process run starts, because it cannot time them."""
        if trainer.layout.compiled and self._group.world_size > 1 and trainer.fast_paths():
            trainer.use_layout(dataclasses.replace(trainer.layout, fast_paths=trainer.fast_paths()))

    def load_cache(self, layout: Layout) -> None:
        wanted = self._cached and (layout.compiled or self._hardware.device.type == "cuda")
        if content := self._group.follow(lambda: self._kernels_file.read_bytes() if wanted else None):
            load_compile_cache(content)

    def settle(
        self, trainer: Trainer, steps: int | None, check: Callable[[], None], seconds_per_step: float | None = None
    ) -> None:
        """Switches a CUDA trainer, between two steps, to the best path for the remaining `steps`."""
        if self._hardware.device.type != "cuda" or self._config.deterministic:
            return
        undecided = self._config.compile is None and trainer.can_compile and not trainer.layout.compiled
        compiles = undecided and self._group.follow(lambda: self._pays(steps, seconds_per_step))
        if not self._times_paths or isinstance(trainer.task, OnPolicy):
            if compiles:
                say(f"Compiling from step {trainer.step + 1}: the rest of the run repays that.")
                trainer.use_layout(dataclasses.replace(trainer.layout, compiled=True, fast_paths=trainer.fast_paths()))
        elif compiles or steps is None or steps >= LEAST_TIMED_STEPS:
            self._take_fastest(trainer, self._candidates(trainer, compiles), check)

    def watch(self, loop: Loop, after_change: Callable[[], None]) -> None:
        """Makes the loop call `settle` after the first step, and again whenever a log has measured the speed."""
        trainer = loop.trainer
        logs = 0

        def settle(seconds_per_step: float | None = None) -> None:
            before = trainer.layout, dict(self.timings)
            steps = self.steps_left(loop.schedule.steps, trainer.step)
            self.settle(trainer, steps, loop.check, seconds_per_step)
            self.store(loop.recorder)
            if (trainer.layout, self.timings) != before:
                after_change()

        def after_log(seconds_per_step: float) -> None:
            nonlocal logs
            logs += 1
            settle(seconds_per_step if logs > 1 else None)  # the first stretch includes the warm-up

        loop.after_first_step = settle
        loop.after_log = after_log

    def store(self, recorder: Recorder) -> None:
        """Puts what has been compiled and timed since the last call into the workspace's cache."""
        if self._stored_graphs != _graphs_compiled():
            self._stored_graphs = _graphs_compiled()
            recorder.submit(lambda: store_compile_cache(self._kernels_file))
            recorder.wait()  # the next compilation would change what is being stored
        worked = {path: seconds for path, seconds in self.timings.items() if seconds is not None}
        if worked.keys() - self._remembered.keys():  # a failure may not happen again, so it is not remembered
            self._remembered |= worked
            recorder.submit(self._write_timings)

    @property
    def _times_paths(self) -> bool:
        return self._hardware.device.type == "cuda" and self._group.world_size == 1 and not self._config.deterministic

    def _candidates(self, trainer: Trainer, compiles: bool) -> list[Layout]:
        """Returns the layouts to time against each other, the plainest first."""
        layouts = [trainer.layout]
        if compiles:
            layouts.append(dataclasses.replace(trainer.layout, compiled=True))
        if layouts[-1].compiled and trainer.fast_paths() != layouts[-1].fast_paths:
            layouts.append(dataclasses.replace(layouts[-1], fast_paths=trainer.fast_paths()))
        if trainer.layout.graphed and self._has_rows:  # padding can cost a slow card more than launches do
            layouts += [dataclasses.replace(layout, graphed=False) for layout in layouts]
        return layouts

    def _take_fastest(self, trainer: Trainer, candidates: list[Layout], check: Callable[[], None]) -> None:
        paths = {layout.path for layout in candidates}
        if len(paths) == 1 or paths <= self.timings.keys():
            return
        if paths <= self._remembered.keys():
            self.timings |= {path: self._remembered[path] for path in paths}
            source = "An earlier run timed"
        else:
            self.timings |= autotune.time_paths(trainer, candidates, check)
            source = "Timed"
        best = autotune.fastest(candidates, self.timings) or trainer.layout
        trainer.use_layout(best)
        times = [f"{1000 * seconds:.3g} ms ({path})" for path, seconds in self.timings.items() if seconds is not None]
        say(f"{source} a pass on this card: {', '.join(times)}. From step {trainer.step + 1} on: {best.path}.")

    def _pays(self, steps: int | None, seconds_per_step: float | None = None) -> bool:
        workload = self._workload
        device = self._hardware.device.type
        allowed = math.inf if self._config.deterministic else self._deadline - time.monotonic()
        if device == "cpu":
            share = math.inf if steps is None else steps / self._group.world_size
            return repays_on_cpu(workload, share, torch.get_num_threads(), allowed) and cpu.has_compiler()
        if seconds_per_step is None or steps is None:
            seconds = seconds_at_least(workload, steps, self._hardware.name) / self._group.world_size
        else:
            seconds = steps * seconds_per_step
        cached = self._cached and not self._config.deterministic
        return repays_compiling(device, min(seconds, allowed), cached) and bool(importlib.util.find_spec("triton"))

    def _read_timings(self) -> autotune.Timings:
        if not (self._times_paths and self._timings_file.exists()):
            return {}
        try:
            return read_json(self._timings_file, TIMINGS_VERSION)["seconds"]
        except InputError as error:
            warn(f"{error}. Timing the paths afresh.")
            return {}

    def _write_timings(self) -> None:
        self._timings_file.parent.mkdir(parents=True, exist_ok=True)
        write_json(self._timings_file, {"format_version": TIMINGS_VERSION, "seconds": self._remembered})


def _graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
