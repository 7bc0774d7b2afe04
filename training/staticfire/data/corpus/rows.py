"""A corpus as the rows that a model reads, whether it holds text or examples.

Shapes: B rows, T positions.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from staticfire.data.corpus.folder import Corpus, SplitName
from staticfire.data.corpus.order import Mixer, keyed_hash, shuffled, within_reads
from staticfire.data.corpus.shards import TokenStream
from staticfire.data.tokenizer import SpecialIds


@dataclass(frozen=True)
class ShuffledWindows:
    """Each pass cuts the stream into windows at a new offset, and visits each of them once."""

    stream: TokenStream
    seq_len: int
    seed: int

    def __getitem__(self, row: int) -> NDArray[np.int64]:
        return self.stream.read(self.start(row), self.seq_len)

    def start(self, row: int) -> int:
        count = len(self.stream) // self.seq_len
        offset = keyed_hash(self.seed, row // count) % len(self.stream)
        return offset + shuffled(row, count, self.seed) * self.seq_len


def held_out_windows(stream: TokenStream, seq_len: int, most_tokens: int, pad_id: int) -> NDArray[np.int64]:
    """Returns all of a small stream, with its last window padded, or evenly spaced windows of a large one."""
    count = -(-len(stream) // seq_len)
    chosen = evenly_spaced(count, max(most_tokens // seq_len, 1))
    windows = np.full((len(chosen), seq_len), pad_id, np.int64)
    spans = [(window * seq_len, min(seq_len, len(stream) - window * seq_len)) for window in chosen]
    for row, tokens in enumerate(stream.read_many(spans)):
        windows[row, : len(tokens)] = tokens
    return windows


def evenly_spaced(count: int, most: int) -> list[int]:
    """Returns all of range(count), or `most` evenly spaced numbers from it."""
    chosen = min(count, most)
    return [index * count // chosen for index in range(chosen)]


@dataclass(frozen=True)
class TokenRows:
    tokens_BT: NDArray[np.int64]
    """The target tokens, followed by padding."""
    first_B: NDArray[np.int64]
    """The first input token of each row, which is never a target."""
    scored_BT: NDArray[np.bool_]
    end_id: int | None = None
    """In examples, the token that closes an answer."""
    source_B: NDArray[np.str_] | None = None
    """In the held-out rows of a mix, the source of each."""
    reopening: tuple[int, int] | None = None
    """In text, the end token and the begin token: having predicted the first, the model reads the second."""

    @classmethod
    def of(cls, examples: Sequence[tuple[Sequence[int], Sequence[int]]]) -> "TokenRows":
        """Builds rows from (prompt, answer) pairs. Only the answers are scored."""
        ids_BT = np.zeros((len(examples), max(len(prompt) + len(answer) for prompt, answer in examples)), np.int64)
        scored_BT = np.zeros(ids_BT.shape, bool)
        for row, (prompt, answer) in enumerate(examples):
            ids_BT[row, : len(prompt) + len(answer)] = [*prompt, *answer]
            scored_BT[row, len(prompt) : len(prompt) + len(answer)] = True
        return cls(ids_BT[:, 1:], ids_BT[:, 0], scored_BT[:, 1:])

    def __len__(self) -> int:
        return len(self.tokens_BT)

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> "TokenRows":
        parts = self.tokens_BT[rows], self.first_B[rows], self.scored_BT[rows]
        return TokenRows(*parts, self.end_id, reopening=self.reopening)

    def with_begin_tokens(self, special: SpecialIds) -> "TokenRows":
        """Returns the rows with the begin token before each row and each document. The targets do not change."""
        return replace(self, first_B=np.full(len(self), special.bos), reopening=(special.eos, special.bos))

    def by_source(self) -> dict[str, NDArray[np.intp]]:
        """Returns the row indices of each source, if there are several sources."""
        labels = () if self.source_B is None else dict.fromkeys(self.source_B.tolist())
        return {label: np.flatnonzero(self.source_B == label) for label in labels}

    def prompt(self, row: int) -> list[int]:
        """Returns the tokens before the row's first scored one."""
        return [int(self.first_B[row]), *self.tokens_BT[row, : self.scored_BT[row].argmax()].tolist()]

    @property
    def inputs_BT(self) -> NDArray[np.int64]:
        inputs_BT = np.concatenate([self.first_B[:, None], self.tokens_BT[:, :-1]], axis=1)
        return np.where(inputs_BT == self.reopening[0], self.reopening[1], inputs_BT) if self.reopening else inputs_BT

    @property
    def lengths_B(self) -> NDArray[np.int64]:
        return lengths_of(self.scored_BT)


