"""One worker's job: reading some files in order, and writing their tokens as pieces.

A piece is its shards and a note, which is written last. Where a piece ends depends on the text alone, so a job that
is repeated goes on after its last note, and gives the same pieces.
"""

import dataclasses
import itertools
import json
import os
import uuid
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from staticfire.config.storage import Json, file_sha256, write_atomically
from staticfire.data.chat.examples import Conversations, ExampleReader, characters
from staticfire.data.chat.split import Families
from staticfire.data.chat.tokenizing import ExampleEncoder
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.split import Piece, opening_key, text_key
from staticfire.data.corpus.tokenizing import encode_text, encoded_ahead
from staticfire.data.flags import DataFlags
from staticfire.data.pieces.head import Cursor
from staticfire.data.readers.decoding import BadRows
from staticfire.data.readers.files import DataFiles, File
from staticfire.migrations.reading import RULES

HELD_OUT_KEYS = "held_out_keys.bin"
"""In a head: eight bytes for each held-out document or prompt, by which later copies are left out."""
_PIECE_CHARS = (2_000_000, 512_000_000)
_BATCH_CHARS = 500_000
_BATCH_UNITS = 4000
_COPIES = "are copies of held-out ones, and are left out of training"


class PieceJob(BaseModel):
    """One worker's job, as plain data, so that it can be sent to a process or a container."""

    head: str
    """The folder with the tokenizer."""
    folder: str
    flags: Json
    rules: int
    parts: list[list[File]]
    """The parts to read, from that of `start` on."""
    start: Cursor
    end: Cursor
    most_tokens: float | None
    """The job may stop after the piece that brings it beyond these."""


class Note(BaseModel):
    """A finished piece."""

    end: Cursor
    tokens: int
    documents: int
    files: dict[str, Json]
    """The name, bytes and sha256 of each shard, by the stream that it belongs to."""
    bad_rows: list[str]
    remarks: dict[str, int]
    """The number of rows that each remark applies to."""


def note_path(folder: Path, start: Cursor) -> Path:
    return folder / f"piece_{start.part:07}_{start.unit:012}.json"


def finished_pieces(folder: Path, start: Cursor, end_part: int) -> Iterator[Note]:
    """Yields the consecutive finished pieces from `start`. A piece whose shards did not all arrive is unfinished."""
    while start.part < end_part and (path := note_path(folder, start)).is_file():
        note = Note.model_validate_json(path.read_bytes())
        shards = [(folder / file["name"], file["bytes"]) for file in note.files.values()]
        if not all(shard.is_file() and shard.stat().st_size == size for shard, size in shards):
            return
        yield note
        start = note.end


