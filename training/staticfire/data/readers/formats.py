"""The format that a file's name tells, and the reader of each."""

import functools
import re
from collections.abc import Iterator
from pathlib import PurePath

from staticfire.data.readers.columns import Row, Wanted
from staticfire.data.readers.csv_rows import read_csv
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.json_rows import read_json_rows
from staticfire.data.readers.tables import read_arrow, read_parquet
from staticfire.data.readers.workbooks import read_workbook
from staticfire.migrations.reading import TODAY, Rules, first_ending

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".rst": "text",
    ".md": "markdown",
    ".markdown": "markdown",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".jl": "json",
    ".jsonlines": "json",
    ".tab": "tsv",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
PLAIN_TEXT = ("text", "markdown")
"""The formats that have no rows."""

# Compression, and the numbers that log rotation, `split -d` and sharded writers append.
_WRAPPING = re.compile(r"(\.(gz|gzip|zst|zstd|xz|bz2|zip)|[.-]\d+(-of-\d+)?)+$")


def bare_name(path: PurePath) -> PurePath:
    return PurePath(_WRAPPING.sub("", path.name.lower()))


def file_format(path: PurePath, rules: Rules = TODAY) -> str | None:
    if path.suffix.lower() == ".zip" and not rules.checks_folder_names:
        return None
    return FORMATS.get(bare_name(path).suffix if rules.knows_folders else first_ending(path))


def is_source_code(path: PurePath) -> bool:
    return not file_format(path) and _has_lexer(f"a{path.suffix}" if path.suffix else path.name)


@functools.cache
def _has_lexer(name: str) -> bool:
    from pygments.lexers import find_lexer_class_for_filename

    compiled = name.endswith((".mo", ".lock"))  # Pygments knows these as Modelica and TOML
    return not compiled and find_lexer_class_for_filename(name) is not None


def read_rows(file: DataFile, kind: str, wanted: Wanted) -> Iterator[Row]:
    if kind in ("csv", "tsv"):
        return read_csv(file, wanted, "," if kind == "csv" else "\t")
    readers = {"json": read_json_rows, "parquet": read_parquet, "arrow": read_arrow, "xlsx": read_workbook}
    return readers[kind](file, wanted)
