"""A frozen linear layer and its low-rank adapter as one operation.

The scaling and the sums are left to the matrix products, which take both as arguments. So neither pass launches a
kernel for them, or makes a second tensor of the output's size.

Shapes: N tokens, I inputs, O outputs, R rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def lora_linear(
    x: Tensor,
    weight_OI: Tensor,
    bias_O: Tensor | None,
    down_RI: Tensor,
    up_OR: Tensor,
    scale: float,
    dropped: Tensor | None = None,
) -> Tensor:
    """`linear(x, weight, bias) + scale * linear(linear(dropped, down), up)`, in the autocast type if there is one.

    `dropped` is `x` after dropout, and None without dropout.
    """
    trains_base = weight_OI.requires_grad or (bias_O is not None and bias_O.requires_grad)
    if trains_base or torch.compiler.is_compiling() or x.device.type == "xla":  # a compiler fuses by itself
        adapted = F.linear(F.linear(x if dropped is None else dropped, down_RI), up_OR)
        return F.linear(x, weight_OI, bias_O) + scale * adapted
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    inputs = [None if each is None else each.to(dtype) for each in (x, dropped, weight_OI, bias_O)]
    return _LoraLinear.apply(*inputs, down_RI, up_OR, scale)


def _cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    if tensors[0].dtype == dtype:
        return tensors
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight_OI: Tensor,
        bias_O: Tensor | None,
        down_RI: Tensor,
        up_OR: Tensor,
        scale: float,
    ) -> Tensor:
        ctx.scale = scale
        ctx.master_dtype = down_RI.dtype
        ctx.has_dropout = dropped is not None
        down_RI, up_OR = _cast_together([down_RI, up_OR], x.dtype)
        seen_NI = (x if dropped is None else dropped).reshape(-1, x.shape[-1])
        narrow_NR = _scaled_product(seen_NI, down_RI.T, scale)
        y = F.linear(x, weight_OI, bias_O)
        y.view(-1, len(weight_OI)).addmm_(narrow_NR, up_OR.T)
        ctx.save_for_backward(seen_NI, narrow_NR, weight_OI, down_RI, up_OR)
        # A Function may not return a view of its own tensor, if its caller is to change that in place.
        return y.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        seen_NI, narrow_NR, weight_OI, down_RI, up_OR = ctx.saved_tensors
        grad_NO = y_grad.reshape(-1, len(weight_OI))
        shape = (*y_grad.shape[:-1], seen_NI.shape[1])
        narrow_grad_NR = _scaled_product(grad_NO, up_OR, ctx.scale)
        x_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            x_grad_NI = grad_NO @ weight_OI
            x_grad = (x_grad_NI if ctx.has_dropout else x_grad_NI.addmm_(narrow_grad_NR, down_RI)).view(shape)
        if ctx.needs_input_grad[1]:
            dropped_grad = (narrow_grad_NR @ down_RI).view(shape)
        adapter_grads = _cast_together([narrow_grad_NR.T @ seen_NI, grad_NO.T @ narrow_NR], ctx.master_dtype)
        return x_grad, dropped_grad, None, None, *adapter_grads, None
