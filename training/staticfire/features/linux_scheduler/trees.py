"""Gradient-boosted trees from a state and an action to the reward's effects: a simulator, and the policy to beat.

scikit-learn fits them. They are kept as plain arrays, so that a stored model holds no pickle and outlasts its release.

Shapes: N rows, F features, I inputs (the features and the action), T trees, M nodes of all trees.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from staticfire.config.storage import DamagedError
from staticfire.features.linux_scheduler.transitions import Numbers

TREES_FILE = "trees.safetensors"
_DEPTH = 4
_FEWEST_ROWS_TO_STOP_EARLY = 100
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Trees:
    roots_T: NDArray[np.int64]
    outputs_TO: Numbers
    """For each tree, a one-hot row that marks the output that it adds to."""
    baseline_O: Numbers
    inputs_M: NDArray[np.int64]
    thresholds_M: Numbers
    children_M2: NDArray[np.int64]
    """Each node's children: for inputs up to the threshold, and above it. A leaf is its own child."""
    values_M: Numbers

    @classmethod
    def fitted(cls, states_NF: Numbers, actions_N: Numbers, targets_NO: Numbers, median: bool = False) -> "Trees":
        """Fits trees that predict the mean of each target, or its median."""
        from sklearn.ensemble import HistGradientBoostingRegressor

        inputs_NI = np.column_stack([states_NF, actions_N])
        settings = {"max_depth": _DEPTH, "max_iter": 200, "validation_fraction": 0.15, "random_state": 0}
        settings |= {"early_stopping": len(inputs_NI) >= _FEWEST_ROWS_TO_STOP_EARLY}
        loss = "absolute_error" if median else "squared_error"
        models = [HistGradientBoostingRegressor(loss, **settings).fit(inputs_NI, each_N) for each_N in targets_NO.T]
        outputs, trees = zip(*((at, t.nodes) for at, m in enumerate(models) for (t,) in m._predictors), strict=True)
        nodes = np.concatenate(trees)
        sizes_T = np.array(list(map(len, trees)))
        roots_T = sizes_T.cumsum() - sizes_T
        children_M2 = np.column_stack([nodes["left"], nodes["right"]]) + roots_T.repeat(sizes_T)[:, None]
        return cls(
            roots_T,
            np.eye(len(models))[list(outputs)],
            np.array([model._baseline_prediction.item() for model in models]),
            nodes["feature_idx"].astype(np.int64),
            nodes["num_threshold"].copy(),
            np.where(nodes["is_leaf"][:, None], np.arange(len(nodes))[:, None], children_M2),
            nodes["value"].copy(),
        )

    @classmethod
    def read(cls, folder: Path) -> "Trees | None":
        if not (path := folder / TREES_FILE).exists():
            return None
        try:
            return cls(**load(path.read_bytes()))
        except (SafetensorError, TypeError) as error:
            raise DamagedError(f"{path} is damaged: {error}") from error

    def write(self, folder: Path) -> None:
        (folder / TREES_FILE).write_bytes(save({name: np.ascontiguousarray(v) for name, v in vars(self).items()}))

    def __call__(self, states_NF: Numbers, actions_N: Numbers) -> Numbers:
        inputs_NI = np.column_stack([states_NF, actions_N])
        parts = np.split(inputs_NI, range(_ROWS_AT_ONCE, len(inputs_NI), _ROWS_AT_ONCE))
        return self.baseline_O + np.concatenate([self._leaves(part) @ self.outputs_TO for part in parts])

    def _leaves(self, inputs_NI: Numbers) -> Numbers:
        nodes_NT = np.tile(self.roots_T, (len(inputs_NI), 1))
        for _ in range(_DEPTH):
            above_NT = np.take_along_axis(inputs_NI, self.inputs_M[nodes_NT], 1) > self.thresholds_M[nodes_NT]
            nodes_NT = self.children_M2.take(2 * nodes_NT + above_NT)
        return self.values_M[nodes_NT]
