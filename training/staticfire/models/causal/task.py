"""Defines the training loop's task for a transformers causal language model on a corpus."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.hub import parse_reference
from staticfire.config.storage import Json, write_json
from staticfire.costs.ledger import LEDGER_FILE
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import TokenRows, rows_of
from staticfire.data.vocabulary import Vocabulary, generation_ends
from staticfire.engine.placement import Placement
from staticfire.engine.task import Share
from staticfire.models.base import (
    ABOUT_FILE,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MERGED_ADAPTER,
    MODEL_VERSION,
    STACKED_MODEL_VERSION,
    Base,
    read_about,
)
from staticfire.models.causal.fusing import compile_blocks, fuse_norms
from staticfire.models.causal.loading import (
    blocks_of,
    copy_tokenizer,
    load_model,
    name_in_peft,
    new_model,
    workspace_of,
    write_tokenizer,
)
from staticfire.models.causal.model import CausalModel
from staticfire.models.causal.older_readers import write_for_older_readers
from staticfire.models.causal.packing import CausalBatch, RowwiseBatch
from staticfire.models.causal.scorer import Scorer
from staticfire.models.causal.stacking import can_stack, stack
from staticfire.models.causal.workload import Dimensions
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.dense import DenseBatch, dense_causal_batches
from staticfire.models.lora import Lora, add_lora
from staticfire.models.lora_tokens import untrained_tokens
from staticfire.models.metrics import held_out_metrics
from staticfire.models.of_runs import checkpoint_step


class CausalTask:
    loss_names: tuple[str, ...] = ("ar_loss",)
    begin_tokens = False
    """Whether each row of text, and each document in it, starts behind the begin token."""
    model_kind: str | None = None
    """What the model's staticfire.json calls its kind, if that is not the kind of its data."""
    _balance_weight = 0.0

    def __init__(
        self, base: Base, corpus: Corpus, seq_len: int, batch: int, tokens_per_step: int, lora: Lora | None, seed: int
    ) -> None:
        self.corpus = corpus
        self.vocabulary = vocabulary_in_training(corpus, base)
        self.tokens_per_step = tokens_per_step
        where = Placement.current().freezing(bool(lora))
        in_4bit = bool(lora and lora.load_in_4bit)
        self.model: Any = (
            load_model(base.folder, None, where, in_4bit) if base.pretrained else new_model(base, self.vocabulary, seed)
        )
        fuse_norms(self.blocks())
        self.scorer = Scorer(self.model, seq_len)
        self._lora = lora and self._with_untrained_tokens(lora, base)
        self._adapter = self._lora and add_lora(self.model, self.blocks(), self._lora, seed)
        self._base = base
        self._seq_len = seq_len
        self._batch = batch
        self._seed = seed
        self.rows = rows_of(corpus, seq_len, seed, begin=False)
        self.context = Dimensions.of(base).context

    def _with_untrained_tokens(self, lora: Lora, base: Base) -> Lora:
        if not (lora.finds_tokens and base.pretrained and (ids := untrained_tokens(base, self.vocabulary))):
            return lora
        if Placement.current().group.leads:
            names = ", ".join(str(self.vocabulary.tokenizer.id_to_token(id_)) for id_ in ids)
            say(f"The base never learnt {names}, and an adapter cannot teach a token. Training those rows too.")
        return dataclasses.replace(lora, tokens=ids)

    def balance_experts(self, weight: float) -> None:
        """Adds a mixture's load-balancing loss to `loss`."""
        self._balance_weight = weight
        self.loss_names = (*self.loss_names, "balance_loss")

    def hidden_matrices(self) -> set[str]:
        inside = {weight for block in self.blocks() for weight in block.parameters() if weight.ndim == 2}
        return {name for name, weight in self.model.named_parameters() if weight in inside}

    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.model)

    def configure(self, *, compiled: bool, grad_ckpt: bool) -> None:
        if grad_ckpt:
            # The second is its name in earlier releases of transformers 5.
            enable = (
                getattr(self.model, "activation_checkpointing_enable", None) or self.model.gradient_checkpointing_enable
            )
            try:
                enable({"use_reentrant": False})
            except ValueError as error:
                raise InputError(f"{error} Give --no-grad-ckpt, with a larger GPU or a shorter --seq-len.") from error
        compile_blocks(self.blocks(), compiled, with_attention=self.scorer.packed)

    def can_capture(self) -> bool:
        return self.scorer.can_capture()

    def micro_batches(self, step: int, share: Share) -> Iterator[CausalBatch | DenseBatch]:
        return self.batches_of(self._as_read(self.rows.training(step, self._batch)), share)

    def batches_of(self, rows: TokenRows, share: Share) -> Iterator[CausalBatch | DenseBatch]:
        if share.static:
            return dense_causal_batches(rows, share)
        return self.scorer.batches(rows, share, rowwise=bool(self._balance_weight))

    def _as_read(self, rows: TokenRows) -> TokenRows:
        return rows.with_begin_tokens(self.vocabulary.special) if self.begin_tokens else rows

    def loss(self, micro_batch: CausalBatch | DenseBatch) -> tuple[Tensor, Tensor]:
        if isinstance(micro_batch, DenseBatch):
            return micro_batch.loss(self.scorer.all_logits(micro_batch))
        if not isinstance(micro_batch, RowwiseBatch):
            total, losses_S = self.scorer.loss(micro_batch)
            count = micro_batch.sum_of(torch.ones_like(losses_S))
            return total / micro_batch.all_tokens, torch.stack([total.detach(), count])[None]
        total, losses_S, balance_B = self.scorer.loss_and_balance(micro_batch)
        loss = total / micro_batch.all_tokens + self._balance_weight * balance_B.sum() / micro_batch.all_rows
        rows = len(balance_B) * bool(len(losses_S))
        return loss, torch.cat([_sum_and_count(total, len(losses_S)), _sum_and_count(balance_B.sum(), rows)])

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        held_out = self._as_read(self.rows.held_out(most_tokens))
        return held_out_metrics({"ar": self.scorer.nats(held_out, rows, check)}, held_out, self.vocabulary.tokenizer)

    @functools.cached_property
    def writer(self) -> CausalModel:
        return CausalModel.sharing(self.scorer, self.vocabulary, self.context)

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        prompt = self.rows.held_out(1).prompt(0)
        flags = DecodingFlags(max_new_tokens=min(self._seq_len, 64), seed=self._seed)
        ids, _ = self.writer.continuation(prompt, flags, (), lambda _: check(), may_end=bool(self.corpus.examples))
        return {"ar": self.vocabulary.decode([*prompt, *ids])}

    def describe_model(self, folder: Path) -> None:
        base = self._base
        if self._adapter:
            self._write_adapter(folder)
        else:
            config = copy.deepcopy(self.model.config)
            config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
            config.save_pretrained(folder)
        if base.own_tokenizer:
            copy_tokenizer(base.folder, folder)
            if (chat := self.vocabulary.chat) and chat != base.vocabulary.chat:  # of --chat-template
                (folder / "chat_template.jinja").write_text(chat["template"], encoding="utf-8")
        else:
            write_tokenizer(self.vocabulary, folder)
        write_for_older_readers(folder)
        about: Json = {
            "format_version": MODEL_VERSION,
            "examples": self.model_kind or self.corpus.examples,
            "seq_len": self._seq_len,
        }
        about |= {"lora": dataclasses.asdict(self._lora)} if self._lora else {}
        about |= {"begin_tokens": True} if self.begin_tokens else {}
        write_json(folder / ABOUT_FILE, about := about | {"base": base.record()})
        if can_stack(earlier := base.folder / MERGED_ADAPTER, folder):
            stack(earlier, folder)
            original = read_about(earlier).get("adapts") or read_about(earlier)["base"]
            write_json(folder / ABOUT_FILE, about | {"format_version": STACKED_MODEL_VERSION, "adapts": original})

    def _write_adapter(self, folder: Path) -> None:
        """Saves the trained weights as a peft adapter, under the names that peft uses."""
        config = copy.deepcopy(self._adapter)
        trained = folder / "model.safetensors"
        assert config
        names = {name_in_peft(name): values for name, values in load_file(trained).items()}
        save_file(names, folder / ADAPTER_WEIGHTS, {"format": "pt"})
        trained.unlink()
        config.base_model_name_or_path, config.revision = _name_for_peft(self._base, folder)
        config.task_type = "CAUSAL_LM"
        config.inference_mode = True
        config.target_modules = sorted(config.target_modules)
        config.save_pretrained(folder)


def _name_for_peft(base: Base, model: Path) -> tuple[str, str | None]:
    """Returns the name and the revision under which peft finds the very weights that were adapted.

    That is the workspace's copy if the source is an adapter, or a run's model, which may be replaced.
    """
    source = Path(base.source)
    was_adapter = (base.folder / MERGED_ADAPTER).exists() or (source / ADAPTER_CONFIG).exists()
    if was_adapter or base.is_changed_copy or checkpoint_step(source) or (source.parent / LEDGER_FILE).exists():
        is_copy = base.folder.parent.name != "data"  # on a container's own disk
        return str(workspace_of(model).data / base.folder.name if is_copy else base.folder), None
    return parse_reference(base.source) if base.source.startswith("hf:") else (base.source, None)


def vocabulary_in_training(corpus: Corpus, base: Base) -> Vocabulary:
    """Returns the data's vocabulary, with all the tokens that end an answer of the base."""
    if not (base.own_tokenizer and corpus.meta.get("all_ends")):
        return corpus.vocabulary()
    return dataclasses.replace(corpus.vocabulary(), other_ends=generation_ends(base.folder))


def _sum_and_count(total: Tensor, count: int) -> Tensor:
    return torch.stack([total.detach(), total.new_full((), count)])[None]
