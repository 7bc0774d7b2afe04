"""A Llama-style transformer whose attention is causal, in both directions, or whatever its caller makes it.

Shapes: B rows, T positions, D width, H heads, K width of a head.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from staticfire.engine.placement import Placement
from staticfire.models.hybrid.shape import RATIO_FEATURES, ModelShape
from staticfire.models.layers import RMSNorm, lowered, widened
from staticfire_kernels.fused_attention import fused_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values to the attended values, each (B, T, H, K). Keys and values may have fewer heads."""


class HybridTransformer(nn.Module):
    """The transformer, which returns hidden states. The loss or the sampler applies `head_VD`."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocab_size, shape.d_model)
        self.mode = ModeEmbedding(shape.d_model) if shape.mode_embedding else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.n_layers))
        self.norm = RMSNorm(shape.d_model, shape.norm_eps)
        self.head = None if shape.tied else nn.Linear(shape.d_model, shape.vocab_size, bias=False)
        self.mask_embedding = nn.Parameter(torch.zeros(shape.d_model)) if shape.mask_beyond_vocabulary else None
        self.flex_attention = False
        """Whether training may use FlexAttention for blocks, and not a dense mask."""

    @property
    def head_VD(self) -> Tensor:
        return (self.head or self.embedding).weight

    @classmethod
    def initialized(cls, shape: ModelShape, seed: int, by_role: bool = False) -> "HybridTransformer":
        """Returns a model with random weights, drawn on the CPU so that every device starts from the same ones.

        `by_role` begins the blocks' matrices smaller, and an untied embedding and head each at a scale of its own.
        """
        with torch.device("meta"):
            model = cls(shape)
        if Placement.current().hollow:
            return model
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        unit = 1 / math.sqrt(shape.d_model)
        own = {"embedding.weight": 0.1, "head.weight": 0.75 * unit} if by_role and not shape.tied else {}
        for name, weight in model.named_parameters():
            if name.endswith("norm.weight"):
                weights[name] = torch.ones(weight.shape)
            elif weight.ndim == 1 or name.endswith(("out.weight", "down.weight", "mode.project.weight")):
                weights[name] = torch.zeros(weight.shape)  # each block begins as the identity
            else:
                deviation = own.get(name, (0.25 if by_role and name.startswith("blocks.") else 0.5) * unit)
                weights[name] = torch.randn(weight.shape, generator=generator).mul_(deviation)
        model.load_state_dict(weights, assign=True)
        return model

    def forward(self, ids_BT: Tensor, causal_rows: int, ratios_B: Tensor) -> Tensor:
        """Returns hidden states. The first `causal_rows` rows are causal, and the others masked at their `ratios_B`."""
        positions_T = torch.arange(ids_BT.shape[1], device=ids_BT.device)
        attention = functools.partial(attend, causal_rows=causal_rows)
        return self.under([attention] * len(self.blocks), ids_BT, positions_T[None], ratios_B[:, None])

    def under(self, attentions: Sequence[Attention], ids_BT: Tensor, positions_BT: Tensor, ratios_BT: Tensor) -> Tensor:
        """Returns the hidden states, with the given attention function in each block. A clean token's ratio is 0."""
        if self.mask_embedding is None:
            x_BTD = self.embedding(ids_BT)
        else:
            beyond_BT = ids_BT >= self.shape.vocab_size
            x_BTD = torch.where(beyond_BT[..., None], self.mask_embedding, self.embedding(ids_BT * ~beyond_BT))
        x_BTD = widened(x_BTD)
        if self.mode is not None:
            x_BTD = x_BTD + self.mode(ratios_BT)
        rotation: tuple[Tensor, ...] = rope_rotation(self.shape, positions_BT)
        if self.shape.query_growth:
            rotation += (query_scale(self.shape, positions_BT),)
        for block, attention in zip(self.blocks, attentions, strict=True):
            x_BTD = block(x_BTD, rotation, attention)
        return self.norm(x_BTD)


