"""Which text is held out, such that training never sees it.

Documents are grouped by a hash of their text, so that copies fall on one side. A long document gives
its last 5%, and the others are held out whole. Then held-out lines that training also has, such as
boilerplate and quotations, are dropped.
"""

import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from staticfire.config.console import say, warn
from staticfire.data.readers.documents import Document, cut_near

_LENGTH = struct.Struct("<I")
_ENTRY = struct.Struct("<QQQ")


class Entry(NamedTuple):
    """What is known of a document before its text is read again."""

    key: int
    """A hash that is equal for documents, or prompts, that differ only in letter case and spacing."""
    chars: int
    pieces: int


class Spool:
    """A temporary store of documents on disk. Write with `add`, call `close`, and then iterate as often as needed."""

    def __init__(self, path: Path) -> None:
        self._text_path = path.with_suffix(".text")
        self._index_path = path.with_suffix(".index")
        self._text = self._text_path.open("wb")
        self._index = self._index_path.open("wb")
        self.documents = self.blanks = self.no_break_spaces = self.chars = 0

    def add(self, document: Document) -> Iterator[None]:
        """Stores a document, yielding after each piece so that the caller can show progress."""
        key = hashlib.blake2b(digest_size=8)
        chars = 0
        pieces = 0
        for piece in document.pieces:
            encoded = piece.encode()
            self._text.write(_LENGTH.pack(len(encoded)) + encoded)
            if document.prompt is None:
                key.update(essence(piece))
            chars += len(piece)
            pieces += 1
            self.chars += len(piece)
            self.no_break_spaces += piece.count("\xa0")
            yield
        if not pieces:
            self.blanks += 1
            return
        key.update(essence(document.prompt or ""))
        self._index.write(_ENTRY.pack(int.from_bytes(key.digest()), chars, pieces))
        self.documents += 1

    def close(self) -> None:
        self._text.close()
        self._index.close()

    def entries(self) -> Iterator[Entry]:
        with self._index_path.open("rb") as index:
            while record := index.read(_ENTRY.size):
                yield Entry(*_ENTRY.unpack(record))

    def __iter__(self) -> Iterator[tuple[Entry, int, str]]:
        """Yields each piece with its document's entry and the characters that precede it there."""
        with self._text_path.open("rb") as text:
            for entry in self.entries():
                offset = 0
                for _ in range(entry.pieces):
                    piece = text.read(*_LENGTH.unpack(text.read(_LENGTH.size))).decode()
                    yield entry, offset, piece
                    offset += len(piece)


def text_key(text: str) -> int:
    """Returns the key of a prompt, or of a document that has only one fragment."""
    return int.from_bytes(hashlib.blake2b(essence(text), digest_size=8).digest())


def opening_key(text: str) -> int:
    """Returns a quick key of the text's first characters, which rules out most documents as copies of held-out ones."""
    return int.from_bytes(hashlib.blake2b(essence(text[:256])[:32], digest_size=8).digest())


def essence(text: str) -> bytes:
    return "".join(text.casefold().split()).encode()


HELD_OUT_SHARE = 0.05
MOST_HELD_OUT_CHARS = 16_000_000
SHORTEST_SHARED_LINE = 32

_GROUPS = 1 << 18
_SHORTEST_LONG_DOCUMENT = 1024


class Piece(NamedTuple):
    text: str
    ends_document: bool


@dataclass(frozen=True)
class HeldElsewhere:
    """What the sources of a mix have agreed on, so that none trains on what another holds out."""

    keys: frozenset[int]
    """The keys of the documents, or the families of examples, that any of them holds out."""
    trained_lines: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """The hashes of the held-out lines that any of them trains on."""
    greetings: frozenset[int] = frozenset()