def lengths_of(scored_BT: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Returns the length of each row up to its last scored token."""
    return (scored_BT * np.arange(1, scored_BT.shape[1] + 1)).max(1)


class StoredExamples:
    """One split of prepared examples, of whatever kind, by their numbers."""

    def __init__(self, corpus: Corpus, split: SplitName) -> None:
        self.sizes = corpus.sizes(split)
        self.starts = np.cumsum(self.sizes.lengths + 1) - self.sizes.lengths - 1
        self._tokens = corpus.stream(split)
        self._scored = corpus.scored(split)
        self._pad = corpus.special_ids.pad

    def ids(self, index: int, seq_len: int | None = None) -> NDArray[np.int64]:
        """Returns the example's first token, and up to `seq_len` more."""
        return self._tokens.read(*self._span(index, seq_len))

    def scored(self, index: int, seq_len: int | None = None) -> NDArray[np.bool_]:
        return self._scored.read(*self._span(index, seq_len)).astype(bool)

    def rows(self, indices: Sequence[int], seq_len: int, width: int) -> TokenRows:
        """Returns these examples, cut to `seq_len` and padded to `width`."""
        tokens = np.full((len(indices), 1 + width), self._pad, np.int64)
        scored = np.zeros(tokens.shape, bool)
        for row, index in enumerate(indices):
            ids = self.ids(index, seq_len)
            tokens[row, : len(ids)] = ids
            scored[row, : len(ids)] = self.scored(index, seq_len)
        return TokenRows(tokens[:, 1:], tokens[:, 0], scored[:, 1:])

    def _span(self, index: int, seq_len: int | None) -> tuple[int, int]:
        length = int(self.sizes.lengths[index])
        return int(self.starts[index]), 1 + min(length, seq_len or length)


class _Sources:
    """Where each source's tokens are in a corpus's streams, and how rows are dealt to them."""

    def __init__(self, corpus: Corpus) -> None:
        self.portions = corpus.portions
        self.mixer = Mixer([portion.weight for portion in self.portions])
        self.train_starts = [0, *itertools.accumulate(portion.train_tokens for portion in self.portions)]
        self.val_starts = [0, *itertools.accumulate(portion.val_tokens for portion in self.portions)]

    def held_out(self, most_tokens: int) -> Iterator[tuple[int, int, int]]:
        """Yields the start and end of each source's held-out tokens, and its share of `most_tokens` to score."""
        scored = [(index, portion.weight) for index, portion in enumerate(self.portions) if portion.val_tokens]
        for index, weight in scored:
            share = weight / sum(each for _, each in scored)
            yield self.val_starts[index], self.val_starts[index + 1], round(most_tokens * share)

    def labels(self, counts: Sequence[int]) -> NDArray[np.str_] | None:
        return np.repeat([portion.label for portion in self.portions], counts) if len(counts) > 1 else None


class TextRows:
    """Windows of text. With `begin`, each starts with the begin token, and otherwise with the token before it."""

    def __init__(self, corpus: Corpus, seq_len: int, seed: int, begin: bool) -> None:
        self._train = corpus.stream("train")
        self._val = corpus.stream("val")
        self._sources = _Sources(corpus)
        self._seq_len = seq_len
        self._seed = seed
        self._special = corpus.special_ids
        self._begin = begin

    def training(self, step: int, batch: int) -> TokenRows:
        read = np.stack([self._window(step * batch + row) for row in range(batch)])
        first_B = np.full(batch, self._special.bos) if self._begin else read[:, 0]
        return TokenRows(read[:, 1:], first_B, read[:, 1:] != self._special.pad)

    def held_out(self, most_tokens: int) -> TokenRows:
        """Returns held-out rows, always after the begin token, so that every model is scored on the same text."""
        windows = [
            held_out_windows(self._val.part(start, end), self._seq_len, most, self._special.pad)
            for start, end, most in self._sources.held_out(most_tokens)
        ]
        tokens_BT = np.concatenate(windows)
        source_B = self._sources.labels(list(map(len, windows)))
        first_B = np.full(len(tokens_BT), self._special.bos)
        return TokenRows(tokens_BT, first_B, tokens_BT != self._special.pad, None, source_B)

    def _window(self, row: int) -> NDArray[np.int64]:
        """Returns a training row's window, with the token that precedes it in front."""
        source, row = self._sources.mixer.source_of(row)
        reads = self._sources.portions[source].reads
        offset = self._sources.train_starts[source]
        start, end, row = within_reads(row, reads, [read.tokens for read in reads], self._seq_len)
        windows = ShuffledWindows(self._train.part(offset + start, offset + end), self._seq_len, self._seed)
        return windows.stream.read(windows.start(row) - 1, self._seq_len + 1)


class ExampleRows:
    """One example in each row, cut to its length. Those with nothing to score by then are left out."""

    def __init__(self, corpus: Corpus, seq_len: int, seed: int) -> None:
        self._seq_len = seq_len
        self._seed = seed
        self._end = corpus.vocabulary().end_of_answer
        self._sources = _Sources(corpus)
        self._train, self._val = (_Kept(corpus, split, seq_len) for split in ("train", "val"))

    def training(self, step: int, batch: int) -> TokenRows:
        return self._rows(self._train, [self._index(step * batch + row) for row in range(batch)])

    def held_out(self, most_tokens: int) -> TokenRows:
        """Returns all held-out examples, or evenly spaced ones with about `most_tokens` tokens, prompts included."""
        chosen = []
        for start, end, most in self._sources.held_out(most_tokens):
            first, last = self._val.before([start, end])
            count = max(int(most / self._val.lengths[first:last].mean()), 1) if last > first else 0
            chosen.append([first + index for index in evenly_spaced(last - first, count)])
        indices = list(itertools.chain(*chosen))
        return self._rows(self._val, indices, self._sources.labels(list(map(len, chosen))))

    def _index(self, row: int) -> int:
        source, row = self._sources.mixer.source_of(row)
        reads = self._sources.portions[source].reads
        offset = self._sources.train_starts[source]
        first, *ends = self._train.before([offset, *(offset + read.tokens for read in reads)])
        start, end, row = within_reads(row, reads, [end - first for end in ends])
        return first + start + shuffled(row, end - start, self._seed)

    def _rows(self, split: "_Kept", places: list[int], source_B: NDArray[np.str_] | None = None) -> TokenRows:
        rows = split.examples.rows(split.indices[places].tolist(), self._seq_len, self._seq_len)
        return replace(rows, end_id=self._end, source_B=source_B)


def examples_of(corpus: Corpus) -> Iterator[tuple[list[int], list[int]]]:
    """Yields each training example whole and in order, as the tokens of its prompt and those from its answer on."""
    examples = StoredExamples(corpus, "train")
    for index, prompt in enumerate((examples.sizes.prompts + 1).tolist()):
        ids = examples.ids(index).tolist()
        yield ids[:prompt], ids[prompt:]


class _Kept:
    """The examples of a split that have something to score within a row."""

    def __init__(self, corpus: Corpus, split: SplitName, seq_len: int) -> None:
        self.examples = StoredExamples(corpus, split)
        self.indices = self.examples.sizes.kept(seq_len)
        self.lengths = self.examples.sizes.kept_lengths(seq_len)
        self._starts = self.examples.starts[self.indices]

    def before(self, positions: list[int]) -> list[int]:
        """Counts the kept examples that begin before each of these token positions."""
        return np.searchsorted(self._starts, positions).tolist()


def rows_of(corpus: Corpus, seq_len: int, seed: int = 0, *, begin: bool = True) -> TextRows | ExampleRows:
    return ExampleRows(corpus, seq_len, seed) if corpus.examples else TextRows(corpus, seq_len, seed, begin)
