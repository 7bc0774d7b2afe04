"""The classifiers over the slugs: linear ones, and kernel ridge regression on an encoder's embeddings.

The regression has a closed form, so adding a note takes no training, and leaving one row out takes no second fit.
Beyond a few thousand rows it keeps only some as landmarks (Nyström's method), and the slugs' centroids make up for
the others.

Shapes: Q queries, F features, C slugs, R training rows, L landmarks, D width.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from staticfire.data.corpus.rows import evenly_spaced

Scores = NDArray[np.float64]
"""A score for each query and slug. Higher is better."""
Vectors = NDArray[np.float32]
"""A row for each text."""
Arrays = dict[str, NDArray[Any]]

PROBE_FILE = "probe.safetensors"
CENTROID_SCALE = 20.0
"""Turns a cosine into a logit."""
_INVERSE_PENALTY = 100.0
# L-BFGS keeps some thirty copies of the weights, and a few of the training rows' logits.
_MOST_WEIGHTS = 3_000_000
_MOST_LOGITS = 20_000_000
_MOST_ROWS_FOR_LBFGS = 12_000
"""L-BFGS takes more passes over more rows. Beyond this many, a fixed number of passes keeps the time linear."""
_PASSES = 5


def log_softmax(logits_QC: NDArray[Any]) -> Scores:
    shifted_QC = logits_QC.astype(float) - logits_QC.max(1, keepdims=True)
    return shifted_QC - np.log(np.exp(shifted_QC).sum(1, keepdims=True))


def read_arrays(path: Path) -> Arrays:
    return load(path.read_bytes())


def write_arrays(path: Path, arrays: Arrays) -> None:
    path.write_bytes(save({name: np.ascontiguousarray(values) for name, values in arrays.items()}))


def members(targets_Q: NDArray[np.intp], slugs: int | None = None) -> Any:
    """Returns a sparse (C, Q) matrix, which is 1 where a row has the slug."""
    from scipy import sparse

    count = len(targets_Q)
    shape = slugs or targets_Q.max() + 1, count
    return sparse.csr_array((np.ones(count, np.float32), (targets_Q, np.arange(count))), shape)


def centroids(features_QF: Any, targets_Q: NDArray[np.intp]) -> Any:
    """Returns each slug's centroid, (C, F), scaled to length 1. They are sparse if the features are."""
    sums_CF = members(targets_Q) @ features_QF
    return sums_CF * (1 / np.sqrt((sums_CF * sums_CF).sum(1)).clip(1e-9))[:, None]


def fit_softmax(features_QF: Any, targets_Q: NDArray[np.intp], by_centroids: bool = False) -> dict[str, Any]:
    """Returns the `weights`, (F, C), and `biases` of a logistic regression. Every slug must be among the targets.

    Where fitting would take gigabytes, the weights are the slugs' centroids.
    """
    (rows, features) = features_QF.shape
    slugs = int(targets_Q.max()) + 1
    if by_centroids or features * slugs > _MOST_WEIGHTS or rows * slugs > _MOST_LOGITS:
        return {"weights": CENTROID_SCALE * centroids(features_QF, targets_Q).T, "biases": np.zeros(slugs)}

    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # few rows a slug are what a router is for
        if rows <= _MOST_ROWS_FOR_LBFGS or isinstance(features_QF, np.ndarray):  # embeddings have few features
            fitted = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000).fit(features_QF, targets_Q)
            weights = fitted.coef_
            biases = fitted.intercept_
        else:  # without a hidden layer it is the same model, fitted by Adam
            warnings.filterwarnings("ignore", "Stochastic Optimizer: Maximum iterations")
            fitted = MLPClassifier(
                (), alpha=1e-4, batch_size=512, learning_rate_init=0.1, max_iter=_PASSES, random_state=0
            )
            weights = fitted.fit(features_QF, targets_Q).coefs_[0].T
            biases = fitted.intercepts_[0]
    if len(biases) == 1:  # of two slugs, it keeps the second's alone
        weights = np.pad(weights, [(1, 0), (0, 0)])
        biases = np.pad(biases, (1, 0))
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
        """Reads the probe, or returns None for a router that was stored without one."""
        return cls(read_arrays(path)) if (path := folder / PROBE_FILE).is_file() else None

    def write(self, folder: Path) -> None:
        write_arrays(folder / PROBE_FILE, self.arrays)

    def log_probabilities(self, states_QD: Vectors) -> Scores:
        return log_probabilities(self._features(states_QD), self.arrays)

    def _features(self, states_QD: Vectors) -> Vectors:
        """Standardises the states and scales them to length 1, like TF-IDF, so one penalty suits both and any width."""
        standard_QD = (states_QD - self.arrays["mean"]) / self.arrays["deviation"]
        return standard_QD / np.linalg.norm(standard_QD, axis=1, keepdims=True).clip(1e-6)


