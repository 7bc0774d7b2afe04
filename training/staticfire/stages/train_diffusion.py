"""Train a hybrid autoregressive and masked-diffusion model, from scratch or from a base."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from staticfire.cloud.workflows import training_stage
from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Positive, Share, flag
from staticfire.config.results import LANGUAGE_METRICS, LANGUAGE_SAMPLES, Metric, language_lines
from staticfire.config.storage import Json
from staticfire.data.chat.examples import Conversations
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import LONGEST_WINDOW, SeqLen
from staticfire.data.prepare import Needs
from staticfire.engine.recipe_rules import batch_for, fine_tuning_lr, tuned_batch_for, tuned_lr_for
from staticfire.engine.workload import Workload
from staticfire.models.base import HYBRID, says_tied
from staticfire.models.hybrid.llama_family import in_our_names, shape_of
from staticfire.models.hybrid.shape import LADDER, SIZES, ModelShape, Recipe, Size, SizeName, hybrid_workload
from staticfire.models.lora import LoraFlags
from staticfire.train.builders import TextData, TextTaskBuilder
from staticfire.train.config import TrainingConfig

if TYPE_CHECKING:
    from staticfire.models.hybrid.task import HybridTask


_SHAPE_FLAGS = ("size", "d_model", "n_layers", "n_heads", "d_ff", "rope_scale", "rope_theta", "qk_norm")
_BLOCK_SIZE = 4
# docs/performance.md has the evidence for these.
_TUNED = {"qk_norm": True, "tie_head": False, "decay": "trapezoid", "warmup": 0.02, "weight_decay": 0.05}
_UNTIED_RATES = {"embedding_lr_scale": 8.0, "head_lr_scale": 2.0}
_CHEAP_BLOCKS = {"ar_fraction": 0.8, "noisy_share": 0.375, "min_mask_ratio": 0.5}


class Config(LoraFlags, TrainingConfig):
    """Model and objective (part of the recipe)."""

    stage: ClassVar[str] = "train_diffusion"

    size: Literal[SizeName, "auto"] = "tiny"
    """Sets the dimensions, vocabulary, row length and default batch. auto suits them to the budget and the data."""
    d_model: Count | None = None
    """Overrides the width."""
    n_layers: Annotated[Count, Field(le=1024)] | None = None
    """Overrides the number of layers."""
    n_heads: Count | None = None
    """Overrides the number of attention heads."""
    d_ff: Count | None = None
    """Overrides the feed-forward width."""
    seq_len: SeqLen | None = None
    """Overrides the tokens in a row, up to 8192. With --response-only, a row holds the longest example."""
    rope_scale: Annotated[float, Field(ge=1)] = 1.0
    """Divides the positions that RoPE sees."""
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    """The base of RoPE's wavelengths. Without it: 10,000 for rows of 4,096 tokens, and in proportion down to 128."""
    ar_fraction: Share = 0.5
    """The causal loss's weight, or with --full-sequence the share of causal rows. Default: 0.8 with blocks from
    scratch, and otherwise 0.5."""
    block_size: Annotated[Count, Field(ge=2, le=256)] | None = None
    """Train block diffusion, with blocks of this many tokens. Default: 4, or that of a hybrid base."""
    full_sequence: bool = False
    """Train diffusion over the whole row, and not over blocks. It costs the causal mode more, and cannot draft."""
    noisy_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a row's blocks that get a noisy copy in training. Default: 0.375 for a hybrid from scratch, or 1."""
    min_mask_ratio: Share = 0.0
    """Training masks at least this share of each block. Default: 0.5 for a hybrid from scratch, or 0."""
    response_only: bool = False
    """Read rows as prompts and responses, one in each row, and train both objectives on the responses alone."""
    mode_embedding: bool = False
    """Tell the model each row's mode and mask ratio."""
    tie_head: bool = True
    """Use the embedding as the head: from scratch, or if the base's config says so although its files hold a head."""
    qk_norm: bool = False
    """Normalise each head's queries and keys, as Qwen3 does. A run from scratch does, unless --no-qk-norm."""
    embedding_lr_scale: Positive = 1.0
    """The embedding's learning rate, as a multiple of --lr. Default: 8 from scratch with an untied head, or 1."""
    head_lr_scale: Positive = 1.0
    """An untied head's learning rate, as a multiple of --lr. Default: 2 from scratch, or 1."""
    recipe_version: Annotated[int, Field(ge=1, le=2)] = 2
    """1 is the first release's recipe: a tied head, no QK-norm, plain Muon, and blocks only with --block-size."""

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        width = self.d_model or _size_of(self).d_model
        heads = self.n_heads or _size_of(self).n_heads
        if width % (2 * heads):
            raise ValueError(
                f"--d-model {width} does not split into {heads} heads of even width, which "
                f"RoPE needs. Make it a multiple of {2 * heads}, or change --n-heads."
            )
        return self

    @model_validator(mode="after")
    def _shape_of_the_base(self) -> Self:
        if self.base and (given := [flag(name) for name in _SHAPE_FLAGS if name in self.given()]):
            raise ValueError(f"--base brings its own shape. Drop {' and '.join(given)}.")
        return self

    @model_validator(mode="after")
    def _whole_shape_or_none(self) -> Self:
        given = [name for name in ("d_model", "n_layers", "n_heads", "d_ff") if getattr(self, name)]
        if self.size == "auto" and 0 < len(given) < 4:
            raise ValueError(f"--size auto chooses the dimensions. Drop {flag(given[0])}, or name a size.")
        return self

    @model_validator(mode="after")
    def _blocks_or_rows(self) -> Self:
        if self.full_sequence and self.block_size:
            raise ValueError("--full-sequence trains diffusion without blocks. Drop it, or drop --block-size.")
        return self


