"""How likely a model finds the answers of pairs, and the metrics that follow from that.

Shapes: P pairs, each with its chosen and then its rejected answer.
"""

import gc
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from staticfire.config.console import warn
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import TokenRows
from staticfire.engine.feed import map_tensors
from staticfire.engine.placement import Placement
from staticfire.engine.task import Share
from staticfire.features.preferences.batches import PairBatch, PairSplit, pair_batches
from staticfire.models.base import Base
from staticfire.models.causal.loading import load_model
from staticfire.models.causal.scorer import Scorer
from staticfire.models.causal.token_loss import token_nats
from staticfire.models.causal.workload import used_in_4bit
from staticfire.models.metrics import Nats
from staticfire.models.saved import SavedModel

_TOKENS_A_PASS = 4096


def answer_nats(scorer: Scorer, batch: PairBatch) -> Tensor:
    """Minus the log-probability of each answer, as (P, 2), with its gradient."""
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
    """Each metric is the mean of these. In an accuracy, a tie counts half."""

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
    """The model and its reference are loaded one after the other."""
    split, beta = PairSplit(corpus, "val", found.seq_len), found.about.get("beta", 0.0)
    split.sizes.require_scored(found.seq_len, "held-out")
    if warning := split.sizes.warning(found.seq_len, adjustable=False):
        warn(warning)
    rows = split.rows(split.sample(most_tokens))

    def nats_of(base: Base) -> Nats:
        gc.collect()
        scorer = Scorer(load_model(base.folder, workspace, placement, used_in_4bit(found)).eval(), found.seq_len)
        return pair_nats(scorer, rows, Share(micro_batch or 1, tokens=None if micro_batch else _TOKENS_A_PASS))

    nats_P2, reference_P2 = nats_of(found.base), nats_of(reference) if reference else None
    errors = {
        f"{name}_se": float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None
        for name, values in per_pair(nats_P2, reference_P2, beta).items()
    }
    metrics = preference_metrics(nats_P2, reference_P2, beta, rows) | errors
    return {"metrics": metrics, "rows": len(nats_P2), "tokens": int(rows.scored_BT.sum())}
