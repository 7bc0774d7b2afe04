"""Implements direct preference optimisation (Rafailov et al. 2023): batches of pairs, metrics and the training task.

The reference scores a pair in the step that first trains on it, in the same layout as the model. A table in the
checkpoints keeps the result, so that neither a later pass nor a resume computes it again.

Shapes: B pairs in a batch, P in a micro-batch, F that a step is the first to have, N in all; R rows, two for each
pair with the chosen one first; S scored tokens; T positions.
"""

import copy
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors.torch import load, save_file
from torch import Tensor, nn

from staticfire.config.console import warn
from staticfire.config.storage import Json, write_json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus, SplitName
from staticfire.data.corpus.order import shuffled
from staticfire.data.corpus.rows import StoredExamples, TokenRows, evenly_spaced
from staticfire.engine.placement import Placement
from staticfire.engine.task import Share, map_tensors
from staticfire.models.base import ABOUT_FILE, Base, read_about
from staticfire.models.causal.fusing import fuse_norms
from staticfire.models.causal.loading import blocks_of, load_model
from staticfire.models.causal.packing import CausalBatch, causal_batches, in_few_shapes
from staticfire.models.causal.scorer import Scorer, token_nats
from staticfire.models.causal.task import CausalTask
from staticfire.models.causal.workload import used_in_4bit
from staticfire.models.lora import adapter_off
from staticfire.models.metrics import Nats
from staticfire.models.saved import SavedModel


class PairSplit:
    """Holds the pairs of one split that fit in rows of `seq_len` tokens."""

    def __init__(self, corpus: Corpus, split: SplitName, seq_len: int) -> None:
        self.sizes = corpus.example_sizes(split)
        self._seq_len = seq_len
        self._examples = StoredExamples(corpus, split)
        self._indices_P2 = self.sizes.kept(seq_len).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._indices_P2)

    def rows(self, pairs: Sequence[int]) -> TokenRows:
        indices_R = self._indices_P2[list(pairs)].ravel()
        longest = min(int(self.sizes.lengths[indices_R].max()), self._seq_len)
        # Packing looks for shared tokens only if some row has padding.
        return self._examples.rows(indices_R.tolist(), self._seq_len, longest + 1)

    def sample(self, most_tokens: int) -> list[int]:
        """Returns the indices of all pairs, or of evenly spaced ones that have about `most_tokens` in all."""
        return evenly_spaced(len(self), max(int(most_tokens / self.sizes.kept_lengths(self._seq_len).mean()), 1))


@dataclass(frozen=True, kw_only=True)
class PairBatch(CausalBatch):
    places_P: Tensor
    """Each pair's index in the whole batch."""
    slots_S: Tensor
    """Each scored token's index in a table that has `longest` entries for each row. Padding points past its end."""
    longest: int
    counts: bool
    """False for a dummy batch, which a process runs only to take part in the step."""

    def summed(self, nats_S: Tensor) -> Tensor:
        """Sums the losses by pair and side, through a table, because adding by index is not deterministic on a GPU."""
        table = nats_S.new_zeros(2 * len(self.places_P) * self.longest + 1).index_copy(0, self.slots_S, nats_S)
        return table[:-1].view(-1, 2, self.longest).sum(2)


