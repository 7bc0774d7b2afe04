"""Text to a corpus: read once, split, train the tokenizer on training text alone, encode."""

import array
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from staticfire.config.console import progress, say, warn
from staticfire.config.errors import InputError
from staticfire.data.corpus.folder import CorpusWriter, Finishing
from staticfire.data.corpus.split import HeldElsewhere, Piece, Split, Spool
from staticfire.data.flags import DataFlags
from staticfire.data.readers.sources import Source
from staticfire.data.tokenizer import id_count, load_tokenizer, train_tokenizer
from staticfire.data.vocabulary import Vocabulary

TOKENIZER_SAMPLE_CHARS = 16_000_000
_BATCH_CHARS = 250_000
_BATCH_PIECES = 2_000
_IN_FLIGHT = 2

B = TypeVar("B")
E = TypeVar("E")


def tokenize_text(
    source: Source,
    val_source: Source | None,
    tokenizer: Vocabulary | Path | int,
    flags: DataFlags,
    seq_len: int,
    destination: Path,
    scratch: Path,
    finishing: Finishing | None = None,
    elsewhere: HeldElsewhere | None = None,
) -> None:
    """Writes a corpus of text. `tokenizer` is a model's own, a tokenizer.json, or the vocabulary size to train."""
    if not isinstance(tokenizer, int):  # before the long part, in case it is broken
        writer = CorpusWriter(destination, load_tokenizer(tokenizer) if isinstance(tokenizer, Path) else tokenizer)
    data, given, split = split_text(source, val_source, flags, scratch, elsewhere)
    if isinstance(tokenizer, int):
        say(f"Training a tokenizer of {tokenizer:,} tokens.")
        sample = _evenly(split.training(), TOKENIZER_SAMPLE_CHARS / data.chars)
        writer = CorpusWriter(destination, train_tokenizer(sample, tokenizer), tokenizer)
        if (learnt := id_count(writer.tokenizer)) < tokenizer:
            warn(f"The text yields only {learnt:,} of {tokenizer:,} tokens. A lower --vocab-size wastes less.")

    digest = hashlib.sha256()
    done = 0
    total = data.chars + (given.chars if given else 0)
    with progress("Tokenising", total) as show:
        for shards, pieces in ((writer.train, split.training()), (writer.val, split.held_out())):
            for batch, ids in encoded_ahead(_batches(pieces), lambda batch: encode_text(batch, writer.vocabulary)):
                shards.write(ids)
                text = "".join(piece.text + ("\0" if piece.ends_document else "") for piece in batch)
                digest.update(text.encode())
                done += len(text)
                show(done, f"{min(done / total, 1):.0%}, {writer.train.tokens + writer.val.tokens:,} tokens")
            digest.update(b"\xff")
        show(total, f"100%, {writer.train.tokens + writer.val.tokens:,} tokens")
    facts = {"text_sha256": digest.hexdigest(), "documents": data.documents, "blank_documents": data.blanks}
    more = (
        finishing(split.held_out_keys(), writer.train.tokens + writer.val.tokens, data.documents) if finishing else {}
    )
    writer.finish(seq_len, facts | {"characters": data.chars} | more)


def training_text(
    source: Source, val_source: Source | None, flags: DataFlags, chars: int, scratch: Path
) -> Iterator[str]:
    """Returns about `chars` characters, sampled evenly from the text that is not held out."""
    data, _, split = split_text(source, val_source, flags, scratch)
    return _evenly(split.training(), chars / data.chars)


def tokenize_held_out_text(
    source: Source,
    vocabulary: Vocabulary,
    flags: DataFlags,
    destination: Path,
    scratch: Path,
    finishing: Finishing | None = None,
) -> None:
    """Writes a corpus in which all the text is held out."""
    writer = CorpusWriter(destination, vocabulary)
    data = _read(source, flags.data, flags, flags.limit, scratch / "val")
    for batch in _batches(Piece(text, offset + len(text) == entry.chars) for entry, offset, text in data):
        writer.val.write(encode_text(batch, vocabulary))
    more = finishing((), writer.val.tokens, data.documents) if finishing else {}
    writer.finish(0, {"text_sha256": source.fingerprint(), "documents": data.documents} | more)


def no_text(name: str) -> InputError:
    return InputError(f"{name} holds no text: it is empty, or all its rows are. Check the export.")


def split_text(
    source: Source, val_source: Source | None, flags: DataFlags, scratch: Path, elsewhere: HeldElsewhere | None = None
) -> tuple[Spool, Spool | None, Split]:
    data = _read(source, flags.data, flags, flags.limit, scratch / "data")
    given = _read(val_source, flags.held_out_name, flags, None, scratch / "val") if val_source else None
    split = Split(data, given, elsewhere)
    if next(split.training(), None) is None:
        raise InputError("Nothing is left to train on: all of --data is held out. Add text that is not.")
    return data, given, split


def _read(source: Source, name: str, flags: DataFlags, limit: int | None, path: Path) -> Spool:
    with closing(Spool(path)) as spool, progress("Reading", None) as show:
        shown = 0
        for document in source.documents(flags):
            for _ in spool.add(document):
                if spool.chars - shown >= _BATCH_CHARS:
                    shown = spool.chars
                    show(shown, f"{shown / 1e6:,.1f}M characters")
            if spool.documents == limit:
                break
        show(spool.chars, f"{spool.chars / 1e6:,.1f}M characters")
    if not spool.documents:
        raise no_text(name)
    if spool.no_break_spaces:
        warn(f"{name} has {spool.no_break_spaces:,} no-break spaces. They are kept, and give other tokens than spaces.")
    blanks = f", and skipped {spool.blanks:,} blank" if spool.blanks else ""
    say(f"Read {spool.documents:,} document(s) of {spool.chars:,} characters in all{blanks}.")
    return spool


def _evenly(pieces: Iterable[Piece], share: float) -> Iterator[str]:
    """Yields this share of the text, spread over all of it."""
    credit = 0.0
    for piece in pieces:
        credit += share * len(piece.text)
        if credit > 0:
            credit -= len(piece.text)
            yield piece.text


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    while True:
        batch = []
        chars = 0
        for piece in itertools.islice(pieces, _BATCH_PIECES):
            batch.append(piece)
            if (chars := chars + len(piece.text)) >= _BATCH_CHARS:
                break
        if not batch:
            return
        yield batch


def encoded_ahead(batches: Iterable[B], encode: Callable[[B], E]) -> Generator[tuple[B, E], None, None]:
    """Yields each batch with its encoding, in order, while threads encode the next ones.

    The tokenizer works on every core without Python's lock, so Python's part of the other batches overlaps with it.
    """
    with ThreadPoolExecutor(_IN_FLIGHT, "tokenise") as threads:
        pending: deque[tuple[B, Future[E]]] = deque()
        for batch in batches:
            pending.append((batch, threads.submit(encode, batch)))
            if len(pending) > _IN_FLIGHT:
                yield pending[0][0], pending.popleft()[1].result()
        yield from ((batch, future.result()) for batch, future in pending)


def encode_text(batch: list[Piece], vocabulary: Vocabulary) -> NDArray[np.uint32]:
    encodings = vocabulary.tokenizer.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
    ids = array.array("I")
    for piece, encoding in zip(batch, encodings, strict=True):
        ids.fromlist(encoding.ids)
        if piece.ends_document:
            ids.append(vocabulary.special.eos)
    return np.frombuffer(ids, np.uint32)
