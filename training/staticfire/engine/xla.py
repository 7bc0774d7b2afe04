"""TPUs through torch_xla. One process drives all cores of a host: each takes some rows of every micro-batch."""

import functools
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from staticfire.config.errors import InputError

TPU_BYTES = 15 * 2**30  # a core of a v5e, the smallest in use


@functools.cache
def open_xla() -> tuple[torch.device, str, int]:
    """Opens XLA, and returns the device, its kind and its number of cores."""
    asked = os.environ.get("PJRT_DEVICE")
    try:
        import torch_xla
        import torch_xla.runtime
    except ImportError as error:
        raise InputError(
            f"--device xla needs torch_xla, which does not import beside torch {torch.__version__} ({error}). Install "
            "torch==2.9.0 and torch_xla[tpu]==2.9.0 in an environment of their own."
        ) from error
    try:
        torch_xla.runtime.use_spmd()
        kind = torch_xla.runtime.device_type()
        cores = torch_xla.runtime.global_runtime_device_count()
    except RuntimeError as error:
        raise InputError(f"--device xla: this machine has no TPU that opens ({error!s:.200}).") from error
    if kind != "TPU" and not asked:  # torch_xla would go on with the CPU
        raise InputError("--device xla: this machine has no TPU. To run XLA on its CPU, set PJRT_DEVICE=CPU.")
    return torch_xla.device(), kind, cores


def spread(tensor: Tensor) -> Tensor:
    """Moves a tensor to the device, with its rows sharded over the cores."""
    from torch_xla.distributed import spmd

    moved = tensor.to(open_xla()[0])
    spmd.mark_sharding(moved, _mesh(), ("rows", *[None] * (tensor.ndim - 1)))
    return moved


def gathered(tensor: Tensor) -> Tensor:
    """Gathers a tensor and moves it to the CPU. Reading it while still sharded would compile each time."""
    from torch_xla.distributed import spmd

    spmd.mark_sharding(tensor, _mesh(), (None,) * tensor.ndim)
    return tensor.cpu()


def run_pending() -> None:
    """Runs the operations that XLA has so far only recorded. Each new sequence of them is compiled."""
    import torch_xla

    torch_xla.sync()


def move(model: nn.Module, device: torch.device) -> None:
    """Moves a model to or from XLA. `model.to` would untie tied weights, because it cannot move them in place."""
    moved = {weight: nn.Parameter(weight.detach().to(device), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, moved[weight])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))


@functools.cache
def _mesh() -> Any:
    from torch_xla.distributed import spmd

    cores = open_xla()[2]
    return spmd.Mesh(np.arange(cores), (cores,), ("rows",))
