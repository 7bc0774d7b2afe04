"""CSV and TSV as spreadsheets save them. The header is found by its names, and the separator with it."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.data.readers.columns import (
    GENERATED,
    HEADER_SEARCH_LINES,
    Row,
    Wanted,
    find_columns,
    fold,
    is_title_above,
    no_columns,
    unused_columns,
)
from staticfire.data.readers.decoding import MAX_ROW_CHARS, DataFile, row_too_long
from staticfire.migrations.reading import Rules

_SEPARATORS = ",;\t|"
FORMULA = re.compile(r"'*(?![-+]?\d+(\.\d+)?([eE][-+]?\d+)?\Z)[-=+@\t\r]")
"""A spreadsheet would run a cell that begins so. `generate --out` guards it by an apostrophe, which is not read."""
_KEPT_SPACE = "\ud800"  # which no decoded text has


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]
    positions: list[int]
    padded: bool
    """Whether a space follows each separator. Otherwise spaces at the start of a cell are its indentation."""
    padded_by_one: bool
    """Whether the padding is one space. More spaces would be there to align the columns."""
    tabs: int

    def is_whole_row(self, line: str) -> bool:
        """Returns whether a line is a whole row of a multi-column TSV. One that starts with a tab may be code."""
        return line.count("\t") == self.tabs > 0 and not line.startswith("\t")


def read_csv(file: DataFile, text_field: Wanted, usual_separator: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    head = list(itertools.islice(file.lines(), HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    header = _find_header(file, head, text_field, usual_separator)
    if len(header.names) == 1 and header.separator == ",":
        # One column shows no separator. Commas in some rows and not in others are then text, which a
        # program that separates with semicolons has no reason to quote.
        rows = [cells for cells in csv.reader(head[header.line :]) if any(cell.strip() for cell in cells)]
        if len({len(cells) for cells in rows}) > 1 and "," not in head[header.line - 1]:
            header = replace(header, separator=";")
    if any(line.strip() for line in head[: header.line - 1]):
        say(f"{file.path}: the header is on line {header.line}; what stands above it is not read.")

    def body() -> Iterator[str]:
        return itertools.islice(file.lines(), header.line, None)

    width = len(header.names)
    unused = unused_columns(header.names, header.positions)
    quoting = header.separator != "\t" or _is_quoted(file, body, header)
    is_generated = file.rules.reads_whole_rows and set(GENERATED) <= set(header.names)
    for line, cells in _records(file, body(), header, quoting):
        if is_generated:
            cells = [cell.removeprefix("'") if FORMULA.match(cell) else cell for cell in cells]
        if not any(cell.strip() for cell in cells):
            yield Row(file.where(line), {})
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            advice = f"Put text that holds {header.separator!r} in double quotes."
            if len(cells) < width:
                advice = "The row is cut short, or it is no data: complete it or remove it."
            cause = f"{len(cells)} cells, but the header on line {header.line} has {width}. {advice}"
            file.bad_rows.add(file.refuse(line, cause))
        elif not repeats_header([cell.lstrip(" ") for cell in cells[:width]], header.names, file.rules):
            yield Row(file.where(line), {header.names[i]: cells[i] for i in header.positions}, unused)


def repeats_header(cells: list[str], names: list[str], rules: Rules) -> bool:
    """Returns whether a row repeats the header, as joined exports do, not always in the same letter case."""
    may_differ = rules.reads_tables_as_shown and len(names) > 1
    return cells == names or (may_differ and all(fold(a) == fold(b) for a, b in zip(cells, names, strict=True)))


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _find_header(file: DataFile, head: list[str], text_field: Wanted, usual_separator: str) -> _Header:
    if head[0].startswith("```"):
        raise file.refuse(1, "a Markdown code fence. Remove it, and the one at the end.")
    separators = sorted(_SEPARATORS, key=lambda separator: separator != usual_separator)
    found: list[_Header] = []
    ended = False
    for number, line in enumerate(head, 1):
        for separator in separators:
            names = _split(line, separator)
            if ended and not (file.rules.reads_tables_as_shown and is_title_above(found[-1].names, names)):
                continue
            if positions := find_columns(names, text_field, file.where(number)):
                padded = not file.rules.keeps_indentation or _is_padded(head[number - 1 :], separator)
                by_one = padded and file.rules.keeps_indentation and "  " not in line.rstrip()
                found.append(_Header(number, separator, names, positions, padded, by_one, line.count("\t")))
                break
        # A title can look like a header ("Text, as exported"), but then the real one follows at once.
        if found and found[-1].line < number and line.strip(_SEPARATORS + " \n"):
            ended = True
    if not found:
        widest = max((_split(line, separator) for line in head[:5] for separator in separators), key=len)
        raise no_columns(widest, text_field, f"{file.path}, lines 1 to {len(head)}")
    first = found[0]
    last = found[-1]
    if first.separator == last.separator and first.positions == last.positions:
        return first if len(first.names) >= len(last.names) else last
    return last


def _is_padded(lines: list[str], separator: str) -> bool:
    """Returns whether spaces follow separators, as in `id, text`, or in `1, "a, b"` under a header without them."""
    cells = (cell for row in csv.reader(lines[1:], delimiter=separator) for cell in row)
    return f"{separator} " in lines[0].rstrip() or any(cell.startswith(' "') for cell in cells)


def _is_quoted(file: DataFile, body: Callable[[], Iterator[str]], header: _Header) -> bool:
    """Returns whether a TSV uses quoting. Most do not, so a cell may begin `"Yes," she said`, or only `"Yes`."""
    width = len(header.names)
    taken = list[str]()
    joined = 0
    reader = csv.reader(_noting(body(), taken), delimiter="\t", strict=True)
    try:
        for _ in reader:
            if not joined and len(taken) > 1:
                joined = header.line + reader.line_num - len(taken) + 1
            taken.clear()
    except csv.Error as error:
        if "expected after" in str(error):
            return False
        if not joined and len(taken) > 1 and width > 1:
            joined = header.line + reader.line_num - len(taken) + 1
    if not (joined and file.rules.checks_cells):
        return True
    if width == 1:
        warn(f"{file.where(joined)}: a cell in quotes spans lines. It is read as one row, as is any other such cell.")
    elif all(line.isspace() or header.is_whole_row(line) for line in body()):
        warn(f"{file.where(joined)}: a quote would join lines that are whole rows, so all quotes are read as text.")
        return False
    return True


def _noting(lines: Iterable[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _records(file: DataFile, lines: Iterable[str], header: _Header, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields each record with the line on which it begins. After a bad one, reading goes on at its second line."""
    options: Any = {"delimiter": header.separator, "quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE}
    line = header.line + 1
    rest = iter(lines)
    again = deque[str]()
    taken = list[str]()
    may_join = header.separator == "\t" and file.rules.checks_cells

    # Of the spaces after a separator, the first is padding. The reader would skip the indentation too.
    indentation = re.compile(f'(?<={re.escape(header.separator)} ) (?! *")') if header.padded_by_one else None

    def unread() -> Iterator[str]:
        while text := again.popleft() if again else next(rest, ""):
            yield indentation.sub(_KEPT_SPACE, text) if indentation else text

    while True:
        try:
            for cells in csv.reader(_noting(unread(), taken), **options, skipinitialspace=header.padded, strict=True):
                if len(taken) > 1 and may_join and all(map(header.is_whole_row, taken)):
                    raise csv.Error(f"it joins {len(taken)} lines that are whole rows")
                yield line, [cell.replace(_KEPT_SPACE, " ") for cell in cells] if indentation else cells
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            file.bad_rows.add(_explain(file, line, str(error)))
            again.extendleft(reversed(taken[1:]))
            line += 1
            taken.clear()


def _explain(file: DataFile, line: int, cause: str) -> InputError:
    if "field limit" in cause:
        return row_too_long(file.where(line))
    if "end of data" in cause:
        return file.refuse(line, "a quote opens and never closes. Close it, or see if the file is cut short.")
    return file.refuse(line, f'broken quoting ({cause}). Inside quotes, write a quote as "".')
