"""Defines LoRA's flags and settings, and adds LoRA to a model through peft. Importing this needs no torch."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Positive, Text, did_you_mean
from staticfire.config.storage import Json

if TYPE_CHECKING:
    from torch import Tensor, nn

_MAMBA_FAMILIES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses to adapt the out_proj of these models, because a fused kernel reads its weight directly."""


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
    load_in_4bit: bool = False
    """QLoRA: hold the frozen base's blocks in 4 bits (NF4). A base that was saved in 4 bits is held so anyway."""

    @model_validator(mode="after")
    def _not_4_bits_on_xla(self) -> Self:
        if self.load_in_4bit and getattr(self, "device", None) == "xla":
            raise ValueError("--load-in-4bit does not run under XLA. Drop it, or choose another device.")
        return self

    def lora(self) -> "Lora | None":
        if not self.lora_rank:
            if self.load_in_4bit:
                raise InputError("--load-in-4bit freezes the base, so it needs an adapter. Add --lora-rank.")
            return None
        targets = tuple(filter(None, map(str.strip, (self.lora_targets or "").split(","))))
        alpha = self.lora_alpha or 2 * self.lora_rank
        return Lora(self.lora_rank, alpha, self.lora_dropout, targets, self.load_in_4bit)


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = ()
    """The names of the layers to adapt. Empty means all."""
    load_in_4bit: bool = False
    expert_rank: int | None = None
    """The rank for each MoE expert. 0 freezes them. None leaves it to peft, as runs of the first release did."""
    tokens: tuple[int, ...] = ()
    """The ids of the tokens whose rows of the embedding and the head are trained too."""
    finds_tokens: bool = False
    """Whether a task is to fill `tokens` with those that its base never learnt."""

    @classmethod
    def of_record(cls, record: Json) -> "Lora":
        tuples: Json = {name: tuple(record[name]) for name in ("targets", "tokens")}
        return cls(**record | tuples)

    def parameters(self, matrices: Mapping[str, tuple[int, int]]) -> int:
        """Counts the adapter's parameters in a block with these matrices. An unknown target counts as the largest."""
        sides = {name: sum(shape) for name, shape in matrices.items()}
        return self.rank * sum(sides.get(name, max(sides.values())) for name in self.targets or sides)

    def adapts_stack(self, name: str) -> bool:
        """Returns whether the adapter covers the experts' stacked matrices of this name."""
        return bool(self.expert_rank) and (not self.targets or not _names_of_stack(name).isdisjoint(self.targets))


def _names_of_stack(name: str) -> set[str]:
    return {"experts", name, *(["gate_proj", "up_proj"] if name == "gate_up_proj" else [])}


