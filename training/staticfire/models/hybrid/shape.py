"""The hybrid model's dimensions, named sizes and arithmetic. No torch here: a laptop checks these at once."""

import math
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from staticfire.config.storage import Json
from staticfire.engine.flags import OptimizerName
from staticfire.engine.workload import Workload
from staticfire.models.lora import Lora

SizeName = Literal["tiny", "mini", "small", "base", "large", "xl"]

RATIO_FEATURES = 32
_WRITTEN_IF_SET = ("model_type", "qk_norm", "rope_yarn", "query_growth", "sliding_window", "sliding_layers")


class Size(NamedTuple):
    d_model: int
    n_layers: int
    n_heads: int
    d_ff: int
    vocab_size: int
    seq_len: int
    batch: int


SIZES: dict[SizeName, Size] = {
    "tiny": Size(128, 4, 4, 352, 1024, 128, 16),
    "mini": Size(256, 6, 4, 704, 8192, 256, 32),
    "small": Size(512, 8, 8, 1408, 16384, 512, 64),
    "base": Size(768, 12, 12, 2048, 32768, 1024, 128),
    "large": Size(1024, 24, 16, 2816, 32768, 1024, 256),
    "xl": Size(2048, 24, 16, 5632, 32768, 2048, 256),
}
LADDER = [
    Size(32, 2, 1, 96, 1024, 128, 16),
    Size(48, 2, 2, 128, 1024, 128, 16),
    Size(64, 2, 2, 176, 1024, 128, 16),
    Size(96, 3, 3, 256, 1024, 128, 16),
    SIZES["tiny"],
    Size(192, 5, 3, 512, 4096, 256, 32),
    SIZES["mini"],
    Size(384, 7, 6, 1024, 8192, 512, 32),
    SIZES["small"],
    Size(640, 10, 10, 1728, 16384, 1024, 64),
    SIZES["base"],
    Size(1024, 14, 16, 2816, 32768, 1024, 128),
    SIZES["large"],
    Size(1536, 22, 12, 4096, 32768, 2048, 256),
    SIZES["xl"],
]
"""The shapes of --size auto. Each has about twice the parameters of the one before."""


@dataclass(frozen=True)
class ModelShape:
    vocab_size: int
    d_model: int
    n_layers: int
    n_heads: int
    d_ff: int
    seq_len: int
    rope_scale: float = 1.0
    """Positions are divided by this."""
    rope_theta: float = 10_000.0
    mode_embedding: bool = False
    block_size: int | None = None
    """None is full-sequence diffusion."""

    # What a pretrained model may bring.
    n_kv_heads: int | None = None
    d_head: int | None = None
    qkv_bias: bool = False
    tied: bool = True
    norm_eps: float = 1e-6
    rope_llama3: list[float] | None = None
    """The factor, the low and the high frequency factor, and the original length."""
    mask_beyond_vocabulary: bool = False
    """The mask's id is `vocab_size`, with an embedding of its own. So the head stays the base's."""
    base_context: int = 0
    model_type: str | None = None
    """What transformers calls the base. None is Llama, or Qwen2 with biases, or Qwen3 with QK-norm."""
    qk_norm: bool = False
    rope_yarn: list[float] | None = None
    """The factor, the original length, beta_fast, beta_slow, and the attention factor."""
    query_growth: float = 0.0
    """Ministral 3 scales queries by 1 + this * ln(1 + the number of YaRN's original lengths before them)."""
    sliding_window: int | None = None
    """Attention here has no window. It equals the base's because no text is longer than this."""
    sliding_layers: list[int] | None = None

    def as_json(self) -> Json:
        """Returns the shape as the first release wrote it, because a model is identified by the hash of its files."""
        return {name: value for name, value in asdict(self).items() if value or name not in _WRITTEN_IF_SET}

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_width(self) -> int:
        return self.d_head or self.d_model // self.n_heads

    @property
    def positions(self) -> int:
        """Returns the number of positions that the causal mode has learnt, here or in its base."""
        return max(self.seq_len, self.base_context)

    @property
    def longest_context(self) -> int:
        return min(self.positions, self.sliding_window or self.positions)

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Returns the shapes of a block's matrices, as (inputs, outputs)."""
        width = self.d_model
        queries = self.n_heads * self.head_width
        keys = self.kv_heads * self.head_width
        attention = {"query": (width, queries), "key": (width, keys), "value": (width, keys), "out": (queries, width)}
        return attention | {"gate": (width, self.d_ff), "up": (width, self.d_ff), "down": (self.d_ff, width)}

    @property
    def diffusion_parameters(self) -> int:
        """Counts the parameters that the causal mode does not use."""
        return self.d_model * (RATIO_FEATURES * self.mode_embedding + self.mask_beyond_vocabulary)

    @property
    def parameters(self) -> int:
        biases = (self.n_heads + 2 * self.kv_heads) * self.head_width if self.qkv_bias else 0
        norms = 2 * self.d_model + (2 * self.head_width if self.qk_norm else 0)
        layer = sum(rows * columns for rows, columns in self.matrices.values()) + biases + norms
        embeddings = (1 if self.tied else 2) * self.vocab_size * self.d_model
        return self.n_layers * layer + embeddings + self.d_model + self.diffusion_parameters


