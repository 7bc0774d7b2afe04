"""Makes peft's LoRA layers compute with the fused `lora_linear`."""

from typing import Any

import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from staticfire.models.four_bit import PackedLinear
from staticfire.models.layers import lowered
from staticfire_kernels import lora_linear


class FusedLora(lora.Linear):  # type: ignore[misc]
    """This layer keeps peft's weights and names, and falls back to peft for anything but one plain, active adapter."""

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if arguments or options or self.disable_adapters or self.merged or self.active_adapters != ["default"]:
            return super().forward(x, *arguments, **options)
        base = self.base_layer
        dropout = self.lora_dropout["default"]
        x = lowered(x)
        down_RI = self.lora_A["default"].weight
        up_OR = self.lora_B["default"].weight
        scale = self.scaling["default"]
        dropped = dropout(x) if self.training and isinstance(dropout, nn.Dropout) else None
        if isinstance(base, PackedLinear):
            return base(x) + F.linear(scale * F.linear(x if dropped is None else dropped, down_RI), up_OR)
        weight_OI = base.weight.T if self.fan_in_fan_out else base.weight
        return lora_linear(x, weight_OI, base.bias, down_RI, up_OR, scale, dropped)


def fuse_lora(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer).__name__ in ("Linear", "Conv1D", "PackedLinear"):
            module.__class__ = FusedLora
