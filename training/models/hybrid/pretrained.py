"""Starting a hybrid transformer from a base: its weights, and LoRA over them."""

import torch
from safetensors import safe_open
from torch import Tensor

from training.engine.placement import Placement
from training.errors import InputError
from training.models.base import Base
from training.models.hybrid.llama_family import in_our_names, their_name
from training.models.hybrid.shape import ModelShape
from training.models.hybrid.transformer import HybridTransformer
from training.models.lora import Lora, add_lora
from training.models.text_weights import stored_weights, text_weights


def base_weights(base: Base, shape: ModelShape, placement: Placement | None = None) -> dict[str, Tensor]:
    """Under our names. What only the diffusion mode has begins where it disturbs least.

    Each tensor goes from its file to its `placement`, and without one to the CPU in fp32.
    """
    placement = placement or Placement()
    stored = stored_weights(base) if base.hybrid else text_weights(base)
    files = {path: safe_open(path, "pt") for path in {each.file for each in stored.values()}}
    with torch.device("meta"):
        wanted = HybridTransformer(shape)
    dtypes, weights = placement.dtypes(wanted), {}
    for name, like in wanted.state_dict().items():
        key = name if base.hybrid else their_name(name)
        if key in stored and stored[key].shape == like.shape:
            values = files[stored[key].file].get_tensor(stored[key].key)
        elif their_name(name):
            raise InputError(f"{base.source} does not match its own config: it has no {key} of {list(like.shape)}.")
        elif name == "mask_embedding" and not base.hybrid:
            continue
        else:
            values = torch.zeros(like.shape)
        weights[name] = values.to(placement.device, dtypes[name] if their_name(name) else torch.float32)
    if shape.mask_beyond_vocabulary and not base.hybrid:
        weights["mask_embedding"] = weights["embedding.weight"].mean(0, dtype=torch.float32)
    return weights


def started_from(base: Base, shape: ModelShape, lora: Lora | None, seed: int) -> HybridTransformer:
    """In the current placement."""
    if base.pretrained:
        with torch.device("meta"):
            model = HybridTransformer(shape)
        model.load_state_dict(base_weights(base, shape, Placement.current().freezing(bool(lora))), assign=True)
    else:
        model = HybridTransformer.initialized(shape, seed)
    if lora:
        add_lora(model, list(model.blocks), in_our_names(lora), seed)
        for name, parameter in model.named_parameters():
            if name == "mask_embedding" or name.startswith("mode."):
                parameter.requires_grad_()
    return model
