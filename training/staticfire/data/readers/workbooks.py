"""Excel workbooks. A cell is read as it is shown, which is what saving the sheet as CSV would give."""

import datetime
import functools
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.data.readers.columns import (
    HEADER_SEARCH_LINES,
    Row,
    Wanted,
    find_columns,
    is_title_above,
    known_names,
    no_columns,
    unused_columns,
)
from staticfire.data.readers.csv_rows import repeats_header
from staticfire.data.readers.decoding import DataFile
from staticfire.migrations.reading import Rules

_SAVE_AS_CSV = "Save the sheet as CSV, and give that."
_LITERAL = r'(?:"[^"]*"|\\.|\[\$[^\]]*\]|[-+$€£¥() ])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})(#*(,)?#*(0*))(?:\.(0*)(#*))?( ?%)?({_LITERAL})")
_UNSEEN = re.compile(r"[_*].|\[[a-zA-Z]+\]")
"""The parts of a number format that show no text: padding and colours."""
_PLAIN_DATE = re.compile(r"(yyyy-mm-dd|mm-dd-yy|m/d/yy(yy)?)?[ T]?(hh?:mm(:ss)?)?(;@)?")
"""ISO date formats, and those that Excel shows by the reader's region. All of them are read as ISO dates."""


@dataclass
class _Sheet:
    where: str
    rows: dict[int, dict[int, Any]]
    """The cells that the file has, by row and column. A grid could have a billion for one stray cell."""
    header: int = 0
    positions: list[int] | None = None

    def names(self, number: int) -> list[str]:
        cells = self.rows[number]
        filled = [column for column, cell in cells.items() if cell.value is not None]
        return [
            _typed(cells[column].value) if column in cells else "" for column in range(1, max(filled, default=0) + 1)
        ]


def read_workbook(file: DataFile, wanted: Wanted) -> Iterator[Row]:
    sheets = [_sheet(file, sheet) for sheet in _load(file, values=True).worksheets if _is_read(file, sheet)]
    sheets = [sheet for sheet in sheets if any(any(sheet.names(number)) for number in sheet.rows)]
    for sheet in sheets:
        _find_header(sheet, wanted, file.rules)
    tables = [sheet for sheet in sheets if sheet.positions]
    if sheets and not tables:
        rows = (sheet.names(number) for sheet in sheets for number in list(sheet.rows)[:5])
        raise no_columns(list(filter(None, max(rows, key=lambda row: sum(map(bool, row))))), wanted, str(file.path))
    # A sheet of notes lists the columns' names one below another, so one of its rows looks like a header.
    plain = [sheet for sheet in tables if not (file.rules.reads_tables_as_shown and _is_about_columns(sheet))] or tables
    formulas = functools.cache(lambda: _load(file, values=False))
    done = 0
    for sheet in sheets:
        if not any(sheet is each for each in plain):
            warn(f"{sheet.where} is not read: it lacks the columns.")
            continue
        for row in _rows(file, sheet, formulas):
            done += 1
            file.share_read = done / sum(len(each.rows) for each in plain)
            yield row


def _load(file: DataFile, values: bool) -> Any:
    """Loads the workbook. Without `values`, a cell holds its formula and not its result."""
    import openpyxl

    with file.open() as content, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about charts and styles that could not be written back
        try:
            return openpyxl.load_workbook(io.BytesIO(content.read()), data_only=values, keep_links=False)
        except Exception as error:  # of zipfile, of the XML parser, or its own
            raise InputError(
                f"{file.path} is no Excel workbook, or is cut short, damaged or locked ({error}). Save it again."
            ) from error


def _is_read(file: DataFile, sheet: Any) -> bool:
    if is_hidden := sheet.sheet_state != "visible" and file.rules.reads_tables_as_shown:
        warn(f"{file.path}, sheet {sheet.title!r} is not read: it is hidden.")
    return not is_hidden


def _sheet(file: DataFile, sheet: Any) -> _Sheet:
    rows: dict[int, dict[int, Any]] = {}
    for (row, column), cell in sorted(sheet._cells.items()):  # its public ways make a cell for every empty place
        rows.setdefault(row, {})[column] = cell
    for merged in sheet.merged_cells.ranges if file.rules.reads_tables_as_shown else ():
        for row in range(merged.min_row + 1, merged.max_row + 1):
            rows.setdefault(row, {})[merged.min_col] = merged.start_cell
    return _Sheet(f"{file.path}, sheet {sheet.title!r}", rows)


