"""Linear classifiers over the slugs. Only fitting one imports scikit-learn, which takes longer than a `route` may.

Shapes: Q queries, F features, C slugs.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

Scores = NDArray[np.float64]
"""For each query and slug. Higher is better."""
Vectors = NDArray[np.float32]
"""A row for each text."""
Arrays = dict[str, NDArray[Any]]

PROBE_FILE = "probe.safetensors"
CENTROID_SCALE = 20.0
"""Turns a cosine into a logit."""
_INVERSE_PENALTY = 100.0
# L-BFGS keeps some thirty copies of the weights, and a few of the training rows' logits.
_MOST_WEIGHTS, _MOST_LOGITS = 3_000_000, 20_000_000


def log_softmax(logits_QC: NDArray[Any]) -> Scores:
    shifted_QC = logits_QC.astype(float) - logits_QC.max(1, keepdims=True)
    return shifted_QC - np.log(np.exp(shifted_QC).sum(1, keepdims=True))


def read_arrays(path: Path) -> Arrays:
    return load(path.read_bytes())


def write_arrays(path: Path, arrays: Arrays) -> None:
    path.write_bytes(save({name: np.ascontiguousarray(values) for name, values in arrays.items()}))


def members(targets_Q: NDArray[np.intp], slugs: int | None = None) -> Any:
    """A sparse (C, Q), which is 1 where a row has the slug."""
    from scipy import sparse

    count = len(targets_Q)
    shape = slugs or targets_Q.max() + 1, count
    return sparse.csr_array((np.ones(count, np.float32), (targets_Q, np.arange(count))), shape)


def centroids(features_QF: Any, targets_Q: NDArray[np.intp]) -> Any:
    """(C, F), each of length 1. They are sparse if the features are."""
    sums_CF = members(targets_Q) @ features_QF
    return sums_CF * (1 / np.sqrt((sums_CF * sums_CF).sum(1)).clip(1e-9))[:, None]


def fit_softmax(features_QF: Any, targets_Q: NDArray[np.intp], by_centroids: bool = False) -> dict[str, Any]:
    """The `weights`, (F, C), and `biases` of a logistic regression. Every slug must be among the targets.

    Where that would take gigabytes, the weights are the slugs' centroids.
    """
    (rows, features), slugs = features_QF.shape, int(targets_Q.max()) + 1
    if by_centroids or features * slugs > _MOST_WEIGHTS or rows * slugs > _MOST_LOGITS:
        return {"weights": CENTROID_SCALE * centroids(features_QF, targets_Q).T, "biases": np.zeros(slugs)}

    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # few rows a slug are what a router is for
        fitted = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000).fit(features_QF, targets_Q)
    weights, biases = fitted.coef_, fitted.intercept_
    if len(biases) == 1:  # of two slugs, it keeps the second's alone
        weights, biases = np.pad(weights, [(1, 0), (0, 0)]), np.pad(biases, (1, 0))
    return {"weights": weights.T, "biases": biases}


def in_fp32(arrays: Arrays) -> Arrays:
    return {name: np.ascontiguousarray(values, np.float32) for name, values in arrays.items()}


def log_probabilities(features_QF: Vectors, fitted: Arrays) -> Scores:
    return log_softmax(features_QF @ fitted["weights"] + fitted["biases"])


@dataclass(frozen=True)
class Probe:
    """Logistic regression on a language model's state.

    With few examples, that state tells slugs apart better than the frozen output head can read it, one token at a time.
    """

    arrays: Arrays

    @classmethod
    def fit(cls, states_QD: Vectors, targets_Q: Sequence[int]) -> "Probe":
        scaling = {"mean": states_QD.mean(0), "deviation": states_QD.std(0) + 1e-6}
        return cls(in_fp32(scaling | fit_softmax(cls(scaling)._features(states_QD), np.array(targets_Q))))

    @classmethod
    def read(cls, folder: Path) -> "Probe | None":
        """None for a router that was stored without one."""
        return cls(read_arrays(path)) if (path := folder / PROBE_FILE).is_file() else None

    def write(self, folder: Path) -> None:
        write_arrays(folder / PROBE_FILE, self.arrays)

    def log_probabilities(self, states_QD: Vectors) -> Scores:
        return log_probabilities(self._features(states_QD), self.arrays)

    def _features(self, states_QD: Vectors) -> Vectors:
        """Of length 1, as TF-IDF's are, so that one penalty suits both and any width."""
        standard_QD = (states_QD - self.arrays["mean"]) / self.arrays["deviation"]
        return standard_QD / np.linalg.norm(standard_QD, axis=1, keepdims=True).clip(1e-6)
