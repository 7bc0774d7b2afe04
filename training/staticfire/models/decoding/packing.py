"""Packs a model's matrices once, for decoding on a CPU. Exports carry this file, so it imports nothing but torch."""

import copy
import itertools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

_SMALLEST_PACKED = 2**16
"""A smaller matrix is multiplied in less time than a call of oneDNN takes."""
_USUAL_ROWS = 16
M = TypeVar("M", bound=nn.Module)


class PackedLinear(nn.Module):
    """This linear layer keeps its weight in oneDNN's layout, in which several tokens cost little more than one."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.weight = plain.weight
        self.bias = plain.bias
        self._packed = torch.ops.mkldnn._reorder_linear_weight(plain.weight.detach(), _USUAL_ROWS)
        self._bias = None if plain.bias is None else plain.bias.detach().to(plain.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.to(self.weight.dtype), self._packed, self._bias, "none", [], "")


def packed(model: M, has_room: Callable[[int], bool] = lambda size: True) -> M:
    """Returns a copy for decoding that shares the model's tensors. On an x86 CPU it also packs each large matrix."""
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    model = copy.deepcopy(model, shared).eval()
    layers = [(owner, *child) for owner in model.modules() for child in owner.named_children() if _packs(child[1])]
    if has_room(sum(weight.nbytes for _, _, layer in layers for weight in layer.parameters())):
        for owner, name, layer in layers:
            assert isinstance(layer, nn.Linear)
            setattr(owner, name, PackedLinear(layer))
    return model


def weights_state(model: nn.Module) -> object:
    """Returns a value that changes when the model is trained or moved, after which a packed copy is out of date."""
    return [(id(each), each.data_ptr(), each.is_inference() or each._version) for each in model.parameters()]


def _packs(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or not layer.weight.is_cpu or layer.weight.numel() < _SMALLEST_PACKED:
        return False
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    dtype = layer.weight.dtype
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
