"""PyTorch's fused attention, without its slow path on a CPU.

In 16 bits, the CPU kernel's backward pass takes four times as long as in fp32 on rows of under 200 tokens, and
about as long on longer ones. So that pass is done in fp32. What is saved for it stays in 16 bits.

Shapes: B rows, H heads, L tokens, K width of a head.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` of (B, H, L, K) tensors. A `bias` has four dimensions and their type."""
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    alike = all(x.shape == q.shape and x.dtype == q.dtype and x.stride(-1) == 1 for x in (q, k, v))
    if q.is_cpu and q.dtype.itemsize == 2 and trains and alike and not dropout:
        return _WideBackward.apply(q, k, v, bias, causal, scale)
    return F.scaled_dot_product_attention(q, k, v, bias, dropout, causal, scale=scale)


class _WideBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float | None
    ) -> Tensor:
        ctx.causal = causal
        ctx.scale = scale
        attended, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, attn_mask=bias, scale=scale
        )
        ctx.save_for_backward(q, k, v, attended, log_sums, bias)
        return attended

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, attended_grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, bias = (None if x is None else x.float() for x in (attended_grad, *ctx.saved_tensors))
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, ctx.causal, attn_mask=bias, scale=ctx.scale
        )
        return *(gradient.to(attended_grad.dtype) for gradient in gradients), None, None, None
