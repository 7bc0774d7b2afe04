"""The figure that decides the bill: seconds to reach a held-out loss, with default flags and with a plain loop.

The rate decays to zero at a run's target, so no run can be cut short. Each contender is given one target after another,
each half as large again as the last, until a whole run ends at the loss. Only that run counts, with its compilation.
"""

import argparse
import gc
import os
import sysconfig
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.defaults import default_hardware, default_trainer
from benchmarks.measuring import machine
from benchmarks.plain_loop import PlainLoop
from benchmarks.step import OURS, PLAIN, decided
from staticfire.config.console import hushed, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import prepare_corpus
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.engine.schedule import Schedule
from staticfire.engine.trainer import Trainer
from staticfire.stages.train_diffusion import HybridBuilder

ON_A_CPU: Json = {"size": "tiny", "tokens": 1_000_000}
ON_A_CARD: Json = {"size": "mini", "tokens": 2_000_000}
_HELD_OUT_TOKENS = 65_536
_GROWTH = 1.5
_MOST_RUNS = 8


def measure(hardware: Hardware, flags: Json, data: DataFlags | None = None, loss: float | None = None) -> Json:
    """`flags` has the plain loop's first target. Without a `loss`, the one that this target gives it is the goal."""
    with tempfile.TemporaryDirectory() as home:
        with hushed():
            shape = HybridBuilder(decided(flags)[0]).shape()
            corpus = prepare_corpus(data or _offline_text(Path(home)), Workspace(home), shape.vocab_size, shape.seq_len)
        plain = _until(loss, PLAIN, flags, corpus, hardware)
        goal = loss or plain["loss"]
        ours = _until(goal, OURS, flags | {"tokens": round(flags["tokens"] / _GROWTH**4)}, corpus, hardware)
    return {"flags": flags, "loss": goal, "loops": {OURS: ours, PLAIN: plain}}


def _offline_text(folder: Path) -> DataFlags:
    """The source of Python's own library, a few megabytes that every machine has."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    (path := folder / "python.txt").write_bytes(b"\n".join(module.read_bytes() for module in modules))
    return DataFlags(data=os.fspath(path))


def _until(goal: float | None, name: str, flags: Json, corpus: Corpus, hardware: Hardware) -> Json:
    for number in range(_MOST_RUNS):
        run = _train(name, flags | {"tokens": round(flags["tokens"] * _GROWTH**number)}, corpus, hardware)
        if goal is None or run["loss"] <= goal:
            return run | {"reached": True}
    return run | {"reached": False}


def _train(name: str, flags: Json, corpus: Corpus, hardware: Hardware) -> Json:
    """The plain loop takes the rate that we give AdamW, and our schedule."""
    job, steps = decided(flags if name == OURS else flags | {"optimizer": "adamw"})
    config = job.config
    assert config.lr
    gc.collect()
    torch.compiler.reset()
    loop: PlainLoop | Trainer
    if name == OURS:
        started = time.monotonic()
        loop = default_trainer(job, corpus, hardware, steps)
    else:
        loop = PlainLoop(job, corpus, default_hardware(job, hardware, steps), steps)
        started = time.monotonic()
    schedule = Schedule.plan(config, steps)
    loop.advance(config.lr * schedule.factor(0))
    warm = time.monotonic()
    for step in range(1, steps):
        loop.advance(config.lr * schedule.factor(step))
    if isinstance(loop, Trainer):
        loop.take_losses()  # waits for the device
    ended = time.monotonic()
    return {
        "tokens": steps * job.task.workload().tokens_per_step,
        "seconds": ended - started,
        "warm_up_seconds": warm - started,
        "loss": loop.evaluate(_HELD_OUT_TOKENS)["ar_val_loss"],
    }


def lines(result: Json) -> list[str]:
    rows = [
        [
            name if run["reached"] else f"{name}, NOT REACHED",
            f"{run['tokens']:,}",
            f"{run['loss']:.3f}",
            f"{run['seconds']:.1f}",
            f"{run['warm_up_seconds']:.1f}",
        ]
        for name, run in result["loops"].items()
    ]
    title = f"To a held-out causal loss of {result['loss']:.3f}, at --size {result['flags']['size']}"
    return [title, *table(["Loop", "Tokens", "Loss", "Seconds", "Of them, the first step"], rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Without it: the source of Python's own library.")
    parser.add_argument("--text-field")
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--tokens", type=int, default=1_000_000, help="The plain loop's first target.")
    parser.add_argument("--loss", type=float, help="Without it: what the plain loop reaches with --tokens.")
    parser.add_argument("--device", default="auto")
    asked = parser.parse_args()
    hardware = choose_hardware(asked.device, "auto")
    data = DataFlags(data=asked.data, text_field=asked.text_field) if asked.data else None
    result = measure(hardware, {"size": asked.size, "tokens": asked.tokens}, data, asked.loss)
    print(machine(hardware), *lines(result), sep="\n")


if __name__ == "__main__":
    main()
