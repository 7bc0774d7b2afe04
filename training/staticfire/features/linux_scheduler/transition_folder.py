"""A folder of transitions in KernelX's format: finding it, checking each row, and writing one."""

import contextlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.config.hub import download_snapshot, parse_reference
from staticfire.config.storage import Json, json_sha256, read_json, write_json
from staticfire.data.flags import BUILTIN_SOURCE
from staticfire.data.readers.columns import Columns, Row, fold
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.folders import existing_path
from staticfire.data.readers.json_rows import read_json_rows
from staticfire.data.readers.sources import content_sha256
from staticfire.features.linux_scheduler.transitions import (
    COUNTERS,
    FEATURES,
    LARGEST_LOG,
    SPLITS,
    TRANSITIONS_VERSION,
    Numbers,
    RatioTransitions,
    Transitions,
    TransitionSet,
)

OTHERS = "others_wt_us_change"
"""A row's optional key: how the mean wt_us of the other tasks on its CPU changed."""
RATIOS = ("run_log_ratio", "others_wt_log_ratio")
"""Two more optional keys, which the reward `ratios` needs. `RatioTransitions` says what they hold."""
WINDOW = "counter_window_ms"
"""The setting of data whose counters start at 0 with each state's window."""
SETTINGS_FILE = "preprocessing_config.json"
FOLDER_FILES = (SETTINGS_FILE, *(f"{split}.jsonl" for split in SPLITS))
_LARGEST_NUMBER = 1e20
_COLUMNS = Columns([["state", "action", "next_state"]], "prepare_transitions, if the file is raw", [OTHERS, *RATIOS])


@dataclass(frozen=True)
class TransitionFolder:
    path: Path
    label: str
    settings: Json

    @classmethod
    def find(cls, value: str) -> "TransitionFolder":
        """Finds a folder of transitions. From the Hub it downloads the four files, and nothing else."""
        if value == BUILTIN_SOURCE:
            raise InputError("This job needs transitions. Give their folder as --data; record_transitions makes one.")
        if value.startswith("hf:"):
            repo, revision = parse_reference(value)
            purpose = f"download the data set {repo}"
            label = repo.split("/")[1]
            path = download_snapshot(purpose, repo, revision, repo_type="dataset", allow_patterns=list(FOLDER_FILES))
        else:
            label = (path := existing_path(value)).resolve().name
        if missing := [name for name in FOLDER_FILES if not (path / name).is_file()]:
            raise InputError(
                f"{value} is no folder of transitions: it lacks {', '.join(missing)}. prepare_transitions makes one "
                "from a raw state_transitions.jsonl."
            )
        return cls(path, label, read_settings_file(path / SETTINGS_FILE))

    @property
    def base(self) -> str | None:
        """The model that the data names."""
        return self.settings.get("model", {}).get("name")

    def fingerprint(self) -> str:
        return json_sha256([content_sha256(self.path / name) for name in FOLDER_FILES])

    def read(self, encoding: str | None = None) -> TransitionSet:
        names = self.settings["feature_names"]
        tables = [_read_split(DataFile(self.path / f"{split}.jsonl", encoding), names) for split in SPLITS]
        known_N3 = ~np.isnan(np.concatenate([table[:, -3:] for table in tables]))
        if (has_others := bool(known_N3[:, 0].any())) and not known_N3[:, 0].all():
            warn(f"{self.path}: {(~known_N3[:, 0]).sum():,} row(s) have no {OTHERS}, which counts as 0 there.")
        if (has_ratios := bool(known_N3[:, 1:].any())) and (lacking := (~known_N3[:, 1:].all(1)).sum()):
            raise InputError(
                f"{self.path}: {lacking:,} of {len(known_N3):,} rows lack {' or '.join(RATIOS)}. Give all rows both, "
                "or none."
            )
        train, val, test = (_transitions(np.nan_to_num(table), has_ratios) for table in tables)
        recorded = self.settings.get("recorded") is True
        return TransitionSet(train, val, test, names, recorded, has_others, self.settings.get(WINDOW))


