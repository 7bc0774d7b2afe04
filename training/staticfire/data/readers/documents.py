"""Documents: which columns of a row hold its text, and that text cleaned, the same however the file was saved."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from staticfire.config.errors import InputError
from staticfire.data.flags import DataFlags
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


PIECE_CHARS = 16_384

# Places where a byte-level pre-tokenizer splits anyway, so that cutting there changes no token.
_CUTS = [re.compile(r".*\S\n(?=\S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL)]

# Blank lines, and a single space, which is padding. More is indentation.
_PADDING = re.compile(r"(?:\s*\n)?(?:[^\S\t\n](?=\S))?")
_USUAL = DataFlags()


class Document(NamedTuple):
    pieces: Iterable[str]
    """No pieces means a blank row or an empty file."""
    prompt: str | None = None
    """The first of several columns. Rows that share it stay on one side of the held-out split."""


def row_document(row: Row, flags: DataFlags = _USUAL) -> Document:
    texts = cleaned_cells(row, flags)
    prompt = texts[0] if len(texts) > 1 and texts[0] else None
    return Document(_in_pieces(["\n".join(text for text in texts if text)]), prompt)


def text_document(blocks: Iterable[str], *, keep_line_breaks: bool, verbatim: bool = False) -> Document:
    return Document(_in_pieces(blocks if verbatim else _trimmed(blocks, keep_line_breaks)))


def cut_near(text: str, limit: int) -> int:
    """A place to cut, at `limit` or in the half before it."""
    for pattern in _CUTS:
        if match := pattern.match(text, limit // 2, limit + 1):
            return match.end()
    while limit > 1 and limit < len(text) and unicodedata.combining(text[limit]):
        limit -= 1
    return limit


def cleaned_cells(row: Row, flags: DataFlags) -> list[str]:
    texts = cell_texts(row)
    for name, text in zip(row.cells, texts, strict=True):
        if "\0" in text and not flags.first_rules:
            raise InputError(f"{row.where}: {name!r} holds a NUL character, so it is binary data. Remove it.")
    if flags.verbatim:
        return texts
    return [clean_cell(text).strip() if flags.first_rules else clean_cell(text) for text in texts]


def clean_cell(text: str) -> str:
    """Composes accents, and trims all but the first line's indentation."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    text = unicodedata.normalize("NFC", text).rstrip()
    padding = _PADDING.match(text)
    return text[padding.end() :] if padding else text


def _trimmed(blocks: Iterable[str], keep_line_breaks: bool) -> Iterator[str]:
    """Compose accents, and drop blank lines at both ends and spaces at the ends of lines."""

    def trim(line: str) -> str:
        # In Markdown, two spaces at the end of a line are a line break.
        is_break = keep_line_breaks and line.endswith("  ") and not line.isspace()
        return line.rstrip(" \t") + ("  " if is_break else "")

    def clean(text: str) -> str:
        if " \n" in text or "\t\n" in text:
            text = "\n".join(trim(line) for line in text.split("\n"))
        return unicodedata.normalize("NFC", text)

    held = ""
    started = False
    for block in blocks:
        held += block
        if not started:
            held = held[held.rfind("\n", 0, len(held) - len(held.lstrip())) + 1 :]
            started = bool(held.strip())
        # The last word is held back: the next block may add an accent to it, or end the file.
        end = len(held.rstrip())
        cut = max(held.rfind(" ", 0, end), held.rfind("\n", 0, end), 0)
        cut = len(held[:cut].rstrip()) if end - cut < PIECE_CHARS else _before_a_letter(held, end - 8)
        yield clean(held[:cut])
        held = held[cut:]
    yield clean(held.rstrip())


def _before_a_letter(text: str, position: int) -> int:
    """Step back over marks and Hangul vowels and finals, which compose with what precedes them."""
    for cut in range(position, position - 64, -1):
        if not (unicodedata.category(text[cut]).startswith("M") or "\u1160" <= text[cut] <= "\u11ff"):
            return cut
    return position


def _in_pieces(texts: Iterable[str]) -> Iterator[str]:
    """Cut by the cleaned text alone, so that where a block of the file ended cannot matter."""
    held = ""
    for text in texts:
        held = held + text
        start = 0
        while len(held) - start > PIECE_CHARS:
            cut = cut_near(held[start : start + PIECE_CHARS + 1], PIECE_CHARS)
            yield held[start : start + cut]
            start += cut
        held = held[start:]
    if held:
        yield held
