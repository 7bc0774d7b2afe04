"""These layers launch few kernels. The hybrid model uses them, and they replace a base model's own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def lowered(x: Tensor) -> Tensor:
    """Casts to the autocast dtype once. Autocast would make a copy for each projection, and save it for backward."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def widened(x: Tensor) -> Tensor:
    """Casts to at least fp32. The residual stream uses that whatever the weights are, because it can overflow fp16."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RMSNorm(nn.RMSNorm):
    """This RMSNorm casts input and weight to one dtype, which CUDA's fused kernel needs. Under FSDP2 they differ."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(widened(x), self.normalized_shape, widened(self.weight), self.eps)


class LoweringRMSNorm(RMSNorm):
    """This RMSNorm casts its output to the autocast dtype once, for the several projections that read it."""

    def forward(self, x: Tensor) -> Tensor:
        return lowered(super().forward(x))
