"""Cuts the kernel launches in a transformers model's blocks: by fused norms always, and by torch.compile on demand."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from staticfire.models.layers import LoweringRMSNorm


def fuse_norms(blocks: Iterable[nn.Module]) -> None:
    """Fuses each norm that proves to be a plain RMSNorm. transformers' own implementation takes a dozen kernels."""
    for owner in [module for block in blocks for module in block.modules()]:
        for name, norm in list(owner.named_children()):
            if fused := _as_fused(norm):
                setattr(owner, name, fused)


def compile_blocks(blocks: Iterable[nn.Module], compiled: bool, with_attention: bool) -> None:
    """Compiles the parts of each block for training, or undoes that. All blocks share their graphs.

    A block itself stays eager, so that activation checkpointing and FSDP2 see it as it is.
    """
    if compiled:
        torch._dynamo.config.optimize_ddp = False  # it would cut graphs that are smaller than a bucket already
    for name, part in (child for block in blocks for child in block.named_children()):
        if any("expert" in inner for inner, _ in part.named_modules()):  # its sizes depend on the routing
            continue
        if name == "mlp" or "norm" in name or (with_attention and name in ("self_attn", "attn")):
            vars(part).pop("forward", None)
            if compiled:  # a packed batch has another length each time
                part.forward = functools.partial(
                    _while_training, torch.compile(part.forward, dynamic=True), part.forward
                )


def _while_training(compiled: Callable[..., Any], eager: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Runs compiled only in training. Evaluation and generation are brief, and a cache would recompile each layer."""
    return (compiled if torch.is_grad_enabled() else eager)(*arguments, **options)


def _as_fused(norm: Any) -> nn.Module | None:
    epsilon = getattr(norm, "variance_epsilon", None)
    if epsilon is None or list(norm.state_dict()) != ["weight"] or norm.weight.ndim != 1:
        return None
    if len(inspect.signature(norm.forward).parameters) != 1:  # it may take a gate
        return None
    fused = LoweringRMSNorm(len(norm.weight), epsilon, device="meta")
    fused.weight = norm.weight
    weight, *rows = torch.randn(3, len(norm.weight), generator=torch.Generator().manual_seed(0), device="cpu") + 1
    with torch.autocast("cpu", enabled=False):
        ours, theirs = (
            torch.func.functional_call(each, {"weight": weight}, torch.stack(rows)[None]) for each in (fused, norm)
        )
    return fused if torch.allclose(ours, theirs, atol=1e-5) else None
