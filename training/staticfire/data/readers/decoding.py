"""A user's file as text, with errors that name the line, and the rows that --skip-bad-rows leaves out of it."""

import codecs
import io
import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from staticfire.config.console import printable
from staticfire.config.errors import InputError, StaticfireError
from staticfire.migrations.reading import TODAY, Rules

SKIPPED_FILE = "skipped_rows.txt"


@dataclass
class BadRows:
    most: int | None = None
    """None where the command has no --skip-bad-rows."""
    found: list[str] = field(default_factory=list)
    """For each bad row: its file, its line and what is wrong with it."""

    def add(self, error: InputError | str, *, alone: bool = True) -> None:
        """Records a bad row, and raises once there are over `most`. Without `alone`, all rows may share the fault."""
        self.found.append(str(error))
        if len(self.found) <= (self.most or 0):
            return
        if self.most:
            raise InputError(
                f"More rows are bad than the {self.most:,} that --skip-bad-rows allows. "
                f"The first: {self.found[0]} The last: {error}"
            )
        advice = " To leave out up to N such rows, give --skip-bad-rows N." if alone and self.most is not None else ""
        raise InputError(f"{error}{advice}")


def write_skipped(path: Path, found: Sequence[str]) -> None:
    if found:
        lines = (printable(" ".join(row.splitlines())) + "\n" for row in found)
        path.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")


