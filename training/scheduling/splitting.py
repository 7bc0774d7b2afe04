"""Transitions to the three splits, in order of time, so that no split holds a neighbour of another's rows."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from training.data.transition_folder import TransitionFolder, write_folder
from training.data.transitions import SPLITS
from training.errors import InputError
from training.storage import Json

_TRAIN_SHARE, _VAL_SHARE = 0.8, 0.1


def split_in_time(rows: Sequence[Json]) -> dict[str, list[Json]]:
    """Whole episodes if the rows name three or more, and otherwise whole instants."""
    by_episode = all("episode" in row for row in rows) and len({row["episode"] for row in rows}) >= len(SPLITS)
    units: dict[object, list[Json]] = {}
    for number, row in sorted(enumerate(rows), key=lambda pair: pair[1].get("timestamp", pair[0])):
        units.setdefault(row["episode"] if by_episode else row.get("timestamp", number), []).append(row)
    if (count := len(units)) < len(SPLITS):
        raise InputError(f"There are {len(rows):,} transition(s) at {count} time(s): too few for three splits.")
    val_size = max(round(count * _VAL_SHARE), 1)
    train_size = min(round(count * _TRAIN_SHARE), count - val_size - 1)
    ends, groups = [0, train_size, train_size + val_size, count], list(units.values())
    parts = [[row for group in groups[start:end] for row in group] for start, end in itertools.pairwise(ends)]
    if not by_episode:
        # A row that ends after the next split has begun holds one of that split's states.
        for earlier, later in itertools.pairwise(parts):
            if "next_timestamp" in later[0]:
                earlier[:] = [row for row in earlier if row["next_timestamp"] < later[0]["timestamp"]] or earlier[:1]
    return dict(zip(SPLITS, parts, strict=True))


def write_splits(rows: Sequence[Json], out: Path, settings: Json) -> Json:
    """Returns what the folder holds, as read back from it."""
    write_folder(out, split_in_time(rows), settings)
    data = TransitionFolder.find(str(out)).read()
    return {
        "folder": str(out),
        "rows": {split: len(getattr(data, split)) for split in SPLITS},
        "action_wait_correlation": (data.train + data.val + data.test).action_effect(),
    }
