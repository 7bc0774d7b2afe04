"""Train a hybrid autoregressive and masked-diffusion model, from scratch or from a base."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from training.console import warn
from training.data.chat.conversations import Conversations
from training.data.flags import SeqLen
from training.data.prepare import Needs
from training.engine.recipe_rules import fine_tuning_lr
from training.engine.workload import Workload
from training.errors import InputError
from training.flags import Count, Share, flag
from training.jobs.config import TrainingConfig
from training.jobs.workflows import training_stage
from training.models.base import HYBRID
from training.models.hybrid.llama_family import in_our_names, shape_of
from training.models.hybrid.shape import LADDER, SIZES, ModelShape, Size, SizeName, hybrid_workload
from training.models.lora import LoraFlags
from training.models.text_weights import says_tied
from training.results import LANGUAGE_METRICS, LANGUAGE_SAMPLES, Metric, language_lines
from training.storage import Json

if TYPE_CHECKING:
    from training.data.corpus.folder import Corpus
    from training.models.hybrid.task import HybridTask


_SHAPE_FLAGS = ("size", "d_model", "n_layers", "n_heads", "d_ff", "rope_scale")


class Config(LoraFlags, TrainingConfig):
    """Model and objective (part of the recipe)."""

    stage: ClassVar[str] = "train_diffusion"
    runs_on_xla: ClassVar[bool] = True
    merges_adapter: ClassVar[bool] = True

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
    """Overrides the tokens in a row, up to 8192."""
    rope_scale: Annotated[float, Field(ge=1)] = 1.0
    """Divides the positions that RoPE sees."""
    ar_fraction: Share = 0.5
    """The share of rows that train causally and not by diffusion. With blocks, the causal loss's weight."""
    block_size: Annotated[Count, Field(ge=2, le=256)] | None = None
    """Train block diffusion, with blocks of this many tokens. Without it: diffusion over the whole row."""
    response_only: bool = False
    """Read rows as prompts and responses, one in each row, and train both objectives on the responses alone."""
    mode_embedding: bool = False
    """Tell the model each row's mode and mask ratio."""
    tie_head: bool = True
    """Tie the head if the base's config says so, even if its files hold a different one. Default: keep that head."""

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        shape = self.shape()
        if shape.d_model % (2 * shape.n_heads):
            raise ValueError(
                f"--d-model {shape.d_model} does not split into {shape.n_heads} heads of even width, which "
                f"RoPE needs. Make it a multiple of {2 * shape.n_heads}, or change --n-heads."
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

    @property
    def _size(self) -> Size:
        return SIZES["tiny" if self.size == "auto" else self.size]

    def shapes(self) -> list[Json]:
        fixed = {"batch", *["vocab_size"] * self.brings_tokenizer()}
        ladder = [size._asdict() for size in LADDER if self.size == "auto" and not self.d_model]
        return [{name: value for name, value in size.items() if name not in fixed} for size in ladder]

    def main_metric(self, declared: Sequence[Metric]) -> Metric | None:
        return super().main_metric([each for each in declared if self.ar_fraction or not each.name.startswith("ar_")])

    def trained_config(self) -> Json:
        return {"model_type": HYBRID, "shape": self.shape().as_json()}

    def require_consistent(self) -> None:
        lora, shape = self.lora(), self.shape()
        if lora and not self.start:
            raise InputError("--lora-rank adapts a model that has learnt already. Give it as --base, or drop that.")
        if not lora and (self.lora_alpha or self.lora_dropout or self.lora_targets):
            raise InputError("The LoRA flags apply only with --lora-rank. Add it, or drop them.")
        if (self.block_size or 0) > shape.seq_len:
            raise InputError(f"--block-size {self.block_size} is more than a row of {shape.seq_len}. Lower it.")
        if shape.sliding_window and shape.seq_len > shape.sliding_window:
            raise InputError(
                f"The base attends within a sliding window of {shape.sliding_window:,} tokens, and the hybrid model "
                f"equals it only in rows that fit the window. Lower --seq-len from {shape.seq_len:,} to that."
            )
        if lora and (unknown := set(in_our_names(lora).targets) - set(shape.matrices)):
            raise InputError(f"--lora-targets: there is no {min(unknown)!r}. Choose from {', '.join(shape.matrices)}.")

    def defaults(self) -> Json:
        if not self.start:
            return self._size._asdict()
        shape = shape_of(self.start)
        rows = {"seq_len": min(shape.seq_len, shape.longest_context, 512), "batch": 8}
        weights = {"tie_head": False, "load_in_4bit": bool(self.lora_rank) and self.start.in_4bit}
        return rows | weights | {"vocab_size": shape.vocab_size, "optimizer": "adamw"}

    def default_lr(self, workload: Workload) -> float:
        return fine_tuning_lr(workload.width, bool(self.lora_rank)) if self.start else super().default_lr(workload)

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(super().needs(tokenizing).vocabulary, Conversations() if self.response_only else None)

    def shape(self) -> ModelShape:
        if self.start:
            base = shape_of(self.start)
            return dataclasses.replace(
                base,
                seq_len=self.seq_len or self.defaults()["seq_len"],
                base_context=base.positions,
                tied=base.tied or (self.tie_head and says_tied(self.start)),
                mode_embedding=self.mode_embedding or base.mode_embedding,
                block_size=self.block_size,
            )
        sized = {name: getattr(self, name) or value for name, value in self._size._asdict().items()}
        del sized["batch"]
        return ModelShape(
            **sized, rope_scale=self.rope_scale, mode_embedding=self.mode_embedding, block_size=self.block_size
        )

    def workload(self) -> Workload:
        batch, lora = self.batch or self.defaults()["batch"], self.lora()
        return hybrid_workload(
            self.shape(),
            self.ar_fraction,
            self.optimizer,
            self.low_memory,
            batch,
            lora and in_our_names(lora),
            self.row_tokens,
        )

    def build_task(self, corpus: "Corpus") -> "HybridTask":
        from training.models.hybrid.task import HybridTask

        if self.start and self.shape().tied and not shape_of(self.start).tied:
            warn(
                f"{self.start.source} has a head of its own, and this run uses the embedding in its place. To keep "
                "the head, start again with --fresh and without --tie-head."
            )
        batch = self.workload().batch
        return HybridTask(
            self.shape(), corpus, batch, self.ar_fraction, self.seed, self.start, self.lora(), self.row_tokens
        )

    def shrunk(self) -> Json:
        shape = self.shape()
        # Examples keep their length, because a shorter row might hold no answer.
        rows = {"seq_len": shape.seq_len if self.response_only else min(shape.seq_len, max(128, self.block_size or 0))}
        if self.start:
            return rows | {"batch": 1}
        head = min(shape.d_model // shape.n_heads, 128)
        heads = min(shape.n_heads, 2)
        limits = {"n_layers": 2, "d_ff": 352, "batch": 4}
        sized = {name: min(getattr(self, name), most) for name, most in limits.items()}
        return {"d_model": head * heads, "n_heads": heads} | sized | rows

    def load_model(self, folder: Path) -> object:
        from training.models.hybrid.model import HybridModel

        return HybridModel.load(folder)


STAGE = training_stage(Config, __doc__, LANGUAGE_METRICS, sample_titles=LANGUAGE_SAMPLES, describe=language_lines)
