"""Binary tables: Parquet and Arrow as pyarrow and the datasets library write them."""

import datetime
import decimal
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from staticfire.config.errors import InputError, StaticfireError
from staticfire.data.readers.columns import (
    Row,
    Wanted,
    require_columns,
    unused_columns,
)
from staticfire.data.readers.decoding import DataFile

_BATCH_ROWS = 256
_NARROW_FLOATS = {"float": np.float32, "halffloat": np.float16}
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
    """Reads Arrow's stream format, which save_to_disk writes, and its file format, which is also called Feather."""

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
    """Names a ClassLabel, spells decimals and dates, and drops the nulls with which Arrow makes objects alike."""
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if class_names and type(value) is int:
        return class_names[value] if 0 <= value < len(class_names) else None
    if isinstance(value, list):
        return [as_meant(child, None, depth) for child in value]
    if isinstance(value, dict):  # a message's own nulls stay: they are its empty content
        return {key: as_meant(child, None, depth + 1) for key, child in value.items() if child is not None or not depth}
    return value


def class_names_of(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the class names of each ClassLabel column, from the features as the datasets library stores them."""
    labels = {name: each for name, each in features.items() if isinstance(each, dict)}
    return {name: each["names"] for name, each in labels.items() if each.get("_type") == "ClassLabel"}


def _rows(
    file: DataFile, text_field: Wanted, kind: str, opened: Callable[[BinaryIO], tuple[Any, _Batches]]
) -> Iterator[Row]:
    number = 0
    with file.open() as content:
        try:
            schema, batches = opened(content)
            partition = {name: value for name, value in file.partition.items() if name not in schema.names}
            columns = [*schema.names, *partition]
            positions = require_columns(columns, text_field, str(file.path))
            wanted = [columns[i] for i in positions]
            unused = unused_columns(columns, positions)
            narrow = [each.name for each in schema if each.name in wanted and str(each.type) in _NARROW_FLOATS]
            stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            names = class_names_of(stored.get("info", {}).get("features") or {}) if file.rules.names_classes else {}
            for batch in batches([name for name in wanted if name not in partition] or schema.names[:1]):
                for cells in batch.to_pylist():
                    number += 1
                    cells |= partition
                    for name in narrow if file.rules.reads_tables_as_shown else ():  # 0.1, and not 0.10000000149
                        cells[name] = cells[name] and float(
                            str(_NARROW_FLOATS[str(schema.field(name).type)](cells[name]))
                        )
                    meant = {name: as_meant(cells[name], names.get(name)) for name in wanted}
                    yield Row(f"{file.path}, row {number}", meant, unused)
        except StaticfireError:
            raise
        except Exception as error:  # of pyarrow, or of whichever library decompresses
            raise InputError(
                f"{file.path}, row {number + 1}: this {kind} file is cut short or damaged ({error}). Copy it again."
            ) from error