def _size_of(config: Config) -> Size:
    return SIZES["tiny" if config.size == "auto" else config.size]


class Data(TextData):
    config: Config

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(self.vocabulary(tokenizing), Conversations() if self.config.response_only else None)


class HybridBuilder(TextTaskBuilder):
    config: Config
    bf16_on_cpu = True
    runs_on_xla = True
    merges_adapter = True

    def _decided(self, name: str) -> Any:
        """Returns a flag's value as given, or else its default for a new run."""
        return (
            getattr(self.config, name)
            if name in self.config.given()
            else self.defaults().get(name, getattr(self.config, name))
        )

    def shapes(self) -> list[Json]:
        fixed = {"batch", *(["vocab_size"] if self.brings_tokenizer() else [])}
        ladder = [size._asdict() for size in LADDER if self.config.size == "auto" and not self.config.d_model]
        return [{name: value for name, value in size.items() if name not in fixed} for size in ladder]

    def main_metric(self, declared: Sequence[Metric]) -> Metric | None:
        return super().main_metric(
            [each for each in declared if self.config.ar_fraction or not each.name.startswith("ar_")]
        )

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        causal = super().own_metrics(corpus)
        if self.config.ar_fraction:
            return causal
        return [dataclasses.replace(each, name=each.name.replace("ar_", "diffusion_", 1)) for each in causal]

    def trained_config(self) -> Json:
        return {"model_type": HYBRID, "shape": self.shape().as_json()}

    def require_consistent(self) -> None:
        lora = self.config.lora()
        shape = self.shape()
        if lora and not self.job.base:
            raise InputError("--lora-rank adapts a model that has learnt already. Give it as --base, or drop that.")
        if not lora and (self.config.lora_alpha or self.config.lora_dropout or self.config.lora_targets):
            raise InputError("The LoRA flags apply only with --lora-rank. Add it, or drop them.")
        if not shape.block_size and (self.config.noisy_share < 1 or self.config.min_mask_ratio):
            raise InputError("--noisy-share and --min-mask-ratio are for block diffusion. Drop them, or train blocks.")
        if self.config.head_lr_scale != 1 and shape.tied:
            raise InputError("The head is the embedding, so it has no rate of its own. Drop --head-lr-scale.")
        if lora and (self.config.embedding_lr_scale, self.config.head_lr_scale) != (1, 1):
            raise InputError("LoRA trains neither the embedding nor the head. Drop their --*-lr-scale.")
        if (self.config.block_size or 0) > shape.seq_len:
            raise InputError(f"--block-size {self.config.block_size} is more than a row of {shape.seq_len}. Lower it.")
        if shape.sliding_window and shape.seq_len > shape.sliding_window:
            raise InputError(
                f"The base attends within a sliding window of {shape.sliding_window:,} tokens, and the hybrid model "
                f"equals it only in rows that fit the window. Lower --seq-len from {shape.seq_len:,} to that."
            )
        if lora and (unknown := set(in_our_names(lora).targets) - set(shape.matrices)):
            raise InputError(f"--lora-targets: there is no {min(unknown)!r}. Choose from {', '.join(shape.matrices)}.")

    def defaults(self) -> Json:
        if not self.job.base:
            rates = {} if self.config.given().get("tie_head") else _UNTIED_RATES
            return _size_of(self.config)._asdict() | self._objective() | (_TUNED | rates if self._tuned else {})
        shape = shape_of(self.job.base)
        rows = {"seq_len": min(shape.seq_len, shape.longest_context, 512), "batch": 8}
        weights = {"tie_head": False, "load_in_4bit": bool(self.config.lora_rank) and self.job.base.in_4bit}
        return rows | weights | self._objective() | {"vocab_size": shape.vocab_size, "optimizer": "adamw"}

    def longest_row(self) -> int:
        return min(shape_of(self.job.base).longest_context, LONGEST_WINDOW) if self.job.base else LONGEST_WINDOW

    def _objective(self) -> Json:
        """Returns the defaults of the diffusion objective. A hybrid base keeps its own kind, block or full-sequence."""
        base = self.job.base.config if self.job.base and self.job.base.hybrid else {}
        of_base = base["shape"].get("block_size") if base and base.get("ar_fraction") != 1 else _BLOCK_SIZE
        if not self.config.block_size and (self.config.full_sequence or self.config.recipe_version == 1 or not of_base):
            return {"full_sequence": True}
        if self.config.ar_fraction == 1:
            return {}
        size = self.config.block_size or min(of_base, self.config.seq_len or of_base)
        return {"block_size": size} | (_CHEAP_BLOCKS if self._tuned and self.config.ar_fraction else {})

    @property
    def _tuned(self) -> bool:
        return self.config.recipe_version > 1 and not self.job.base

    def _recipe(self) -> Recipe:
        return Recipe(self._tuned, *map(self._decided, Recipe._fields[1:]))

    def default_batch(self, tokens: float, row_tokens: int) -> int:
        return (tuned_batch_for if self._tuned else batch_for)(tokens, row_tokens)

    def default_lr(self) -> float:
        workload = self.workload()
        if self._tuned:
            return tuned_lr_for(self.config.optimizer, workload.width, workload.tokens_per_step)
        return fine_tuning_lr(workload.width, bool(self.config.lora_rank)) if self.job.base else super().default_lr()

    def shape(self) -> ModelShape:
        if self.job.base:
            base = shape_of(self.job.base)
            return dataclasses.replace(
                base,
                seq_len=self.config.seq_len or self.defaults()["seq_len"],
                base_context=base.positions,
                tied=base.tied or (self.config.tie_head and says_tied(self.job.base)),
                mode_embedding=self.config.mode_embedding or base.mode_embedding,
                block_size=self._decided("block_size"),
            )
        sized = {name: getattr(self.config, name) or value for name, value in _size_of(self.config)._asdict().items()}
        del sized["batch"]
        theta = 10_000 * max(sized["seq_len"], 128) / 4096 if self._tuned else 10_000.0
        return ModelShape(
            **sized,
            rope_scale=self.config.rope_scale,
            rope_theta=self.config.rope_theta or theta,
            mode_embedding=self.config.mode_embedding,
            block_size=self._decided("block_size"),
            tied=not self._tuned or self._decided("tie_head"),
            qk_norm=self._decided("qk_norm"),
        )

    def workload(self) -> Workload:
        batch = self.config.batch or self.defaults()["batch"]
        lora = self.config.lora()
        return hybrid_workload(
            self.shape(),
            self._decided("ar_fraction"),
            self.config.optimizer,
            self.config.low_memory,
            batch,
            lora and in_our_names(lora),
            self.job.row_tokens,
            self._recipe(),
        )

    def build(self, corpus: Corpus) -> "HybridTask":
        from staticfire.models.hybrid.task import HybridTask

        if self.job.base and self.shape().tied and not shape_of(self.job.base).tied:
            warn(
                f"{self.job.base.source} has a head of its own, and this run uses the embedding in its place. To keep "
                "the head, start again with --fresh and without --tie-head."
            )
        shape = self.shape()
        batch = self.workload().batch
        ar_fraction = self._decided("ar_fraction")
        return HybridTask(
            shape,
            corpus,
            batch,
            ar_fraction,
            self.config.seed,
            self.job.base,
            self.config.lora(),
            self.job.row_tokens,
            self._recipe(),
        )

    def shrunk(self) -> Json:
        shape = self.shape()
        # Examples keep their length, because a shorter row might hold no answer.
        rows = {
            "seq_len": shape.seq_len
            if self.config.response_only
            else min(shape.seq_len, max(128, self.config.block_size or 0))
        }
        if self.job.base:
            return rows | {"batch": 1}
        head = min(shape.d_model // shape.n_heads, 128)
        heads = min(shape.n_heads, 2)
        limits = {"n_layers": 2, "d_ff": 352, "batch": 4}
        sized = {name: min(getattr(self.config, name), most) for name, most in limits.items()}
        return {"d_model": head * heads, "n_heads": heads} | sized | rows

    def load_model(self, folder: Path) -> object:
        from staticfire.models.hybrid.model import HybridModel

        return HybridModel.load(folder)


STAGE = training_stage(
    Config,
    __doc__,
    LANGUAGE_METRICS,
    data=Data,
    task=HybridBuilder,
    sample_titles=LANGUAGE_SAMPLES,
    describe=language_lines,
)
