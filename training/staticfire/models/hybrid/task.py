"""The hybrid model on a corpus as a task for the loop, from scratch or from a base's weights, with LoRA over those."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load, save_file
from torch import Tensor

from staticfire.config.errors import InputError
from staticfire.config.results import trained_modes
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import rows_of
from staticfire.engine.placement import Placement
from staticfire.engine.task import Share, Tuning
from staticfire.models.base import Base, quantisation, stored_weights, text_weights
from staticfire.models.four_bit import pack
from staticfire.models.hybrid.block_objective import BlockRows
from staticfire.models.hybrid.dense import DenseHybridBatch
from staticfire.models.hybrid.llama_family import in_our_names, their_name
from staticfire.models.hybrid.model import HybridModel, hybrid_nats, noise_draws
from staticfire.models.hybrid.objective import Scoring, hybrid_loss, training_rows
from staticfire.models.hybrid.shape import ModelShape, Recipe
from staticfire.models.hybrid.transformer import HybridTransformer
from staticfire.models.lora import Lora, add_lora, merged
from staticfire.models.metrics import Nats, held_out_metrics
from staticfire_kernels.attention import suits_flex_attention


def base_weights(
    base: Base, shape: ModelShape, placement: Placement | None = None, for_packing: bool = False
) -> dict[str, Tensor]:
    """Returns a base's weights under our names. Diffusion-only weights start at the values that disturb least.

    Each tensor goes from its file to its `placement`, and without one to the CPU in fp32. `for_packing` leaves
    the blocks' matrices on the host, in the type of their file.
    """
    placement = placement or Placement()
    stored = _tensors(base)
    with torch.device("meta"):
        wanted = HybridTransformer(shape)
    dtypes = placement.dtypes(wanted)
    weights = {}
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
    """Returns a base's tensors under a text model's names, memory-mapped unless transformers must unpack them."""
    if quantisation(base.config):
        from staticfire.models.causal.loading import load_model

        return load_model(base.folder).state_dict()
    stored = stored_weights(base) if base.hybrid else text_weights(base)
    files = {path: safe_open(path, "pt") for path in {each.file for each in stored.values()}}
    return {name: files[each.file].get_tensor(each.key) for name, each in stored.items()}


def started_from(base: Base, shape: ModelShape, lora: Lora | None, seed: int) -> HybridTransformer:
    """Builds the model from a base, with LoRA if it is asked for, in the current placement."""
    if base.pretrained:
        with torch.device("meta"):
            model = HybridTransformer(shape)
        placement = Placement.current().freezing(bool(lora))
        in_4bit = bool(lora and lora.load_in_4bit)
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


_NORM_LR_SCALE = 0.3
_TUNED_BETA1 = 0.8
FLEX_ATTENTION = "FlexAttention"


class HybridTask:
    loss_names = ("ar_loss", "diffusion_loss")

    def __init__(
        self,
        shape: ModelShape,
        corpus: Corpus,
        batch: int,
        ar_fraction: float,
        seed: int,
        base: Base | None = None,
        lora: Lora | None = None,
        row_tokens: float | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        self._recipe = recipe = recipe or Recipe()
        self.model = (
            started_from(base, shape, lora, seed) if base else HybridTransformer.initialized(shape, seed, recipe.tuned)
        )
        self.tokens_per_step = round(batch * (row_tokens or shape.seq_len))
        self._batch = batch
        self._ar_fraction = ar_fraction
        self._seed = seed
        self._base = base
        self._lora = lora
        self._special = corpus.special_ids
        self._rows = rows_of(corpus, shape.seq_len, seed)
        chat = corpus.meta.get("chat")
        answers = bool(corpus.examples)
        self._hybrid = HybridModel(
            self.model, corpus.tokenizer(), self._special, chat, answers, ar_fraction, in_training=True
        )

    def hidden_matrices(self) -> set[str]:
        names = {f"blocks.{name}" for name, weight in self.model.blocks.named_parameters() if weight.ndim == 2}
        return names | {"head.weight"} if self._recipe.tuned and self.model.head else names

    def tuning(self) -> Tuning:
        rates = {"embedding.weight": self._recipe.embedding_lr_scale, "head.weight": self._recipe.head_lr_scale}
        if not self._recipe.tuned:
            return Tuning(rates)
        norms = {name: _NORM_LR_SCALE for name, _ in self.model.named_parameters() if name.endswith("norm.weight")}
        return Tuning(rates | norms, normuon=True, beta1=_TUNED_BETA1)

    def blocks(self) -> list[Any]:
        return list(self.model.blocks)

    def configure(self, *, compiled: bool, grad_ckpt: bool) -> None:
        for block in self.blocks():
            block.compiled = compiled
            block.grad_ckpt = grad_ckpt

    def can_capture(self) -> bool:
        return True

    def fast_paths(self) -> list[str]:
        flex = self.model.shape.block_size and suits_flex_attention(self.model.head_VD.device)
        return [FLEX_ATTENTION] if flex else []

    def use_fast_paths(self, names: Collection[str]) -> None:
        self.model.flex_attention = FLEX_ATTENTION in names

    def micro_batches(self, step: int, share: Share) -> Iterator[Scoring | DenseHybridBatch]:
        batches = self._scorings(step, share)
        return map(DenseHybridBatch.of, batches) if share.static else batches

    def _scorings(self, step: int, share: Share) -> Iterator[Scoring]:
        rows = self._rows.training(step, self._batch)
        if not (size := self.model.shape.block_size):
            noised = training_rows(rows.tokens_BT, self._seed, step, self._ar_fraction, rows)
            return noised.micro_batches(share, self._special)
        generator = np.random.Generator(np.random.PCG64([self._seed, step]))
        blocks = BlockRows.draw(rows, size, generator, self._ar_fraction, staggered=self._hybrid.answers)
        if self._recipe.noisy_share < 1:
            blocks = blocks.thinned(self._recipe.noisy_share, generator)
        if self._recipe.min_mask_ratio:
            blocks = blocks.heavily_masked(self._recipe.min_mask_ratio, generator)
        return blocks.micro_batches(share, self._special)

    def loss(self, micro_batch: Scoring | DenseHybridBatch) -> tuple[Tensor, Tensor]:
        if isinstance(micro_batch, DenseHybridBatch):
            return micro_batch.loss(micro_batch.logits(self.model, self._special.mask))
        return hybrid_loss(self.model, micro_batch, self._special.mask)

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        held_out = self._rows.held_out(most_tokens)
        draws = noise_draws(held_out, most_tokens) if self._ar_fraction < 1 else 0
        ar, diffusion = hybrid_nats(self.model, self._special, held_out, rows, draws, check=check)
        nats: dict[str, Nats] = {mode: ar if mode == "ar" else diffusion for mode in trained_modes(self._ar_fraction)}
        return held_out_metrics(nats, held_out, self._hybrid.tokenizer)

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        tokens = min(self.model.shape.seq_len, 96)
        prompt = self._rows.held_out(1).prompt(0) if self._hybrid.answers else None
        modes = trained_modes(self._ar_fraction)
        return {mode: self._hybrid.sample(mode, tokens, seed=self._seed, check=check, prompt=prompt) for mode in modes}

    def describe_model(self, folder: Path) -> None:
        if self._base and self._lora:  # the checkpoint has the adapter alone, and a model must be whole
            path = folder / "model.safetensors"
            save_file(merged(base_weights(self._base, self.model.shape), load(path.read_bytes()), self._lora), path)
        self._hybrid.describe(folder)