def pair_batches(rows: TokenRows, share: Share, packed: bool, seq_len: int | None = None) -> Iterator[PairBatch]:
    """Yields micro-batches of pairs, which `share` counts as rows. If `packed`, a pair's common prefix is read once."""
    lengths_P2 = rows.lengths_B.reshape(-1, 2)
    lengths_P = lengths_P2.sum(1) if packed else 2 * lengths_P2.max(1)
    order = np.arange(len(lengths_P)) if packed else np.argsort(lengths_P, kind="stable")
    for part in share.filled(order, lengths_P, packed):
        counts = bool((part >= 0).any())
        places_P: NDArray[np.intp] = part[part >= 0] if counts else lengths_P.argmin(keepdims=True)
        own = rows[np.arange(len(rows)).reshape(-1, 2)[places_P].ravel()]
        (batch,) = causal_batches(own, Share(len(own)), packed)
        longest = int(lengths_P2[places_P].max())
        if share.few_shapes:
            longest = seq_len or longest
            batch = in_few_shapes(batch, longest, share.tokens)
        positions_S = batch.positions_BT.expand_as(batch.ids_BT).flatten()[batch.scored_S]
        slots_S = batch.rows_S * longest + positions_S
        if batch.real_S is not None:
            slots_S[batch.real_S == 0] = len(own) * longest
        yield PairBatch(
            **vars(batch), places_P=torch.from_numpy(places_P), slots_S=slots_S, longest=longest, counts=counts
        )


_TOKENS_A_PASS = 4096


def answer_nats(scorer: Scorer, batch: PairBatch) -> Tensor:
    """Returns the negative log-probability of each answer, as (P, 2), with its gradient."""
    return batch.summed(token_nats(scorer, batch))


