"""Cuts a large file into stretches that can be read in any order, so that sorting it does no harm.

Plain text and JSON Lines are cut where they lie. Any other file can be read only from its start, so it is first
written again in one of those two forms.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from staticfire.config.console import say
from staticfire.config.storage import json_sha256, seal
from staticfire.config.workspace import Workspace
from staticfire.data.cache import cached_folder
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import Columns, Wanted
from staticfire.data.readers.decoding import BLOCK_BYTES, MAX_ROW_CHARS, BadRows, DataFile
from staticfire.data.readers.files import REWRITTEN, DataFiles, File, rewritten
from staticfire.data.readers.formats import PLAIN_TEXT
from staticfire.data.readers.sources import RowSource

_FEWEST_WHOLE_FILES = 16
"""A source that has so many files of a like size is sampled well enough by taking those whole."""
_ROW_STRETCHES_FOR_ONE_OF_TEXT = 8
"""A stretch of text becomes a document, so it must be long. Rows lose nothing in short ones."""
_BLOCK_BYTES = 1 << 22
_BETWEEN_ROWS = re.compile(rb'[}"]\s*\n[{"]\Z')


def in_stretches(source: RowSource, flags: DataFlags, wanted: Wanted, workspace: Workspace) -> list[File]:
    """Returns the source's files, with its stretches in place of each large one."""
    contents = source.contents
    if contents.is_remote:  # cutting it would fetch all of it
        return contents.entries
    found: list[File] = []
    for number, file in enumerate(contents.entries):
        is_unread = file.format in PLAIN_TEXT and isinstance(wanted, Columns)
        if is_unread or file.size * _FEWEST_WHOLE_FILES <= contents.size:
            found.append(file)
        elif is_as_long_as_stored(file) and (file.format in PLAIN_TEXT or _is_json_lines(file)):
            found += _stretches(file)
        else:
            key = json_sha256(
                [source.fingerprint(), number, wanted, flags.encoding, flags.skip_bad_rows, flags.rules.number]
            )
            found += _stretches(_rewritten(file, flags, wanted, key[:12], workspace))
    return found


def is_as_long_as_stored(file: File) -> bool:
    """Returns whether the file is uncompressed text whose lines end with the byte of a line feed."""
    import filetype

    with Path(file.location).open("rb") as stored:
        head = stored.read(BLOCK_BYTES)
    is_text = file.format in (*PLAIN_TEXT, "json", "csv", "tsv") and not filetype.is_archive(head)
    return is_text and b"\0" not in head and (b"\n" in head or b"\r" not in head)


def _is_json_lines(file: File) -> bool:
    with Path(file.location).open("rb") as stored:
        return file.format == "json" and bool(re.match(rb'\W*?[{"].*[}"]\s*\n[{"]', stored.read(MAX_ROW_CHARS)))


def _stretches(file: File) -> Iterator[File]:
    """Yields the file's stretches. It cuts by lines, not bytes, so encoding, line ends and format change none."""
    is_text = file.format in PLAIN_TEXT
    lines = sum(len(starts) for starts in _line_starts(file))
    step = math.ceil(math.sqrt(lines + 1) / (1 if is_text else _ROW_STRETCHES_FOR_ONE_OF_TEXT))
    start = 0
    first_line = 1
    passed = 0
    with Path(file.location).open("rb") as stored:
        for starts in _line_starts(file):
            for at in range(-(passed + 1) % step, len(starts), step):
                end = int(starts[at])
                stored.seek(max(end - 8, 0))
                around = stored.read(min(end, 8) + 1)
                if is_text or _BETWEEN_ROWS.search(around):
                    yield file._replace(size=end - start, start=start, first_line=first_line)
                    start = end
                    first_line = passed + at + 2
            passed += len(starts)
    yield file._replace(size=file.size - start, start=start, first_line=first_line)


def _line_starts(file: File) -> Iterator[NDArray[np.intp]]:
    """Yields where each line but the first begins, a block at a time."""
    with Path(file.location).open("rb") as stored:
        for position in range(0, file.size, _BLOCK_BYTES):
            block = stored.read(min(_BLOCK_BYTES, file.size - 1 - position))
            yield position + 1 + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))


def _rewritten(file: File, flags: DataFlags, wanted: Wanted, key: str, workspace: Workspace) -> File:
    is_text = file.format in PLAIN_TEXT

    def build(folder: Path, scratch: Path) -> None:
        say(f"Reading all of {file.location} once, so that any part of it can be taken.")
        bad_rows = BadRows(flags.skip_bad_rows or 0)
        told = 0
        with (folder / "content").open("w", encoding="utf-8", newline="") as out:
            if is_text:
                out.writelines(DataFile(Path(file.location), flags.encoding).blocks())
            for row in () if is_text else DataFiles([file], bad_rows).rows(flags, wanted):
                out.writelines([*map(rewritten, bad_rows.found[told:]), rewritten(row)])
                told = len(bad_rows.found)
            out.writelines(map(rewritten, bad_rows.found[told:]))
        seal(folder)

    path = cached_folder(workspace, "lines", key, build)[0] / "content"
    return File(str(path), path.stat().st_size, file.format if is_text else REWRITTEN)
