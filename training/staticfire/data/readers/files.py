"""A list of files, here or on the Hub, as documents or as rows."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.data.flags import DataFlags
from staticfire.data.readers.bad_rows import BadRows
from staticfire.data.readers.columns import Columns, Row, Wanted
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.documents import Document, row_document, text_document
from staticfire.data.readers.formats import PLAIN_TEXT, read_rows
from staticfire.data.readers.hub_access import open_on_hub, streamed_rows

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
class Files:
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
            file.bad_rows, file.first_rules, file.stored_bytes = self.bad_rows, flags.first_rules, entry.size
            if entry.request_bytes:
                file.remote = functools.partial(open_on_hub, entry.location, entry.size, entry.request_bytes)
            yield entry, file
            self._done, self._open = self._done + entry.size, None

    def _rows(self, entry: File, file: DataFile, flags: DataFlags, wanted: Wanted) -> Iterator[Row]:
        if entry.format != WHOLE_DATASET:
            return read_rows(file, entry.format, wanted)
        repo, commit = entry.location.split("@")
        return streamed_rows(file, repo, commit, flags.subset, flags.split or "train", wanted)
