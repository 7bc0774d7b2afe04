"""Llama, Qwen and Mistral models as hybrid transformers: their configs and their weights' names. No torch here."""

import dataclasses
import math
import re

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.models.base import HEAD, MULTIMODAL, Base, says_tied, text_weights
from staticfire.models.hybrid.shape import ModelShape
from staticfire.models.lora import Lora

_MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384}
_DEFAULTS: dict[str, Json] = {
    "llama": {},
    "qwen2": {"sliding_window": 4096, "max_window_layers": 28},
    "qwen3": {"sliding_window": 4096, "max_window_layers": 28, "head_dim": 128},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "ministral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "ministral3": {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _MINISTRAL3_ROPE | {"attention_factor": 1.0, "llama_4_scaling_beta": 0.1},
    },
}
"""What transformers assumes of each family where a config is silent, unless it is the same as for Llama."""
FAMILIES = tuple(_DEFAULTS)
LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_OTHER_NAMES = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_YARN = ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "attention_factor")


def their_name(name: str) -> str | None:
    """Returns transformers' name for one of our weights, or None for one that only the diffusion mode has."""
    if match := re.fullmatch(r"blocks\.(\d+)\.(\w+)\.(\w+)", name):
        return f"model.layers.{match[1]}.{LAYER_NAMES[match[2]]}.{match[3]}"
    owner = name.removesuffix(".weight")
    return f"{_OTHER_NAMES[owner]}.weight" if owner in _OTHER_NAMES else None


def in_our_names(lora: Lora) -> Lora:
    """Returns the LoRA settings with the targets in our names: `query` for q_proj, and so on."""
    ours = {theirs.split(".")[-1]: name for name, theirs in LAYER_NAMES.items()}
    return dataclasses.replace(lora, targets=tuple(ours.get(target, target) for target in lora.targets))