@torch.no_grad()
def pair_nats(scorer: Scorer, rows: TokenRows, share: Share, check: Callable[[], None] = lambda: None) -> Nats:
    nats_P2 = np.zeros((len(rows) // 2, 2))
    for batch in pair_batches(rows, share, scorer.packed):
        check()
        on_device = map_tensors(batch, lambda tensor: tensor.to(scorer.model.device))
        nats_P2[batch.places_P.numpy()] = answer_nats(scorer, on_device).cpu().numpy()
    return nats_P2


def per_pair(nats_P2: Nats, reference_P2: Nats | None, beta: float) -> dict[str, Nats]:
    """Returns each metric's value for each pair, to be averaged. In an accuracy, a tie counts half."""

    def wins(lead_P: Nats) -> Nats:
        return (np.sign(lead_P) + 1) / 2

    found = {"likelihood_accuracy": wins(nats_P2[:, 1] - nats_P2[:, 0])}
    if reference_P2 is None:
        return found
    chosen_P, rejected_P = (reference_P2 - nats_P2).T
    margins_P = beta * (chosen_P - rejected_P)
    return found | {
        "preference_accuracy": wins(margins_P),
        "reward_margin": margins_P,
        "chosen_drift": chosen_P,
        "rejected_drift": rejected_P,
        "dpo_val_loss": np.logaddexp(0, -margins_P),
        "base_likelihood_accuracy": wins(reference_P2[:, 1] - reference_P2[:, 0]),
    }


def preference_metrics(nats_P2: Nats, reference_P2: Nats | None, beta: float, rows: TokenRows) -> dict[str, float]:
    means = {name: float(values.mean()) for name, values in per_pair(nats_P2, reference_P2, beta).items()}
    return means | {"ar_val_loss": float(nats_P2[:, 0].sum() / rows.scored_BT[::2].sum())}


def preference_figures(
    found: SavedModel,
    reference: Base | None,
    corpus: Corpus,
    most_tokens: int,
    micro_batch: int | None,
    placement: Placement,
    workspace: Workspace,
) -> Json:
    """Computes the preference metrics on held-out pairs. The model and its reference are loaded one after the other."""
    split = PairSplit(corpus, "val", found.seq_len)
    beta = found.about.get("beta", 0.0)
    split.sizes.require_scored(found.seq_len, "held-out")
    if warning := split.sizes.warning(found.seq_len, adjustable=False):
        warn(warning)
    rows = split.rows(split.sample(most_tokens))

    def nats_of(base: Base) -> Nats:
        gc.collect()
        scorer = Scorer(load_model(base.folder, workspace, placement, used_in_4bit(found)).eval(), found.seq_len)
        return pair_nats(scorer, rows, Share(micro_batch or 1, tokens=None if micro_batch else _TOKENS_A_PASS))

    nats_P2 = nats_of(found.base)
    reference_P2 = nats_of(reference) if reference else None
    errors = {
        f"{name}_se": float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None
        for name, values in per_pair(nats_P2, reference_P2, beta).items()
    }
    metrics = preference_metrics(nats_P2, reference_P2, beta, rows) | errors
    return {"metrics": metrics, "rows": len(nats_P2), "tokens": int(rows.scored_BT.sum())}


REFERENCE_TABLE = "reference_nats"


@dataclass(frozen=True, kw_only=True)
class TrainingPairs(PairBatch):
    pairs_P: Tensor
    """The pairs' indices in the training data."""
    new_F: Tensor
    """The indices of the pairs that no earlier step has had. They come first in the whole batch."""


class PreferenceTask(CausalTask):
    loss_names = ("dpo_loss", "train_accuracy")

    def __init__(self, *arguments: Any, beta: float) -> None:
        super().__init__(*arguments)
        self.beta = beta
        where = Placement.current()
        self._group = where.group
        self.pairs, self._held_out = (PairSplit(self.corpus, split, self._seq_len) for split in ("train", "val"))
        self._held_out_reference_N2 = np.full((len(self._held_out), 2), np.nan)
        # As a buffer, it goes wherever the engine puts the model.
        table_N2 = torch.zeros(len(self.pairs), 2, device=self.model.device)
        self.model.register_buffer(REFERENCE_TABLE, table_N2, persistent=False)
        _without_dropout(self.model)
        self._frozen: Any = None
        shapes_only = not self._base.pretrained or (where.hollow and where.group.world_size == 1)
        if not (self._adapter or shapes_only):
            self._frozen = load_model(self._base.folder, None, replace(where, device=_holding(where))).eval()
            fuse_norms(blocks_of(self._frozen.requires_grad_(False)))

    def buffers(self) -> dict[str, Tensor]:
        return {REFERENCE_TABLE: self.model.get_buffer(REFERENCE_TABLE)}

    def micro_batches(self, step: int, share: Share) -> Iterator[TrainingPairs]:
        first = step * self._batch
        count = len(self.pairs)
        pairs = [shuffled(first + row, count, self._seed) for row in range(self._batch)]
        pairs_B = torch.from_numpy(np.array(pairs))
        for batch in pair_batches(self.pairs.rows(pairs), share, self.scorer.packed, self._seq_len):
            yield TrainingPairs(**vars(batch), pairs_P=pairs_B[batch.places_P], new_F=pairs_B[: max(count - first, 0)])

    def loss(self, micro_batch: Any) -> tuple[Tensor, Tensor]:
        batch: TrainingPairs = micro_batch
        reference_P2 = self._reference_nats(batch)
        nats_S = token_nats(self.scorer, batch)
        nats_P2 = batch.summed(nats_S)
        drifts_P2 = reference_P2 - nats_P2
        margins_P = self.beta * (drifts_P2[:, 0] - drifts_P2[:, 1])
        total = -F.logsigmoid(margins_P).sum() * batch.counts
        sums = torch.stack([total, (margins_P.sign() + 1).sum() / 2 * batch.counts]).detach()
        return total / self._batch, torch.stack([sums, torch.full_like(sums, len(margins_P) * batch.counts)], 1)

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        pairs = self._held_out.sample(most_tokens)
        reference_N2 = self._held_out_reference_N2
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
        found_F2 = self._group.sum(found_B2)[: len(batch.new_F)]
        table_N2.index_copy_(0, batch.new_F, found_F2.where(found_F2 != 0, table_N2[batch.new_F]))
        return nats_P2

    @contextmanager
    def _reference(self) -> Iterator[Scorer]:
        scorer = self.scorer
        training = self.model.training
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
    """Returns the reference's device. It is never sharded, so a process with a meta model loads it on the CPU."""
    return torch.device("cpu") if where.hollow else where.device


def _without_dropout(model: nn.Module) -> None:
    """Turns off dropout, whose noise would count as a difference from the reference.

    An adapter's own dropout stays, because it adds no noise at the start.
    """
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            vars(module)["attention_dropout"] = 0.0
