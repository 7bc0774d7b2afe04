"""JSON and JSON Lines, streamed. People mix up the two names, so the content decides."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from staticfire.config.errors import InputError
from staticfire.data.readers.columns import (
    Columns,
    NoColumnsError,
    Number,
    Row,
    Wanted,
    find_columns,
    require_columns,
    unused_columns,
)
from staticfire.data.readers.decoding import MAX_ROW_CHARS, DataFile, row_too_long

MAX_NESTING = 32

_MOST_LAYOUTS = 1000
_NOT_SPACE = re.compile(r"\S")
_NEXT_ROW = re.compile(r'\n(?=[{"])')
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "train")
_WRAPPER = re.compile(rf'\{{\s*"(?:{"|".join(_WRAPPER_KEYS)})"\s*:\s*(?=\[\s*\{{)')


class _Object(list[tuple[str, Any]]):
    """An object's pairs. A dict would silently drop one of two values with the same key."""


class _BadValue(InputError):
    """A fault of one row, and not of the file beneath it."""


class SingleObjectError(InputError):
    """All of the file is one object, which lacks the columns. Beside other files, it describes them."""


def read_json_rows(file: DataFile, text_field: Wanted) -> Iterator[Row]:
    bare_text = ["text"] in text_field.layouts if isinstance(text_field, Columns) else not text_field
    exact = isinstance(text_field, Columns) and text_field.exact_numbers
    layouts: dict[tuple[str, ...], tuple[list[int], tuple[str, ...]]] = {}

    def row_of(value: object, where: str) -> Row:
        if type(value) is str and bare_text:
            return Row(where, {"text": value})
        if not isinstance(value, _Object):
            raise InputError(f'{where}: a row must be an object, such as {{"text": "..."}}.')
        if not value:
            return Row(where, {})
        if (names := tuple(name for name, _ in value)) not in layouts:
            if len(layouts) == _MOST_LAYOUTS:
                layouts.clear()
            layouts[names] = (positions := require_columns(names, text_field, where)), unused_columns(names, positions)
        positions, unused = layouts[names]
        return Row(where, {names[i]: _plain(value[i][1]) for i in positions}, unused)

    scanner = _Scanner(file, Number if exact else float)
    for line, value in scanner.rows():
        where = file.where(line)
        inner = _wrapped_rows(value, text_field, where) if isinstance(value, _Object) else None
        for number, each in enumerate(inner or [value], 1):
            try:
                row = row_of(each, f"{where}, row {number}" if inner else where)
            except InputError as error:
                if isinstance(error, NoColumnsError) and not inner and scanner.is_only_value():
                    raise SingleObjectError(str(error)) from None
                file.bad_rows.add(error, alone=bool(layouts))
            else:
                yield row


def _plain(value: object) -> object:
    if isinstance(value, _Object):
        return {name: _plain(child) for name, child in value}
    return [_plain(child) for child in value] if isinstance(value, list) else value


def _wrapped_rows(pairs: _Object, text_field: Wanted, where: str) -> list[_Object] | None:
    """Returns the rows of a table that pandas wrote, or of `{"data": [rows]}` if one list alone could be meant."""
    if pairs and type(pairs[0][1]) is not str and (rows := _pandas_rows(pairs)):
        return rows
    lists = [v for _, v in pairs if type(v) is list and v and all(isinstance(x, _Object) for x in v)]
    if len(lists) != 1 or find_columns([name for name, _ in pairs], text_field, where):
        return None
    return lists[0] if find_columns([name for name, _ in lists[0][0]], text_field, where) else None


def _pandas_rows(pairs: _Object) -> list[_Object] | None:
    """Returns the rows of a table from pandas' `to_json`, by default an object per column, keyed by row number."""
    parts = dict(pairs)
    if {"columns", "data"} <= parts.keys() <= {"columns", "data", "index"} and type(parts["data"]) is list:
        fits = (type(row) is list and len(row) == len(parts["columns"]) for row in parts["data"])
        is_table = type(parts["columns"]) is list and all(isinstance(name, str) for name in parts["columns"])
        return (
            [_Object(zip(parts["columns"], row, strict=True)) for row in parts["data"]]
            if is_table and all(fits)
            else None
        )
    if not all(isinstance(value, _Object) for value in parts.values()):
        return None
    if all(map(str.isdecimal, parts)):
        return list(parts.values())
    numbers = [key for key, _ in pairs[0][1]]
    if not all(map(str.isdecimal, numbers)) or any([key for key, _ in cells] != numbers for _, cells in pairs):
        return None
    return [_Object((name, cells[at][1]) for name, cells in pairs) for at in range(len(numbers))]


def _too_deep(value: object, depth: int = 1) -> bool:
    if not isinstance(value, list):
        return False
    children = [child for _, child in value] if isinstance(value, _Object) else value
    return depth > MAX_NESTING or any(_too_deep(child, depth + 1) for child in children if isinstance(child, list))


