"""Builds a small model with a large base's architecture and random weights, on which the dry run can train."""

import dataclasses
import json
import shutil
from pathlib import Path

from staticfire.config.storage import Json, json_sha256, write_json
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.base import Base, tokenizer_files
from staticfire.models.saved import family_of

_LAYERS = 2
_HEADS = 2
_FOR_EACH_LAYER = ("layer_types", "mlp_layer_types", "layers_block_type", "hybrid_override_pattern")
_DERIVED = ("attention_hidden_size", "attention_head_dim", "hybrid_layer_ids", "kv_channels", "num_query_groups")


def miniature(base: Base, folder: Path, vocabulary: Vocabulary) -> Base:
    config = json.loads(json.dumps(base.config))
    sizes = config.get("shape") or config.get("text_config") or config
    head = min(sizes.get("head_dim") or sizes.get("d_head") or 64, 256)
    layers = _one_layer_of_each_kind(sizes)
    inner = int(sizes.get("mamba_expand", 2) * _HEADS * head)
    experts = 2 * (sizes.get("num_experts_per_tok") or 8)
    for value, names in [
        (layers, ["num_hidden_layers", "n_layer", "n_layers", "num_layers"]),
        (
            _HEADS,
            [
                "num_attention_heads",
                "n_head",
                "n_heads",
                "num_heads",
                "mamba_n_heads",
                "mamba_num_heads",
                "n_mamba_heads",
            ],
        ),
        (_HEADS if "kv_lora_rank" in sizes else 1, ["num_key_value_heads", "n_kv_heads"]),
        (1, ["mamba_n_groups", "mamba_ngroups", "n_groups"]),
        (_HEADS * head, ["hidden_size", "n_embd", "d_model", "word_embed_proj_dim"]),
        (3 * _HEADS * head, ["intermediate_size", "n_inner", "ffn_dim", "d_ff"]),
        (head, ["moe_intermediate_size", "shared_intermediate_size", "shared_expert_intermediate_size"]),
        (inner, ["mamba_d_ssm"]),
        (
            inner // _HEADS,
            ["mamba_d_head", "mamba_headdim", *(["head_dim"] if config["model_type"] == "mamba2" else [])],
        ),
        (experts, ["num_local_experts", "num_experts", "n_routed_experts"]),
        (1, ["n_group", "topk_group", "attn_layer_offset", "first_k_dense_replace"]),
        (2, ["attn_layer_period"]),
        ([layers - 1], ["attn_layer_indices"]),
    ]:
        sizes |= {name: value for name in names if sizes.get(name)}
    for each in (config, sizes):
        for name in ("quantization_config", *_DERIVED):
            each.pop(name, None)
    if isinstance(vision := config.get("vision_config"), dict) and "num_hidden_layers" in vision:
        vision["num_hidden_layers"] = 1
    folder.mkdir(parents=True)
    for file in tokenizer_files(base.folder):
        shutil.copyfile(file, folder / file.name)
    write_json(folder / "config.json", config)
    small = dataclasses.replace(base, source=str(folder), identity=json_sha256(config), config=config, folder=folder)
    family_of(small).write_random_weights(small, vocabulary)
    return small


def _one_layer_of_each_kind(sizes: Json) -> int:
    """Shortens the config's per-layer lists to one layer of each kind, and returns the number of layers left."""
    lists = {name: sizes[name] for name in _FOR_EACH_LAYER if sizes.get(name)}
    firsts = {kinds: layer for layer, kinds in reversed(list(enumerate(zip(*lists.values(), strict=False))))}
    kept = sorted(firsts.values()) * (1 if len(firsts) > 1 else _LAYERS)
    for name, entries in lists.items():
        sizes[name] = ("".join if isinstance(entries, str) else list)(entries[layer] for layer in kept)
    return len(kept) or _LAYERS