def _find_header(sheet: _Sheet, wanted: Wanted, rules: Rules) -> None:
    rows = [(number, sheet.names(number)) for number in sheet.rows if number <= HEADER_SEARCH_LINES]
    found = (
        (number, row, find_columns(row, wanted, f"{sheet.where}, row {number}")) for number, row in rows if any(row)
    )
    # A title can look like a header, but then the real one follows at once, or has more of the usual names.
    rest = itertools.dropwhile(lambda each: not each[2], found)
    if run := list(itertools.takewhile(lambda each: each[2], rest)):
        sheet.header, names, sheet.positions = max(run, key=lambda each: sum(map(bool, each[1])))
        for number, row in rows if rules.reads_tables_as_shown else ():
            if number > sheet.header and is_title_above(names, row):
                sheet.header = number
                sheet.positions = find_columns(row, wanted, f"{sheet.where}, row {number}")
                return


def _is_about_columns(sheet: _Sheet) -> bool:
    header = sheet.names(sheet.header)
    above = (sheet.names(number) for number in sheet.rows if number < sheet.header)
    return known_names(header) < 2 and any(sum(map(bool, row)) >= sum(map(bool, header)) > 1 for row in above)


def _rows(file: DataFile, sheet: _Sheet, formulas: Callable[[], Any]) -> Iterator[Row]:
    assert sheet.positions
    if any(any(sheet.names(number)) for number in sheet.rows if number < sheet.header):
        say(f"{sheet.where}: the header is in row {sheet.header}; what stands above it is not read.")
    names = sheet.names(sheet.header)
    unused = unused_columns(names, sheet.positions)
    for number, cells in sheet.rows.items():
        where = f"{sheet.where}, row {number}"
        typed = sheet.names(number)
        if number <= sheet.header or (len(typed) == len(names) and repeats_header(typed, names, file.rules)):
            continue
        try:
            picked = {names[at]: _text(cells.get(at + 1), file.rules, formulas) for at in sheet.positions}
        except ValueError as error:
            file.bad_rows.add(f"{where}: {error}")
        else:
            yield Row(where, dict(picked) if any(map(str.strip, typed)) else {}, unused)


def _text(cell: Any, rules: Rules, formulas: Callable[[], Any]) -> str:
    """Returns the text that a cell shows, and raises ValueError if that is not certain."""
    if cell is None:
        return ""
    value = cell.value
    if not rules.reads_tables_as_shown:
        return "" if cell.data_type == "e" else _typed(value)
    if cell.data_type == "e":
        raise ValueError(f"the cell {cell.coordinate} shows the error {value}. Correct it.")
    if value is None and cell.data_type == "n" and formulas()[cell.parent.title][cell.coordinate].data_type == "f":
        raise ValueError(
            f"the formula in {cell.coordinate} has no saved value. Open the workbook in a spreadsheet, and save it."
        )
    if value is None or isinstance(value, str | bool) or cell.number_format in ("General", "@"):
        return _typed(value)
    if isinstance(value, int | float):
        shown = _formatted(value, cell.number_format)
    else:
        shown = _typed(value) if _PLAIN_DATE.fullmatch(cell.number_format.lower().replace("\\", "")) else None
    if shown is None:
        raise ValueError(
            f"the cell {cell.coordinate} holds {_typed(value)}, and shows it in the format {cell.number_format!r}. "
            + _SAVE_AS_CSV
        )
    return shown


def _typed(value: object) -> str:
    """Returns a value as it was typed. A workbook stores what looks like a number, a date or a boolean as one."""
    from openpyxl.utils.escape import unescape

    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else unescape(str(value))


def _formatted(value: float, number_format: str) -> str | None:
    """Returns a number as its format shows it, or None if that is more than digits, a percent sign and fixed text."""
    sections = _UNSEEN.sub("", number_format).split(";")
    section = 2 if value == 0 and sections[2:] else 1 if value < 0 and sections[1:] else 0
    if not (match := _NUMBER_FORMAT.fullmatch(sections[section])) or not match[2]:
        return None
    before, _, comma, zeros, places, optional, percent, after = (part or "" for part in match.groups())
    number = Decimal(f"{abs(value):.15g}") * (100 if percent else 1)
    number = number.quantize(Decimal(10) ** -len(places + optional), ROUND_HALF_UP, Context(400))
    whole, _, fraction = f"{number:f}".partition(".")
    whole = f"{int(whole):{comma}}".zfill(len(zeros)) if zeros or int(whole) else ""
    point = "." + fraction.rstrip("0").ljust(len(places), "0") if places or optional else ""
    sign = "-" if value < 0 and not section and number else ""
    return f"{sign}{_literal(before)}{whole}{point}{percent}{_literal(after)}".strip()


def _literal(text: str) -> str:
    return re.sub(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]', lambda match: "".join(match.groups("")), text)
