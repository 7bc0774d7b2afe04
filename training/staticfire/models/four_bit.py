"""Stores frozen matrices in 4 bits, for QLoRA. bitsandbytes does the arithmetic.

bitsandbytes' own layer is not used. On some CPUs it repacks its weight at the first evaluation, and then cannot train.
It also cannot hold a stack of experts.
"""

import functools
import importlib.util
import logging
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from staticfire.config.errors import InputError
from staticfire.engine.placement import Replicated, expert_stacks
from staticfire.models.layers import lowered

_BLOCK = 64
_PLAIN_LAYERS = ("Linear", "Conv1D", "FalconLinear")
_ROUTERS = ("gate", "router")


def import_bitsandbytes() -> bool:
    """Imports bitsandbytes, and returns whether it is installed. Call this before peft imports it.

    On some CPUs a plain import would fetch a kernel from the Hub and run it, through the package `kernels`.
    """
    if "bitsandbytes" not in sys.modules and importlib.util.find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        modules: dict[str, Any] = sys.modules
        loaded = modules.get("kernels")
        modules["kernels"] = None
        try:
            importlib.import_module("bitsandbytes")
        finally:
            del modules["kernels"]
            modules.update({"kernels": loaded} if loaded else {})
    return sys.modules.get("bitsandbytes") is not None


def require_bitsandbytes() -> None:
    if not import_bitsandbytes():
        raise InputError("Weights in 4 or 8 bits need bitsandbytes. Install it: pip install 'staticfire[qlora]'.")


class Packed(Replicated):
    """Stores a tensor as two 4-bit codes a byte, with a scale for each block of values."""

    codes: Tensor
    scales: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, shape: torch.Size, kind: str = "nf4", block: int = _BLOCK):
        super().__init__()
        self.shape = shape
        self.kind = kind
        self.block = block
        self.register_buffer("codes", codes.reshape(-1).view(torch.uint8)[:, None], persistent=False)
        self.register_buffer("scales", scales.float(), persistent=False)

    @classmethod
    def of(cls, values: Tensor, device: torch.device) -> "Packed":
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(values.detach().to(device).contiguous(), blocksize=_BLOCK, quant_type="nf4")
        return cls(codes, state.absmax, values.shape)

    @classmethod
    def of_stored(cls, weight: Any) -> "Packed":
        """Reuses the codes of a weight that was saved in 4 bits, without quantising it again."""
        from bitsandbytes.functional import dequantize_blockwise

        state = weight.quant_state
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        return cls(weight.data, scales, state.shape, state.quant_type, state.blocksize)

    def state(self, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        return QuantState(self.scales, self.shape, blocksize=self.block, quant_type=self.kind, dtype=dtype)

    def values(self) -> Tensor:
        """Returns the dequantised tensor, in the autocast dtype or else in fp32."""
        from bitsandbytes.functional import dequantize_4bit

        device = self.codes.device.type
        low = device != "meta" and torch.is_autocast_enabled(device)
        return dequantize_4bit(self.codes, self.state(torch.get_autocast_dtype(device) if low else torch.float32))


class PackedLinear(nn.Linear):
    """This 4-bit linear layer dequantises its weight again in the backward pass, so that no wider copy is kept."""

    def __init__(self, packed: Packed, bias: nn.Parameter | None, transposed: bool) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = packed.shape
        self.packed = packed
        self.transposed = transposed
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Returns the dequantised weight, for peft and for models that read a layer's weight themselves."""
        return self.packed.values()

    def forward(self, x: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        x = lowered(x)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return matmul_4bit(x, self.packed.codes, self.packed.state(x.dtype), bias=bias)


def pack(blocks: Sequence[nn.Module], device: torch.device | None = None, only_stored: bool = False) -> None:
    """Quantises the blocks' linear layers and experts one at a time, on `device` or else where they are.

    MoE routers are not quantised. Nor are the layers that a model saved in 4 bits left unquantised, nor, with
    `only_stored`, its experts.
    """
    require_bitsandbytes()
    has_some = any(
        type(each).__name__ in ("Linear4bit", "PackedLinear") for block in blocks for each in block.modules()
    )
    for block in blocks:
        stacks = [] if only_stored else expert_stacks(block)
        layers = dict(block.named_modules())
        layer: Any
        for name, layer in layers.items():
            kind = type(layer).__name__
            routes = stacks and name.rpartition(".")[2] in _ROUTERS
            if kind == "Linear4bit":
                packed = Packed.of_stored(layer.weight).to(device)
                block.set_submodule(name, PackedLinear(packed, layer.bias, layer.source_cls.__name__ == "Conv1D"))
            elif kind in _PLAIN_LAYERS and not (has_some or routes):
                weight = layer.weight.T if kind == "Conv1D" else layer.weight
                packed = Packed.of(weight, device or weight.device)
                block.set_submodule(name, PackedLinear(packed, layer.bias, kind == "Conv1D"))
                del layer.weight
        for owner, name in stacks:
            if name in (experts := layers[owner])._parameters:
                weight = getattr(experts, name)
                delattr(experts, name)
                experts.add_module(f"packed_{name}", Packed.of(weight, device or weight.device))
                experts.register_forward_pre_hook(functools.partial(_unpack_stack, name))
                experts.register_forward_hook(functools.partial(_drop_stack, name), always_call=True)


def unpack(model: nn.Module) -> None:
    """Replaces every 4-bit matrix with its dequantised values."""
    for owner in list(model.modules()):
        for name, child in list(owner.named_children()):
            if isinstance(child, PackedLinear):
                owner.add_module(name, _plain_layer(child))
            elif isinstance(child, Packed) and name.startswith("packed_"):
                delattr(owner, name)
                owner.register_parameter(name.removeprefix("packed_"), nn.Parameter(child.values(), False))


def stack_of(experts: nn.Module, name: str) -> Tensor:
    packed = getattr(experts, f"packed_{name}", None)
    return packed.values() if packed else getattr(experts, name)


def count_parameters(model: nn.Module) -> int:
    packed = sum(math.prod(module.shape) for module in model.modules() if isinstance(module, Packed))
    return packed + sum(weight.numel() for weight in model.parameters())


def _plain_layer(layer: PackedLinear) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    outputs, inputs = (weight := layer.weight).shape
    with torch.device("meta"):
        plain: Any = Conv1D(outputs, inputs) if layer.transposed else nn.Linear(inputs, outputs)
    plain.weight = nn.Parameter(weight.T.contiguous() if layer.transposed else weight, False)
    plain.bias = layer.bias
    return plain


def _unpack_stack(name: str, experts: nn.Module, _: object) -> None:
    if name not in vars(experts):  # an adapter puts its own there
        vars(experts)[name] = stack_of(experts, name)


def _drop_stack(name: str, experts: nn.Module, *_: object) -> None:
    del vars(experts)[name]
