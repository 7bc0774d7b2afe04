"""Adds LoRA to the experts of a mixture-of-experts model, whose matrices transformers stacks in one tensor.

Names and layout are those of peft's `target_parameters`. peft's own layer cannot adapt a stack in 4 bits.

Shapes: E experts, I inputs, O outputs, R rank.
"""

from typing import Any

import torch
from torch import Tensor, nn

from staticfire.models.four_bit import stack_of
from staticfire.models.layers import lowered


class ExpertLora(nn.Module):
    """Adapts one stack of expert matrices. A module with two stacks is wrapped twice."""

    def __init__(self, base_layer: nn.Module, name: str, rank: int, scale: float) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.name = name
        self.scale = scale
        self._disable_adapters = False
        self.transposed = getattr(self.experts, "is_transposed", False)
        stack = stack_of(self.experts, name)
        count, outputs, inputs = stack.mT.shape if self.transposed else stack.shape
        down = nn.Linear(inputs, count * rank, bias=False)
        up = nn.Linear(count * rank, outputs, bias=False)
        nn.init.zeros_(up.weight)
        self.lora_A: Any = nn.ModuleDict({"default": down.to(stack.device)})
        self.lora_B: Any = nn.ModuleDict({"default": up.to(stack.device)})

    @property
    def experts(self) -> nn.Module:
        return self.base_layer.experts if isinstance(self.base_layer, ExpertLora) else self.base_layer

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        if self._disable_adapters:
            return self.base_layer(*arguments, **options)
        stack = lowered(stack_of(self.experts, self.name))
        down_ERI = self.lora_A["default"].weight.unflatten(0, (len(stack), -1)).to(stack.dtype)
        up_EOR = self.lora_B["default"].weight.unflatten(1, (-1, len(stack))).permute(2, 0, 1).to(stack.dtype)
        factors = (down_ERI.mT, up_EOR.mT) if self.transposed else (up_EOR, down_ERI)
        vars(self.experts)[self.name] = torch.baddbmm(stack, *factors, alpha=self.scale)  # it hides the weight
        del stack
        try:
            return self.base_layer(*arguments, **options)
        finally:
            vars(self.experts).pop(self.name, None)
