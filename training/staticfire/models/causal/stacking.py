"""Joins a new adapter with the adapter that it was trained on top of, into one adapter on the original model.

peft does not follow a base that is itself an adapter. Two LoRAs add up to one whose rank is the sum of theirs.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from staticfire.config.storage import Json, write_json
from staticfire.models.base import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_about

_ROWS = ".token_adapter.trainable_tokens_delta"


def can_stack(*folders: Path) -> bool:
    """Returns whether these are Staticfire adapters whose sum is exact. In 4 bits, each saw a different base."""
    return all(
        (lora := read_about(folder).get("lora"))
        and not lora["load_in_4bit"]
        and not _config(folder)["target_parameters"]
        for folder in folders
    )


def stack(earlier: Path, folder: Path) -> None:
    """Rewrites the adapter in `folder`, so that it includes the `earlier` one."""
    configs = [_config(earlier), _config(folder)]
    weights = [load_file(each / ADAPTER_WEIGHTS) for each in (earlier, folder)]
    shapes = weights[0] | weights[1]
    stacked = {}
    for name in shapes.keys() - {name for name in shapes if name.endswith(_ROWS)}:
        parts = [_factor(name, own, config, shapes[name]) for own, config in zip(weights, configs, strict=True)]
        stacked[name] = torch.cat(parts, dim=0 if ".lora_A." in name else 1).contiguous()
    rows, indices = _token_rows(weights, configs)
    save_file(stacked | rows, folder / ADAPTER_WEIGHTS, {"format": "pt"})
    rank = sum(config["r"] for config in configs)
    changes = {"r": rank, "lora_alpha": rank, "trainable_token_indices": indices or None}
    changes["target_modules"] = sorted({name for config in configs for name in config["target_modules"]})
    changes |= {name: configs[0][name] for name in ("base_model_name_or_path", "revision")}
    write_json(folder / ADAPTER_CONFIG, configs[1] | changes)


def _factor(name: str, weights: dict[str, Tensor], config: Json, like: Tensor) -> Tensor:
    """Returns one adapter's A, or its B with its scale. Where it leaves a layer alone, they are zeros."""
    if ".lora_A." in name:
        return weights.get(name, like.new_zeros(config["r"], like.shape[1]))
    return weights.get(name, like.new_zeros(like.shape[0], config["r"])) * (config["lora_alpha"] / config["r"])


def _token_rows(weights: list[dict[str, Tensor]], configs: list[Json]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Merges the adapters' trained token rows. A row replaces the base's, so the later adapter's wins."""
    by_layer: dict[str, dict[int, Tensor]] = {}
    for own, config in zip(weights, configs, strict=True):
        for layer, ids in (config["trainable_token_indices"] or {}).items():
            by_layer.setdefault(layer, {}).update(zip(ids, own[f"base_model.model.{layer}{_ROWS}"], strict=True))
    rows = {f"base_model.model.{layer}{_ROWS}": torch.stack([*own.values()]) for layer, own in by_layer.items()}
    return rows, {layer: [*own] for layer, own in by_layer.items()}


def _config(folder: Path) -> Json:
    return {"target_parameters": None, "trainable_token_indices": None} | json.loads(
        (folder / ADAPTER_CONFIG).read_bytes()
    )
