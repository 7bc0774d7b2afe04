"""A scheduler's transitions: a task's state, the action taken, and its next state.

Shapes: N rows, F features, always in the order of FEATURES whatever order a folder has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from staticfire.config.errors import InputError
from staticfire.config.storage import json_sha256, read_json, write_json
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.data.readers.sources import content_sha256

FEATURES = ("cpu", "prio", "sprio", "nprio", "exec_ns", "vrt", "migr", "cpus", "csw", "wt_us")
EXEC, SWITCHES, WAIT = map(FEATURES.index, ("exec_ns", "csw", "wt_us"))
COUNTERS = [FEATURES.index(name) for name in ("exec_ns", "vrt", "migr")]
"""The indices of the features that only add up. They are stored as sign(x) * log(1 + |x|)."""
LARGEST_LOG = 50
"""A stored counter beyond this cannot be such a log."""
_UNNOTICED_US = 100
"""Added to both sides of a ratio, so that halving a time which is far shorter counts for little."""

SPLITS = ("train", "val", "test")
TRANSITIONS_VERSION = 1
_STORED_VERSION = 2
"""Version 2 adds log ratios and the window. Data with neither is stored as version 1, so that it keeps its name."""
_STORED_FACTS = "transitions.json"
_STORED_ARRAYS = "transitions.safetensors"

Numbers = NDArray[np.float64]


def symlog(values: Any) -> Numbers:
    return np.sign(values) * np.log1p(np.abs(values))


def plain(states: Numbers) -> Numbers:
    """Returns the states with their counters in their own units, and not as logs."""
    values = states.copy()
    values[..., COUNTERS] = np.sign(states[..., COUNTERS]) * np.expm1(np.abs(states[..., COUNTERS]))
    return values


def logged(values: Numbers) -> Numbers:
    """Returns the states with their counters as logs. This is the reverse of `plain`."""
    states = values.copy()
    states[..., COUNTERS] = symlog(values[..., COUNTERS])
    return states


@dataclass(frozen=True)
class Transitions:
    states_NF: Numbers
    actions_N: Numbers
    next_NF: Numbers
    others_N: Numbers
    """The change in the other tasks' mean wait, or zeros where the data does not record it."""

    def __len__(self) -> int:
        return len(self.actions_N)

    def __getitem__(self, rows: Sequence[int]) -> "Transitions":
        return type(self)(*(values[list(rows)] for values in vars(self).values()))

    def __add__(self, other: "Transitions") -> "Transitions":
        return type(self)(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def at_most(self, rows: int) -> "Transitions":
        """Returns at most this many rows, spread evenly over the whole recording."""
        return self[evenly_spaced(len(self), rows)]

    def action_effect(self) -> float | None:
        """Returns the correlation of the action with the next wt_us, if both vary."""
        pair = self.actions_N, self.next_NF[:, WAIT]
        return float(np.corrcoef(*pair)[0, 1]) if all(np.ptp(values) for values in pair) else None


@dataclass(frozen=True)
class RatioTransitions(Transitions):
    log_ratios_N2: Numbers
    """Log ratios of the next window to this one, summed over a CPU's tasks: all CPU time, and the others' wait."""


def log_ratios(before_us: Numbers, after_us: Numbers) -> Numbers:
    return np.log((np.maximum(after_us, 0) + _UNNOTICED_US) / (np.maximum(before_us, 0) + _UNNOTICED_US))


@dataclass(frozen=True)
class TransitionSet:
    """All three splits. In the workspace they are kept as arrays."""

    train: Transitions
    val: Transitions
    test: Transitions
    feature_names: list[str]
    """The features' names, in the order of the folder's arrays."""
    recorded: bool
    """Whether record_transitions made the data."""
    has_others: bool
    window_ms: float | None = None
    """If a state's counters start at 0 with its window, and not with the task's life: that window's length."""

    @property
    def has_ratios(self) -> bool:
        return isinstance(self.train, RatioTransitions)

    @classmethod
    def read(cls, folder: Path) -> "TransitionSet":
        if not (folder / _STORED_FACTS).is_file():
            raise InputError(f"{folder.name} holds no transitions. Give their folder as --data.")
        facts = read_json(folder / _STORED_FACTS, _STORED_VERSION)
        arrays = (folder / _STORED_ARRAYS).read_bytes()
        del facts["format_version"]
        kind = RatioTransitions if "train.log_ratios_N2" in (stored := load(arrays)) else Transitions
        facts |= {split: kind(*(stored[f"{split}.{part}"] for part in kind.__dataclass_fields__)) for split in SPLITS}
        return cls(**facts)

    def write(self, folder: Path) -> str:
        """Writes the splits into the folder, and returns a hash of all that was written."""
        facts = {name: value for name, value in vars(self).items() if name not in SPLITS and value is not None}
        version = _STORED_VERSION if self.has_ratios or self.window_ms else 1
        write_json(folder / _STORED_FACTS, {"format_version": version} | facts)
        arrays = {f"{s}.{k}": np.ascontiguousarray(v) for s in SPLITS for k, v in vars(getattr(self, s)).items()}
        (folder / _STORED_ARRAYS).write_bytes(save(arrays))
        return json_sha256([content_sha256(folder / name) for name in (_STORED_FACTS, _STORED_ARRAYS)])

    def require_varying_action(self, name: str) -> None:
        if not np.ptp(actions := self.train.actions_N):
            raise InputError(
                f"{name}: every training row has the same `action`, {actions[0]:g}, so nothing shows what an action "
                "does. Record with varying actions, as record_transitions does."
            )
