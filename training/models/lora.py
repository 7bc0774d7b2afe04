"""LoRA's flags and settings, and adding it to a model through peft. Importing this needs no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from training.errors import InputError
from training.flags import Count, Flags, Positive, Text, did_you_mean

if TYPE_CHECKING:
    from torch import Tensor, nn


class LoraFlags(Flags):
    """LoRA (part of the recipe)."""

    lora_rank: Annotated[Count, Field(le=1024)] | None = None
    """Freeze the base, and train an adapter of this rank. The LoRA stages take 16 unless told, and train_router 32."""
    lora_alpha: Positive | None = None
    """The adapter's output is scaled by alpha / rank. Without it: twice the rank."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the adapter's inputs that training drops."""
    lora_targets: Text | None = None
    """The layers to adapt, by name, such as q_proj,v_proj. Without it: every linear layer of the blocks."""

    def lora(self) -> "Lora | None":
        if not self.lora_rank:
            return None
        targets = tuple(filter(None, map(str.strip, (self.lora_targets or "").split(","))))
        return Lora(self.lora_rank, self.lora_alpha or 2 * self.lora_rank, self.lora_dropout, targets)


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = ()
    """Empty means all."""

    def parameters(self, matrices: Mapping[str, tuple[int, int]]) -> int:
        """In one block that has these matrices. Names that it does not know count as its largest."""
        sides = {name: sum(shape) for name, shape in matrices.items()}
        return self.rank * sum(sides.get(name, max(sides.values())) for name in self.targets or sides)


def adaptable_layers(model: "nn.Module", blocks: "list[nn.Module]", lora: Lora) -> "dict[str, nn.Module]":
    """The linear layers of these blocks. Raises if a target is none of them."""
    import torch

    inside = {module for block in blocks for module in block.modules()}
    layers = {
        name: module
        for name, module in model.named_modules()
        if module in inside and (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
    }
    known = sorted({name.rpartition(".")[2] for name in layers})
    for target in lora.targets:
        if not any(name.endswith(f".{target}") for name in layers):
            raise InputError(
                f"--lora-targets: the model has no layer {target!r}.{did_you_mean(target, known)} "
                f"Choose from {', '.join(known)}."
            )
    return layers


def add_lora(model: "nn.Module", blocks: "list[nn.Module]", lora: Lora, seed: int) -> Any:
    """Freeze the model and adapt its blocks, in place. Returns peft's config."""
    import torch
    from peft import LoraConfig, inject_adapter_in_model

    from training.models.fused_lora import fuse_lora

    layers = adaptable_layers(model, blocks, lora)
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=sorted(lora.targets or {name.rpartition(".")[2] for name in layers}),
        fan_in_fan_out=not any(isinstance(layer, torch.nn.Linear) for layer in layers.values()),
    )
    # peft rounds a new adapter to the type of its layer, so meanwhile it is shown an fp32 weight that takes no memory.
    weights: dict[Any, Any] = {layer: layer.weight for layer in layers.values()}
    for layer, weight in weights.items():
        layer.weight = torch.nn.Parameter(torch.zeros((), device=weight.device).expand(weight.shape))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(config, model)
    for layer, weight in weights.items():
        layer.weight = weight.requires_grad_(False)
    fuse_lora(model)
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]  # autocast would only cast it back
    return config


@contextmanager
def adapter_off(model: "nn.Module") -> Iterator[None]:
    """Inside, the model computes as its base. peft's own switch would also change which weights are trained."""
    layers: list[Any] = [module for module in model.modules() if getattr(module, "_disable_adapters", None) is False]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def merged(weights: "Mapping[str, Tensor]", trained: "Mapping[str, Tensor]", lora: Lora) -> "dict[str, Tensor]":
    """A model's own weights, after a checkpoint's adapter and whatever else it trained."""
    result = dict(weights) | {name: tensor for name, tensor in trained.items() if ".lora_" not in name}
    for name, down in trained.items():
        if ".lora_A." in name:
            target = name.split(".lora_A.")[0] + ".weight"
            up = trained[name.replace(".lora_A.", ".lora_B.")]
            result[target] = result[target].addmm(up, down, alpha=lora.alpha / lora.rank)
    return result