RIDGE_FILE = "ridge.safetensors"
_MOST_LANDMARKS = 2048
_SHARPNESS = 3.0
_PENALTY = 0.1
_FLOOR = 0.03
"""The regression estimates probabilities, and may give less than zero. Estimates below about this fade smoothly."""
_ROWS_AT_ONCE = 4096
_NO_ROWS = np.array([], np.intp)


@dataclass(frozen=True)
class Ridge:
    arrays: Arrays

    @classmethod
    def fit(
        cls,
        embeddings_RD: Vectors,
        targets_R: NDArray[np.intp],
        left_out_Q: NDArray[np.intp] = _NO_ROWS,
        balanced: bool = False,
    ) -> tuple["Ridge", dict[str, Scores]]:
        """Fits the regression. Also returns, for each row of `left_out_Q`, the `scores` of a fit without that row.

        With `balanced`, every slug weighs the same however many rows it has.
        """
        from scipy import linalg

        counts_C = np.bincount(targets_R)
        weights_R = (counts_C.mean() / counts_C)[targets_R] if balanced else np.ones(len(targets_R))
        landmarks_LD = embeddings_RD[
            np.argsort(targets_R, kind="stable")[evenly_spaced(len(targets_R), _MOST_LANDMARKS)]
        ]
        gram_LL = _PENALTY * _kernel(landmarks_LD, landmarks_LD) + 1e-6 * np.eye(len(landmarks_LD))
        sums_CL = np.zeros((len(counts_C), len(landmarks_LD)))
        for start in range(0, len(targets_R), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            kernel_RL = _kernel(embeddings_RD[part], landmarks_LD) * (root_R := np.sqrt(weights_R[part, None]))
            gram_LL += kernel_RL.T @ kernel_RL
            sums_CL += members(targets_R[part], len(counts_C)) @ (kernel_RL * root_R)
        factor = linalg.cho_factor(gram_LL)
        arrays = {"landmarks": landmarks_LD, "weights": linalg.cho_solve(factor, sums_CL.T)}

        own_QD = embeddings_RD[left_out_Q]
        own = (np.arange(len(left_out_Q)), targets_R[left_out_Q])
        kernel_QL = _kernel(own_QD, landmarks_LD)
        leverage_Q = weights_R[left_out_Q] * (kernel_QL * linalg.cho_solve(factor, kernel_QL.T).T).sum(1)
        estimates_QC = kernel_QL @ arrays["weights"]
        estimates_QC[own] -= leverage_Q
        left_out = {"encoder": _as_logarithms(estimates_QC / (1 - leverage_Q[:, None]))}

        if len(landmarks_LD) < len(targets_R):
            arrays["centroids"] = centroids(embeddings_RD, targets_R)
            left_out["centroid"] = (own_QD @ arrays["centroids"].T).astype(float)
            others_QD = (members(targets_R) @ embeddings_RD)[own[1]] - own_QD
            left_out["centroid"][own] = (own_QD * others_QD).sum(1) / np.linalg.norm(others_QD, axis=1).clip(1e-9)
        return cls(in_fp32(arrays)), left_out

    @classmethod
    def read(cls, folder: Path) -> "Ridge":
        return cls(read_arrays(folder / RIDGE_FILE))

    def write(self, folder: Path) -> None:
        write_arrays(folder / RIDGE_FILE, self.arrays)

    def scores(self, embeddings_QD: Vectors) -> dict[str, Scores]:
        """Returns the `encoder` scores, and the `centroid` scores too if only some rows are landmarks."""
        kernel_QL = np.exp(_SHARPNESS * (embeddings_QD @ self.arrays["landmarks"].T - 1))
        found = {"encoder": _as_logarithms((kernel_QL @ self.arrays["weights"]).astype(float))}
        if "centroids" in self.arrays:
            found["centroid"] = (embeddings_QD @ self.arrays["centroids"].T).astype(float)
        return found


def _kernel(embeddings_QD: Vectors, landmarks_LD: Vectors) -> NDArray[np.float64]:
    """Returns the Gaussian kernel between embeddings and landmarks, which all have length 1."""
    return np.exp(_SHARPNESS * (embeddings_QD.astype(float) @ landmarks_LD.T.astype(float) - 1))


def _as_logarithms(estimates_QC: NDArray[np.float64]) -> Scores:
    return np.log(_FLOOR * np.logaddexp(0, estimates_QC / _FLOOR) + 1e-4)
