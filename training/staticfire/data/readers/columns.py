"""The names that columns go by, and which of a table's columns and rows every stage takes by them."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from staticfire.config.errors import InputError

CONVERSATIONS = ("messages", "conversations")
PROMPTS = ("prompt", "instruction", "question", "problem", "query")
AFTER_THE_PROMPT = ("input", "context")
RESPONSES = ("response", "completion", "output")
ANSWERS = ("answer", "solution", "ground_truth", "reference", "target")
ASKED = ("prompt", *CONVERSATIONS, "text", *PROMPTS[1:], "input")
"""The columns in which `generate` looks for a prompt, in this order."""
GENERATED = ("completion", "finish_reason")
"""The columns that `generate --out` adds to each row."""
QUERIES = ("query", "text")
SLUGS = ("slug", "category", "label")
_KNOWN = {*CONVERSATIONS, *PROMPTS, *AFTER_THE_PROMPT, *RESPONSES, *ANSWERS, *QUERIES, *SLUGS, "chosen", "rejected"}
HEADER_SEARCH_LINES = 50

Layouts = Sequence[Sequence[str]]


class Row(NamedTuple):
    where: str
    """The file and line, for messages."""
    cells: dict[str, object]
    """The wanted columns, in the order of their layout."""
    unused: tuple[str, ...] = ()
    """The names of its other columns."""


class Columns(NamedTuple):
    """The columns of rows that are more than text. A row must have exactly one of the layouts."""

    layouts: Layouts
    advice: str
    """The flags that name other columns."""
    optional: Sequence[str] = ()
    """Columns that are also taken, after the layout's, where a row has them."""
    exact_numbers: bool = False
    """Whether a JSON number keeps its spelling, as a `Number`. Otherwise it is a float."""
    all_others: bool = False
    """Whether every other column is taken too. Then the first layout that a row has counts."""
    fallbacks: Sequence[Layouts] = ()
    """Less usual layouts. Each group counts only for a row that has none of those before it."""
    preferred: Layouts = ()
    """Layouts that count before all others. Of these, the first that a row has is taken."""
    in_file_order: bool = False
    """Whether a row's cells keep the order of the file, and not that of the layout."""


class Number(str):
    """A JSON number, as it was written."""


def exact_json(value: object, only_ascii: bool = True) -> str:
    """Returns a cell's value as JSON, in which each `Number` keeps its spelling."""
    if isinstance(value, dict):
        pairs = (f"{exact_json(str(key), only_ascii)}: {exact_json(each, only_ascii)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(exact_json(each, only_ascii) for each in value)}]"
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    return value if isinstance(value, Number) else json.dumps(text, ensure_ascii=only_ascii, default=str)


class NoColumnsError(InputError):
    """A row or a table has none of the layouts."""


Wanted = str | Columns | None
"""The value of --text-field, or the columns themselves."""


def combined(*names: Iterable[str]) -> list[list[str]]:
    """Returns the layouts that have one name of each group."""
    return list(map(list, itertools.product(*names)))


def find_columns(names: Sequence[str], wanted: Wanted, where: str) -> list[int] | None:
    """Returns the positions of the wanted columns. Letter case and surrounding spaces do not matter."""
    folded = [fold(name) for name in names]
    if isinstance(wanted, Columns):
        groups = [*([layout] for layout in wanted.preferred), wanted.layouts, *wanted.fallbacks]
    else:
        groups = [[[wanted], wanted.split("+")] if wanted else [["text"], ["prompt", "response"]]]
    matching = ([layout for layout in group if all(fold(name) in folded for name in layout)] for group in groups)
    if not (found := next(filter(None, matching), None)):
        return None
    chosen = list(found[0])
    taken = set(map(fold, chosen))
    if isinstance(wanted, Columns) and wanted.all_others:
        chosen += [name for name in names if fold(name) and fold(name) not in taken]
    elif isinstance(wanted, Columns):
        if len(found) > 1:
            both = ", and also ".join(" with ".join(layout) for layout in found)
            raise InputError(f"{where}: there is {both}. Choose with {wanted.advice}.")
        chosen += [name for name in wanted.optional if name in folded and name not in taken]
    elif len(found) > 1 and not wanted:
        raise InputError(
            f"{where}: there is a text column, and also prompt and response. "
            "Choose with --text-field text or --text-field prompt+response."
        )
    positions = []
    for name in chosen:
        matches = [i for i, candidate in enumerate(folded) if candidate == fold(name)]
        if len(matches) > 1 and wanted:
            matches = [i for i in matches if names[i] == name] or matches
        if len(matches) > 1:
            raise InputError(f"{where}: {len(matches)} columns are named {name!r}. Rename all but one.")
        positions.append(matches[0])
    return sorted(positions) if isinstance(wanted, Columns) and wanted.in_file_order else positions


def require_columns(names: Sequence[str], wanted: Wanted, where: str) -> list[int]:
    positions = find_columns(names, wanted, where)
    if positions is None:
        raise no_columns(names, wanted, where)
    return positions


def unused_columns(names: Sequence[str], positions: Sequence[int]) -> tuple[str, ...]:
    return tuple(name for position, name in enumerate(names) if position not in positions and name.strip())


def no_columns(names: Sequence[str], wanted: Wanted, where: str) -> NoColumnsError:
    found = listed(names) or "none"
    if isinstance(wanted, Columns):
        layouts = ", or ".join(" with ".join(map(repr, layout)) for layout in wanted.layouts)
        return NoColumnsError(f"{where}: no columns {layouts}; found {found}. Name others with {wanted.advice}.")
    column = repr(wanted) if wanted else "'text' (or 'prompt' and 'response')"
    return NoColumnsError(f"{where}: no column {column}; found {found}. Name the right one with --text-field.")


def known_names(cells: Sequence[str]) -> int:
    """Counts the cells that are usual names of columns. A header has more of them than a title or a row of data."""
    return sum(fold(cell) in _KNOWN for cell in cells)


def is_title_above(cells: Sequence[str], later: Sequence[str]) -> bool:
    """Returns whether a row with the wanted column is only a title, such as "Problem", above this later header."""
    return sum(map(bool, cells)) == 1 and known_names(later) > 1


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in itertools.islice(names, 20))


def fold(name: str) -> str:
    return name.replace("\ufeff", "").strip().casefold()
