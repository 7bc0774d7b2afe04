"""Computes a transformers model's size, FLOPs and memory from its config.json alone. This needs no torch.

The formulas are exact for Llama, Qwen2 and GPT-2, and an estimate for the rest. The dry run traces the real model.
"""

import math
from dataclasses import dataclass, replace

from staticfire.config.errors import InputError
from staticfire.engine.flags import RecipeFlags
from staticfire.engine.workload import Workload
from staticfire.models.base import ADAPTER_CONFIG, Base
from staticfire.models.family import ModelFiles
from staticfire.models.lora import Lora

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class Dimensions:
    width: int
    layers: int
    context: int
    matrices: dict[str, tuple[int, int]]
    """The shapes of one block's matrices, as (inputs, outputs)."""
    feed_forward: int
    gated: bool
    others: int
    """The number of parameters in norms, biases, position embeddings and idle experts."""
    tied: bool
    experts: int = 0
    """The number of experts in each block of a mixture. `matrices` has the shapes of one expert."""
    active_experts: int = 1

    @classmethod
    def of(cls, base: Base) -> "Dimensions":
        if base.hybrid:
            raise InputError(
                f"{base.source} is a hybrid model. Continue it with train_diffusion, or give the folder that "
                "`export` writes, which has its causal mode as a standard model."
            )
        config = base.text_config
        family = base.config["model_type"]

        def first(*names: str) -> int:
            return next((config[name] for name in names if type(config.get(name)) is int and config[name] > 0), 0)

        width = first("hidden_size", "n_embd", "d_model")
        layers = first("num_hidden_layers", "n_layer", "num_layers")
        layers = layers or len(config.get("layers_block_type") or config.get("hybrid_override_pattern") or ())
        if not (width and layers):
            raise InputError(
                f"The config of {base.source} gives no width or no number of layers. Write all of it, as "
                "save_pretrained does."
            )
        heads = first("num_attention_heads", "n_head", "num_heads") or 1
        head = first("head_dim") or width // heads
        queries = heads * head
        keys = (first("num_key_value_heads") or heads) * head
        inner = first("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim") or 4 * width
        context = first("max_position_embeddings", "n_positions", "max_seq_len") or 2048
        gated = config.get("hidden_act") == "silu" or family.startswith("gemma")
        experts = first("num_local_experts", "num_experts", "n_routed_experts")
        experts *= experts > 1
        if family == "gpt2":
            matrices = {"c_attn": (width, 3 * width), "c_fc": (width, inner), "c_proj": (width, width)}
            matrices["mlp.c_proj"] = (inner, width)
            others = layers * (9 * width + inner) + (context + 2) * width
        else:
            matrices = {"q_proj": (width, queries), "k_proj": (width, keys), "v_proj": (width, keys)}
            matrices |= {"o_proj": (queries, width), "up_proj": (width, inner), "down_proj": (inner, width)}
            matrices |= {"gate_proj": (width, inner)} if gated else {}
            idle = max(experts - 1, 0) * 3 * width * inner
            others = layers * (2 * width + (family == "qwen2") * (queries + 2 * keys) + idle) + width
        tied = base.config.get("tie_word_embeddings", family not in ("llama", "qwen2"))
        active = (experts and first("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")) or 1
        return cls(width, layers, context, matrices, inner, gated, others, tied, experts, active)

    def adapter(self, lora: Lora) -> tuple[int, int]:
        """Counts, in one block, the adapter's parameters and the expert parameters that it adapts."""
        if not self.experts:
            return lora.parameters(self.matrices), 0
        attention = {name: shape for name, shape in self.matrices.items() if name in _ATTENTION}
        outside = replace(lora, targets=tuple(name for name in lora.targets if name in attention))
        stacks = {"gate_up_proj": (self.width, 2 * self.feed_forward), "down_proj": (self.feed_forward, self.width)}
        shapes = [shape for name, shape in stacks.items() if lora.adapts_stack(name)]
        parameters = self.experts * (lora.expert_rank or 0) * sum(map(sum, shapes))
        parameters += outside.parameters(attention) if outside.targets or not lora.targets else 0
        return parameters, self.experts * sum(map(math.prod, shapes))


def causal_workload(
    base: Base,
    vocab_size: int,
    seq_len: int,
    batch: int,
    flags: RecipeFlags,
    lora: Lora | None,
    row_tokens: float | None,
) -> Workload:
    size = Dimensions.of(base)
    width = size.width
    layers = size.layers
    matrices = [rows * columns for rows, columns in size.matrices.values()]
    hidden = layers * sum(matrices)
    expert = layers * 3 * width * size.feed_forward * bool(size.experts)
    adapter, adapted = (layers * count for count in (size.adapter(lora) if lora else (0, 0)))
    in_4bit = bool(lora and lora.load_in_4bit)
    # An adapted stack of experts gets a gradient, from which its adapter's follows.
    per_weight = 4 if lora else 6
    experts_flops = per_weight * (size.active_experts - 1) * expert + 2 * bool(adapted) * size.active_experts * expert
    parameters = hidden + size.others + (1 if size.tied else 2) * vocab_size * width
    attention = layers * (row_tokens or seq_len) * width

    # A fused norm keeps its input, and casts its output once. Others keep more copies, as does each projection.
    fused = "rms_norm_eps" in base.text_config and not base.config["model_type"].startswith("gemma")
    unscaled = 0 if fused and lora else 2 * 4 * width  # each norm's output before its weight

    def saved(item_bytes: int) -> float:
        attending = 2 * width + 4 * size.matrices["q_proj"][1] if fused and "q_proj" in size.matrices else 10 * width
        feeding = (4 if size.gated else 6) * size.feed_forward  # GPT-2's GELU is written out
        products = item_bytes * (attending + size.active_experts * (feeding + 3 * width * bool(size.experts)))
        dropped = bool(lora and lora.dropout) * (item_bytes + 1) * sum(rows for rows, _ in size.matrices.values())
        return layers * (2 * 4 * width + unscaled + products + dropped) + 2 * 4 * width

    return Workload(
        parameters=parameters + adapter,
        frozen_parameters=parameters if lora else 0,
        hidden_parameters=hidden,
        largest_matrix=max(matrices),
        vocab_size=vocab_size,
        width=width,
        layers=layers,
        low_memory=flags.low_memory,
        flops_per_token=per_weight * (hidden + vocab_size * width)
        + 6 * (attention + adapter * (not adapted))
        + experts_flops,
        saved_bytes_per_token={2: saved(2), 4: saved(4)},
        optimizer=flags.optimizer,
        batch=batch,
        seq_len=seq_len,
        row_tokens=row_tokens,
        packed=True,
        unfused_bytes_per_token=fused * layers * unscaled,
        packed_parameters=in_4bit * (hidden + (size.experts - 1) * expert),
        copied_parameters=size.experts * expert if in_4bit else adapted,
    )


def used_in_4bit(files: ModelFiles) -> bool:
    """Returns whether to load in 4 bits: for a QLoRA run, so that it fits the same GPU, and for a model saved so."""
    if "lora" in files.about:
        return bool(files.about["lora"].get("load_in_4bit"))
    return files.base.in_4bit and not (files.base.folder / ADAPTER_CONFIG).exists()


def trained_on_answers(files: ModelFiles) -> bool:
    told = "examples" in files.about
    return bool(files.about.get("answers", files.about["examples"] if told else files.vocabulary.chat))


def trained_seq_len(files: ModelFiles) -> int:
    return files.about.get("seq_len") or min(Dimensions.of(files.base).context, 1024)
