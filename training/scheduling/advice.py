"""Asking a strategist: the states that a user gives, and answers that are always in range.

Shapes: N states, F features.
"""

import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from training.console import warn
from training.data.columns import Columns
from training.data.decoding import DataFile
from training.data.json_rows import read_json_rows
from training.data.transition_folder import SETTINGS_FILE, cells_of, read_settings_file, read_state
from training.data.transitions import FEATURES, Numbers
from training.errors import InputError
from training.flags import did_you_mean
from training.scheduling.episodes import nice_of
from training.scheduling.policy import as_numbers, is_valid
from training.scheduling.reward import applied
from training.storage import Json

_STATE_FORMS = 'Write it as "cpu=0 prio=120 ...", or as a JSON object or array'


def given_state(text: str, names: Sequence[str]) -> Numbers:
    """Numbers without names are in the order of `names`."""
    try:
        if text.lstrip().startswith(("{", "[")):
            value = json.loads(text)
        elif re.search("[=:]", text):
            pairs = [re.split("[=:]", part) for part in re.split(r"[\s,|]+", re.sub(r"([=:])\s+", r"\1", text.strip()))]
            value = {name: float(number) for name, number in pairs}
        else:
            value = list(map(float, re.split(r"[\s,]+", text.strip())))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--state {text!r:.80} does not parse. {_STATE_FORMS}.") from error
    return np.array([_state(value, names, "--state")])


def states_in(path: Path, names: Sequence[str]) -> Numbers:
    """A file in a folder of transitions has that folder's order."""
    if (settings := path.with_name(SETTINGS_FILE)).is_file():
        names = read_settings_file(settings)["feature_names"]
    rows = read_json_rows(DataFile(path), Columns([["state"]], "an editor"))
    if not (states := [_state(cells_of(row).get("state"), names, row.where) for row in rows]):
        raise InputError(f"{path} has no rows.")
    return np.array(states)


def advise(answer: Callable[[Numbers], list[str]], states_NF: Numbers) -> Json:
    """One state at a time, as a scheduler would ask. An unrelated question comes first, and is not timed."""
    answer(np.zeros((1, len(FEATURES))))
    texts, milliseconds = [], []
    for row in range(len(states_NF)):
        started = time.perf_counter()
        texts += answer(states_NF[row : row + 1])
        milliseconds.append(1000 * (time.perf_counter() - started))
    valid_N = is_valid(answers_N := as_numbers(texts))
    if not valid_N.all():
        warn(f"{(~valid_N).sum():,} answer(s) are no number from -1 to 1. They count as the nearest one, or as 0.")
    parts = applied(answers_N).tolist(), valid_N.tolist(), texts, milliseconds
    return {
        "latency_ms": float(np.median(milliseconds)),
        "latency_p95_ms": float(np.quantile(milliseconds, 0.95)),
        "valid_share": float(valid_N.mean()),
        "results": [
            {"action": action, "nice": nice_of(action), "valid": valid, "answer": text, "latency_ms": latency}
            for action, valid, text, latency in zip(*parts, strict=True)
        ],
    }


def _state(value: object, names: Sequence[str], where: str) -> list[float]:
    if not isinstance(value, dict):
        return read_state(value, names, where)
    if missing := [name for name in FEATURES if name not in value]:
        hint = "".join(did_you_mean(name, missing) for name in value if name not in FEATURES)
        raise InputError(f"{where}: the state lacks {', '.join(missing)}.{hint}")
    return read_state(list(value.values()), list(value), where)
