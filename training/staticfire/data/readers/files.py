"""A list of files, here or on the Hub, as documents or as rows. A file on the Hub is read by ranges of bytes."""

import functools
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, StaticfireError, UnreachableError
from staticfire.config.hub import diagnose, hub_call
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import (
    Columns,
    Number,
    Row,
    Wanted,
    exact_json,
    find_columns,
    listed,
    require_columns,
    unused_columns,
)
from staticfire.data.readers.decoding import BadRows, DataFile
from staticfire.data.readers.documents import Document, row_document, text_document
from staticfire.data.readers.formats import PLAIN_TEXT, read_rows
from staticfire.data.readers.json_rows import SingleObjectError
from staticfire.data.readers.tables import as_meant, class_names_of

T = TypeVar("T")


class _Ranges(io.RawIOBase):
    """A file on the Hub. Each read is one range request, with the usual retries."""

    def __init__(self, url: str, size: int) -> None:
        from huggingface_hub import HfFileSystem

        self._url = url
        self._size = size
        self._position = 0
        self._file = hub_call(f"open {url}", lambda: HfFileSystem().open(url, "rb", cache_type="none", size=size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        def fetch() -> bytes:
            self._file.seek(self._position)
            return self._file.read(len(buffer))

        content = hub_call(f"read {self._url}", fetch)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_on_hub(url: str, size: int, request_bytes: int) -> BinaryIO:
    return io.BufferedReader(_Ranges(url, size), request_bytes)


def with_datasets(repo: str, call: Callable[[Any], T]) -> T:
    """Runs `call(datasets)` with the Hub's retries, and explains its errors."""
    import datasets

    try:
        return hub_call(f"read hf:{repo}", lambda: call(datasets))
    except Exception as error:
        raise _explained(repo, error) from error


def streamed_rows(
    file: DataFile, repo: str, commit: str, subset: str | None, split: str, wanted: Wanted
) -> Iterator[Row]:
    """Yields the rows of a data set in any format that the datasets library knows, and updates `file.share_read`."""
    rows = with_datasets(repo, lambda lib: lib.load_dataset(repo, subset, split=split, revision=commit, streaming=True))
    total = getattr((rows.info.splits or {}).get(split), "num_examples", None)
    labels = class_names_of(rows.features.to_dict()) if rows.features and file.rules.names_classes else {}
    try:
        for number, cells in enumerate(rows, 1):
            file.share_read = number / total if total else 0
            where = f"hf:{repo}, row {number}"
            names = list(cells)
            positions = require_columns(names, wanted, where)
            picked = {name: as_meant(cells[name], labels.get(name)) for name in (names[i] for i in positions)}
            yield Row(where, picked, unused_columns(names, positions))
    except Exception as error:
        raise _explained(repo, error) from error


def _explained(repo: str, error: Exception) -> Exception:
    if isinstance(error, StaticfireError):
        return error
    if isinstance(error, ValueError | FileNotFoundError | RuntimeError):
        return InputError(f"Could not read hf:{repo}: {error} Check --subset and --split.")
    return UnreachableError(f"Could not read hf:{repo}: {diagnose(f'read hf:{repo}', error)[0]}.")


def rewritten(row: Row | str) -> str:
    """Returns the line that stands for a row, or for the message about a bad one, in a `REWRITTEN` file."""
    return exact_json({"bad": row} if isinstance(row, str) else row._asdict()) + "\n"


def read_rewritten(file: DataFile, wanted: Wanted) -> Iterator[Row]:
    number = Number if isinstance(wanted, Columns) and wanted.exact_numbers else float
    with file.open() as lines:
        for line in lines:
            if "bad" in (row := json.loads(line, parse_int=number, parse_float=number)):
                file.bad_rows.add(row["bad"])
            else:
                yield Row(row["where"], row["cells"], tuple(row["unused"]))


REWRITTEN = "rewritten"
"""In place of a format: the rows of a file that can only be read from its start, one in each line."""
WHOLE_DATASET = "dataset"
"""In place of a format: a Hub data set that only the datasets library can read, at OWNER/NAME@COMMIT@SPLIT."""


class File(NamedTuple):
    """A file or a stretch of one, as plain data, so that it can be sent to a worker."""

    location: str
    """A path, or an hf:// address."""
    size: int
    format: str
    request_bytes: int = 0
    """On the Hub, how much to ask for at a time."""
    start: int | None = None
    first_line: int = 1
    partition: tuple[tuple[str, str | None], ...] = ()
    """`start`, `first_line` and `partition` are as in `DataFile`."""
    has_company: bool = False
    """Whether it is one of a folder's files, so that the others may hold the data."""


@dataclass
class DataFiles:
    entries: list[File]
    bad_rows: BadRows = field(default_factory=BadRows)
    has_told: list[bool] = field(default_factory=list)
    """Empty until the user has been told which columns hold the text. Copies of this object share it."""
    _done: int = 0
    _open: DataFile | None = None

    def documents(self, flags: DataFlags) -> Iterator[Document]:
        for entry, file in self._opened(flags):
            if entry.format not in PLAIN_TEXT:
                for row in self._rows(entry, file, flags, flags.text_field):
                    if row.cells and not self.has_told:
                        self.has_told.append(True)
                        others = f" Not used: {listed(row.unused)}." if row.unused else ""
                        say(f"The text of {file.path} is in {listed(row.cells)}.{others}")
                    try:
                        yield row_document(row, flags)
                    except InputError as error:
                        self.bad_rows.add(error)
            elif flags.text_field and file.path == Path(flags.data):
                raise InputError(
                    f"{file.path} is read as plain text, which has no columns. Drop --text-field, "
                    "or end the file's name in .csv, .tsv, .json or .jsonl."
                )
            else:
                markdown = entry.format == "markdown"
                yield text_document(file.blocks(), keep_line_breaks=markdown, verbatim=flags.verbatim)

    def rows(self, flags: DataFlags, columns: Wanted) -> Iterator[Row]:
        for entry, file in self._opened(flags):
            if entry.format not in PLAIN_TEXT:
                yield from self._rows(entry, file, flags, columns)
            elif entry.has_company:
                warn(f"{file.path} is plain text, which has no rows, so it is not read.")
            else:
                yield from _rows_of_text(file, columns)

    def require_rows(self, columns: Columns) -> None:
        if all(entry.format in PLAIN_TEXT and entry.has_company for entry in self.entries):
            raise _not_rows(self.entries[0].location, columns)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    @property
    def is_remote(self) -> bool:
        return any(entry.request_bytes or entry.format == WHOLE_DATASET for entry in self.entries)

    def share_read(self) -> float | None:
        current = self._open.share_read * self._open.size if self._open else 0
        return (self._done + current) / max(self.size, 1)

    def _opened(self, flags: DataFlags) -> Iterator[tuple[File, DataFile]]:
        self._done = 0
        for entry in self.entries:
            self._open = file = DataFile(Path(entry.location.replace("hf://datasets/", "hf:", 1)), flags.encoding)
            file.bad_rows = self.bad_rows
            file.rules = flags.rules
            file.start = entry.start
            file.first_line = entry.first_line
            file.partition = dict(entry.partition)
            file.stored_bytes = entry.size
            if entry.request_bytes:
                file.remote = functools.partial(open_on_hub, entry.location, entry.size, entry.request_bytes)
            yield entry, file
            self._done += entry.size
            self._open = None

    def _rows(self, entry: File, file: DataFile, flags: DataFlags, wanted: Wanted) -> Iterator[Row]:
        try:
            if entry.format == WHOLE_DATASET:
                repo, commit, split = entry.location.split("@", 2)
                yield from streamed_rows(file, repo, commit, flags.subset, split, wanted)
            elif entry.format == REWRITTEN:
                yield from read_rewritten(file, wanted)
            else:
                yield from read_rows(file, entry.format, wanted)
        except SingleObjectError:
            if not entry.has_company:
                raise
            warn(f"{file.path} is not read: it is a single object, without the columns.")


def _rows_of_text(file: DataFile, columns: Wanted) -> Iterator[Row]:
    """Reads a .txt file as a TSV, because that is how Excel saves a table as Unicode Text."""
    assert isinstance(columns, Columns)
    if not find_columns(next(file.lines(), "").split("\t"), columns, file.where(1)):
        raise _not_rows(str(file.path), columns)
    return read_rows(file, "tsv", columns)


def _not_rows(name: str, columns: Columns) -> InputError:
    return InputError(
        f"{name} is read as plain text, and this job needs rows with {' and '.join(columns.layouts[0])}. Give a file "
        "whose name ends in .csv, .tsv, .json, .jsonl, .xlsx or .parquet."
    )
