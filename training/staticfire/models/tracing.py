"""Counts a task's parameters, FLOPs and activation memory by running it on fake tensors, which hold no data."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from staticfire.config.console import say, warn
from staticfire.engine.placement import expert_stacks
from staticfire.engine.task import Share, Task
from staticfire.engine.workload import Workload
from staticfire.models.four_bit import unpack


def traced_workload(build_task: Callable[[], Task], formula: Workload) -> Workload:
    """Returns the `formula` estimate, with the figures that can be traced on the full-size model replaced."""
    with torch.device("meta"):
        task = build_task()
    unpack(task.model)  # the matmuls and the activations are the same in 4 bits
    counted = dataclasses.replace(formula, parameters=sum(weight.numel() for weight in task.model.parameters()))
    if expert_stacks(task.model):
        say("A mixture's routing depends on its values, so its FLOPs and memory are estimates.")
        return counted
    with FakeTensorMode(allow_non_fake_inputs=True):
        _pretend_on_the_cpu(task.model)
        (batch,) = task.micro_batches(0, Share(formula.batch, padded=True))
        # Examples differ in length, and the task says how many positions it spends on these.
        saved = {}
        tokens = getattr(batch, "positions", formula.batch * formula.seq_len)
        for dtype in (torch.bfloat16, torch.float32):
            try:
                saved_bytes, flops = count_pass(task, batch, dtype)
            except RuntimeError as error:  # the rehearsal, on real tensors, shows whether the model works
                warn(f"This model does not run on shapes alone ({error!r:.120}). Its FLOPs and memory are estimates.")
                return counted
            saved[dtype.itemsize] = (saved_bytes - formula.saved_bytes_at_rest(dtype.itemsize)) / tokens
    return dataclasses.replace(counted, flops_per_token=flops / tokens, saved_bytes_per_token=saved)


def _pretend_on_the_cpu(model: torch.nn.Module) -> None:
    """Gives the model fake CPU tensors, as the meta device has no autocast and no fused attention.

    Tied weights stay tied.
    """
    fakes = {
        weight: torch.nn.Parameter(torch.empty(weight.shape), weight.requires_grad) for weight in model.parameters()
    }
    for module in model.train().modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, fakes[weight])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def count_pass(task: Task, batch: object, dtype: torch.dtype) -> tuple[int, int]:
    """Returns the bytes of activations that are saved for the backward pass, and the FLOPs of both passes."""
    weights = [parameter.untyped_storage() for parameter in task.model.parameters()]
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    aten = torch.ops.aten
    formulas = {
        aten.addmm_: lambda _, left, right, *args, **kwargs: 2 * math.prod(left) * right[1],
        aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    }
    if torch.backends.mkldnn.is_available():
        formulas[torch.ops.mkldnn._linear_pointwise] = lambda left, right, *args, **kwargs: (
            2 * math.prod(left) * right[0]
        )
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        with (
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
            torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32),
        ):
            loss, _ = task.loss(batch)
        loss.backward()
    for storage in weights:
        kept.pop(id(storage), None)
    return sum(storage.nbytes() for storage in kept.values()), counter.get_total_flops()


def _attention_flops(
    query: Sequence[int], key: Sequence[int], value: Any, dropout: float = 0, causal: bool = False, **_: Any
) -> int:
    """Counts two matmuls forward and four backward. What flash attention recomputes is not counted."""
    return 12 * math.prod(query) * key[-2] // (2 if causal else 1)
