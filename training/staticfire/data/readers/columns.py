"""Which columns of a row hold its text. Every format with rows decides that here."""

from collections.abc import Sequence
from typing import NamedTuple

from staticfire.config.errors import InputError
from staticfire.data.readers.decoding import MAX_ROW_CHARS, row_too_long


class Row(NamedTuple):
    where: str
    """The file and line, for messages."""
    cells: dict[str, object]
    """The text columns, in the order in which they are joined."""
    unused: tuple[str, ...] = ()
    """The names of its other columns."""


class Columns(NamedTuple):
    """The columns of rows that are more than text. A row must have exactly one of the layouts."""

    layouts: Sequence[Sequence[str]]
    advice: str
    """The flags that name other columns."""
    optional: Sequence[str] = ()
    """Taken too, after the layout's, where a row has them."""
    exact_numbers: bool = False
    """Whether a JSON number keeps its spelling, as a `Number`. Otherwise it is a float."""
    all_others: bool = False
    """Whether every other column is taken too. Then the first layout that a row has counts."""


class Number(str):
    """A JSON number, as it was written."""


Wanted = str | Columns | None
"""The value of --text-field, or the columns themselves."""


def find_columns(names: Sequence[str], text_field: Wanted, where: str) -> list[int] | None:
    """The positions of the wanted columns, or None. Letter case and surrounding spaces do not matter."""
    folded = [fold(name) for name in names]
    if isinstance(text_field, Columns):
        options = [list(layout) for layout in text_field.layouts]
    else:
        options = [[text_field], text_field.split("+")] if text_field else [["text"], ["prompt", "response"]]
    found = [option for option in options if all(fold(name) in folded for name in option)]
    if not found:
        return None
    if isinstance(text_field, Columns) and text_field.all_others:
        found[0] += [name for name in names if fold(name) not in ("", *map(fold, found[0]))]
    elif isinstance(text_field, Columns):
        if len(found) > 1:
            both = ", and also ".join(" with ".join(option) for option in found)
            raise InputError(f"{where}: there is {both}. Choose with {text_field.advice}.")
        taken = set(map(fold, found[0]))
        found[0] += [name for name in text_field.optional if name in folded and name not in taken]
    elif len(found) > 1 and not text_field:
        raise InputError(
            f"{where}: there is a text column, and also prompt and response. "
            "Choose with --text-field text or --text-field prompt+response."
        )
    positions = []
    for name in found[0]:
        matches = [i for i, candidate in enumerate(folded) if candidate == fold(name)]
        if len(matches) > 1 and text_field:
            matches = [i for i in matches if names[i] == name] or matches
        if len(matches) > 1:
            raise InputError(f"{where}: {len(matches)} columns are named {name!r}. Rename all but one.")
        positions.append(matches[0])
    return positions


def require_columns(names: Sequence[str], text_field: Wanted, where: str) -> list[int]:
    positions = find_columns(names, text_field, where)
    if positions is None:
        raise no_text_column(names, text_field, where)
    return positions


def unused_columns(names: Sequence[str], positions: Sequence[int]) -> tuple[str, ...]:
    return tuple(name for position, name in enumerate(names) if position not in positions and name.strip())


def no_text_column(names: Sequence[str], text_field: Wanted, where: str) -> InputError:
    found = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    if isinstance(text_field, Columns):
        layouts = ", or ".join(" with ".join(map(repr, layout)) for layout in text_field.layouts)
        return InputError(f"{where}: no columns {layouts}; found {found}. Name others with {text_field.advice}.")
    wanted = repr(text_field) if text_field else "'text' (or 'prompt' and 'response')"
    return InputError(f"{where}: no column {wanted}; found {found}. Name the right one with --text-field.")


def cell_texts(row: Row) -> list[str]:
    """The row's text cells, of which a null one is empty."""
    texts = []
    for name, value in row.cells.items():
        try:
            text = value.decode() if isinstance(value, bytes) else "" if value is None else value
            if not isinstance(text, str):
                kind = {list: "a list", dict: "an object", int: "a number", float: "a number"}.get(type(text))
                raise InputError(
                    f"{row.where}: {name!r} holds {kind or type(text).__name__}, not text. "
                    "Correct it, or name another column with --text-field."
                )
            text.encode()
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            raise InputError(f"{row.where}: {name!r} is not valid Unicode ({error.reason}).") from None
        texts.append(text)
    if sum(map(len, texts)) > MAX_ROW_CHARS:
        raise row_too_long(row.where)
    return texts


def fold(name: str) -> str:
    return name.replace("\ufeff", "").strip().casefold()
