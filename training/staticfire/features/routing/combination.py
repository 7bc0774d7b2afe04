"""How the scores of a router's parts become probabilities, and which threshold gives a wanted precision.

Each method's logits are a weighted sum of scores. The weights are fitted by maximum likelihood to cross-validated
scores: those of the calibration rows, which no part has seen when it scores them. That also calibrates them.

Shapes: Q calibration rows, C slugs, S kinds of score.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from staticfire.config.errors import InputError
from staticfire.config.storage import read_json, write_json
from staticfire.features.routing.folder import ROUTER_VERSION, TFIDF_WEIGHT, WEIGHTS_WITH_PROBE
from staticfire.features.routing.linear import Scores, log_softmax

COMBINATION_FILE = "combination.json"
FEWEST_ROWS = 20
"""With fewer calibration rows, nothing is fitted."""
_SCORES_OF = {"encoder": ("encoder", "centroid"), **{name: (name,) for name in ("model", "probe", "tfidf", "bm25")}}
_DEAREST_FIRST = (("model", "probe"), ("tfidf",))
"""The parts that the default method leaves out beside an encoder unless they help, the most expensive first."""
_PRIORS = {"encoder": (2.7, 1.5), "centroid": (0.0, 20.0)}
_OTHER_PRIOR = (0.5, 1.0)
"""The prior mean and standard deviation of a weight. The prior keeps it finite where every row is routed right."""
_LEAST_GAIN = 0.02
"""The least that a part must lower the loss to be kept, in nats per query."""
_FEWEST_ANSWERED = 10

Weights = dict[str, float]


@dataclass(frozen=True)
class Combination:
    weights: dict[str, Weights]
    """For each method, the weight of each kind of score."""
    outcomes: dict[str, list[tuple[float, bool]]] = field(default_factory=dict)
    """For each method: the best slug's probability on each calibration row, highest first, and whether it was right."""

    @classmethod
    def fixed(cls, kinds: Collection[str], tfidf_weight: float | None = None) -> "Combination":
        """Returns fixed weights, for a router that has these kinds of score and no calibration rows."""
        alone: dict[str, Weights] = {name: {name: 1.0} for name in _SCORES_OF if name in kinds}
        if "encoder" in kinds:
            alone["encoder"] = {"encoder": _PRIORS["encoder"][0]}
            return cls({"combined": alone["encoder"] | ({"tfidf": tfidf_weight} if tfidf_weight else {})} | alone)
        weights = WEIGHTS_WITH_PROBE if "probe" in kinds else {"model": 1.0}
        weights = weights | {"tfidf": TFIDF_WEIGHT if tfidf_weight is None else tfidf_weight}
        # A mean ranks as the sum does, and does not count twice what several routers are sure of.
        return cls({"combined": {name: each / sum(weights.values()) for name, each in weights.items()}} | alone)

    @classmethod
    def fit(cls, scores: Mapping[str, Scores], targets_Q: NDArray[np.intp]) -> "Combination":
        if len(targets_Q) < FEWEST_ROWS:
            return cls.fixed({*scores, "tfidf", "bm25"})
        kept = [name for name in scores if name != "bm25"]
        best, losses_Q = _fitted(scores, kept, targets_Q)
        for part in _DEAREST_FIRST if "encoder" in scores else ():
            if (fewer := [name for name in kept if name not in part]) != kept:
                weights, without_Q = _fitted(scores, fewer, targets_Q)
                gains_Q = without_Q - losses_Q
                if gains_Q.mean() < max(_LEAST_GAIN, 2 * gains_Q.std(ddof=1) / math.sqrt(len(gains_Q))):
                    kept = fewer
                    best = weights
                    losses_Q = without_Q
        own = {method: [name for name in names if name in scores] for method, names in _SCORES_OF.items()}
        alone = {method: _fitted(scores, names, targets_Q)[0] for method, names in own.items() if names}
        found = cls({"combined": {name: weight for name, weight in best.items() if weight > 1e-3} or best} | alone)

        def outcomes(method: str) -> list[tuple[float, bool]]:
            logs_QC = log_softmax(found.logits(method, scores))
            pairs = zip(np.exp(logs_QC.max(1)).tolist(), (logs_QC.argmax(1) == targets_Q).tolist(), strict=True)
            return sorted(pairs, reverse=True)

        return dataclasses.replace(found, outcomes={method: outcomes(method) for method in found.weights})

    @classmethod
    def read(cls, folder: Path) -> "Combination | None":
        if not (path := folder / COMBINATION_FILE).is_file():
            return None
        stored = read_json(path, ROUTER_VERSION)
        return cls(stored["weights"], stored["outcomes"])

    def write(self, folder: Path) -> None:
        write_json(folder / COMBINATION_FILE, {"format_version": ROUTER_VERSION} | dataclasses.asdict(self))

    def with_tfidf_weight(self, weight: float | None) -> "Combination":
        """Returns the combination with this weight for TF-IDF. Its default method is then no longer calibrated."""
        if weight is None:
            return self
        if not self.outcomes:
            return self.fixed(self.weights, weight)
        others = {method: rows for method, rows in self.outcomes.items() if method != "combined"}
        if not any((weights := self.weights["combined"] | {"tfidf": weight}).values()):
            raise InputError("This router's default is TF-IDF alone, so its weight cannot be 0. Choose a --method.")
        return Combination(self.weights | {"combined": weights}, others)

    def logits(self, method: str, scores: Mapping[str, Scores]) -> Scores:
        # A router of notes loses its centroids when it shrinks to so few rows that it needs none.
        weighed = [weight * scores[name] for name, weight in self.weights[method].items() if name in scores]
        return np.sum(weighed, 0)

    def threshold_for(self, precision: float, method: str = "combined") -> float | None:
        """Returns the lowest threshold with this precision on the calibration rows, both counted and predicted."""
        chances_Q, right_Q = np.array(self.outcomes[method], float).T
        answered_Q = np.arange(1, len(right_Q) + 1)
        enough_Q = np.minimum(chances_Q.cumsum(), right_Q.cumsum()) >= precision * answered_Q
        if enough_Q[-1]:  # no row was hard enough to tell, so the scores are taken at their word
            return min(float(chances_Q[-1]), precision)
        return min(chances_Q[enough_Q & (answered_Q >= _FEWEST_ANSWERED)].tolist(), default=None)


def _fitted(
    scores: Mapping[str, Scores], names: list[str], targets_Q: NDArray[np.intp]
) -> tuple[Weights, NDArray[np.float64]]:
    """Fits the weights of these scores, and returns them with each row's loss under them."""
    from scipy import optimize

    scores_SQC = np.stack([scores[name] for name in names])
    true = (np.arange(len(targets_Q)), targets_Q)
    means_S, deviations_S = np.array([_PRIORS.get(name, _OTHER_PRIOR) for name in names]).T

    def loss_and_gradient(weights_S: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        errors_QC = np.exp(logs_QC := log_softmax(np.tensordot(weights_S, scores_SQC, 1)))
        errors_QC[true] -= 1
        off_S = (weights_S - means_S) / deviations_S
        return off_S @ off_S / 2 - logs_QC[true].sum(), np.tensordot(scores_SQC, errors_QC) + off_S / deviations_S

    # A little above zero, so that a method which is no better than chance still ranks the slugs.
    weights_S = optimize.minimize(loss_and_gradient, means_S, jac=True, bounds=[(1e-4, None)] * len(names)).x
    losses_Q = -log_softmax(np.tensordot(weights_S, scores_SQC, 1))[true]
    return dict(zip(names, weights_S.tolist(), strict=True)), losses_Q
