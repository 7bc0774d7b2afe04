"""Reading KernelX's raw transitions, and splitting transitions in time so that no split holds another's neighbours."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.data.readers.columns import Columns, Row
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.json_rows import read_json_rows
from staticfire.features.linux_scheduler.transition_folder import (
    OTHERS,
    TransitionFolder,
    cells_of,
    read_action,
    read_number,
    write_folder,
)
from staticfire.features.linux_scheduler.transitions import FEATURES, SPLITS, logged

_WIDTH = 24
_POSITIONS = [0, 1, 2, 3, 4, 5, 6, 7, 12, 23]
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
    cells = cells_of(row)
    where = row.where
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


_TRAIN_SHARE = 0.8
_VAL_SHARE = 0.1


def split_in_time(rows: Sequence[Json]) -> dict[str, list[Json]]:
    """Splits the rows in time order: by whole episodes if they name three or more, and otherwise by timestamps."""
    by_episode = all("episode" in row for row in rows) and len({row["episode"] for row in rows}) >= len(SPLITS)
    units: dict[object, list[Json]] = {}
    for number, row in sorted(enumerate(rows), key=lambda pair: pair[1].get("timestamp", pair[0])):
        units.setdefault(row["episode"] if by_episode else row.get("timestamp", number), []).append(row)
    if (count := len(units)) < len(SPLITS):
        raise InputError(f"There are {len(rows):,} transition(s) at {count} time(s): too few for three splits.")
    val_size = max(round(count * _VAL_SHARE), 1)
    train_size = min(round(count * _TRAIN_SHARE), count - val_size - 1)
    ends = [0, train_size, train_size + val_size, count]
    groups = list(units.values())
    parts = [[row for group in groups[start:end] for row in group] for start, end in itertools.pairwise(ends)]
    if not by_episode:
        # A row that ends after the next split has begun holds one of that split's states.
        for earlier, later in itertools.pairwise(parts):
            if "next_timestamp" in later[0]:
                earlier[:] = [row for row in earlier if row["next_timestamp"] < later[0]["timestamp"]] or earlier[:1]
    return dict(zip(SPLITS, parts, strict=True))


def write_splits(rows: Sequence[Json], out: Path, settings: Json) -> Json:
    """Splits the rows and writes them as a folder. Returns what the folder holds, as read back from it."""
    write_folder(out, split_in_time(rows), settings)
    data = TransitionFolder.find(str(out)).read()
    return {
        "folder": str(out),
        "rows": {split: len(getattr(data, split)) for split in SPLITS},
        "action_wait_correlation": (data.train + data.val + data.test).action_effect(),
    }