def skipped_rows(folder: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines() if (path := folder / SKIPPED_FILE).is_file() else []


MAX_ROW_CHARS = 8_000_000
BLOCK_BYTES = 1 << 16

_LFS_POINTER = b"version https://git-lfs"  # what a clone from the Hub has in place of its data


def row_too_long(where: str) -> InputError:
    return InputError(
        f"{where}: a row may have {MAX_ROW_CHARS:,} characters at most. "
        "Split it into rows, or save it as a .txt file, which has no limit."
    )


@dataclass
class DataFile:
    path: Path
    encoding: str | None = None
    """The encoding to assume for a file that does not show its own."""
    share_read: float = 0.0
    """How far the current reader has come."""
    bad_rows: BadRows = field(default_factory=BadRows)
    rules: Rules = TODAY
    remote: Callable[[], BinaryIO] | None = None
    """Opens a file that is not on this machine. Its `path` then only names it."""
    start: int | None = None
    """For a stretch of an uncompressed file: its first byte. It has `stored_bytes`, and begins on `first_line`."""
    first_line: int = 1
    partition: Mapping[str, str | None] = field(default_factory=dict)
    """The columns that its folders' names hold, as in label=a/."""
    stored_bytes: int | None = None

    @property
    def size(self) -> int:
        return max(self.path.stat().st_size if self.stored_bytes is None else self.stored_bytes, 1)

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def refuse(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.where(line)}: {cause}")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Opens the file for reading bytes, decompressed."""
        with self._opened() as (file, _):
            yield file

    @contextmanager
    def _opened(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """Yields the content, and the stored file beneath it."""
        from xopen import xopen

        try:  # by its descriptor, so that the content tells the compression and the name does not
            mode = os.O_RDONLY | getattr(os, "O_BINARY", 0)
            stored = self.remote() if self.remote else os.fdopen(os.open(self.path, mode), "rb")
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}.") from error
        with stored:
            if self.start is not None:
                stored.seek(self.start)
                stretch = io.BytesIO(stored.read(self.size))
                yield stretch, stretch
                return
            is_zip = self.path.suffix.lower() == ".zip"
            with self._zipped(stored) if is_zip else xopen(stored, "rb", threads=0) as file:
                yield file, stored

    def _zipped(self, stored: BinaryIO) -> Any:
        try:
            archive = zipfile.ZipFile(stored)
            names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX"))]
            if len(names) != 1 or not PurePath(self.path.stem).suffix:
                raise self.refuse(
                    1, "this is a zip archive. Unpack it, unless it is one file, named as in rows.csv.zip."
                )
            return archive.open(names[0])
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise self.refuse(
                1, f"the zip archive is cut short, damaged or locked ({error}). Copy it again."
            ) from error

    def blocks(self, *, of_rows: bool = False) -> Iterator[str]:
        """Yields the text in blocks, with every kind of line end as a newline.

        Where rows may be skipped, a bad byte in a file `of_rows` is left for its row to be refused.
        """
        line = self.first_line
        lenient = of_rows and bool(self.bad_rows.most)
        try:
            for text in self._decoded("surrogateescape" if lenient else "strict"):
                if "\0" in text and not lenient:
                    raise self.refuse(
                        line + text.count("\n", 0, text.index("\0")),
                        "a NUL character, so this is binary data or an unmarked encoding. "
                        "Remove it, or give --encoding (such as utf-16-le).",
                    )
                line += text.count("\n")
                yield text
        except UnicodeDecodeError as error:
            raise self.refuse(line, _undecodable(error)) from None
        except _DamagedStreamError as error:
            kind = "gzip data" if self.path.suffix.lower() == ".gz" else "file"
            raise self.refuse(line, f"the {kind} is cut short or damaged ({error}). Copy it again.") from None

    def lines(self) -> Iterator[str]:
        """Yields lines with their ends, refusing an over-long one before it is all in memory."""
        number = self.first_line
        length = 0
        parts: list[str] = []
        for block in self.blocks(of_rows=True):
            *ended, rest = block.split("\n")
            for part in ended:
                if length + len(part) > MAX_ROW_CHARS:
                    raise row_too_long(self.where(number))
                yield "".join([*parts, part, "\n"])
                number += 1
                parts = []
                length = 0
            parts.append(rest)
            length += len(rest)
            if length > MAX_ROW_CHARS:
                raise row_too_long(self.where(number))
        if length:
            yield "".join(parts)

    def _decoded(self, errors: str) -> Iterator[str]:
        """Yields all that precedes a bad byte before raising, so that the caller knows its line."""
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        encoding = self._encoding()
        decoder = codecs.getincrementaldecoder(encoding)(errors)
        for block in itertools.chain(self._bytes(), [b""]):
            try:
                # Joined files carry a byte-order mark at each seam.
                yield newlines.decode(decoder.decode(block, not block).replace("\ufeff", ""), not block)
            except UnicodeDecodeError as error:
                yield newlines.decode(error.object[: error.start].decode(encoding, "replace"), True)
                raise

    def _bytes(self) -> Iterator[bytes]:
        with self._opened() as (file, stored):
            size = self.size
            while block := _read(file):
                self.share_read = stored.tell() / size
                yield block

    def _encoding(self) -> str:
        import filetype
        from filetype.types import DOCUMENT, archive

        head = next(self._bytes(), b"")
        if not self.start and (kind := filetype.match(head, [archive.Pdf(), archive.Zip(), *DOCUMENT])):
            name = "a PDF" if kind.extension == "pdf" else "a zip archive or an Office file"
            raise self.refuse(1, f"this file is {name}. Give text, CSV, JSON, .xlsx or .parquet.")
        if head.startswith(_LFS_POINTER):
            raise self.refuse(1, "this file is a Git LFS pointer, not the data it points to. Run `git lfs pull`.")
        shown = json.detect_encoding(head)
        if not self.encoding or shown in ("utf-8-sig", "utf-16", "utf-32"):  # which have a byte-order mark
            return shown
        try:  # a folder may mix old exports with UTF-8, and a one-byte code page would accept both
            only_ascii = [text.isascii() for text in codecs.iterdecode(self._bytes(), "utf-8")]
        except UnicodeDecodeError:
            return self.encoding
        return self.encoding if all(only_ascii) else "utf-8"


class _DamagedStreamError(Exception):
    """Stands for any decompressor's error, because each has exceptions of its own."""


def _read(file: BinaryIO) -> bytes:
    try:
        return file.read(BLOCK_BYTES)
    except StaticfireError:
        raise
    except Exception as error:
        raise _DamagedStreamError(error) from error


def _undecodable(error: UnicodeDecodeError) -> str:
    if error.reason in ("unexpected end of data", "truncated data", "incomplete multibyte sequence"):
        return "the file ends in the middle of a character, so it is cut short, or it needs --encoding."
    return (
        f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding}. Save the file as UTF-8, "
        "or name its encoding: --encoding cp1252 is usual for Western Windows."
    )
