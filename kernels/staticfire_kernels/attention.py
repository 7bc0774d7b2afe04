"""Attention for clean tokens beside noisy blocks: FlexAttention from Ampere on, and a dense mask elsewhere.

Shapes: B rows, L tokens, H heads, K width of a head.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from staticfire_kernels.first_use import require_same_attention, works
from staticfire_kernels.fused_attention import fused_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values to the attended values, each (B, H, L, K)."""
Builder = Callable[[Tensor, Tensor], Attention]


def block_attention(
    horizons_BL: Tensor,
    blocks_BL: Tensor,
    backend: Literal["auto", "dense", "flex"] = "auto",
    *,
    fixed_shapes: bool = False,
) -> Attention:
    """Build the mask once, for every layer.

    A token sees those up to the index that is its horizon, and all of its own block. A block of -1 is none.
    With `fixed_shapes`, FlexAttention is compiled for exactly these sizes, which is faster if they seldom change.
    """

    @functools.cache
    def built(head_width: int, dtype: torch.dtype) -> Attention:
        flex = backend == "flex"
        if backend == "auto" and suits_flex_attention(horizons_BL.device):
            flex = checked_on_first_use(_flex, horizons_BL.device, dtype, head_width) is _flex
        return _flex(horizons_BL, blocks_BL, fixed_shapes) if flex else _dense(horizons_BL, blocks_BL)

    return lambda q, k, v: built(q.shape[-1], q.dtype)(q, k, v)


def suits_flex_attention(device: torch.device) -> bool:
    """On a T4 FlexAttention leaves the tensor cores idle, and the masked kernel does not."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def checked_on_first_use(fast: Builder, device: torch.device, dtype: torch.dtype, head_width: int) -> Builder:
    """`fast`, if it builds here and agrees with the dense mask. Otherwise that mask, with a warning."""

    def compare() -> None:
        index = torch.arange(200, device=device)[None]
        blocks = torch.where(index < 100, -1, index // 4 - 25)
        horizons = torch.where(index < 100, index, 4 * blocks - 1)
        values = torch.randn(3, 1, 2, 200, head_width, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        require_same_attention(fast(horizons, blocks), _dense(horizons, blocks), *values)

    complaint = (
        f"FLEXATTENTION DOES NOT WORK ON {device} WITH {dtype}. Using a dense mask, which is as exact but slower."
    )
    return fast if works(compare, device, complaint) else _dense


def visible(horizons_BL: Tensor, blocks_BL: Tensor) -> Tensor:
    """The dense mask, (B, L queries, L keys)."""
    keys_L = torch.arange(horizons_BL.shape[1], device=horizons_BL.device)
    blocks_BL1 = blocks_BL[:, :, None]
    return (keys_L <= horizons_BL[:, :, None]) | ((blocks_BL1 == blocks_BL[:, None]) & (blocks_BL1 >= 0))


def _dense(horizons_BL: Tensor, blocks_BL: Tensor) -> Attention:
    # Added and not boolean, or every layer would convert it and keep its own copy for the backward pass.
    hidden = ~visible(horizons_BL, blocks_BL)[:, None]

    @functools.cache
    def bias(dtype: torch.dtype) -> Tensor:
        # CUDA's kernel would also copy a mask whose rows are not aligned.
        *leading, length = hidden.shape
        aligned = hidden.new_zeros(*leading, length + -length % 16 * hidden.is_cuda, dtype=dtype)
        return (aligned[..., :length] if hidden.is_cuda else aligned).masked_fill_(hidden, -torch.inf)

    return lambda q, k, v: fused_attention(q, k, v, bias(q.dtype))


def _flex(horizons_BL: Tensor, blocks_BL: Tensor, fixed_shapes: bool = True) -> Attention:
    def sees(row: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        block = blocks_BL[row, query]
        return (key <= horizons_BL[row, query]) | ((block == blocks_BL[row, key]) & (block >= 0))

    create_block_mask, flex_attention = _compiled_flex(fixed_shapes)
    rows, length = horizons_BL.shape
    mask = create_block_mask(sees, rows, None, length, length, device=horizons_BL.device)
    return lambda q, k, v: flex_attention(q, k, v, block_mask=mask)


@functools.cache
def _compiled_flex(fixed_shapes: bool) -> tuple[Any, Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._dynamo.config.recompile_limit = 64  # beyond it FlexAttention would run unfused
    dynamic = False if fixed_shapes else None
    return torch.compile(create_block_mask, dynamic=dynamic), torch.compile(flex_attention, dynamic=dynamic)
