"""A training step: ours against the plain loop, on one model, batch, precision and thread count."""

import dataclasses
import tempfile
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measuring import peak_bytes, product_flops, time_in_turn
from training.console import hushed, table
from training.costs.plan import gpu_of_device
from training.costs.prices import Prices
from training.data.corpus.folder import Corpus
from training.data.flags import DataFlags
from training.data.prepare import prepare_corpus
from training.engine.hardware import Hardware
from training.engine.optimizer import BETAS
from training.engine.task import Share
from training.engine.trainer import Trainer
from training.engine.workload import Layout
from training.models.hybrid.objective import MicroBatch
from training.stages.train_diffusion import Config
from training.storage import Json
from training.workspace import Workspace

LR = 1e-3
WARM_UP_STEPS = 3
CPU_MODEL = {"d_model": 256, "n_layers": 4, "n_heads": 4, "d_ff": 704, "vocab_size": 32_768, "seq_len": 256, "batch": 4}


class PlainLoop:
    """What users write: full logits, PyTorch's AdamW as it comes, and a read of the loss at each step.

    Its batches are built and moved before the clock starts, which ours are not.
    """

    def __init__(self, config: Config, corpus: Corpus, hardware: Hardware, steps: int, compiled: bool) -> None:
        task, self.hardware = config.build_task(corpus), hardware
        self.model = task.model.to(hardware.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LR, BETAS, eps=1e-10, weight_decay=0)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.loss_of: Callable[..., Tensor] = torch.compile(self._loss) if compiled else self._loss
        self.losses: list[float] = []
        self.batches = []
        for step in range(steps):
            (batch,) = task.micro_batches(step, Share(config.workload().batch))
            assert isinstance(batch, MicroBatch)
            flat = batch.inputs_BT.flatten()
            targets = torch.full_like(flat, -100).index_put((batch.scored_S,), batch.targets_S)
            weights = torch.zeros(len(flat)).index_put((batch.scored_S,), batch.weights_S / batch.all_tokens)
            tensors = (tensor.to(hardware.device) for tensor in (batch.inputs_BT, batch.ratios_B, targets, weights))
            self.batches.append((*tensors, batch.causal_rows))

    def _loss(self, inputs: Tensor, ratios: Tensor, targets: Tensor, weights: Tensor, causal_rows: int) -> Tensor:
        # The mask token is left in the softmax. Banning it would cost this loop a pass over the logits.
        logits = F.linear(self.model(inputs, causal_rows, ratios), self.model.embedding.weight)
        return (F.cross_entropy(logits.flatten(0, 1), targets, reduction="none") * weights).sum()

    def step(self) -> None:
        with self.hardware.autocast():
            loss = self.loss_of(*self.batches[len(self.losses)])
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def mean_loss(self) -> float:
        return sum(self.losses) / len(self.losses)


class Ours:
    def __init__(self, config: Config, corpus: Corpus, hardware: Hardware, compiled: bool) -> None:
        layout = Layout(config.workload().batch, compiled=compiled)
        self.trainer = Trainer.build(lambda: config.build_task(corpus), config, hardware, layout)

    def step(self) -> None:
        self.trainer.advance(LR)

    def mean_loss(self) -> float:
        nats, tokens = self.trainer.loss_totals.sum(0).tolist()
        return nats / tokens


def default_model(hardware: Hardware) -> Json:
    if hardware.device.type != "cuda":
        return CPU_MODEL
    # All contenders stay in memory, and the plain ones need all logits.
    return {
        "size": "base",
        "batch": 32 if hardware.memory_bytes() > 60e9 else 8 if hardware.memory_bytes() > 20e9 else 4,
    }


def measure(hardware: Hardware, model: Json, rounds: int, compiled: bool = True) -> Json:
    config = Config(**model, optimizer="adamw", weight_decay=0, recipe_version=1)  # which a plain loop can equal
    workload = config.workload()
    in_a_round = 5 if hardware.device.type == "cuda" else 1  # so that a host can run ahead of its device
    steps = WARM_UP_STEPS + rounds * in_a_round + 1
    with tempfile.TemporaryDirectory() as home, hushed():
        corpus = prepare_corpus(DataFlags(), Workspace(home), min(workload.vocab_size, 4096), workload.seq_len)
        loops: dict[str, PlainLoop | Ours] = {}
        for compile_, suffix in [(False, ""), (True, ", compiled")][: 1 + compiled]:
            loops["plain" + suffix] = PlainLoop(config, corpus, hardware, steps, compile_)
            loops["ours" + suffix] = Ours(config, corpus, hardware, compile_)
        muon, as_by_default = (
            config.model_copy(update={"optimizer": "muon"}),
            compiled and hardware.device.type == "cuda",
        )
        loops["ours, Muon" + ", compiled" * as_by_default] = Ours(muon, corpus, hardware, as_by_default)

        def repeated(loop: PlainLoop | Ours, count: int) -> Callable[[], object]:
            return lambda: [loop.step() for _ in range(count)]

        for loop in loops.values():
            repeated(loop, WARM_UP_STEPS)()
        times = time_in_turn(
            {name: repeated(loop, in_a_round) for name, loop in loops.items()}, hardware.device, rounds
        )
        memory = {name: peak_bytes(loop.step, hardware.device) for name, loop in loops.items()}

    limit: float | None = product_flops(hardware)
    if hardware.device.type == "cuda":  # an unknown card shows no utilisation
        gpu = gpu_of_device(hardware.name)
        limit = Prices().gpus[gpu].tflops * 1e12 if gpu and hardware.precision != "fp32" else None
    rows = {}
    for name, loop in loops.items():
        speeds = {key: workload.tokens_per_step * in_a_round / seconds for key, seconds in times[name].items()}
        rows[name] = {
            "tokens_per_second": speeds["median"],
            "spread": [speeds["most"], speeds["least"]],
            "times_plain": times["plain"]["median"] / times[name]["median"],
            "utilisation": limit and speeds["median"] * workload.flops_per_token / limit,
            "step_bytes": memory[name],
            "mean_loss": loop.mean_loss(),
        }
    losses = [row["mean_loss"] for name, row in rows.items() if "Muon" not in name]
    agree = max(losses) / min(losses) < (1.002 if hardware.precision == "fp32" else 1.02)
    shape = dataclasses.asdict(config.shape()) | {"batch": workload.batch}
    return {"model": shape, "limit_flops": limit, "losses_agree": agree, "loops": rows}


def lines(result: Json) -> list[str]:
    rows = [
        [
            name,
            f"{row['tokens_per_second']:,.0f}",
            "{:,.0f}-{:,.0f}".format(*row["spread"]),
            f"{row['times_plain']:.2f}",
            f"{row['utilisation']:.0%}" if row["utilisation"] else "-",
            f"{row['step_bytes'] / 2**20:,.0f}",
            f"{row['mean_loss']:.4f}",
        ]
        for name, row in result["loops"].items()
    ]
    limit = f"{result['limit_flops'] / 1e9:,.0f} GFLOPS" if result["limit_flops"] else "unknown"
    return [
        "Step: width {d_model}, {n_layers} layers, vocabulary {vocab_size}, batch {batch} x {seq_len}".format(
            **result["model"]
        ),
        *table(["Loop", "Tokens/s", "Range", "x plain", "Utilisation", "Step MiB", "Mean loss"], rows),
        f"The limit is {limit}. The AdamW losses {'agree' if result['losses_agree'] else 'DO NOT AGREE'}.",
    ]
