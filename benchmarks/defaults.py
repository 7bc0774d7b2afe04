"""Our side of a benchmark: a trainer that has made the choices which a run with default flags makes."""

import dataclasses
import tempfile
from pathlib import Path

from staticfire.config.storage import Json
from staticfire.data.corpus.folder import Corpus
from staticfire.engine.distributed import ProcessGroup
from staticfire.engine.hardware import Hardware
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import leanest
from staticfire.runs.results import Speed
from staticfire.train.compilation import Compilation
from staticfire.train.cpu_settings import set_for_cpu
from staticfire.train.job import TrainingJob


def default_hardware(job: TrainingJob, hardware: Hardware, steps: int) -> Hardware:
    """With the precision that a run of so many steps takes."""
    with set_for_cpu(hardware, job, steps, {}) as chosen:
        return dataclasses.replace(hardware, precision=chosen.precision)


def default_trainer(job: TrainingJob, corpus: Corpus, hardware: Hardware, steps: int) -> Trainer:
    """On the path of a run of so many steps, in a workspace that has timed and compiled nothing."""
    hardware = default_hardware(job, hardware, steps)
    config = job.config
    device = hardware.device.type
    layout = job.task.workload().layout(hardware.memory_bytes(), device, hardware.dtype.itemsize, config)
    with tempfile.TemporaryDirectory() as cache:
        compilation = Compilation(job, hardware, ProcessGroup(), Path(cache), None)
    compiled = compilation.from_the_start(steps)
    layout = dataclasses.replace(layout or leanest(config, 1), compiled=compiled, graphed=config.cuda_graphs)
    trainer = Trainer.build(lambda: job.task.build(corpus), job.config, hardware, layout)
    compilation.settle(trainer, steps, lambda: None)
    return trainer


def speed_of(job: TrainingJob, hardware: Hardware, seconds_per_step: float) -> Json:
    """As a run's result holds it, so that a dry run can price other jobs with it."""
    workload = job.task.workload()
    return Speed(
        device=hardware.name,
        processes=1,
        tokens_per_second=workload.tokens_per_step / seconds_per_step,
        tokens_per_step=workload.tokens_per_step,
        flops_per_token=workload.flops_per_token,
    ).model_dump()
