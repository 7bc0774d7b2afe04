"""How well each router ranks held-out queries, how well its scores are calibrated, and what it refuses."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from staticfire.config.console import progress, warn
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.evaluation.intervals import mean_interval, share_interval
from staticfire.features.routing.baseline import OFF_TOPIC, Baseline, own_baseline
from staticfire.features.routing.combination import Combination
from staticfire.features.routing.folder import WITHOUT_HELD_OUT, classifiers_of
from staticfire.features.routing.linear import log_softmax
from staticfire.features.routing.preparing import ALL_ROWS_FOLDER
from staticfire.features.routing.router import Router
from staticfire.features.routing.rows import held_out_routes
from staticfire.models.saved import SavedModel

if TYPE_CHECKING:
    from staticfire.engine.placement import Where

_CONFUSIONS = 10
_SAMPLES = 5
_BINS = 10
_QUERIES_AT_ONCE = 200
_PRECISIONS = (0.9, 0.95, 0.98)
_THRESHOLDS = (0.5, 0.7, 0.9)
"""The thresholds that are shown for a router that cannot choose one for any of `_PRECISIONS`."""


def held_out_sample(data: Path, most: int) -> tuple[list[str], list[str]]:
    """Returns evenly spaced held-out queries of the prepared data, and their slugs."""
    queries, slugs = held_out_routes(data)
    chosen = evenly_spaced(len(queries), most)
    return [queries[row] for row in chosen], [slugs[row] for row in chosen]


def sample_routes(router: Router, data: Path, check: Callable[[], None]) -> dict[str, str]:
    routes = router.route(held_out_sample(data, _SAMPLES)[0], check=check)
    return {"routes": "\n".join(f"{route.query} -> {route.slug}" for route in routes)}


def ranks(scores_QC: NDArray[np.float64], slugs: Sequence[str], truth: Sequence[str]) -> NDArray[np.float64]:
    """Returns each true slug's rank, from 1. Ties fall as in `route`, and an unknown slug's rank is infinite."""
    index = {slug: at for at, slug in enumerate(slugs)}

    def rank(scores_C: NDArray[np.float64], at: int) -> int:
        return 1 + int((scores_C[:at] >= scores_C[at]).sum() + (scores_C[at:] > scores_C[at]).sum())

    pairs = zip(scores_QC, truth, strict=True)
    return np.array([rank(scores_C, index[slug]) if slug in index else math.inf for scores_C, slug in pairs], float)


def routing_metrics(
    scores: Mapping[str, NDArray[np.float64]], slugs: Sequence[str], truth: Sequence[str]
) -> dict[str, float]:
    """Returns each method's metrics, prefixed with its name. Those of the combined router have no prefix."""
    return {
        f"{method}_{name}".removeprefix("combined_"): float(values.mean())
        for method, table in scores.items()
        for name, values in _per_query(ranks(table, slugs, truth)).items()
    }


def routing_figures(scores: Mapping[str, NDArray[np.float64]], slugs: Sequence[str], truth: Sequence[str]) -> Json:
    per_query = {method: _per_query(ranks(table, slugs, truth)) for method, table in scores.items()}
    methods = {}
    for method, figures in per_query.items():
        intervals = {
            f"{name}_interval": (_bounded_interval if name == "mrr" else share_interval)(v)
            for name, v in figures.items()
        }
        lead = per_query["combined"]["hit_at_1"] - figures["hit_at_1"]
        paired = {"combined_lead": float(lead.mean()), "combined_lead_interval": _bounded_interval(lead, lowest=-1)}
        methods[method] = {name: float(values.mean()) for name, values in figures.items()} | intervals | paired
    chosen = (slugs[at] for at in scores["combined"].argmax(1))
    wrong = Counter(pair for pair in zip(truth, chosen, strict=True) if pair[0] != pair[1])
    return {
        "rows": len(truth),
        "unknown_slugs": sorted(set(truth) - set(slugs)),
        "metrics": routing_metrics(scores, slugs, truth),
        "methods": methods,
        "confusions": [{"slug": s, "routed_to": to, "count": n} for (s, to), n in wrong.most_common(_CONFUSIONS)],
    }