def rope_of(config: Json) -> Json:
    """Returns a config's RoPE settings. transformers 4 spells them differently, and that wins if a config has both."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_theta": config.get("rope_theta", 10_000.0), "rope_type": rope.get("type", "default")} | rope


def yarn_of(config: Json) -> list[float]:
    """Returns `ModelShape.rope_yarn` for a config, filling in what it leaves open as transformers does."""
    rope = rope_of(config)
    positions = config["max_position_embeddings"]
    length = (rope | config).get("original_max_position_embeddings") or positions
    factor = rope["factor"] or positions / length
    if (attention := rope.get("attention_factor")) is None:
        ratio = rope.get("mscale") and rope.get("mscale_all_dim")
        above, below = (rope["mscale"], rope["mscale_all_dim"]) if ratio else (1, 0)
        attention = yarn_attention_factor(factor, above) / yarn_attention_factor(factor, below)
    return [factor, length, rope.get("beta_fast") or 32.0, rope.get("beta_slow") or 1.0, attention]


def yarn_attention_factor(factor: float, mscale: float = 1) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def sliding_layers(config: Json) -> list[int]:
    """Returns the layers that attend within `sliding_window`."""
    family = config["model_type"]
    layers = range(config["num_hidden_layers"])
    qwen = family.startswith("qwen")
    if family == "llama" or not config.get("sliding_window") or (qwen and not config.get("use_sliding_window")):
        return []
    if config.get("layer_types") and family != "ministral3":
        return [layer for layer, kind in enumerate(config["layer_types"]) if kind == "sliding_attention"]
    return list(layers[config["max_window_layers"] if qwen else 0 :])


def unsupported_feature(config: Json) -> str | None:
    """Returns the feature, if any, that keeps the hybrid model from computing this model as transformers does."""
    text = _text_config(config)
    rope = rope_of(text)
    features = {
        f"the architecture {config.get('model_type')!r}": text.get("model_type") not in FAMILIES,
        f"the activation {text.get('hidden_act')!r}": text.get("hidden_act", "silu") != "silu",
        "biases in every projection": text.get("attention_bias") or text.get("mlp_bias"),
        f"{rope['rope_type']} RoPE": rope["rope_type"] not in ("default", "linear", "llama3", "yarn"),
        "YaRN without truncation": rope["rope_type"] == "yarn" and not rope.get("truncate", True),
        "scaled queries without YaRN": rope["rope_type"] != "yarn" and _query_growth(text),
    }
    return next((feature for feature, present in features.items() if present), None)


def shape_of(base: Base) -> ModelShape:
    """Returns a base model's shape, whose `seq_len` is the longest row that the model has seen.

    Until the weights are fetched, the config says whether the head is tied.
    """
    if base.hybrid:
        return ModelShape(**base.config["shape"])
    if feature := unsupported_feature(base.config):
        raise InputError(
            f"{base.source} has {feature}, which the hybrid model lacks. Give a Llama, Qwen2, Qwen3 or Mistral model; "
            "train_lm and train_sft take any."
        )
    config = _text_config(base.config)
    rope = rope_of(config)
    family = config["model_type"]
    try:
        sliding = sliding_layers(config)
        return ModelShape(
            vocab_size=config["vocab_size"],
            d_model=config["hidden_size"],
            n_layers=config["num_hidden_layers"],
            n_heads=config["num_attention_heads"],
            d_ff=config["intermediate_size"],
            seq_len=config["max_position_embeddings"],
            rope_scale=rope["factor"] if rope["rope_type"] == "linear" else 1.0,
            rope_theta=rope["rope_theta"],
            rope_llama3=[rope[key] for key in LLAMA3_ROPE] if rope["rope_type"] == "llama3" else None,
            n_kv_heads=config.get("num_key_value_heads"),
            d_head=config.get("head_dim"),
            qkv_bias=family == "qwen2",
            tied=says_tied(base) and HEAD not in text_weights(base),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            mask_beyond_vocabulary=True,
            model_type=None if family in ("llama", "qwen2") else family,
            qk_norm=family == "qwen3",
            rope_yarn=yarn_of(config) if rope["rope_type"] == "yarn" else None,
            query_growth=_query_growth(config),
            sliding_window=config["sliding_window"] if sliding else None,
            sliding_layers=sliding or None,
        )
    except KeyError as error:
        raise InputError(f"The config of {base.source} has no {error}. Save it again with save_pretrained.") from error


def config_of(shape: ModelShape) -> Json:
    """Returns the config under which transformers computes the causal mode."""
    family = shape.model_type or ("qwen2" if shape.qkv_bias else "qwen3" if shape.qk_norm else "llama")
    rope: Json = {"rope_type": "default", "rope_theta": shape.rope_theta}
    if shape.rope_llama3:
        rope |= {"rope_type": "llama3", **dict(zip(LLAMA3_ROPE, shape.rope_llama3, strict=True))}
    elif shape.rope_yarn:
        rope |= {"rope_type": "yarn", **dict(zip(_YARN, shape.rope_yarn, strict=True))}
    elif shape.rope_scale != 1:
        rope |= {"rope_type": "linear", "factor": shape.rope_scale}
    if family == "ministral3":
        rope.setdefault("original_max_position_embeddings", shape.positions)
        rope["llama_4_scaling_beta"] = shape.query_growth
    return {
        "model_type": family,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.d_model,
        "intermediate_size": shape.d_ff,
        "num_hidden_layers": shape.n_layers,
        "num_attention_heads": shape.n_heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_width,
        "max_position_embeddings": shape.positions,
        "rms_norm_eps": shape.norm_eps,
        "rope_parameters": rope,
        "tie_word_embeddings": shape.tied,
        "dtype": "float32",
    } | _window_config(shape, family)


def _window_config(shape: ModelShape, family: str) -> Json:
    sliding = shape.sliding_layers or []
    kinds = ["sliding_attention" if layer in sliding else "full_attention" for layer in range(shape.n_layers)]
    if family in ("mistral", "ministral3"):  # the window is in all layers or in none
        return {"sliding_window": shape.sliding_window}
    if family == "ministral":  # it needs a window, even if no layer uses that
        return {"sliding_window": shape.sliding_window or shape.positions, "layer_types": kinds}
    return {"use_sliding_window": True, "sliding_window": shape.sliding_window, "layer_types": kinds} if sliding else {}


def _text_config(config: Json) -> Json:
    text = config.get("text_config") or {} if config.get("model_type") in MULTIMODAL else config
    family = text.get("model_type")
    if text is config and family == "mistral" and "layer_types" in text:  # transformers reads it so
        family = "ministral"
    elif family == "mistral":
        text = text | {"layer_types": None}
    return _DEFAULTS.get(str(family), {}) | text | {"model_type": family}


def _query_growth(config: Json) -> float:
    return (config["model_type"] == "ministral3" and rope_of(config).get("llama_4_scaling_beta")) or 0.0