def adaptable_layers(model: "nn.Module", blocks: "list[nn.Module]", lora: Lora) -> "dict[str, nn.Module]":
    """Returns the blocks' linear layers. Raises if a target names neither one of them nor a stack of experts."""
    import torch

    from staticfire.engine.placement import expert_stacks

    inside = {module for block in blocks for module in block.modules()}
    layers = {
        name: module
        for name, module in model.named_modules()
        if module in inside and (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
    }
    if getattr(getattr(model, "config", None), "model_type", None) in _MAMBA_FAMILIES:
        layers = {name: layer for name, layer in layers.items() if not name.endswith(".out_proj")}
    stacks = {each for _, name in expert_stacks(model) if lora.expert_rank for each in _names_of_stack(name)}
    known = sorted({name.rpartition(".")[2] for name in layers} | stacks)
    for target in lora.targets:
        if target not in stacks and not any(name.endswith(f".{target}") for name in layers):
            raise InputError(
                f"--lora-targets: the model has no layer {target!r}.{did_you_mean(target, known)} "
                f"Choose from {', '.join(known)}."
            )
    return layers


def add_lora(model: "nn.Module", blocks: "list[nn.Module]", lora: Lora, seed: int) -> Any:
    """Freezes the model and adapts its blocks, in place. Returns the config under which peft loads that adapter."""
    import torch

    from staticfire.models.four_bit import import_bitsandbytes, pack
    from staticfire.models.lora_tokens import train_rows

    import_bitsandbytes()
    model.requires_grad_(False)
    if lora.load_in_4bit:
        pack(blocks)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        config = _adapt_layers(model, adaptable_layers(model, blocks, lora), lora)
        _adapt_experts(model, lora, config)
    if lora.tokens:
        config.trainable_token_indices = train_rows(model, lora.tokens)
    return config


def _adapt_layers(model: "nn.Module", layers: "dict[str, Any]", lora: Lora) -> Any:
    import torch
    from peft import LoraConfig, inject_adapter_in_model

    from staticfire.engine.placement import expert_stacks
    from staticfire.models.fused_lora import fuse_lora

    names = set(lora.targets or (re.sub(r".*\.(?!\d+$)", "", name) for name in layers))  # a bare 0 would be a block
    if lora.expert_rank is not None and expert_stacks(model):  # peft would take a bare down_proj for the experts' too
        chosen = (name for name in layers if any(name.endswith(f".{each}") for each in names))
        names = {re.split(r"\.\d+\.", name, maxsplit=1)[1] for name in chosen}
    transposed = all(getattr(each, "transposed", not isinstance(each, torch.nn.Linear)) for each in layers.values())
    weights = {layer: layer.weight for layer in layers.values() if "weight" in layer._parameters}
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=sorted(names),
        fan_in_fan_out=transposed and bool(weights),
    )
    # peft rounds a new adapter to the type of its layer, so meanwhile it is shown an fp32 weight that takes no memory.
    for layer, weight in weights.items():
        layer.weight = torch.nn.Parameter(torch.zeros((), device=weight.device).expand(weight.shape))
    if names:
        inject_adapter_in_model(config, model)
    for layer, weight in weights.items():
        layer.weight = weight
    config.fan_in_fan_out = transposed
    fuse_lora(model)
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]  # autocast would only cast it back
    return config


def _adapt_experts(model: "nn.Module", lora: Lora, config: Any) -> None:
    from staticfire.engine.placement import expert_stacks
    from staticfire.models.lora_experts import ExpertLora

    stacks = [each for each in expert_stacks(model) if lora.adapts_stack(each[1])]
    scale = lora.alpha / lora.rank
    if not (stacks and lora.expert_rank):
        return
    for owner, name in stacks:
        model.set_submodule(owner, ExpertLora(model.get_submodule(owner), name, lora.expert_rank, scale))
    config.target_parameters = sorted({f"{owner.rpartition('.')[2]}.{name}" for owner, name in stacks})
    config.rank_pattern = dict.fromkeys(config.target_parameters, lora.expert_rank)
    config.alpha_pattern = dict.fromkeys(config.target_parameters, scale * lora.expert_rank)
    config.lora_dropout = 0.0  # peft does not load an adapter of experts that has dropout


@contextmanager
def adapter_off(model: "nn.Module") -> Iterator[None]:
    """Disables the adapter, so the model computes as its base. peft's own switch would also change `requires_grad`."""
    layers: list[Any] = [module for module in model.modules() if getattr(module, "_disable_adapters", None) is False]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def merged(weights: "Mapping[str, Tensor]", trained: "Mapping[str, Tensor]", lora: Lora) -> "dict[str, Tensor]":
    """Returns `weights` with a checkpoint's adapter merged in, and with any other tensors that it trained."""
    result = dict(weights) | {name: tensor for name, tensor in trained.items() if ".lora_" not in name}
    for name, down in trained.items():
        if ".lora_A." in name:
            target = name.split(".lora_A.")[0] + ".weight"
            up = trained[name.replace(".lora_A.", ".lora_B.")]
            result[target] = result[target].addmm(up, down, alpha=lora.alpha / lora.rank)
    return result