def piece_chars(position: int) -> int:
    """Returns a piece's size: a 32nd of the text before it, so an interruption or a target wastes no more than that."""
    return min(max(position // 32, _PIECE_CHARS[0]), _PIECE_CHARS[1])


def write_pieces(job: PieceJob) -> Generator[int, None, None]:
    """Writes the job's pieces, and yields the token count so far after each batch."""
    done = list(finished_pieces(Path(job.folder), job.start, job.end.part))
    start = done[-1].end if done else job.start
    tokens = sum(note.tokens for note in done)
    if start == job.end or (job.most_tokens is not None and tokens > job.most_tokens):
        return
    Path(job.folder).mkdir(exist_ok=True)
    worker = _Worker(job, Corpus.open(Path(job.head)), DataFlags(**job.flags).under(RULES[job.rules]))
    piece = _PieceWriter(Path(job.folder), start)
    with closing(worker.batches(start)) as batches, closing(encoded_ahead(batches, worker.encode)) as encoded:
        try:
            for batch, streams in encoded:
                tokens += piece.add(batch, streams)
                if batch.closes_at:
                    piece.finish(batch.closes_at)
                    piece = _PieceWriter(Path(job.folder), batch.closes_at)
                yield tokens
                if batch.closes_at and job.most_tokens is not None and tokens > job.most_tokens:
                    return
        finally:
            piece.discard()


@dataclass
class _Batch:
    items: list[Any] = field(default_factory=list)
    documents: int = 0
    bad_rows: BadRows = field(default_factory=BadRows)
    remarks: Counter[str] = field(default_factory=Counter)
    closes_at: Cursor | None = None
    """Where its piece ends, if it is that piece's last."""


class _Unit(NamedTuple):
    items: list[Any]
    """A fragment of text, or a row's examples."""
    chars: int
    documents: int
    remarks: list[str]


class _Worker:
    def __init__(self, job: PieceJob, head: Corpus, flags: DataFlags) -> None:
        self._job = job
        self._flags = flags
        self._examples = bool(head.examples)
        self._vocabulary = head.vocabulary()
        self._dtype = head.meta["dtype"]
        self._held = set(np.frombuffer((head.folder / HELD_OUT_KEYS).read_bytes(), ">u8").tolist())
        self._families = Families(
            frozenset(head.meta.get("greetings", ())) if flags.rules.separates_relatives else None
        )
        self._bad_rows = BadRows(flags.skip_bad_rows or 0)

    def batches(self, start: Cursor) -> Generator[_Batch, None, None]:
        position = piece_start = batch_start = start.position
        batch = self._batch()
        found = self._bad_rows.found
        for index in range(start.part, self._job.end.part):
            files = self._job.parts[index - self._job.start.part]
            part = DataFiles(files, self._bad_rows, has_told=[True])
            skip = start.unit if index == start.part else 0
            units = self._of_examples(part, skip) if self._examples else self._of_text(part)
            for _ in itertools.islice(units, skip):
                pass
            told = len(found)  # those before `start` belong to earlier pieces
            for number, unit in enumerate(units, skip + 1):
                batch.items += unit.items
                batch.documents += unit.documents
                position += unit.chars
                if unit.remarks or len(found) > told:
                    batch.remarks.update(unit.remarks)
                    batch.bad_rows.found += found[told:]
                    told = len(found)
                if position - piece_start >= piece_chars(piece_start):
                    batch.closes_at = Cursor(index, number, position)
                    piece_start = position
                if batch.closes_at or position - batch_start >= _BATCH_CHARS or len(batch.items) >= _BATCH_UNITS:
                    yield batch
                    batch = self._batch()
                    batch_start = position
            batch.bad_rows.found += found[told:]
        batch.closes_at = self._job.end
        yield batch

    def encode(self, batch: _Batch) -> dict[str, Any]:
        """Returns the batch's encoded arrays, by the name of their stream."""
        if not self._examples:
            return {"train": encode_text(batch.items, self._vocabulary).astype(np.dtype(self._dtype).newbyteorder("<"))}
        encoder = ExampleEncoder(self._vocabulary, batch.bad_rows, self._flags.rules)
        ids, scored, sizes = encoder.encode(batch.items)
        batch.remarks.update(encoder.remarks)
        kinds = {"train": self._dtype, "train_scored": "uint8", "train_sizes": "uint32"}
        return {
            name: np.asarray(values, np.dtype(kind).newbyteorder("<"))
            for (name, kind), values in zip(kinds.items(), (ids, scored, sizes), strict=True)
        }

    def _batch(self) -> _Batch:
        return _Batch(bad_rows=dataclasses.replace(self._bad_rows, found=[]))

    def _of_text(self, part: DataFiles) -> Iterator[_Unit]:
        count = 0
        for document in part.documents(self._flags):
            if (text := next(texts := iter(document.pieces), None)) is None:
                continue
            may_be_copy = bool(document.prompt) or opening_key(text) in self._held
            first = True
            is_copy = may_be_copy and text_key(document.prompt or text) in self._held
            while text is not None:
                following = next(texts, None)
                kept = [] if is_copy else [Piece(text, following is None)]
                yield _Unit(kept, len(text), first, [_COPIES] if first and is_copy else [])
                text = following
                first = False
            if (count := count + 1) == self._flags.limit:
                return

    def _of_examples(self, part: DataFiles, skip: int) -> Iterator[_Unit]:
        kind = Conversations()
        limit = self._flags.limit
        count = 0
        for number, row in enumerate(part.rows(self._flags, kind.columns(self._flags))):
            if number < skip and not limit:
                yield _Unit([], 0, 0, [])
                continue
            reader = ExampleReader(kind, self._flags, self._bad_rows, count)
            found = reader.examples(row)[: limit and limit - count]
            kept = [example for example in found if self._families.key(example) not in self._held]
            remarks = [f"{why} are skipped" for why in reader.left_out] + [_COPIES] * (len(found) - len(kept))
            remarks += [f"have {name[:40]!r}, which is not used" for name in sorted(reader.unused)]
            yield _Unit(kept, sum(map(characters, found)), len(found), remarks)
            if (count := count + len(found)) == limit:
                return


class _PieceWriter:
    def __init__(self, folder: Path, start: Cursor) -> None:
        self._note = note_path(folder, start)
        self._partial = dict[str, Path]()
        self._tokens = self._documents = 0
        self._bad_rows = list[str]()
        self._remarks = Counter[str]()

    def add(self, batch: _Batch, streams: dict[str, Any]) -> int:
        for name, values in streams.items():
            if len(values):  # under a name of its own, in case a worker that was given up is still at it
                path = self._partial.setdefault(name, self._note.with_name(f".{uuid.uuid4().hex}.partial"))
                with path.open("ab") as file:
                    file.write(values.tobytes())
        self._tokens += len(streams["train"])
        self._documents += batch.documents
        self._bad_rows += batch.bad_rows.found
        self._remarks += batch.remarks
        return len(streams["train"])

    def finish(self, end: Cursor) -> None:
        files = {}
        for stream, path in self._partial.items():
            with path.open("ab") as file:
                os.fsync(file.fileno())
            name = f"{stream}{self._note.stem.removeprefix('piece')}.bin"
            files[stream] = {"name": name, "bytes": path.stat().st_size, "sha256": file_sha256(path)}
            path.replace(path.with_name(name))
        facts = {"tokens": self._tokens, "documents": self._documents, "bad_rows": self._bad_rows}
        write_atomically(
            self._note, json.dumps(facts | {"end": end, "files": files, "remarks": self._remarks}).encode()
        )

    def discard(self) -> None:
        for path in self._partial.values():
            path.unlink(missing_ok=True)
