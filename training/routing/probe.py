"""Logistic regression on the model's hidden state, where it is about to choose among the slugs.

With few examples, that state tells slugs apart better than the frozen output head can read it, one token at a time.

Shapes: Q queries, C slugs, D width.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save
from scipy import special

from training.routing.lexical import fit_softmax

PROBE_FILE = "probe.safetensors"


@dataclass(frozen=True)
class Probe:
    arrays: dict[str, NDArray[np.float32]]

    @classmethod
    def fit(cls, states_QD: NDArray[np.float32], targets_Q: Sequence[int]) -> "Probe":
        scaling = {"mean": states_QD.mean(0), "deviation": states_QD.std(0) + 1e-6}
        arrays = scaling | fit_softmax(cls(scaling)._features(states_QD), np.array(targets_Q))
        return cls({name: np.ascontiguousarray(values, np.float32) for name, values in arrays.items()})

    @classmethod
    def read(cls, folder: Path) -> "Probe | None":
        """None for a router that was stored without one."""
        return cls(load(path.read_bytes())) if (path := folder / PROBE_FILE).is_file() else None

    def write(self, folder: Path) -> None:
        (folder / PROBE_FILE).write_bytes(save(self.arrays))

    def log_probabilities(self, states_QD: NDArray[np.float32]) -> NDArray[np.float64]:
        logits_QC = self._features(states_QD) @ self.arrays["weights"] + self.arrays["biases"]
        return special.log_softmax(logits_QC.astype(float), axis=1)

    def _features(self, states_QD: NDArray[np.float32]) -> NDArray[np.float32]:
        """Of length 1, as TF-IDF's are, so that one penalty suits both and any width."""
        standard_QD = (states_QD - self.arrays["mean"]) / self.arrays["deviation"]
        return standard_QD / np.linalg.norm(standard_QD, axis=1, keepdims=True).clip(1e-6)