def read_settings_file(path: Path) -> Json:
    try:
        settings = json.loads("".join(DataFile(path).blocks()))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    names = settings.get("feature_names") if isinstance(settings, dict) else None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InputError(f"{path} has no feature_names. List the names of a state's numbers there, in their order.")
    if wrong := [name for name in FEATURES if names.count(name) != 1]:
        raise InputError(f"{path}: feature_names must have each of the ten once, and not so for {', '.join(wrong)}.")
    if not isinstance(model := settings.get("model", {}), dict) or not isinstance(model.get("name", ""), str):
        raise InputError(f'{path}: write the base as "model": {{"name": "OWNER/NAME"}}, or leave it out.')
    if WINDOW in settings and not 1 <= read_number(settings[WINDOW], str(path), WINDOW) <= 60_000:
        raise InputError(f"{path}: {WINDOW} is {settings[WINDOW]:g}, and must be from 1 to 60,000.")
    if "format_version" in settings:  # ours have one, and KernelX's none
        read_json(path, TRANSITIONS_VERSION)
    return settings


def write_folder(folder: Path, splits: Mapping[str, Iterable[Json]], settings: Json) -> None:
    """Writes a folder of transitions. The settings come last, so that a folder that was cut short is refused."""
    folder.mkdir(parents=True, exist_ok=True)
    for split in SPLITS:
        with (folder / f"{split}.jsonl").open("w", encoding="ascii") as file:
            file.writelines(json.dumps(row) + "\n" for row in splits[split])
    write_json(folder / SETTINGS_FILE, {"format_version": TRANSITIONS_VERSION, "feature_names": FEATURES} | settings)


def require_free(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"--out {folder}: {nearest} is a file. Name a folder.")
    if taken := [name for name in FOLDER_FILES if (folder / name).exists()]:
        raise InputError(f"--out {folder} has a {taken[0]} already. Choose another folder, or remove those files.")


def read_state(value: object, names: Sequence[str], where: str, what: str = "state") -> list[float]:
    """Checks a state whose numbers are in the order of `names`, and returns it in the order of FEATURES."""
    if not isinstance(value, list) or len(value) != len(names):
        found = f"has {len(value)}" if isinstance(value, list) else "is no array"
        raise InputError(
            f"{where}: `{what}` must be an array of {len(names)} numbers, one for each feature, and {found}."
        )
    state = [read_number(value[names.index(name)], where, f"`{what}`'s {name}") for name in FEATURES]
    for index in COUNTERS:
        if abs(state[index]) > LARGEST_LOG:
            raise InputError(
                f"{where}: `{what}`'s {FEATURES[index]} is {state[index]:g}. Give it as sign(x) * log(1 + |x|), as "
                "prepare_transitions does."
            )
    return state


def read_action(value: object, where: str) -> float:
    if abs(action := read_number(value, where, "`action`")) > 1:
        raise InputError(f"{where}: `action` is {action:g}, and must be from -1 to 1.")
    return action


def read_number(value: Any, where: str, what: str) -> float:
    with contextlib.suppress(OverflowError):
        if type(value) in (int, float) and abs(float(value)) < _LARGEST_NUMBER:
            return float(value)
    raise InputError(f"{where}: {what} is {value!r:.40}, and must be a finite number below {_LARGEST_NUMBER:g}.")


def cells_of(row: Row) -> dict[str, Any]:
    return {fold(name): value for name, value in row.cells.items()}


def _read_split(file: DataFile, names: Sequence[str]) -> Numbers:
    """Returns a table of each row's two states, its action and its three optional numbers, which are NaN if absent."""

    def numbers(row: Row) -> list[float]:
        cells = cells_of(row)
        return [
            *read_state(cells.get("state"), names, row.where),
            *read_state(cells["next_state"], names, row.where, "next_state"),
            read_action(cells["action"], row.where),
            *(math.nan if cells.get(key) is None else read_number(cells[key], row.where, f"`{key}`") for key in more),
        ]

    more = OTHERS, *RATIOS
    table: Any = np.fromiter(map(numbers, read_json_rows(file, _COLUMNS)), np.dtype((float, 2 * len(FEATURES) + 4)))
    if not len(table):
        raise InputError(f"{file.path} has no rows. Each of the three splits needs some.")
    return table


def _transitions(table: Numbers, has_ratios: bool) -> Transitions:
    parts = table[:, : len(FEATURES)], table[:, -4], table[:, len(FEATURES) : -4], table[:, -3]
    return RatioTransitions(*parts, table[:, -2:]) if has_ratios else Transitions(*parts)
