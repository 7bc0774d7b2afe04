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
from staticfire.train.config import RunConfig
from staticfire.train.cpu_settings import set_for_cpu


def default_hardware(config: RunConfig, hardware: Hardware, steps: int) -> Hardware:
    """With the precision that a run of so many steps takes."""
    with set_for_cpu(hardware, config, steps, {}) as chosen:
        return dataclasses.replace(hardware, precision=chosen.precision)


def default_trainer(config: RunConfig, corpus: Corpus, hardware: Hardware, steps: int) -> Trainer:
    """On the path of a run of so many steps, in a workspace that has timed and compiled nothing."""
    hardware = default_hardware(config, hardware, steps)
    device = hardware.device.type
    layout = config.workload().layout(hardware.memory_bytes(), device, hardware.dtype.itemsize, config)
    with tempfile.TemporaryDirectory() as cache:
        compilation = Compilation(config, hardware, ProcessGroup(), Path(cache), None)
    compiled = compilation.from_the_start(steps)
    layout = dataclasses.replace(layout or leanest(config, 1), compiled=compiled, graphed=config.cuda_graphs)
    trainer = Trainer.build(lambda: config.build_task(corpus), config, hardware, layout)
    compilation.settle(trainer, steps, lambda: None)
    return trainer


def speed_of(config: RunConfig, hardware: Hardware, seconds_per_step: float) -> Json:
    """As a run's result holds it, so that a dry run can price other jobs with it."""
    workload = config.workload()
    return Speed(
        device=hardware.name,
        processes=1,
        tokens_per_second=workload.tokens_per_step / seconds_per_step,
        tokens_per_step=workload.tokens_per_step,
        flops_per_token=workload.flops_per_token,
    ).model_dump()
