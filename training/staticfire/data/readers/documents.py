"""Documents: the text of a file or a row, cleaned so that it is the same however the file was saved."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from staticfire.config.errors import InputError
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import Row
from staticfire.data.readers.decoding import MAX_ROW_CHARS, row_too_long


def cell_texts(row: Row) -> list[str]:
    """Returns the row's text cells, of which a null one is empty."""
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
    """Returns a place to cut, at `limit` or in the half before it."""
    for pattern in _CUTS:
        if match := pattern.match(text, limit // 2, limit + 1):
            return match.end()
    while limit > 1 and limit < len(text) and unicodedata.combining(text[limit]):
        limit -= 1
    return limit


def cleaned_cells(row: Row, flags: DataFlags) -> list[str]:
    texts = cell_texts(row)
    for name, text in zip(row.cells, texts, strict=True):
        if "\0" in text and flags.rules.checks_cells:
            raise InputError(f"{row.where}: {name!r} holds a NUL character, so it is binary data. Remove it.")
    if flags.verbatim:
        return texts
    return [clean_cell(text) if flags.rules.keeps_indentation else clean_cell(text).strip() for text in texts]


def clean_cell(text: str) -> str:
    """Composes accents, and trims all but the first line's indentation."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
    text = unicodedata.normalize("NFC", text).rstrip()
    padding = _PADDING.match(text)
    return text[padding.end() :] if padding else text


def _trimmed(blocks: Iterable[str], keep_line_breaks: bool) -> Iterator[str]:
    """Composes accents, and drops blank lines at both ends and spaces at the ends of lines."""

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
    """Steps back over marks and Hangul vowels and finals, which compose with what precedes them."""
    for cut in range(position, position - 64, -1):
        if not (unicodedata.category(text[cut]).startswith("M") or "\u1160" <= text[cut] <= "\u11ff"):
            return cut
    return position


def _in_pieces(texts: Iterable[str]) -> Iterator[str]:
    """Cuts the cleaned text into pieces by its content alone, so that the file's block boundaries cannot matter."""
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