class Split:
    """Splits `data` into training and held-out pieces. If `given` is set, it is the held-out text."""

    def __init__(self, data: Spool, given: Spool | None, elsewhere: HeldElsewhere | None = None) -> None:
        self.elsewhere = elsewhere or HeldElsewhere(frozenset())
        self._data = data
        self._given = given
        if given is None:
            self._long, self._whole = _choose_groups(data)
        else:
            self._given_keys = {entry.key for entry in given.entries()}
            if copies := sum(entry.key in self._given_keys for entry in data.entries()):
                warn(f"{copies:,} document(s) are also in the held-out data, and are left out of training.")
        self._shared = self._find_shared_lines()

    def training(self) -> Iterator[Piece]:
        for entry, offset, text in self._data:
            cut = self._cut(entry, offset, text)
            # A long document that several sources have gives the same end in each.
            if cut and (
                entry.key not in self.elsewhere.keys or (not self._given and entry.key % _GROUPS in self._long)
            ):
                yield Piece(text[:cut], offset + cut == entry.chars)

    def held_out(self) -> Iterator[Piece]:
        for piece in self._held_out_with_shared_lines():
            lines = piece.text.splitlines(keepends=True)
            shared = _contains(self._shared, np.array([hash(line.strip()) for line in lines], np.int64))
            if text := "".join(itertools.compress(lines, ~shared)):
                yield Piece(text, piece.ends_document)

    def held_out_keys(self) -> set[int]:
        """Returns the keys of the documents held out whole, and of their openings, which reveal a copy early."""
        keys = set(self.elsewhere.keys)
        for entry, offset, text in self._given or self._data:
            if not offset and (self._given or entry.key % _GROUPS in self._whole):
                keys |= {entry.key, text_key(text), opening_key(text)}
        return keys

    def held_out_lines(self) -> NDArray[np.int64]:
        """Returns the hash of each held-out line. The hashes are valid only within this process."""
        return np.concatenate([np.empty(0, np.int64), *_line_hashes(self._held_out_with_shared_lines())])

    def trained_among(self, lines: NDArray[np.int64]) -> NDArray[np.int64]:
        distinct = np.unique(lines)
        seen = np.zeros(len(distinct), bool)
        for hashes in _line_hashes(self.training()):
            seen[np.searchsorted(distinct, hashes[_contains(distinct, hashes)])] = True
        return distinct[seen]

    def _held_out_with_shared_lines(self) -> Iterator[Piece]:
        for entry, offset, text in self._given or self._data:
            cut = 0 if self._given else self._cut(entry, offset, text)
            if cut < len(text):
                yield Piece(text[cut:], offset + len(text) == entry.chars)

    def _cut(self, entry: Entry, offset: int, text: str) -> int:
        """Returns how many of this piece's characters are for training."""
        if self._given:
            return 0 if entry.key in self._given_keys else len(text)
        group = entry.key % _GROUPS
        if group not in self._long:
            return 0 if group in self._whole else len(text)
        cut = round(entry.chars * (1 - HELD_OUT_SHARE)) - offset
        if not 0 < cut < len(text):
            return min(max(cut, 0), len(text))
        start = max(cut - min(200, entry.chars // 100), 0)  # move back to the end of a line or a word
        return start + cut_near(text[start:], cut - start)

    def _find_shared_lines(self) -> NDArray[np.int64]:
        held = self.held_out_lines()
        shared = np.union1d(self.trained_among(held), self.elsewhere.trained_lines)
        repeated = int(_contains(shared, held).sum())
        if repeated > 0.9 * len(held):
            warn(
                "The text repeats itself: nearly all held-out lines are also in training, so held-out "
                "figures will flatter the model. Remove the repeats, or give other text as --val-data."
            )
            return shared[:0]
        if repeated:
            say(f"Dropped {repeated:,} held-out line(s) that the training text also has.")
        return shared


def _choose_groups(data: Spool) -> tuple[set[int], set[int]]:
    """Returns the groups whose documents give their ends, and the groups that are held out whole."""
    chars = np.zeros(_GROUPS, np.int64)
    longest = np.zeros(_GROUPS, np.int64)
    for entry in data.entries():
        group = entry.key % _GROUPS
        chars[group] += entry.chars
        longest[group] = max(longest[group], entry.chars)
    if np.count_nonzero(chars) == 1:
        return {int(chars.argmax())}, set()

    is_long = (chars > HELD_OUT_SHARE * data.chars) & (longest >= _SHORTEST_LONG_DOCUMENT)
    long = set(np.flatnonzero(is_long).tolist())
    short = np.flatnonzero((chars > 0) & ~is_long)
    room = min(HELD_OUT_SHARE * chars[short].sum(), MOST_HELD_OUT_CHARS)
    whole = set()
    for group in short.tolist():
        if chars[group] <= room:
            whole.add(group)
            room -= chars[group]
    if not long and not whole:
        whole.add(int(short[chars[short].argmin()]))
    return long, whole


def _line_hashes(pieces: Iterable[Piece]) -> Iterator[NDArray[np.int64]]:
    lines = (line.strip() for piece in pieces for line in piece.text.splitlines())
    hashes = (hash(line) for line in lines if len(line) >= SHORTEST_SHARED_LINE)
    while len(batch := np.fromiter(itertools.islice(hashes, 10_000), np.int64)):
        yield batch


def _contains(ordered: NDArray[np.int64], values: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.searchsorted(ordered, values, "right") > np.searchsorted(ordered, values, "left")