class Recipe(NamedTuple):
    """How a hybrid model is trained, beyond its shape. The defaults are those of --recipe-version 1."""

    tuned: bool = False
    """Initial weights by role, NorMuon for the blocks and an untied head, and a lower rate for the norms."""
    embedding_lr_scale: float = 1.0
    head_lr_scale: float = 1.0
    noisy_share: float = 1.0
    min_mask_ratio: float = 0.0


def hybrid_workload(
    shape: ModelShape,
    ar_fraction: float,
    optimizer: OptimizerName,
    low_memory: bool,
    batch: int,
    lora: Lora | None = None,
    row_tokens: float | None = None,
    recipe: Recipe | None = None,
) -> Workload:
    recipe = recipe or Recipe()
    width = shape.d_model
    layers = shape.n_layers
    heads = shape.n_heads * shape.head_width
    matrices = [rows * columns for rows, columns in shape.matrices.values()]
    hidden = layers * sum(matrices)
    adapter = layers * lora.parameters(shape.matrices) if lora else 0
    if size := shape.block_size:
        # A token with a noisy copy is read twice, and both see half of the row. The copy scores what is masked.
        blocks = -(-shape.seq_len // size)
        fewest = max(math.ceil(recipe.min_mask_ratio * size), 1)
        noisy = math.ceil(recipe.noisy_share * blocks) / blocks
        copies = 1 + noisy
        scored_share = 1 + noisy * (size + fewest) / (2 * size)
        attended_share = (1 + noisy) / 2
    else:
        # A causal row scores every token and needs half of its attention. A masked row scores half, and needs all.
        copies = 1
        scored_share = (1 + ar_fraction) / 2
        attended_share = 1 - ar_fraction / 2
    attention = 2 * layers * shape.seq_len * heads * attended_share
    weights = copies * hidden + scored_share * shape.vocab_size * width

    normed = 2 * width + ((shape.n_heads + shape.kv_heads) * shape.head_width if shape.qk_norm else 0)
    unscaled = 0 if lora else 4 * normed  # each norm's output before its weight, which that weight's gradient needs

    def saved(item_bytes: int) -> float:
        norms = 4 * normed + unscaled
        products = item_bytes * (2 * width + 5 * heads + 4 * shape.d_ff)
        return copies * (layers * (norms + products) + 2 * 4 * width)

    muon_head = shape.vocab_size * width if recipe.tuned and not shape.tied and optimizer == "muon" else 0
    return Workload(
        parameters=shape.parameters + adapter,
        packed_parameters=hidden if lora and lora.load_in_4bit else 0,
        frozen_parameters=shape.parameters - shape.diffusion_parameters if lora else 0,
        hidden_parameters=hidden,
        largest_matrix=max(matrices),
        muon_head_parameters=muon_head,
        vocab_size=shape.vocab_size,
        width=width,
        layers=layers,
        low_memory=low_memory,
        # A frozen weight gets no gradient, which saves one product of three.
        flops_per_token=(4 if lora else 6) * weights + 6 * (attention + copies * adapter),
        saved_bytes_per_token={2: saved(2), 4: saved(4)},
        optimizer=optimizer,
        batch=batch,
        seq_len=shape.seq_len,
        row_tokens=row_tokens,
        unfused_bytes_per_token=copies * layers * unscaled,
    )
