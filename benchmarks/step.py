"""A step of train_diffusion with default flags, against a plain PyTorch loop under torch.compile."""

import dataclasses
import functools
import gc
import math
import tempfile
import time
from collections.abc import Callable

import torch

from benchmarks.defaults import default_hardware, default_trainer, speed_of
from benchmarks.measuring import peak_flops, time_in_turn
from benchmarks.plain_loop import PlainLoop
from staticfire.config.console import hushed, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import prepare_corpus
from staticfire.engine.hardware import Hardware
from staticfire.engine.task import Share, map_tensors
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import leanest
from staticfire.stages.train_diffusion import Config, HybridBuilder
from staticfire.train.job import TrainingJob

OURS = "Ours"
PLAIN = "Plain loop"
LR = 1e-3
ON_A_CPU: dict[str, Json] = {
    "hybrid": {"size": "tiny", "tokens": 3_000_000},
    "causal": {"size": "tiny", "tokens": 3_000_000, "ar_fraction": 1},
}
ON_A_CARD: dict[str, Json] = {
    "base": {"size": "base", "tokens": 2_000_000_000},
    "small": {"size": "small", "tokens": 700_000_000},
}
TOY: Json = {"n_layers": 1, "batch": 2, "tokens": 1024}
_WARM_UP_STEPS = 4


def decided(flags: Json) -> tuple[TrainingJob, int]:
    """Returns the job with every default filled in, and its steps."""
    asked = HybridBuilder(TrainingJob.of(Config(**flags)))
    job = asked.filled(asked.shape().vocab_size, None)
    return job, math.ceil(flags["tokens"] / job.task.workload().tokens_per_step)


def measure(hardware: Hardware, flags: Json, rounds: int, compiled: bool = True) -> Json:
    """Times a few steps of the job that the flags describe. Without `compiled`, the plain loop is eager."""
    job, steps = decided(flags)
    workload = job.task.workload()
    on_card = hardware.device.type == "cuda"
    in_a_round = 3 if on_card else 1  # so that a host can run ahead of its device
    chosen = default_hardware(job, hardware, steps)
    rows: dict[str, Json] = {}
    with tempfile.TemporaryDirectory() as home:
        with hushed():
            corpus = prepare_corpus(DataFlags(), Workspace(home), min(workload.vocab_size, 4096), workload.seq_len)
        plain = functools.partial(PlainLoop, job, corpus, steps=_WARM_UP_STEPS + rounds * in_a_round)
        builders: dict[str, Callable[[], PlainLoop | Trainer]] = {
            OURS: lambda: default_trainer(job, corpus, hardware, steps),
            PLAIN: lambda: plain(chosen, compiled=compiled),
        }
        if chosen.precision != hardware.precision:
            builders[f"{PLAIN}, fp32"] = lambda: plain(hardware, compiled=compiled)
        # On a card each contender takes most of the memory. On a CPU they take turns, since its speed wanders.
        for names in [[name] for name in builders] if on_card else [list(builders)]:
            rows |= _time({name: builders[name] for name in names}, hardware, rounds, in_a_round)
            gc.collect()
            torch.cuda.empty_cache()
        expected = _first_loss(job, corpus, chosen)

    limit = peak_flops(chosen)
    for row in rows.values():
        row["tokens_per_second"] = workload.tokens_per_step / row["seconds"]["median"]
        row["utilisation"] = limit and row["tokens_per_second"] * workload.flops_per_token / limit
    return {
        "flags": flags,
        "model": dataclasses.asdict(HybridBuilder(job).shape()) | {"batch": workload.batch},
        "limit_flops": limit,
        "losses_agree": math.isclose(rows[PLAIN]["first_loss"], expected, rel_tol=0.005),
        "loops": rows,
        "speed": speed_of(job, hardware, rows[OURS]["seconds"]["median"]),
    }


def compile_only(hardware: Hardware, flags: Json, ours: bool) -> None:
    """Fills the compiler's cache for `measure`, with a model of one block, which takes little of the card."""
    job, _ = decided(flags)
    config = job.config
    workload = job.task.workload()
    layout = workload.layout(_card_bytes(hardware), "cuda", hardware.dtype.itemsize, config) or leanest(config, 1)
    job = job.with_flags(n_layers=1)
    with tempfile.TemporaryDirectory() as home:
        corpus = prepare_corpus(DataFlags(), Workspace(home), min(workload.vocab_size, 4096), workload.seq_len)
        if not ours:
            PlainLoop(job, corpus, hardware, 1).advance(LR)
            return
        trainer = Trainer.build(lambda: job.task.build(corpus), job.config, hardware, layout)
        for paths in ((), trainer.fast_paths()):
            trainer.use_layout(dataclasses.replace(layout, compiled=True, fast_paths=paths))
            trainer.rehearse()


def _card_bytes(hardware: Hardware) -> int:
    """What a job has if it is alone on the card. Its own context takes the rest."""
    return torch.cuda.mem_get_info(hardware.device)[1] - 2**30


def _time(builders: dict[str, Callable[[], PlainLoop | Trainer]], hardware: Hardware, rounds: int, steps: int) -> Json:
    def take_steps(loop: PlainLoop | Trainer, count: int) -> None:
        for _ in range(count):
            loop.advance(LR)

    rows = {}
    turns = {}
    for name, build in builders.items():
        started = time.monotonic()
        loop = build()
        take_steps(loop, _WARM_UP_STEPS)
        rows[name] = {"warm_up_seconds": time.monotonic() - started, "precision": loop.hardware.precision}
        rows[name] |= {"layout": str(loop.layout)} if isinstance(loop, Trainer) else {"first_loss": loop.losses[0]}
        turns[name] = functools.partial(take_steps, loop, steps)
    for name, seconds in time_in_turn(turns, hardware.device, rounds).items():
        rows[name]["seconds"] = {key: value / steps for key, value in seconds.items()}
    return rows


@torch.no_grad()
def _first_loss(job: TrainingJob, corpus: Corpus, hardware: Hardware) -> float:
    """Ours, on the weights and the batch that the plain loop begins with."""
    task = HybridBuilder(job).build(corpus)
    task.model.to(hardware.device)
    batches = (map_tensors(each, lambda tensor: tensor.to(hardware.device)) for each in task.micro_batches(0, Share(8)))
    with hardware.autocast():
        return sum(task.loss(batch)[0].item() for batch in batches)


def lines(result: Json) -> list[str]:
    loops = result["loops"]
    tokens = result["speed"]["tokens_per_step"]
    rows = [
        [
            name,
            row["precision"],
            f"{row['tokens_per_second']:,.0f}",
            f"{tokens / row['seconds']['most']:,.0f}-{tokens / row['seconds']['least']:,.0f}",
            f"{loops[OURS]['tokens_per_second'] / row['tokens_per_second']:.2f}",
            f"{row['utilisation']:.1%}" if row["utilisation"] else "-",
            f"{row['warm_up_seconds']:.0f}",
        ]
        for name, row in loops.items()
    ]
    command = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in result["flags"].items())
    limit = f"{result['limit_flops'] / 1e9:,.0f} GFLOPS" if result["limit_flops"] else "unknown"
    return [
        f"A step of {command}: {result['model']['batch']} x {result['model']['seq_len']} tokens",
        *table(["Loop", "Precision", "Tokens/s", "Range", "Ours against it", "Of the peak", "Warm-up, s"], rows),
        f"Ours has {loops[OURS]['layout']}. The peak is {limit}.",
        f"The first step's losses {'agree' if result['losses_agree'] else 'DO NOT AGREE'}.",
    ]
