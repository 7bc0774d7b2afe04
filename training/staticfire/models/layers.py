"""Layers that launch few kernels, for the hybrid model and in place of a base's own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def lowered(x: Tensor) -> Tensor:
    """Cast once. Autocast would make, and keep for the backward pass, a copy for each projection."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def widened(x: Tensor) -> Tensor:
    """In fp32 at the least. The residual stream stays so whatever the weights are, because it can overflow fp16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RMSNorm(nn.RMSNorm):
    """CUDA has one kernel for it, if the input and the weight have one type. Under FSDP2 they would not."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(widened(x), self.normalized_shape, widened(self.weight), self.eps)


class LoweringRMSNorm(RMSNorm):
    """For a norm whose result goes to several projections."""

    def forward(self, x: Tensor) -> Tensor:
        return lowered(super().forward(x))
