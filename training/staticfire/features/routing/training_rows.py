"""The queries that a router is fitted to, as text, and which of them are set apart to calibrate it."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from staticfire.config.storage import read_json, write_json
from staticfire.data.corpus.split import essence
from staticfire.features.routing.flags import ROUTER_VERSION

ROWS_FILE = "rows.json"
_MOST_CALIBRATION_ROWS = 1000


@dataclass(frozen=True)
class TrainingRows:
    slugs: list[str]
    """In order."""
    queries: list[str]
    targets_R: NDArray[np.intp]
    """For each query, its slug's place."""
    calibration_Q: NDArray[np.intp]
    """The rows that no gradient sees. The classifiers with a cheap fit do learn them, and are cross-validated."""

    @classmethod
    def of(cls, given: Sequence[tuple[str, str]], made: Sequence[tuple[str, str]], share: float) -> "TrainingRows":
        """Each has a query and its slug. Those that were `made`, such as a slug's own words, never calibrate."""
        rows = [*given, *made]
        slugs, targets_R = np.unique(np.array([slug for _, slug in rows], object), return_inverse=True)
        queries = [query for query, _ in rows]
        calibration = _calibration_rows(queries, targets_R.tolist()[: len(given)], share)
        return cls(slugs.tolist(), queries, targets_R, np.array(calibration, np.intp))

    @classmethod
    def read(cls, folder: Path) -> "TrainingRows":
        stored = read_json(folder / ROWS_FILE, ROUTER_VERSION)
        places = (np.array(stored[name], np.intp) for name in ("targets", "calibration"))
        return cls(stored["slugs"], stored["queries"], *places)

    def write(self, folder: Path) -> None:
        places = {"targets": self.targets_R.tolist(), "calibration": self.calibration_Q.tolist()}
        texts = {"slugs": self.slugs, "queries": self.queries}
        write_json(folder / ROWS_FILE, {"format_version": ROUTER_VERSION} | texts | places)

    @property
    def tuning(self) -> NDArray[np.intp]:
        """The rows that fine-tuning sees. Every slug has one."""
        return np.setdiff1d(np.arange(len(self.queries)), self.calibration_Q)

    def places(self, slugs: Sequence[str]) -> NDArray[np.intp]:
        return np.searchsorted(np.array(self.slugs, object), np.array(slugs, object))

    def pairs(self, rows: NDArray[np.intp] | slice = slice(None)) -> tuple[list[str], list[str]]:
        """The queries of these rows, and their slugs."""
        chosen = np.arange(len(self.queries))[rows]
        return [self.queries[at] for at in chosen], [self.slugs[at] for at in self.targets_R[chosen]]


def _calibration_rows(queries: list[str], targets: list[int], share: float) -> list[int]:
    """That share of each slug's rows. A query that occurs twice would be scored by a fit that knows it."""
    keys = [hashlib.blake2b(essence(query), digest_size=8).digest() for query in queries]
    copies, left, chosen = Counter(keys), Counter(targets), []
    share, due = min(share, _MOST_CALIBRATION_ROWS / len(targets)), 0.0
    for at in sorted(range(len(targets)), key=lambda at: (targets[at], keys[at])):
        due += share
        if due >= 1 and copies[keys[at]] == 1 and left[targets[at]] > 1:
            due, left[targets[at]] = due - 1, left[targets[at]] - 1
            chosen.append(at)
    return sorted(chosen)
