"""Starting a hybrid transformer from a base: its weights, and LoRA over them."""

import torch
from safetensors import safe_open
from torch import Tensor

from staticfire.config.errors import InputError
from staticfire.engine.placement import Placement
from staticfire.models.base import Base, quantisation
from staticfire.models.four_bit import pack
from staticfire.models.hybrid.llama_family import in_our_names, their_name
from staticfire.models.hybrid.shape import ModelShape
from staticfire.models.hybrid.transformer import HybridTransformer
from staticfire.models.lora import Lora, add_lora
from staticfire.models.text_weights import stored_weights, text_weights


def base_weights(
    base: Base, shape: ModelShape, placement: Placement | None = None, for_packing: bool = False
) -> dict[str, Tensor]:
    """Under our names. What only the diffusion mode has begins where it disturbs least.

    Each tensor goes from its file to its `placement`, and without one to the CPU in fp32. `for_packing` leaves
    the blocks' matrices on the host, in the type of their file.
    """
    placement = placement or Placement()
    stored = _tensors(base)
    with torch.device("meta"):
        wanted = HybridTransformer(shape)
    dtypes, weights = placement.dtypes(wanted), {}
    for name, like in wanted.state_dict().items():
        key = name if base.hybrid else their_name(name)
        if key in stored and stored[key].shape == like.shape:
            values = stored[key]
        elif their_name(name):
            raise InputError(f"{base.source} does not match its own config: it has no {key} of {list(like.shape)}.")
        elif name == "mask_embedding" and not base.hybrid:
            continue
        else:
            values = torch.zeros(like.shape)
        stays = for_packing and name.startswith("blocks.") and values.ndim == 2
        dtype = dtypes[name] if their_name(name) else torch.float32
        weights[name] = values if stays else values.to(placement.device, dtype)
    if shape.mask_beyond_vocabulary and not base.hybrid:
        weights["mask_embedding"] = weights["embedding.weight"].mean(0, dtype=torch.float32)
    return weights


def _tensors(base: Base) -> dict[str, Tensor]:
    """Under the names of a text model. They are mapped from their files, unless transformers must unpack them."""
    if quantisation(base.config):
        from staticfire.models.causal.loading import load_model

        return load_model(base.folder).state_dict()
    stored = stored_weights(base) if base.hybrid else text_weights(base)
    files = {path: safe_open(path, "pt") for path in {each.file for each in stored.values()}}
    return {name: files[each.file].get_tensor(each.key) for name, each in stored.items()}


def started_from(base: Base, shape: ModelShape, lora: Lora | None, seed: int) -> HybridTransformer:
    """In the current placement."""
    if base.pretrained:
        with torch.device("meta"):
            model = HybridTransformer(shape)
        placement, in_4bit = Placement.current().freezing(bool(lora)), bool(lora and lora.load_in_4bit)
        model.load_state_dict(base_weights(base, shape, placement, in_4bit), assign=True)
        if in_4bit:  # one matrix at a time, so that the device never holds them all unpacked
            pack(list(model.blocks), placement.device)
    else:
        model = HybridTransformer.initialized(shape, seed)
    if lora:
        add_lora(model, list(model.blocks), in_our_names(lora), seed)
        for name, parameter in model.named_parameters():
            if name == "mask_embedding" or name.startswith("mode."):
                parameter.requires_grad_()
    return model
