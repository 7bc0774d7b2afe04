"""Binary tables: Parquet and Arrow as pyarrow and the datasets library write them, and Excel workbooks."""

import datetime
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, StaticfireError
from staticfire.data.readers.csv_rows import HEADER_SEARCH_LINES
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.documents import Row, Wanted, find_columns, no_text_column, require_columns, unused_columns

_BATCH_ROWS = 256
_Batches = Callable[[list[str]], Iterator[Any]]


def read_parquet(file: DataFile, text_field: Wanted) -> Iterator[Row]:
    def opened(content: BinaryIO) -> tuple[Any, _Batches]:
        import pyarrow.parquet

        # Without a buffer size, a whole row group is read at once, and that can be the whole file.
        table = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 16, pre_buffer=False)

        def batches(columns: list[str]) -> Iterator[Any]:
            done = 0
            for batch in table.iter_batches(batch_size=_BATCH_ROWS, columns=columns, use_threads=False):
                file.share_read = (done := done + len(batch)) / max(table.metadata.num_rows, 1)
                yield batch

        return table.schema_arrow, batches

    return _rows(file, text_field, "Parquet", opened)


def read_arrow(file: DataFile, text_field: Wanted) -> Iterator[Row]:
    """Arrow's stream format, which save_to_disk writes, and its file format, which is also called Feather."""

    def opened(content: BinaryIO) -> tuple[Any, _Batches]:
        import pyarrow.ipc

        is_file = content.read(6) == b"ARROW1"
        content.seek(0)
        reader = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(content)

        def batches(columns: list[str]) -> Iterator[Any]:
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                file.share_read = min(content.tell() / file.size, 1)
                yield from (batch.select(columns).slice(at, _BATCH_ROWS) for at in range(0, len(batch), _BATCH_ROWS))

        return reader.schema, batches

    return _rows(file, text_field, "Arrow", opened)


def as_meant(value: object, class_names: list[str] | None, depth: int = 0) -> object:
    """Gives a ClassLabel its name, and drops the nulls with which Arrow makes nested objects alike."""
    if class_names and type(value) is int:
        return class_names[value] if 0 <= value < len(class_names) else None
    if isinstance(value, list):
        return [as_meant(child, None, depth) for child in value]
    if isinstance(value, dict):  # a message's own nulls stay: they are its empty content
        return {key: as_meant(child, None, depth + 1) for key, child in value.items() if child is not None or not depth}
    return value


def class_names_of(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """By column, from the features as the datasets library stores them."""
    labels = {name: each for name, each in features.items() if isinstance(each, dict)}
    return {name: each["names"] for name, each in labels.items() if each.get("_type") == "ClassLabel"}


def _rows(
    file: DataFile, text_field: Wanted, kind: str, opened: Callable[[BinaryIO], tuple[Any, _Batches]]
) -> Iterator[Row]:
    number = 0
    with file.open() as content:
        try:
            schema, batches = opened(content)
            positions = require_columns(schema.names, text_field, str(file.path))
            wanted = [schema.names[i] for i in positions]
            unused = unused_columns(schema.names, positions)
            stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            names = {} if file.first_rules else class_names_of(stored.get("info", {}).get("features") or {})
            for batch in batches(wanted):
                for cells in batch.to_pylist():
                    number += 1
                    meant = {name: as_meant(cells[name], names.get(name)) for name in wanted}
                    yield Row(f"{file.path}, row {number}", meant, unused)
        except StaticfireError:
            raise
        except Exception as error:  # of pyarrow, or of whichever library decompresses
            raise InputError(
                f"{file.path}, row {number + 1}: this {kind} file is cut short or damaged ({error}). Copy it again."
            ) from error


_Sheet = list[list[str]]


def read_workbook(file: DataFile, text_field: Wanted) -> Iterator[Row]:
    sheets = {name: rows for name, rows in _sheets(file).items() if any(map(any, rows))}
    headers = {name: _header(rows, text_field, f"{file.path}, sheet {name!r}") for name, rows in sheets.items()}
    if sheets and not any(headers.values()):
        widest = max((row for rows in sheets.values() for row in rows[:5]), key=lambda row: sum(map(bool, row)))
        raise no_text_column([name for name in widest if name], text_field, str(file.path))
    done = 0
    total = sum(map(len, sheets.values()))
    for name, rows in sheets.items():
        where = f"{file.path}, sheet {name!r}"
        if not (header := headers[name]):
            warn(f"{where} is not read: it lacks the columns.")
            continue
        line, positions = header
        if any(map(any, rows[: line - 1])):
            say(f"{where}: the header is in row {line}; what stands above it is not read.")
        names = rows[line - 1]
        unused = unused_columns(rows[line - 1], positions)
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