class _Scanner:
    """Walks the top level of a file itself, and leaves each row to the standard library's decoder."""

    def __init__(self, file: DataFile, number: Callable[[str], object]) -> None:
        self.file = file
        self.blocks = file.blocks(of_rows=True)
        self.decoder = json.JSONDecoder(object_pairs_hook=_Object, parse_int=number, parse_float=number)
        self.text = ""
        self.position = 0
        self._values = 0
        self.line = file.first_line

    def rows(self) -> Iterator[tuple[int, object]]:
        while first := self._peek():
            self._values += 1
            if first == "[":
                self._values += 1
                yield from self._array()
            elif self.line == 1 and (wrapper := _WRAPPER.match(self.text, self.position)) and self._is_huge():
                self._move_to(self.position + len(wrapper[0]))
                yield from self._array()
                self._expect("}")
            else:
                try:
                    yield self.line, self._value()
                except _BadValue as error:
                    self._skip_row(error)
                if self._peek() == ",":
                    self._expect(",")

    def is_only_value(self) -> bool:
        """Returns whether the row that was yielded last is all of the file."""
        return self._values == 1 and self.file.start is None and not self._peek()

    def _skip_row(self, error: InputError) -> None:
        """Skips to the next line that begins as a row does. Within an array no line is a safe place to resume."""
        if not self.file.bad_rows.most:
            self.file.bad_rows.add(error)
        first = self.line
        while not (match := _NEXT_ROW.search(self.text, self.position)):
            self._move_to(max(len(self.text) - 1, self.position))
            if not self._read(1):
                break
        self._move_to(match.start() if match else max(len(self.text.rstrip()), self.position))
        self.file.bad_rows.add(f"{error}{f' Lines {first} to {self.line} are left out.' if self.line > first else ''}")

    def _is_huge(self) -> bool:
        """Returns whether the object here is too long for a row, and so must be a wrapper around the rows."""
        self._read(MAX_ROW_CHARS)
        try:
            self.decoder.raw_decode(self.text, self.position)
        except (json.JSONDecodeError, RecursionError):
            return True
        return False

    def _array(self) -> Iterator[tuple[int, object]]:
        self._expect("[")
        while self._peek() != "]":
            yield self.line, self._value()
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")

    def _value(self) -> object:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.position)
                break
            except RecursionError:
                raise self._nested_too_deeply() from None
            except json.JSONDecodeError as error:
                # No token spans lines, so an error with a line end after it is not for want of text.
                if self.text.find("\n", error.pos) >= 0:
                    raise self._invalid(error) from None
                if len(self.text) - self.position > MAX_ROW_CHARS:
                    near_end = error.msg.startswith("Unterminated") or len(self.text) - error.pos < 16
                    where = self.file.where(self.line)
                    raise (_BadValue(row_too_long(where)) if near_end else self._invalid(error)) from None
                if not self._read(len(self.text) - self.position):
                    raise self._invalid(error) from None
        if end - self.position > MAX_ROW_CHARS:
            raise _BadValue(row_too_long(self.file.where(self.line)))
        if _too_deep(value):
            raise self._nested_too_deeply()
        self._move_to(end)
        return value

    def _peek(self) -> str:
        """Returns the next character that is not a space, or nothing at the end of the file."""
        while not (match := _NOT_SPACE.search(self.text, self.position)):
            self._move_to(len(self.text))
            if not self._read(1):
                return ""
        self._move_to(match.start())
        return match[0]

    def _expect(self, character: str) -> None:
        if (found := self._peek()) != character:
            instead = f"found {found!r}" if found else "the file is cut short"
            raise self.file.refuse(self.line, f"not valid JSON: expected {character!r}, but {instead}.")
        self._move_to(self.position + 1)

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read(self, characters: int) -> bool:
        parts = [self.text[self.position :]]
        added = 0
        for block in self.blocks:
            parts.append(block)
            added += len(block)
            if added > characters:
                break
        self.text = "".join(parts)
        self.position = 0
        return added > 0

    def _nested_too_deeply(self) -> InputError:
        return _BadValue(self.file.refuse(self.line, f"a row may nest {MAX_NESTING} levels deep at most. Flatten it."))

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        line = self.line + self.text.count("\n", self.position, error.pos)
        rest = self.text[error.pos : error.pos + 30]
        if rest.startswith("```"):
            cause = "a Markdown code fence. Remove it, and the one at the end."
        elif rest.startswith(("//", "/*", "#")):
            cause = "a comment, which JSON does not allow. Remove it."
        elif not rest.strip() or error.msg.startswith("Unterminated"):
            cause = "the file is cut short in the middle of a row. Copy it again, or remove that row."
        else:
            begun = f" in the row that begins on line {self.line}" if line != self.line else ""
            cause = f"not valid JSON{begun}: {error.msg.removesuffix(' at')} at {rest!r}. Correct that row."
        return _BadValue(self.file.refuse(line, cause))
