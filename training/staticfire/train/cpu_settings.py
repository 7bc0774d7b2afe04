"""This module picks a CPU run's thread count and precision. Both change its rounding, so a resumed run keeps them."""

import dataclasses
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from staticfire.config.console import counted, say
from staticfire.config.storage import Json
from staticfire.engine import cpu
from staticfire.engine.hardware import Hardware
from staticfire.train.config import RunConfig
from staticfire.train.job import TrainingJob

_LEAST_BF16_SPEEDUP = 1.5
"""Matrix products must be this much faster in bf16, or the casts cost more than it saves."""
_LEAST_BF16_WIDTH = 128
_LEAST_BF16_FLOPS = 1e12
"""A run of a few seconds stays in fp32, which is the reference for every other device."""


@contextmanager
def set_for_cpu(hardware: Hardware, job: TrainingJob, steps: int | None, earlier: Json) -> Iterator[Hardware]:
    """Yields the hardware to train on. `earlier` is the `execution` of the run's record, and is empty for a new run."""
    if hardware.device.type != "cpu":
        yield hardware
        return
    earlier = earlier if earlier.get("device") == "cpu" else {}
    before = torch.get_num_threads()
    threads = before if _threads_are_given() else _choose_threads(job.config, earlier)
    precision = "bf16" if _takes_bf16(job, steps, earlier) else hardware.precision
    torch.set_num_threads(threads)
    try:
        yield dataclasses.replace(hardware, precision=precision, name=counted(threads, "thread"))
    finally:
        torch.set_num_threads(before)


def _threads_are_given() -> bool:
    return any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))


def _choose_threads(config: RunConfig, earlier: Json) -> int:
    most = min(cpu.usable_cores(), torch.get_num_threads())
    if earlier.get("cores") == cpu.usable_cores():
        threads = earlier["threads"]
        reason = "as this run has so far"
    else:
        threads = most if config.deterministic else min(cpu.free_cores(), most)
        reason = "because the other cores are busy"
    if threads < most:
        say(f"Using {counted(threads, 'thread')} of {most}, {reason}. OMP_NUM_THREADS overrides that.")
    return threads


def _takes_bf16(job: TrainingJob, steps: int | None, earlier: Json) -> bool:
    config = job.config
    if config.precision != "auto" or not job.task.bf16_on_cpu or config.processes * config.nodes > 1:
        return False
    if earlier:
        return earlier["precision"] == "bf16" and cpu.bf16_speedup() > 1
    workload = job.task.workload()
    flops = (steps or math.inf) * workload.tokens_per_step * workload.flops_per_token
    if config.deterministic or workload.width < _LEAST_BF16_WIDTH or flops < _LEAST_BF16_FLOPS:
        return False
    return cpu.bf16_speedup() >= _LEAST_BF16_SPEEDUP