class Block(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.head_width = shape.head_width
        sizes = shape.matrices
        self.attention_norm, self.mlp_norm = (RMSNorm(shape.d_model, shape.norm_eps) for _ in range(2))
        self.query, self.key, self.value = (nn.Linear(*sizes[n], shape.qkv_bias) for n in ("query", "key", "value"))
        self.out, self.gate, self.up, self.down = (nn.Linear(*sizes[n], False) for n in ("out", "gate", "up", "down"))
        self.query_norm, self.key_norm = (
            RMSNorm(shape.head_width, shape.norm_eps) if shape.qk_norm else None for _ in range(2)
        )
        self.compiled = self.grad_ckpt = False

    def forward(self, x_BTD: Tensor, rotation: tuple[Tensor, ...], attention: Attention) -> Tensor:
        if self.grad_ckpt and torch.is_grad_enabled():
            return checkpoint(self._forward, x_BTD, rotation, attention, use_reentrant=False)
        return self._forward(x_BTD, rotation, attention)

    def _forward(self, x_BTD: Tensor, rotation: tuple[Tensor, ...], attention: Attention) -> Tensor:
        # The mode reaches attention alone, which has its own kernels. So the parts around it compile
        # once, for every block and every mix of modes. Evaluation has other shapes, and stays eager.
        steady = self.compiled and torch.is_grad_enabled()
        before, after = _compiled_around_attention() if steady else _AROUND_ATTENTION
        q, k, v = before(self, x_BTD, *rotation)
        with sdpa_kernel(_FOR_STEADY_SHAPES) if steady and q.is_cuda else contextlib.nullcontext():
            attended = attention(q, k, v)
        return after(self, x_BTD, attended.flatten(2).contiguous())

    def before_attention(
        self, x_BTD: Tensor, cos: Tensor, sin: Tensor, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        normed = lowered(self.attention_norm(x_BTD))
        q, k, v = (p(normed).unflatten(-1, (-1, self.head_width)) for p in (self.query, self.key, self.value))
        if self.query_norm is not None and self.key_norm is not None:
            q = self.query_norm(q)
            k = self.key_norm(k)
        if scale is not None:
            q = q * scale
        return rotate(q, cos, sin).to(v.dtype), rotate(k, cos, sin).to(v.dtype), v

    def after_attention(self, x_BTD: Tensor, attended_BTD: Tensor) -> Tensor:
        x_BTD = x_BTD + self.out(attended_BTD)
        normed = lowered(self.mlp_norm(x_BTD))
        return x_BTD + self.down(F.silu(self.gate(normed)) * self.up(normed))


# PyTorch prefers cuDNN on an H100. It plans again for each new shape, so it is off except in compiled steps.
_FOR_STEADY_SHAPES = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_AROUND_ATTENTION: tuple[Any, Any] = Block.before_attention, Block.after_attention


@functools.cache
def _compiled_around_attention() -> tuple[Any, Any]:
    torch._dynamo.config.optimize_ddp = False  # it would cut graphs that are smaller than a bucket already
    torch._dynamo.config.recompile_limit = 64  # each lower micro-batch after running out of memory is a new shape
    before, after = (torch.compile(part, fullgraph=True, dynamic=False) for part in _AROUND_ATTENTION)
    return before, after


class ModeEmbedding(nn.Module):
    """Tells a noisy token that it is one, and its mask ratio. A clean one has ratio 0 and gets nothing."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(RATIO_FEATURES, width, bias=False)

    def forward(self, ratios: Tensor) -> Tensor:
        waves = torch.cos(math.pi * ratios[..., None] * torch.arange(RATIO_FEATURES, device=ratios.device))
        return self.project(waves * (ratios[..., None] > 0) / RATIO_FEATURES)


def attend(q_BTHK: Tensor, k_BTHK: Tensor, v_BTHK: Tensor, causal_rows: int) -> Tensor:
    """Attends with one call for each mode, because a mask tensor would rule out the flash kernels."""

    def call(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return fused_attention(*by_head(q, k, v), causal=causal).transpose(1, 2)

    rows = len(q_BTHK)
    if causal_rows in (0, rows):
        return call(q_BTHK, k_BTHK, v_BTHK, causal_rows > 0)
    q, k, v = (x.split([causal_rows, rows - causal_rows]) for x in (q_BTHK, k_BTHK, v_BTHK))
    return torch.cat([call(q[0], k[0], v[0], True), call(q[1], k[1], v[1], False)])


def by_head(q_BTHK: Tensor, k_BTHK: Tensor, v_BTHK: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v as (B, H, T, K), with shared keys and values repeated: not every kernel can share them."""
    if (repeats := q_BTHK.shape[2] // k_BTHK.shape[2]) > 1:
        k_BTHK = k_BTHK.repeat_interleave(repeats, 2)
        v_BTHK = v_BTHK.repeat_interleave(repeats, 2)
    return q_BTHK.transpose(1, 2), k_BTHK.transpose(1, 2), v_BTHK.transpose(1, 2)


def rope_frequencies(shape: ModelShape, device: torch.device) -> Tensor:
    half = shape.head_width // 2
    frequencies = shape.rope_theta ** -(torch.arange(half, device=device) / half)
    # Waves that turn often within the original length stay, and slow ones are stretched by the factor.
    if shape.rope_llama3:
        factor, few_turns, many_turns, length = shape.rope_llama3
        kept = ((length * frequencies / math.tau - few_turns) / (many_turns - few_turns)).clamp(0, 1)
    elif shape.rope_yarn:  # which blends by a wave's index, and not by its turns
        factor, length, many_turns, few_turns, _ = shape.rope_yarn
        fast, slow = (half * math.log(length / turns / math.tau, shape.rope_theta) for turns in (many_turns, few_turns))
        first = max(math.floor(fast), 0)
        last = min(math.ceil(slow), 2 * half - 1)
        kept = 1 - ((torch.arange(half, device=device) - first) / (last - first or 1e-3)).clamp(0, 1)
    else:
        return frequencies
    return frequencies * (kept + (1 - kept) / factor)


def rope_rotation(shape: ModelShape, positions_BT: Tensor) -> tuple[Tensor, Tensor]:
    """Returns RoPE's cosines and sines, each (B, T, 1, K/2)."""
    angles = (positions_BT / shape.rope_scale)[..., None, None] * rope_frequencies(shape, positions_BT.device)
    if shape.rope_yarn:
        return angles.cos() * shape.rope_yarn[-1], angles.sin() * shape.rope_yarn[-1]
    return angles.cos(), angles.sin()


def query_scale(shape: ModelShape, positions_BT: Tensor) -> Tensor:
    """Returns the factor by which Ministral 3 scales the queries at each position, as (B, T, 1, 1)."""
    assert shape.rope_yarn
    return 1 + shape.query_growth * (positions_BT / shape.rope_yarn[1]).floor().log1p()[..., None, None]


def rotate(x_BTHK: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x_BTHK.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x_BTHK.dtype)
