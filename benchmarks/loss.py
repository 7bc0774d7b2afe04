"""The loss alone, forward and backward. Half the rows are scored, and the peers are given only those."""

import functools
import importlib
import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measuring import peak_bytes, time_in_turn
from staticfire.config.console import table
from staticfire.config.storage import Json
from staticfire.engine.hardware import Hardware
from staticfire_kernels import linear_cross_entropy

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def peers(hardware: Hardware) -> dict[str, Loss]:
    found: dict[str, Loss] = {"plain": lambda h, w, t: F.cross_entropy((h @ w.T).float(), t, reduction="sum")}
    if hasattr(F, "linear_cross_entropy"):
        found["F.linear_cross_entropy"] = functools.partial(F.linear_cross_entropy, reduction="sum")
        options = torch.nn.LinearCrossEntropyOptions()
        found["the same, chunked"] = functools.partial(F.linear_cross_entropy, reduction="sum", options=options)
    if hardware.device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss(reduction="sum")
        found["Liger"] = lambda h, w, t: liger(w, h, t)
    if hardware.device.type == "cuda" and importlib.util.find_spec("cut_cross_entropy"):
        cut = importlib.import_module("cut_cross_entropy").linear_cross_entropy
        found["Cut Cross-Entropy"] = functools.partial(cut, reduction="sum")
    return found


def measure(hardware: Hardware, rows: int, width: int, vocab_size: int, rounds: int) -> Json:
    """With no rounds, it measures memory alone."""
    generator = torch.Generator().manual_seed(0)
    device = hardware.device
    hidden = torch.randn(rows, width, generator=generator).to(device, hardware.dtype)
    weight = (torch.randn(vocab_size, width, generator=generator) / width**0.5).to(device, hardware.dtype)
    targets = torch.randint(vocab_size, (rows,), generator=generator).to(device)
    targets[1::2] = -100
    values: dict[str, Tensor] = {}

    def call(name: str, loss: Loss, hidden: Tensor, targets: Tensor) -> Callable[[], None]:
        inputs = hidden.clone().requires_grad_(), weight.requires_grad_()

        def run() -> None:
            value = loss(*inputs, targets)
            torch.autograd.grad(value, inputs)
            values[name] = value.detach()

        return run

    calls = {name: call(name, loss, hidden[::2], targets[::2].contiguous()) for name, loss in peers(hardware).items()}
    calls["ours"] = call("ours", linear_cross_entropy, hidden, targets)
    memory = {name: peak_bytes(run, device) for name, run in calls.items()}  # which also warms up
    times = time_in_turn(calls, device, rounds) if rounds else {}
    losses = {name: value.item() / (rows / 2) for name, value in values.items()}
    return {
        "shape": {"rows": rows, "width": width, "vocab_size": vocab_size},
        "losses_agree": max(losses.values()) / min(losses.values())
        < (1.0001 if hardware.precision == "fp32" else 1.02),
        "losses": {name: {"seconds": times.get(name), "bytes": memory[name], "loss": losses[name]} for name in calls},
    }


def lines(result: Json) -> list[str]:
    plain = result["losses"]["plain"]
    rows = []
    for name, row in result["losses"].items():
        timing = ["-"] * 3
        if seconds := row["seconds"]:
            spread = f"{1000 * seconds['least']:,.1f}-{1000 * seconds['most']:,.1f}"
            timing = [
                f"{1000 * seconds['median']:,.1f}",
                spread,
                f"{plain['seconds']['median'] / seconds['median']:.2f}",
            ]
        rows.append(
            [
                name,
                *timing,
                f"{row['bytes'] / 2**20:,.0f}",
                f"{row['bytes'] / plain['bytes']:.2f}",
                f"{row['loss']:.4f}",
            ]
        )
    return [
        "Loss: {rows:,} rows with half scored, width {width}, vocabulary {vocab_size:,}".format(**result["shape"]),
        *table(["Loss", "ms", "Range", "x plain", "MiB", "Of plain", "Value"], rows),
        f"The losses {'agree' if result['losses_agree'] else 'DO NOT AGREE'}.",
    ]
