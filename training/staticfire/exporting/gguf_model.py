"""A standard model as llama.cpp computes it: what it can compute, the settings that say so, and the tensors."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from staticfire.config.errors import InputError, RunError
from staticfire.config.storage import Json
from staticfire.models.base import MULTIMODAL, Base, text_weights
from staticfire.models.hybrid.llama_family import LLAMA3_ROPE, config_of, shape_of, yarn_attention_factor, yarn_of

_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "ministral": "llama",
    "ministral3": "mistral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "gemma3_text": "gemma3",
}
"""llama.cpp's architecture for each of transformers' model types."""
_LIKE_LLAMA = ("llama", "mistral3")
_GEMMA_27B_LAYERS = 62


@dataclass(frozen=True)
class GgufModel:
    base: Base
    config: Any
    """The text model's config, with transformers' defaults filled in."""

    @classmethod
    def of(cls, base: Base) -> "GgufModel":
        """Wraps a base, or a hybrid's causal mode. Raises if llama.cpp would compute another function."""
        from transformers import AutoConfig

        stored = config_of(shape_of(base)) if base.hybrid else copy.deepcopy(base.config)
        if stored["model_type"] not in (*_ARCHITECTURES, *MULTIMODAL):
            raise _refusal(f"the architecture {stored['model_type']!r}")
        try:
            model = cls(base, AutoConfig.for_model(**stored).get_text_config())
        except Exception as error:  # its validation raises several kinds
            raise InputError(f"The config of {base.source} is not valid: {error}") from error
        if feature := model._unsupported_feature():
            raise _refusal(feature)
        return model

    @property
    def architecture(self) -> str:
        return _ARCHITECTURES[self.config.model_type]

    @property
    def context_length(self) -> int:
        """The context length. It is cut to the sliding window if llama.cpp drops that, so outputs stay the same."""
        positions = self.config.max_position_embeddings
        lacks_window = any(self._sliding) and not self._keeps_window
        return min(positions, self.config.sliding_window) if lacks_window else positions

    def add_settings(self, writer: Any) -> None:
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self.context_length)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_width)
        writer.add_value_length(self._head_width)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._add_rope(writer)
        if self._keeps_window:
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(self._period)
            writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        if self._gemma and config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)

    def tensors(self) -> Iterator[tuple[str, NDArray[np.float32]]]:
        import gguf
        from safetensors import safe_open

        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.architecture.upper()], self.config.num_hidden_layers)
        for name, stored in text_weights(self.base).items():
            if not (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))):
                raise RunError(f"llama.cpp's {self.architecture} has no place for {stored.key}. Export without --gguf.")
            with safe_open(stored.file, "pt") as file:
                yield theirs, self._converted(name, file.get_tensor(stored.key).float().numpy())
        if self._rope["rope_type"] == "llama3":
            yield "rope_freqs.weight", self._llama3_divisors()

    def _unsupported_feature(self) -> str | None:
        config = self.config
        if config.model_type not in _ARCHITECTURES:
            return f"the architecture {config.model_type!r}"
        kind = self._rope["rope_type"]
        kinds = [
            "default",
            "linear",
            *([] if self._gemma else ["yarn"]),
            *(["llama3"] if self.architecture in _LIKE_LLAMA else []),
        ]
        activation = config.hidden_activation if self._gemma else config.hidden_act
        biases = getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False)
        if kind not in kinds:
            return f"{kind} RoPE"
        own_ramp = kind == "yarn" and (self._yarn[2:4] != [32, 1] or not self._rope.get("truncate", True))
        own_width = self._head_width * config.num_attention_heads != config.hidden_size
        features = {
            f"the activation {activation!r}": activation != ("gelu_pytorch_tanh" if self._gemma else "silu"),
            "biases in every projection": biases,
            "YaRN with a ramp of its own": own_ramp,
            "Qwen2 heads that do not add up to its width": self.architecture == "qwen2" and own_width,
        }
        if self._gemma:
            regular = [bool((layer + 1) % self._period) for layer in range(config.num_hidden_layers)]
            local_rope = config.rope_parameters["sliding_attention"]["rope_type"]
            features |= {
                "attention in both directions": config.use_bidirectional_attention,
                "sliding windows in no regular pattern": self._sliding != regular,
                f"{local_rope} RoPE in its sliding layers": local_rope != "default",
            }
        return next((feature for feature, present in features.items() if present), None)

    def _add_rope(self, writer: Any) -> None:
        from gguf import RopeScalingType

        rope = self._rope
        writer.add_rope_dimension_count(self._head_width)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            factor, *_, attention = self._yarn
            writer.add_rope_scaling_type(RopeScalingType.YARN)
            writer.add_rope_scaling_factor(factor)
            writer.add_rope_scaling_attn_factors(attention / yarn_attention_factor(factor))  # llama.cpp applies that
        growth = self.architecture == "mistral3" and rope.get("llama_4_scaling_beta")
        if growth:
            writer.add_attn_temperature_scale(growth)
        if growth or rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _converted(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        config = self.config
        width = self._head_width
        if self.architecture in _LIKE_LLAMA and name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head against each other, and llama.cpp's Llama neighbours.
            return values.reshape(-1, 2, width // 2, config.hidden_size).swapaxes(1, 2).reshape(values.shape)
        if self._gemma and name.endswith("q_norm.weight"):
            # llama.cpp guesses the attention's scale from the model's size. This norm makes up for a wrong guess.
            largest = config.num_hidden_layers == _GEMMA_27B_LAYERS
            guess = config.hidden_size // config.num_attention_heads if largest else width
            return (values + 1) * math.sqrt(guess / config.query_pre_attn_scalar)
        return values + 1 if self._gemma and name.endswith("norm.weight") else values  # Gemma stores a norm less one

    def _llama3_divisors(self) -> NDArray[np.float32]:
        """Returns the number by which Llama 3's RoPE scaling divides each frequency."""
        import torch

        from staticfire.models.hybrid.shape import ModelShape
        from staticfire.models.hybrid.transformer import rope_frequencies

        def frequencies(scaling: list[float] | None) -> NDArray[np.float32]:
            one_head = ModelShape(0, self._head_width, 0, 1, 0, 0, 1.0, self._rope["rope_theta"], rope_llama3=scaling)
            return rope_frequencies(one_head, torch.device("cpu")).numpy()

        return frequencies(None) / frequencies([self._rope[key] for key in LLAMA3_ROPE])

    @property
    def _gemma(self) -> bool:
        return self.architecture == "gemma3"

    @property
    def _head_width(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def _rope(self) -> Json:
        rope = self.config.rope_parameters
        return rope["sliding_attention" if all(self._sliding) else "full_attention"] if self._gemma else rope

    @property
    def _yarn(self) -> list[float]:
        return yarn_of(self.config.to_dict())

    @property
    def _sliding(self) -> list[bool]:
        """For each layer, whether it has a window."""
        config = self.config
        windowed = config.model_type != "llama" and bool(config.sliding_window)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        return [windowed and kind == "sliding_attention" for kind in kinds]

    @property
    def _keeps_window(self) -> bool:
        """Whether llama.cpp keeps the sliding window. It does only in Gemma, and crashes if every layer has one."""
        return self._gemma and any(self._sliding) and not all(self._sliding)

    @property
    def _period(self) -> int:
        """The period of the layer pattern: one layer in this many has no sliding window."""
        return [*self._sliding, False].index(False) + 1


def _refusal(feature: str) -> InputError:
    return InputError(
        f"GGUF is written for Llama, Qwen2, Qwen3, Mistral and Gemma 3, and this model has {feature}. Export without "
        "--gguf."
    )
