"""A strategist whose answer is one token, as `advise` runs it: one pass over the tokens that follow the fixed part.

Shapes: N states, F features.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

from staticfire.features.linux_scheduler.prompts import Prompt
from staticfire.features.linux_scheduler.transitions import Numbers
from staticfire.models.causal.model import CausalModel
from staticfire.models.decoding.flags import DecodingFlags

_GREEDY = DecodingFlags(temperature=0, max_new_tokens=1)
_SMALLEST_HALVED = 2**16


class HalfLinear(nn.Module):
    """A linear layer on FBGEMM: the weight is stored in fp16, and the arithmetic is fp32.

    A pass over a few tokens takes as long as reading the weights does, so this halves it.
    """

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight = plain.weight
        self.bias = plain.bias
        self._packed = torch.ops.quantized.linear_prepack_fp16(plain.weight.detach(), plain.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self._packed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Returns this layer itself, so that the batcher's copy of the model shares its weights."""
        return self


def halve_weights(model: nn.Module) -> None:
    """Replaces large linear layers with `HalfLinear` on an x86 CPU. Elsewhere the batcher packs them as it can."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return
    for owner, name, layer in [(each, *child) for each in model.modules() for child in each.named_children()]:
        plain = type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32
        if plain and isinstance(layer, nn.Linear) and layer.weight.numel() >= _SMALLEST_HALVED:
            setattr(owner, name, HalfLinear(layer))


class OnePass:
    """Answers each state in one pass. The batcher keeps the last prompt's KV cache, so a shared prefix runs once."""

    def __init__(self, model: CausalModel, prompt: Prompt) -> None:
        halve_weights(model.scorer.model)
        self._vocabulary = model.vocabulary
        self._prompt = prompt
        self._batcher = model.batcher(1)

    @torch.inference_mode()
    def texts(self, states_NF: Numbers) -> list[str]:
        streams = [self._batcher.add(self._vocabulary.prompt(self._prompt.asking(each)), _GREEDY) for each in states_NF]
        self._batcher.finish_all()
        return [self._vocabulary.answer_text(stream.ids) for stream in streams]
