"""The head of a source, which is read first: all of most data, and a fair sample of large data."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from staticfire.config.console import hushed
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Example, ExampleFormat, ExampleReader, characters
from staticfire.data.corpus.order import permute
from staticfire.data.flags import DataFlags
from staticfire.data.pieces.stretches import in_stretches, is_as_long_as_stored
from staticfire.data.readers.decoding import BadRows
from staticfire.data.readers.documents import Document
from staticfire.data.readers.files import DataFiles, File
from staticfire.data.readers.sources import RowSource

HEAD_CHARS = 64_000_000
LEAST_HEAD_CHARS = 4_000_000
"""The smallest head. Hub data must be fetched, so its head is a 32nd of its stored size, within these two limits."""
_MOST_COMPRESSION = 1000


class Cursor(NamedTuple):
    """A place in a source."""

    part: int
    unit: int
    """The rows, or the fragments of text, that come before it in that part."""
    position: int
    """About how many characters come before it in the source. Pieces grow with that."""


def parts_of(
    source: RowSource, flags: DataFlags, kind: ExampleFormat | None, shuffled: bool, workspace: Workspace
) -> list[list[File]]:
    """Returns what can be read independently: files and their stretches, unless --limit has to count through all."""
    files = source.contents.entries
    if flags.limit:
        return [files]
    if shuffled and flags.rules.samples_whole_files:
        wanted = kind.columns(flags) if kind else flags.text_field
        files = in_stretches(source, flags, wanted, workspace)
    return [[files[permute(index, len(files), 0) if shuffled else index]] for index in range(len(files))]


@dataclass
class Head:
    """A source's head, which acts as a source too. After reading, `rest` says where the source goes on, if it does."""

    source: RowSource
    flags: DataFlags
    kind: ExampleFormat | None
    workspace: Workspace
    rest: Cursor | None = None
    share: float = 1.0
    """The share of the source that the head holds."""

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def bad_rows(self) -> BadRows:
        return self.source.bad_rows

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def share_read(self) -> float | None:
        return None

    @functools.cached_property
    def shuffled(self) -> bool:
        """Returns whether the source is large, and so is read in a fixed random order that makes any part a sample."""
        contents = self.source.contents
        if not contents.entries or self.flags.limit:
            return False
        if not self.flags.rules.samples_whole_files and (len(contents.entries) < 2 or contents.is_remote):
            return False
        if contents.is_remote:
            return contents.size > self._most_chars()
        if contents.size < HEAD_CHARS and all(map(is_as_long_as_stored, contents.entries)):
            return False
        if contents.size > _MOST_COMPRESSION * HEAD_CHARS:
            return True
        files = DataFiles(contents.entries, BadRows(self.bad_rows.most))
        chars = 0
        with hushed(warnings=True):
            if self.kind:
                reader = ExampleReader(self.kind, self.flags, files.bad_rows)
                rows = files.rows(self.flags, self.kind.columns(self.flags))
                sizes = (characters(example) for row in rows for example in reader.examples(row))
            else:
                sizes = (len(text) for document in files.documents(self.flags) for text in document.pieces)
            return any((chars := chars + size) >= HEAD_CHARS for size in sizes)

    def documents(self, flags: DataFlags) -> Iterator[Document]:
        most = self._most_chars()
        chars = 0
        units = 0

        def counted(texts: Iterable[str], index: int, part: DataFiles) -> Iterator[str]:
            nonlocal chars, units
            start = chars
            for text in texts:
                if chars >= most and chars - start > most // 16:  # only a long document is cut
                    return self._stop(index, units, chars, part)
                chars += len(text)
                units += 1
                yield text

        if not self.source.contents.entries:
            yield from self.source.documents(flags)
        for index, part in self._parts():
            units = 0
            for document in part.documents(flags):
                if chars >= most:
                    return self._stop(index, units, chars, part)
                yield document._replace(pieces=counted(document.pieces, index, part))
                if self.rest:
                    return

    def examples(self, name: str) -> Iterator[Example]:
        assert self.kind
        reader = ExampleReader(self.kind, self.flags, self.bad_rows)
        columns = self.kind.columns(self.flags)
        self.source.rows(self.flags, columns)  # which refuses a source that has none
        most = self._most_chars()
        chars = 0
        count = 0
        limit = self.flags.limit
        rows = (
            (index, part, *row) for index, part in self._parts() for row in enumerate(part.rows(self.flags, columns))
        )
        for index, part, unit, row in rows:
            if chars >= most:
                self._stop(index, unit, chars, part)
                break
            found = reader.examples(row)[: limit and limit - count]
            chars += sum(map(characters, found))
            count += len(found)
            yield from found
            if count == limit:
                break
        reader.report(name, count)

    def _most_chars(self) -> int:
        contents = self.source.contents
        return min(max(contents.size // 32, LEAST_HEAD_CHARS), HEAD_CHARS) if contents.is_remote else HEAD_CHARS

    @functools.cached_property
    def _files(self) -> list[list[File]]:
        return parts_of(self.source, self.flags, self.kind, self.shuffled, self.workspace)

    def _parts(self) -> Iterator[tuple[int, DataFiles]]:
        self.rest = None
        self.bad_rows.found[:] = []
        for index, files in enumerate(self._files):
            yield index, dataclasses.replace(self.source.contents, entries=files)

    def _stop(self, index: int, unit: int, chars: int, part: DataFiles) -> None:
        sizes = [sum(file.size for file in files) for files in self._files]
        within = (part.share_read() or 0) * part.size or min(chars, part.size)
        self.share = (sum(sizes[:index]) + within) / max(sum(sizes), 1)
        self.rest = Cursor(index, unit, chars)
