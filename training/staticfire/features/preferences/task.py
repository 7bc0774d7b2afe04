"""Direct preference optimisation (Rafailov et al. 2023), as a task for the loop.

The reference scores a pair in the step that first trains on it, in the same layout as the model. A table in the
checkpoints keeps the result, so that neither a later pass nor a resume computes it again.

Shapes: B pairs in a batch, P in a micro-batch, F that a step is the first to have, N in all.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load, save_file
from torch import Tensor, nn

from staticfire.config.storage import write_json
from staticfire.data.corpus.order import shuffled
from staticfire.engine.placement import Placement
from staticfire.engine.task import Share
from staticfire.features.preferences.batches import PairBatch, PairSplit, pair_batches
from staticfire.features.preferences.evaluation import answer_nats, pair_nats, preference_metrics
from staticfire.models.base import ABOUT_FILE, read_about
from staticfire.models.causal.fusing import fuse_norms
from staticfire.models.causal.loading import blocks_of, load_model
from staticfire.models.causal.scorer import Scorer
from staticfire.models.causal.task import CausalTask
from staticfire.models.lora import adapter_off

REFERENCE_TABLE = "reference_nats"


@dataclass(frozen=True, kw_only=True)
class TrainingPairs(PairBatch):
    pairs_P: Tensor
    """Their places in the training data."""
    new_F: Tensor
    """Likewise. They are the first of the whole batch."""


class PreferenceTask(CausalTask):
    loss_names = ("dpo_loss", "train_accuracy")

    def __init__(self, *arguments: Any, beta: float) -> None:
        super().__init__(*arguments)
        self.beta, where = beta, Placement.current()
        self._team = where.team
        self.pairs, self._held_out = (PairSplit(self.corpus, split, self._seq_len) for split in ("train", "val"))
        self._held_out_reference_N2 = np.full((len(self._held_out), 2), np.nan)
        # As a buffer, it goes wherever the engine puts the model.
        table_N2 = torch.zeros(len(self.pairs), 2, device=self.model.device)
        self.model.register_buffer(REFERENCE_TABLE, table_N2, persistent=False)
        _without_dropout(self.model)
        self._frozen: Any = None
        shapes_only = not self._base.pretrained or (where.hollow and where.team.size == 1)
        if not (self._adapter or shapes_only):
            self._frozen = load_model(self._base.folder, None, replace(where, device=_holding(where))).eval()
            fuse_norms(blocks_of(self._frozen.requires_grad_(False)))

    def buffers(self) -> dict[str, Tensor]:
        return {REFERENCE_TABLE: self.model.get_buffer(REFERENCE_TABLE)}

    def micro_batches(self, step: int, share: Share) -> Iterator[TrainingPairs]:
        first, count = step * self._batch, len(self.pairs)
        pairs = [shuffled(first + row, count, self._seed) for row in range(self._batch)]
        pairs_B = torch.from_numpy(np.array(pairs))
        for batch in pair_batches(self.pairs.rows(pairs), share, self.scorer.packed, self._seq_len):
            yield TrainingPairs(**vars(batch), pairs_P=pairs_B[batch.places_P], new_F=pairs_B[: max(count - first, 0)])

    def loss(self, micro_batch: Any) -> tuple[Tensor, Tensor]:
        batch: TrainingPairs = micro_batch
        reference_P2 = self._reference_nats(batch)
        drifts_P2 = reference_P2 - answer_nats(self.scorer, batch)
        margins_P = self.beta * (drifts_P2[:, 0] - drifts_P2[:, 1])
        total = -F.logsigmoid(margins_P).sum() * batch.counts
        sums = torch.stack([total, (margins_P.sign() + 1).sum() / 2 * batch.counts]).detach()
        return total / self._batch, torch.stack([sums, torch.full_like(sums, len(margins_P) * batch.counts)], 1)

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        pairs, reference_N2 = self._held_out.sample(most_tokens), self._held_out_reference_N2
        if new := [pair for pair in pairs if np.isnan(reference_N2[pair, 0])]:
            with self._reference() as scorer:
                reference_N2[new] = pair_nats(scorer, self._held_out.rows(new), Share(rows), check)
        held_out = self._held_out.rows(pairs)
        nats_P2 = pair_nats(self.scorer, held_out, Share(rows), check)
        return preference_metrics(nats_P2, reference_N2[pairs], self.beta, held_out)

    def describe_model(self, folder: Path) -> None:
        weights = load((path := folder / "model.safetensors").read_bytes())
        del weights[REFERENCE_TABLE]
        save_file(weights, path)
        super().describe_model(folder)
        write_json(folder / ABOUT_FILE, read_about(folder) | {"beta": self.beta})

    def _reference_nats(self, batch: TrainingPairs) -> Tensor:
        table_N2 = self.model.get_buffer(REFERENCE_TABLE)
        # Without gradients the engine only checks that the model's loss is finite.
        if not len(batch.new_F) or not torch.is_grad_enabled():
            return table_N2[batch.pairs_P]
        with self._reference() as scorer:
            nats_P2 = answer_nats(scorer, batch)
        # Every process has as many micro-batches, and each keeps the whole table.
        found_B2 = table_N2.new_zeros(self._batch, 2).index_copy(0, batch.places_P, nats_P2 * batch.counts)
        found_F2 = self._team.sum(found_B2)[: len(batch.new_F)]
        table_N2.index_copy_(0, batch.new_F, found_F2.where(found_F2 != 0, table_N2[batch.new_F]))
        return nats_P2

    @contextmanager
    def _reference(self) -> Iterator[Scorer]:
        scorer, training = self.scorer, self.model.training
        if self._frozen:
            scorer = copy.copy(scorer)
            scorer.model = (
                self._frozen if self._frozen.device == self.model.device else self._frozen.to(self.model.device)
            )
            scorer.model.config._attn_implementation = self.model.config._attn_implementation
        try:
            with torch.no_grad(), adapter_off(self.model.eval()):
                yield scorer
        finally:
            self.model.train(training)


def _holding(where: Placement) -> torch.device:
    """The reference is never sharded, so a process that builds only the model's shapes needs its values too."""
    return torch.device("cpu") if where.hollow else where.device


def _without_dropout(model: nn.Module) -> None:
    """Its noise would count as a difference from the reference. An adapter's own dropout adds none at the start."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            vars(module)["attention_dropout"] = 0.0
