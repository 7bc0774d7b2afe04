"""Writes answered rows in the format that a file's name tells, without holding them all in memory."""

import csv
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from staticfire.config.errors import InputError
from staticfire.config.storage import file_sha256, json_sha256, write_atomically
from staticfire.config.workspace import Workspace
from staticfire.data.readers.columns import GENERATED, Number, exact_json
from staticfire.data.readers.csv_rows import FORMULA

Lines = Callable[[], Iterator[str]]
"""Yields the rows anew at each call, as lines of JSON."""
_ROWS_IN_A_GROUP = 4096


def require_writable(out: Path, replace: bool, workspace: Workspace) -> None:
    """Refuses a name of no known format, and a file that would be lost. One that `generate` wrote may be replaced."""
    if out.suffix.lower() not in _WRITERS:
        raise InputError(f"--out {out} names no format. End it in one of {', '.join(_WRITERS)}.")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    if not next(folder for folder in out.absolute().parents if folder.exists()).is_dir():
        raise InputError(f"--out {out} lies under a file. Name another place.")
    if out.exists() and not replace and out.stat().st_size and not _receipt(out, workspace).exists():
        raise InputError(f"--out {out} exists, and is not as generate left it. Name another file, or give --replace.")


def write_rows(lines: Lines, out: Path, workspace: Workspace) -> None:
    with workspace.scratch(f"outputs/{json_sha256(str(out.absolute()))[:12]}") as scratch:
        _WRITERS[out.suffix.lower()](lines, written := scratch / out.name)
        deliver(written, out, workspace)


def deliver(written: Path, out: Path, workspace: Workspace) -> None:
    (receipt := _receipt(written, workspace)).parent.mkdir(parents=True, exist_ok=True)
    receipt.touch()
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, written)


def _receipt(file: Path, workspace: Workspace) -> Path:
    return workspace.cache / "outputs" / file_sha256(file)[:32]


def _write_lines(lines: Lines, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(lines())


def _write_array(lines: Lines, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(f"{',' if at else '['}\n{line.rstrip()}" for at, line in enumerate(lines()))
        file.write("\n]\n")


def _write_table(lines: Lines, path: Path) -> None:
    names = dict[str, None]()
    is_ascii = True
    for line in lines():
        names |= dict.fromkeys(json.loads(line))
        is_ascii &= line.isascii()
    header = sorted(names, key=lambda name: name in GENERATED)
    # Without a byte-order mark, Excel reads UTF-8 as the machine's own encoding.
    with path.open("w", encoding="ascii" if is_ascii else "utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter="," if path.suffix.lower() == ".csv" else "\t")
        writer.writerow(map(_cell, header))
        for line in lines():
            row = json.loads(line, parse_int=Number, parse_float=Number)
            writer.writerow(_cell(row.get(name)) for name in header)


def _cell(value: object) -> str:
    text = value if isinstance(value, str) else "" if value is None else exact_json(value, only_ascii=False)
    return f"'{text}" if FORMULA.match(text) else text


def _write_parquet(lines: Lines, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def groups() -> Iterator[list[object]]:
        rows = map(json.loads, lines())
        return iter(lambda: list(itertools.islice(rows, _ROWS_IN_A_GROUP)), [])

    try:
        schemas = [pa.schema(pa.array(group).type) for group in groups()]
        with pq.ParquetWriter(path, schema := pa.unify_schemas(schemas, promote_options="permissive")) as writer:
            for group in groups():
                writer.write_table(pa.Table.from_pylist(group, schema))
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise InputError(
            f"The rows do not fit a Parquet table: {error}. The answers are kept. Repeat with an --out in .jsonl."
        ) from error


_WRITERS = {".jsonl": _write_lines, ".json": _write_array, ".csv": _write_table, ".tsv": _write_table}
_WRITERS |= {".parquet": _write_parquet}
