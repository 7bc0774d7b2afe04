"""Fused operations. Each is one function, with a fast path and a plain one behind it."""

from staticfire_kernels.attention import block_attention
from staticfire_kernels.cross_entropy import IGNORE_INDEX, linear_cross_entropy
from staticfire_kernels.divergence import linear_divergence
from staticfire_kernels.lora import lora_linear
from staticfire_kernels.varlen import Sequences, varlen_kernel

__all__ = [
    "IGNORE_INDEX",
    "Sequences",
    "block_attention",
    "linear_cross_entropy",
    "linear_divergence",
    "lora_linear",
    "varlen_kernel",
]
