"""The classifier on a sentence encoder's embeddings: kernel ridge regression onto the slugs.

It has a closed form, so adding a note takes no training, and leaving one row out takes no second fit. Beyond a few
thousand rows it keeps only some as landmarks (Nyström's method), and the slugs' centroids make up for the others.

Shapes: Q queries, R training rows, L landmarks, C slugs, D width.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from staticfire.data.corpus.rows import evenly_spaced
from staticfire.features.routing.linear import (
    Arrays,
    Scores,
    Vectors,
    centroids,
    in_fp32,
    members,
    read_arrays,
    write_arrays,
)

RIDGE_FILE = "ridge.safetensors"
_MOST_LANDMARKS = 2048
_SHARPNESS, _PENALTY = 3.0, 0.1
_FLOOR = 0.03
"""The regression estimates probabilities, and may give less than zero. Those below about this fade smoothly."""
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
        """Also returns, for each row of `left_out_Q`, the `scores` of a fit to all rows but that one.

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

        own_QD, own = embeddings_RD[left_out_Q], (np.arange(len(left_out_Q)), targets_R[left_out_Q])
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
        """`encoder`, and `centroid` if it has landmarks for only some rows."""
        kernel_QL = np.exp(_SHARPNESS * (embeddings_QD @ self.arrays["landmarks"].T - 1))
        found = {"encoder": _as_logarithms((kernel_QL @ self.arrays["weights"]).astype(float))}
        if "centroids" in self.arrays:
            found["centroid"] = (embeddings_QD @ self.arrays["centroids"].T).astype(float)
        return found


def _kernel(embeddings_QD: Vectors, landmarks_LD: Vectors) -> NDArray[np.float64]:
    """A Gaussian's, for embeddings of length 1."""
    return np.exp(_SHARPNESS * (embeddings_QD.astype(float) @ landmarks_LD.T.astype(float) - 1))


def _as_logarithms(estimates_QC: NDArray[np.float64]) -> Scores:
    return np.log(_FLOOR * np.logaddexp(0, estimates_QC / _FLOOR) + 1e-4)
