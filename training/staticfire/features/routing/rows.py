"""Rows of a query and its slug: as examples whose answer is the slug, and as text to fit and calibrate a router."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, read_json, write_json
from staticfire.data.chat.examples import Example, Examples
from staticfire.data.corpus.split import essence
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import PROMPTS, QUERIES, SLUGS, Columns, Row, combined
from staticfire.data.readers.documents import clean_cell, cleaned_cells
from staticfire.features.routing.folder import ROUTER_VERSION
from staticfire.features.routing.lexical import Lexical

HELD_OUT_FILE = "held_out.json"
_OTHER_QUERIES = (*PROMPTS, "utterance", "sentence", "message", "input")
_OTHER_SLUGS = ("intent", "class", "topic", "route", "label_text")
LONGEST_SLUG = 200


@dataclass(frozen=True)
class Routes:
    kind: ClassVar[str] = "routes"

    query_field: str | None = None
    slug_field: str | None = None

    def columns(self, flags: DataFlags) -> Columns:
        queries = [[self.query_field]] if self.query_field else [QUERIES, _OTHER_QUERIES]
        slugs = [[self.slug_field]] if self.slug_field else [SLUGS, _OTHER_SLUGS]
        usual, *others = itertools.starmap(combined, itertools.product(queries, slugs))
        return Columns(usual, "--query-field and --slug-field", fallbacks=others)

    def parse(self, row: Row, flags: DataFlags) -> list[Example]:
        if len(row.cells) < 2:
            raise InputError("--query-field and --slug-field name the same column. Name two.")
        spelt = {name: _spelt(value) for name, value in row.cells.items()}
        query, slug = (text.strip() for text in cleaned_cells(Row(row.where, spelt), flags))
        if bool(query) != bool(slug):
            raise InputError(f"{row.where}: the {'slug' if query else 'query'} is empty. Fill it, or remove the row.")
        if len(slug) > LONGEST_SLUG or "\n" in slug:
            raise InputError(
                f"{row.where}: a slug is one line of {LONGEST_SLUG} characters at most. "
                "Check that --query-field and --slug-field name the right columns."
            )
        answer = {"role": "assistant", "content": as_answer(slug := plain_query(slug)), "slug": slug}
        return [[{"role": "user", "content": plain_query(query)}, answer]] if query else []

    def indispensable(self, examples: Examples) -> list[Example]:
        """Returns one example of each slug."""
        return list({example[1]["slug"]: example for example in examples()}.values())

    def add_files(self, folder: Path, training: Examples | None, held_out: Examples) -> Json | None:
        write_held_out(folder, *pairs_of(held_out))
        if training:
            queries, slugs = pairs_of(training)
            require_distinct(sorted(set(slugs)))
            say(f"Fitting TF-IDF and BM25 to {len(set(slugs)):,} slugs.")
            Lexical.fit(queries, slugs).write(folder)
        return None


def plain_query(text: str) -> str:
    """Normalises a query for both training and routing. Spacing says nothing about where a query belongs."""
    return " ".join(clean_cell(text).split())


def as_answer(slug: str) -> str:
    """Returns what the model writes for a slug. As words, it has the tokens that pre-training and queries use."""
    return "Topic: " + re.sub(r"(?<=[^\W_])[_-](?=[^\W_])", " ", slug)


def slug_words(slug: str) -> str:
    """Returns a slug as words, such as "billing late Fees" for billing/lateFees, or "" if it has no letters."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_/.:-]+", " ", slug)
    return plain_query(spaced) if any(map(str.isalpha, slug)) else ""


def write_held_out(folder: Path, queries: list[str], slugs: list[str]) -> None:
    write_json(folder / HELD_OUT_FILE, {"format_version": ROUTER_VERSION, "queries": queries, "slugs": slugs})


def held_out_routes(folder: Path) -> tuple[list[str], list[str]]:
    stored = read_json(folder / HELD_OUT_FILE, ROUTER_VERSION)
    return stored["queries"], stored["slugs"]


def pairs_of(examples: Examples) -> tuple[list[str], list[str]]:
    return [example[0]["content"] for example in examples()], [example[1]["slug"] for example in examples()]


def _spelt(value: object) -> object:
    """Returns a cell that is a number or a bool as text, since a label may be one. NaN becomes None."""
    if isinstance(value, bool | int | float) and value == value:
        return str(value).lower().removesuffix(".0")
    return None if isinstance(value, float) else value


def require_distinct(slugs: list[str], as_words: bool = True) -> None:
    """Refuses fewer than two slugs, and with `as_words`, two that a language model would write as the same words."""
    if len(slugs) < 2:
        raise InputError(f"Every row has the slug {slugs[0]!r}, so there is nothing to route. Check --slug-field.")
    seen: dict[bytes, str] = {}
    answers: dict[str, str] = {}
    for slug in slugs:
        if as_words and (other := answers.setdefault(as_answer(slug), slug)) != slug:
            raise InputError(f"The slugs {other!r} and {slug!r} are the same words. Make them one, or rename one.")
        if (other := seen.setdefault(essence(slug), slug)) != slug:
            warn(f"The slugs {other!r} and {slug!r} differ only in letter case or spacing. They count as two.")


ROWS_FILE = "rows.json"
_MOST_CALIBRATION_ROWS = 1000


@dataclass(frozen=True)
class TrainingRows:
    slugs: list[str]
    """The distinct slugs, sorted."""
    queries: list[str]
    targets_R: NDArray[np.intp]
    """For each query, its slug's index."""
    calibration_Q: NDArray[np.intp]
    """The rows that no gradient sees. The classifiers with a cheap fit do learn them, and are cross-validated."""

    @classmethod
    def of(cls, given: Sequence[tuple[str, str]], made: Sequence[tuple[str, str]], share: float) -> "TrainingRows":
        """Builds the rows from (query, slug) pairs. `made` ones, such as a slug's own words, never calibrate."""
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
        """Returns the queries of these rows, and their slugs."""
        chosen = np.arange(len(self.queries))[rows]
        return [self.queries[at] for at in chosen], [self.slugs[at] for at in self.targets_R[chosen]]


def _calibration_rows(queries: list[str], targets: list[int], share: float) -> list[int]:
    """Picks that share of each slug's rows. It skips repeated queries, which a fit that knows them would score."""
    keys = [hashlib.blake2b(essence(query), digest_size=8).digest() for query in queries]
    copies = Counter(keys)
    left = Counter(targets)
    chosen = []
    share = min(share, _MOST_CALIBRATION_ROWS / len(targets))
    due = 0.0
    for at in sorted(range(len(targets)), key=lambda at: (targets[at], keys[at])):
        due += share
        if due >= 1 and copies[keys[at]] == 1 and left[targets[at]] > 1:
            due = due - 1
            left[targets[at]] = left[targets[at]] - 1
            chosen.append(at)
    return sorted(chosen)
