"""KernelX's raw state_transitions.jsonl, whose states are vectors of 24 values."""

from typing import Any

import numpy as np

from training.data.columns import Columns, Row
from training.data.decoding import DataFile
from training.data.json_rows import read_json_rows
from training.data.transition_folder import OTHERS, cells_of, read_action, read_number
from training.data.transitions import FEATURES, logged
from training.errors import InputError
from training.storage import Json

_WIDTH, _POSITIONS = 24, [0, 1, 2, 3, 4, 5, 6, 7, 12, 23]
_COLUMNS = Columns(
    [["state_t", "state_t_next", "action"], ["state", "next_state", "action"]],
    "an editor: KernelX writes the first three",
    ["episode", "timestamp", "pid", "cpu", OTHERS],
)


def read_raw(file: DataFile) -> list[Json]:
    rows = [_transition(row) for row in read_json_rows(file, _COLUMNS)]
    if not rows:
        raise InputError(f"{file.path} has no rows.")
    for key in ("timestamp", "next_timestamp", "episode"):
        if 0 < (count := sum(key in row for row in rows)) < len(rows):
            raise InputError(f"{file.path}: only {count:,} of {len(rows):,} rows have a {key}. Give all one, or none.")
    return rows


def _transition(row: Row) -> Json:
    cells, where = cells_of(row), row.where
    names = ("state_t", "state_t_next") if "state_t" in cells else ("state", "next_state")
    before, after = (cell if isinstance(cell, dict) else {"features": cell} for cell in map(cells.get, names))
    state, next_state = (_state(each, name, where) for each, name in zip((before, after), names, strict=True))
    about = {"pid": 0, "cpu": state[FEATURES.index("cpu")]} | {
        k: v for k, v in (cells | before).items() if v is not None
    }
    if "timestamp" in about and after.get("timestamp") is not None:
        about["next_timestamp"] = after["timestamp"]
    whole = [key for key in ("pid", "cpu", "timestamp", "next_timestamp") if key in about]
    transition = {"state": state, "action": read_action(cells["action"], where), "next_state": next_state}
    transition |= {key: _tidy(read_number(about[key], where, f"`{key}`")) for key in [*whole, *about.keys() & {OTHERS}]}
    return transition | ({"episode": str(about["episode"]).removesuffix(".0")} if "episode" in about else {})


def _state(observation: dict[str, Any], name: str, where: str) -> list[float]:
    if not isinstance(values := observation.get("features"), list) or len(values) != _WIDTH:
        found = f"has {len(values)}" if isinstance(values, list) else "has none"
        raise InputError(f"{where}: `{name}` must have {_WIDTH} numbers as its `features`, and {found}.")
    numbers = [read_number(values[at], where, f"value {at} of `{name}`") for at in _POSITIONS]
    return logged(np.array(numbers)).tolist()


def _tidy(number: float) -> float:
    return int(number) if number.is_integer() else number
