"""A list of files, here or on the Hub, as documents or as rows. A file on the Hub is read by ranges of bytes."""

import functools
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from staticfire.config.console import warn
from staticfire.config.errors import InputError, StaticfireError, UnreachableError
from staticfire.config.hub import diagnose, hub_call
from staticfire.data.flags import DataFlags
from staticfire.data.readers.decoding import BadRows, DataFile
from staticfire.data.readers.documents import (
    Columns,
    Document,
    Row,
    Wanted,
    require_columns,
    row_document,
    text_document,
    unused_columns,
)
from staticfire.data.readers.formats import PLAIN_TEXT, read_rows
from staticfire.data.readers.tables import as_meant, class_names_of

T = TypeVar("T")


class _Ranges(io.RawIOBase):
    """Each read is one request, with the Hub's retries."""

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
    """Runs `call(datasets)`."""
    import datasets

    try:
        return hub_call(f"read hf:{repo}", lambda: call(datasets))
    except Exception as error:
        raise _explained(repo, error) from error


def streamed_rows(
    file: DataFile, repo: str, commit: str, subset: str | None, split: str, wanted: Wanted
) -> Iterator[Row]:
    """Of a data set in any format that the library knows. `file` is told how far they have come."""
    rows = with_datasets(repo, lambda lib: lib.load_dataset(repo, subset, split=split, revision=commit, streaming=True))
    total = getattr((rows.info.splits or {}).get(split), "num_examples", None)
    labels = class_names_of(rows.features.to_dict()) if rows.features and not file.first_rules else {}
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


WHOLE_DATASET = "dataset"
"""In place of a format: a Hub data set that only the datasets library can read, at OWNER/NAME@COMMIT."""


class File(NamedTuple):
    """Plain data, so that it can be handed to a worker."""

    location: str
    """A path, or an hf:// address."""
    size: int
    format: str
    request_bytes: int = 0
    """On the Hub, how much to ask for at a time."""


@dataclass
class DataFiles:
    entries: list[File]
    bad_rows: BadRows = field(default_factory=BadRows)
    _done: int = 0
    _open: DataFile | None = None

    def documents(self, flags: DataFlags) -> Iterator[Document]:
        for entry, file in self._opened(flags):
            if entry.format not in PLAIN_TEXT:
                for row in self._rows(entry, file, flags, flags.text_field):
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
            else:
                warn(f"{file.path} is plain text, which has no rows, so it is not read.")

    def require_rows(self, columns: Columns) -> None:
        if all(entry.format in PLAIN_TEXT for entry in self.entries):
            raise InputError(
                f"{self.entries[0].location} is read as plain text, and this job needs rows with "
                f"{' and '.join(columns.layouts[0])}. Give a file whose name ends in .csv, .tsv, .json, .jsonl, "
                ".xlsx or .parquet."
            )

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
            file.first_rules = flags.first_rules
            file.stored_bytes = entry.size
            if entry.request_bytes:
                file.remote = functools.partial(open_on_hub, entry.location, entry.size, entry.request_bytes)
            yield entry, file
            self._done = self._done + entry.size
            self._open = None

    def _rows(self, entry: File, file: DataFile, flags: DataFlags, wanted: Wanted) -> Iterator[Row]:
        if entry.format != WHOLE_DATASET:
            return read_rows(file, entry.format, wanted)
        repo, commit = entry.location.split("@")
        return streamed_rows(file, repo, commit, flags.subset, flags.split or "train", wanted)
