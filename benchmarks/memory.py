"""The planner's peak memory against the peak measured on the CPU. Linux only.

Each case trains two steps in a new process. *Tensors* is the peak of what PyTorch allocates, which is what the
planner predicts. *Resident* is the growth of the process: once with glibc told to return freed blocks, and
once as it comes, when it keeps many of them.
"""

import argparse
import functools
import gc
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.measuring import peak_bytes
from staticfire.config.console import hushed, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import prepare_corpus
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout
from staticfire.stages.train_diffusion import Config
from staticfire.train.job import TrainingJob

CASES: list[Json] = [
    {"size": "mini", "batch": 32, "micro_batch": 16},
    {"size": "small", "batch": 8, "micro_batch": 4},
    {"size": "base", "batch": 2, "micro_batch": 1},
    {"size": "small", "batch": 8, "micro_batch": 4, "precision": "bf16"},
    {"size": "small", "batch": 8, "micro_batch": 4, "grad_ckpt": True},
    {"size": "small", "batch": 1, "micro_batch": 1, "optimizer": "adamw", "low_memory": True},
]


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(flags: Json, count_tensors: bool) -> tuple[int, int, int]:
    """Predicted, tensors and resident. Counting tensors fragments the heap."""
    config = Config(**flags)
    job = TrainingJob.of(config)
    hardware = choose_hardware("cpu", config.precision)
    layout = Layout(flags["micro_batch"], bool(config.grad_ckpt))
    with tempfile.TemporaryDirectory() as home, hushed():
        corpus = prepare_corpus(DataFlags(), Workspace(home), 1024, 2)
        train = functools.partial(_two_steps, job, corpus, hardware, layout)
        _two_steps(TrainingJob.of(Config(n_layers=1, batch=2)), corpus, hardware, layout)  # loads the libraries
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status_bytes("VmRSS")
        tensors = peak_bytes(train, hardware.device) if count_tensors else 0
        if not count_tensors:
            train()
        resident = _status_bytes("VmHWM") - before
    return job.task.workload().memory(layout, "cpu", hardware.dtype.itemsize).peak, tensors, resident


def measure_on_card(hardware: Hardware, toy: bool = False) -> Json:
    """Predicted, allocated and reserved bytes, in the layout that the planner chooses for this card."""
    results = {}
    with tempfile.TemporaryDirectory() as home, hushed():
        corpus = prepare_corpus(DataFlags(), Workspace(home), 1024, 2)
        for size in ["tiny"] if toy else ["base", "large", "xl"]:
            config = Config.model_validate({"size": size, "batch": 2 if toy else 64})
            job = TrainingJob.of(config)
            sizes = hardware.device.type, hardware.dtype.itemsize
            if layout := job.task.workload().layout(hardware.memory_bytes(), *sizes, config):
                train = functools.partial(_two_steps, job, corpus, hardware, layout)
                gc.collect()
                torch.cuda.empty_cache()
                results[f"{size}, {layout}"] = {
                    "predicted": job.task.workload().memory(layout, *sizes).peak,
                    "allocated": peak_bytes(train, hardware.device),
                    "reserved": torch.cuda.max_memory_reserved() if hardware.device.type == "cuda" else None,
                }
    return results


def _two_steps(job: TrainingJob, corpus: Corpus, hardware: Hardware, layout: Layout) -> None:
    trainer = Trainer.build(lambda: job.task.build(corpus), job.config, hardware, layout)
    trainer.advance(1e-3)
    trainer.advance(1e-3)


def _in_a_new_process(flags: Json, returning: bool) -> tuple[int, int, int]:
    os.environ.pop("MALLOC_MMAP_THRESHOLD_", None)
    if returning:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 18)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(measure, flags, returning).result()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for flags in CASES:
        predicted, *measured = _in_a_new_process(flags, returning=True)
        measured.append(_in_a_new_process(flags, returning=False)[2])
        figures = (f"{size / 2**20:,.0f} ({predicted / size - 1:+.1%})" for size in measured)
        rows.append([" ".join(f"{k}={v}" for k, v in flags.items()), f"{predicted / 2**20:,.0f}", *figures])
    print(
        *table(["Case", "Predicted MiB", "Tensors (error)", "Resident, returning", "Resident, keeping"], rows), sep="\n"
    )


if __name__ == "__main__":
    main()