def _per_query(ranks_Q: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    return {"hit_at_1": (ranks_Q <= 1).astype(float), "hit_at_5": (ranks_Q <= 5).astype(float), "mrr": 1 / ranks_Q}


def _bounded_interval(values: NDArray[np.float64], lowest: float = 0) -> list[float]:
    low, high = mean_interval(values) or (lowest, 1)
    return [max(low, lowest), min(high, 1)]


def refusal_figures(
    chances_Q: NDArray[np.float64],
    right_Q: NDArray[np.bool_],
    off_topic_Q: NDArray[np.float64],
    combination: Combination,
) -> Json:
    """Returns calibration and refusal figures, from the best slug's probability for each real and off-topic query."""
    bins_Q = np.minimum(chances_Q * _BINS, _BINS - 1).astype(int)
    above = np.searchsorted(ordered := np.sort(off_topic_Q), chances_Q) + np.searchsorted(ordered, chances_Q, "right")
    metrics = {
        "calibration_error": float(np.abs(np.bincount(bins_Q, chances_Q - right_Q)).sum() / len(chances_Q)),
        "off_topic_auroc": float(above.mean() / 2 / len(off_topic_Q)),
    }
    calibrated = "combined" in combination.outcomes
    chosen: list[tuple[float | None, float]] = [
        (wanted, found) for wanted in _PRECISIONS if calibrated and (found := combination.threshold_for(wanted))
    ]
    thresholds = []
    for wanted, threshold in chosen or [(None, each) for each in _THRESHOLDS]:
        answered_Q = chances_Q >= threshold
        thresholds.append(
            {
                "wanted_precision": wanted,
                "threshold": threshold,
                "answered": float(answered_Q.mean()),
                "precision": float(right_Q[answered_Q].mean()) if answered_Q.any() else None,
                "off_topic_refused": float((off_topic_Q < threshold).mean()),
            }
        )
    return {"metrics": metrics, "thresholds": thresholds, "calibrated": calibrated, "off_topic_rows": len(off_topic_Q)}


def router_figures(
    found: SavedModel,
    data: Corpus,
    device: "Where",
    workspace: Workspace,
    weight: float | None,
    off_topic: Sequence[str] = OFF_TOPIC,
    frozen: Baseline | None = None,
) -> Json:
    """Evaluates a router on the held-out queries. `frozen` is the baseline for a router that has no encoder."""
    folder = found.base.folder
    is_own_split = (data.folder / ALL_ROWS_FOLDER).is_dir() and (folder / WITHOUT_HELD_OUT).is_dir()
    classifiers = folder / WITHOUT_HELD_OUT if is_own_split else classifiers_of(folder)
    router = Router.load(folder, device, workspace, classifiers=classifiers)
    queries, truth = held_out_routes(data.folder)
    frozen = own_baseline(folder, classifiers, device) if router.encoder else frozen
    parts = []
    with progress("Routing", len(queries)) as show:
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            some = queries[start : start + _QUERIES_AT_ONCE]
            parts.append(router.scores(some, weight) | ({"frozen": frozen(some)} if frozen else {}))
            show(done := start + len(some), f"{done:,} of {len(queries):,} queries")
    scores = {method: np.concatenate([part.pop(method) for part in parts]) for method in list(parts[0])}
    figures = routing_figures(scores, router.slugs, truth)
    if unknown := figures["unknown_slugs"]:
        warn(f"{len(unknown):,} slug(s), such as {unknown[0]!r}, were not in training. Their queries count as misses.")

    chances_Q = np.exp(log_softmax(scores["combined"]).max(1))
    right_Q = ranks(scores["combined"], router.slugs, truth)
    off_topic_Q = np.array([each.routes[0]["score"] for each in router.route(off_topic, 1, tfidf_weight=weight)])
    combination = router.combination.with_tfidf_weight(weight)
    refusals = refusal_figures(chances_Q, right_Q == 1, off_topic_Q, combination)
    metrics = figures["metrics"] | refusals["metrics"]
    return figures | refusals | {"metrics": metrics, "weights": combination.weights["combined"]}
