"""The operations that a step dispatches to a CUDA card, and how often it makes the host wait.

Each operation costs a launch, which is what keeps a fast card idle. Without a card they are counted on the simulated
one, where a fused kernel is one operation too. Nothing is compiled, because a dispatcher cannot see into
compiled kernels. The replay of a CUDA graph is one more launch, and is not counted.
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import sft, synthetic
from benchmarks.plain_loop import PlainLoop
from staticfire.config.console import hushed, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import prepare_corpus
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout
from staticfire.models.base import find_base, with_weights
from staticfire.stages import train_diffusion
from staticfire.stages.train_diffusion import HybridBuilder
from staticfire.train.job import TrainingJob

ROWS = 16
L4_BYTES = 22 * 2**30
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "is_pinned")


class _Counter(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operations = 0
        self._device_type = device.type

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not (function.is_view or function.__name__.startswith(_NO_KERNEL)):
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
            self.operations += any(tensor.device.type == self._device_type for tensor in tensors)
        return result


def count(take_step: Callable[[], object], device: torch.device, warm_up_steps: int = 2) -> Json:
    """Views and allocations launch nothing, and are left out."""
    for _ in range(warm_up_steps):
        take_step()
    with warnings.catch_warnings(record=True) as caught, _Counter(device) as counter:
        warnings.simplefilter("always")
        if on_card := device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        take_step()
        if on_card:
            torch.cuda.set_sync_debug_mode("default")
    waits = sum("called a synchronizing CUDA operation" in str(each.message) for each in caught)
    return {"operations": counter.operations, "synchronisations": waits if on_card else None}


def pretraining(hardware: Hardware, folder: Path, toy: bool) -> Json:
    """A narrow model with the layers and heads of `--size base`, in one micro-batch."""
    base = HybridBuilder(TrainingJob.of(train_diffusion.Config(size="base"))).shape()
    shape: Json = {"n_layers": 1 if toy else base.n_layers, "n_heads": base.n_heads, "d_model": 8 * base.n_heads}
    job = TrainingJob.of(train_diffusion.Config(**shape, d_ff=160, vocab_size=512, seq_len=32, batch=4))
    corpus = prepare_corpus(DataFlags(), Workspace(folder), 512, 32)
    plain = PlainLoop(job, corpus, hardware, 3, compiled=False)
    return {"plain": count(lambda: plain.advance(1e-4), hardware.device)} | _ours(job, corpus, hardware, Layout(4))


def _ours(job: TrainingJob, corpus: Corpus, hardware: Hardware, layout: Layout) -> Json:
    """The same batch again and again, so that the step which is counted has met its sizes before."""
    trainer = Trainer.build(lambda: job.task.build(corpus), job.config, hardware, layout)

    def take_step() -> None:
        trainer.step = 0
        trainer.advance(1e-4)

    counts = {"ours, --no-cuda-graphs": count(take_step, hardware.device)}
    trainer.use_layout(dataclasses.replace(layout, graphed=True))
    return counts | {"ours": count(take_step, hardware.device)}


def lora(hardware: Hardware, folder: Path, toy: bool) -> Json:
    """A narrow model with the layers of Qwen2.5-1.5B, in the micro-batches that the real one would have on an L4."""
    written = synthetic.write_base(folder / "base", synthetic.TOY if toy else synthetic.NARROW)
    base = with_weights(find_base(str(written), Workspace(folder)))
    examples = synthetic.conversations(16 * ROWS)
    job, corpus = sft.prepared(base, examples, folder, ROWS)
    full_size = dataclasses.replace(base, config=base.config | synthetic.QWEN2_1_5B)
    layout = job.but(base=full_size).task.workload().layout(L4_BYTES, "cuda", 2, job.config)
    assert layout
    plain = sft.PlainLoop(base, examples, hardware, ROWS)
    return {"plain": count(plain.step, hardware.device)} | _ours(job, corpus, hardware, layout)


def measure(hardware: Hardware, toy: bool = False) -> Json:
    with tempfile.TemporaryDirectory() as folder, hushed():
        return {
            "Pre-training": pretraining(hardware, Path(folder), toy),
            "LoRA": lora(hardware, Path(folder), toy),
        }


def lines(result: Json) -> list[str]:
    rows = [
        [
            f"{work}, {name}",
            f"{row['operations']:,}",
            f"{row['operations'] / loops['plain']['operations']:.2f}",
            "-" if row["synchronisations"] is None else f"{row['synchronisations']:,}",
        ]
        for work, loops in result.items()
        for name, row in loops.items()
    ]
    return table(["Step", "Operations", "Of plain", "Synchronisations"], rows)


def show(hardware: Hardware) -> None:
    """On the card if there is one, else on the simulated card, else on this device."""
    if hardware.device.type != "cuda":
        command = [sys.executable, "-m", "tests.standins.simulated_cuda", "L4", "benchmarks.operations"]
        simulated = subprocess.run(command, cwd=Path(__file__).parents[1])
        if simulated.returncode != os.EX_UNAVAILABLE:
            simulated.check_returncode()
            return
        print("This machine cannot simulate a card. The counts below are this device's, which has fewer fused kernels.")
    print(f"A step on {hardware}", *lines(measure(hardware)), sep="\n", flush=True)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    show(choose_hardware("auto", "auto"))
