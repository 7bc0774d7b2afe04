"""Excel workbooks. Each sheet that has the wanted columns gives its rows."""

import datetime
import itertools
from collections.abc import Iterator

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.data.readers.columns import Row, Wanted, find_columns, no_text_column, unused_columns
from staticfire.data.readers.csv_rows import HEADER_SEARCH_LINES
from staticfire.data.readers.decoding import DataFile

_Sheet = list[list[str]]


def read_workbook(file: DataFile, text_field: Wanted) -> Iterator[Row]:
    sheets = {name: rows for name, rows in _sheets(file).items() if any(map(any, rows))}
    headers = {name: _header(rows, text_field, f"{file.path}, sheet {name!r}") for name, rows in sheets.items()}
    if sheets and not any(headers.values()):
        widest = max((row for rows in sheets.values() for row in rows[:5]), key=lambda row: sum(map(bool, row)))
        raise no_text_column([name for name in widest if name], text_field, str(file.path))
    done, total = 0, sum(map(len, sheets.values()))
    for name, rows in sheets.items():
        where = f"{file.path}, sheet {name!r}"
        if not (header := headers[name]):
            warn(f"{where} is not read: it lacks the columns.")
            continue
        line, positions = header
        if any(map(any, rows[: line - 1])):
            say(f"{where}: the header is in row {line}; what stands above it is not read.")
        names, unused = rows[line - 1], unused_columns(rows[line - 1], positions)
        for number, cells in enumerate(rows[line:], line + 1):
            file.share_read = (done := done + 1) / total
            if cells != names:  # joined exports repeat their header
                picked = {names[i]: cells[i] for i in positions} if any(map(str.strip, cells)) else {}
                yield Row(f"{where}, row {number}", dict(picked), unused)


def _sheets(file: DataFile) -> dict[str, _Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    with file.open() as content:
        try:
            book = CalamineWorkbook.from_filelike(content)
            cells = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
        except CalamineError as error:
            raise InputError(
                f"{file.path} is no Excel workbook, or is cut short, damaged or locked ({error}). Save it again."
            ) from error
    return {name: [list(map(_as_typed, row)) for row in rows] for name, rows in cells.items()}


def _as_typed(value: object) -> str:
    """A workbook stores what looks like a number, a date or a truth value as one."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    return value.isoformat(" ") if isinstance(value, datetime.datetime) else str(value)


def _header(rows: _Sheet, text_field: Wanted, where: str) -> tuple[int, list[int]] | None:
    """The number of the header's row, and the positions of the wanted columns."""
    filled = ((number, row) for number, row in enumerate(rows[:HEADER_SEARCH_LINES], 1) if any(row))
    found = ((number, find_columns(row, text_field, f"{where}, row {number}")) for number, row in filled)
    # A title can look like a header, but then the real one follows at once.
    run = itertools.takewhile(lambda each: each[1], itertools.dropwhile(lambda each: not each[1], found))
    headers = [(number, positions) for number, positions in run if positions]
    return max(headers, key=lambda each: sum(map(bool, rows[each[0] - 1])), default=None)
