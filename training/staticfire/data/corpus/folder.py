"""Prepared data: a sealed folder of token shards, their tokenizer and corpus.json."""

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from tokenizers import Tokenizer

from staticfire.config.errors import InputError
from staticfire.config.storage import Json, is_sealed, json_sha256, read_json, seal, write_json
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.corpus.order import Read
from staticfire.data.corpus.shards import ShardWriter, TokenStream, dtype_for
from staticfire.data.tokenizer import TOKENIZER_FILE, SpecialIds, load_tokenizer
from staticfire.data.vocabulary import Vocabulary

CORPUS_FILE = "corpus.json"
CORPUS_VERSION = 1
ASSEMBLY_VERSION = 2
"""The format version of a corpus whose tokens are in other folders, beside its own."""
EXAMPLE_PARTS = {"train_scored": "uint8", "train_sizes": "uint32", "val_scored": "uint8", "val_sizes": "uint32"}

SplitName = Literal["train", "val"]
Finishing = Callable[[Collection[int], int, int], Json]
"""A function that adds files and returns more facts, given the held-out keys and the token and document counts."""


@dataclass(frozen=True)
class Portion:
    """One source of a corpus. Its tokens follow those of the sources before it, in each stream."""

    label: str
    folders: list[str]
    """Its head, and then the pieces of its rest."""
    weight: float
    reads: list[Read]
    """How far the source was read each time. The last read says how many of its tokens are used."""
    whole: bool
    """Whether nothing is left to read."""
    size: int
    """The training tokens of all of it: an estimate, unless `whole`."""
    train_tokens: int
    val_tokens: int

    @classmethod
    def of(cls, stored: Json) -> "Portion":
        return dataclasses.replace(cls(**stored), reads=[Read(*read) for read in stored["reads"]])


@dataclass(frozen=True)
class Corpus:
    folder: Path
    meta: Json

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        return cls(folder, read_json(folder / CORPUS_FILE, ASSEMBLY_VERSION))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def vocab_size(self) -> int:
        """Returns the number of rows that a model's embedding needs. The tokenizer may use fewer."""
        return self.meta["vocab_size"]

    @property
    def special_ids(self) -> SpecialIds:
        return SpecialIds(**self.meta["special_ids"])

    @property
    def train_tokens(self) -> int:
        return self.meta["train"]["tokens"]

    @property
    def val_tokens(self) -> int:
        return self.meta["val"]["tokens"]

    @property
    def text_fingerprint(self) -> str:
        """Returns a hash of the cleaned text and its split, however it was saved and however it is tokenised."""
        return self.meta["text_sha256"]

    @property
    def fingerprint(self) -> str:
        """Returns a hash of the tokens and all else that training reads: equal fingerprints train equal weights."""
        if self.is_assembled:
            return self.meta["tokens_sha256"]
        scored = [self.meta[part]["sha256"] for part in EXAMPLE_PARTS if self.examples]
        if "besides_sha256" in self.meta:
            scored.append(self.meta["besides_sha256"])
        return json_sha256([self.meta["train"]["sha256"], self.meta["val"]["sha256"], self.vocab_size, *scored])

    @property
    def examples(self) -> str | None:
        """Returns the kind of examples that the corpus holds, or None if it is one stream of text."""
        return self.meta.get("examples")

    @property
    def shard_names(self) -> set[str]:
        """Returns the names of the files in its own folder that hold its token streams."""
        parts = [] if self.is_assembled else ["train", "val", *(EXAMPLE_PARTS if self.examples else ())]
        return {name for part in parts for name in self.meta[part]["shards"]}

    @property
    def is_assembled(self) -> bool:
        return "sources" in self.meta

    @property
    def portions(self) -> list[Portion]:
        if self.is_assembled:
            return list(map(Portion.of, self.meta["sources"]))
        tokens = self.train_tokens
        return [Portion(self.name, [self.name], 1, [Read(0, tokens)], True, tokens, tokens, self.val_tokens)]

    @property
    def other_folders(self) -> list[str]:
        """Returns the names of the sibling folders that this corpus needs."""
        return list(dict.fromkeys(name for each in self.meta.get("sources", ()) for name in each["folders"]))

    def beside(self, name: str) -> Path:
        return self.folder.resolve().with_name(name)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / TOKENIZER_FILE)

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer(), self.special_ids, self.vocab_size, self.meta.get("chat"))

    def stream(self, split: SplitName) -> TokenStream:
        return self._part(split, self.meta["dtype"])

    def scored(self, split: SplitName) -> TokenStream:
        """Returns the loss mask of a corpus of examples, which is 1 for each token of a response."""
        return self._part(f"{split}_scored", "uint8")

    def sizes(self, split: SplitName) -> ExampleSizes:
        pairs = self._part(f"{split}_sizes", "uint32")
        return ExampleSizes(*pairs.read(0, len(pairs)).reshape(-1, 2).T)

    def example_sizes(self, split: SplitName) -> ExampleSizes:
        """Returns the examples' sizes, counted by pairs if the corpus holds preference pairs."""
        return self.sizes(split).of_kind(self.examples, self.meta.get("whole_pairs", False))

    def row_tokens(self, seq_len: int) -> float:
        """Returns the mean length of a training example, with each source at its weight."""
        sizes = self.sizes("train")
        portions = self.portions
        ends = np.searchsorted(
            np.cumsum(sizes.lengths + 1), np.cumsum([each.train_tokens for each in portions]), "right"
        )
        means = []
        for portion, start, end in zip(portions, [0, *ends], ends, strict=False):
            own = ExampleSizes(sizes.lengths[start:end], sizes.prompts[start:end])
            own.require_scored(seq_len, portion.label if self.is_assembled else "training")
            means.append(own.kept_lengths(seq_len).mean())
        return float(np.average(means, weights=[each.weight for each in portions]))

    def require_window(self, seq_len: int) -> None:
        if not self.examples:
            require_window(self.train_tokens, self.val_tokens, seq_len)
            if short := next((each for each in self.portions if each.reads[0].tokens < seq_len), None):
                raise InputError(
                    f"{short.label} has {short.train_tokens:,} training tokens, and one window takes {seq_len:,}. "
                    "Put it in a folder with other data, or lower --seq-len."
                )

    def _part(self, name: str, dtype: str) -> TokenStream:
        return TokenStream([self.folder / shard for shard in self.meta[name]["shards"]], dtype)


def is_corpus(folder: Path) -> bool:
    own = (folder / TOKENIZER_FILE).is_file() and is_sealed(folder)
    return (folder / CORPUS_FILE).is_file() and (own or any(folder.glob("train_*.bin")))


def require_window(train_tokens: int, val_tokens: int | None, seq_len: int) -> None:
    if train_tokens < seq_len:
        raise InputError(
            f"The data is too short: it has {train_tokens:,} training tokens, and one window takes "
            f"{seq_len:,}. Add text, or lower --seq-len."
        )
    if val_tokens is not None and val_tokens < 2:
        raise InputError("The data is too short for a held-out split. Add text, or give --val-data.")


class CorpusWriter:
    """Writes a corpus. Fill `train` and `val`, and then call `finish`."""

    def __init__(self, folder: Path, tokenizer: Tokenizer | Vocabulary, vocab_size: int | None = None) -> None:
        self.vocabulary = tokenizer if isinstance(tokenizer, Vocabulary) else Vocabulary.of(tokenizer, vocab_size)
        self.folder = folder
        self.tokenizer = self.vocabulary.tokenizer
        self.special_ids = self.vocabulary.special
        self.vocab_size = self.vocabulary.size
        self.dtype = dtype_for(self.vocab_size)
        self.train, self.val = (ShardWriter(folder, split, self.dtype) for split in ("train", "val"))

    def finish(self, seq_len: int, facts: Json) -> None:
        require_window(self.train.tokens, self.val.tokens, seq_len)
        (self.folder / TOKENIZER_FILE).write_text(self.tokenizer.to_str(), encoding="utf-8")
        meta = {
            "format_version": CORPUS_VERSION,
            "vocab_size": self.vocab_size,
            "dtype": self.dtype,
            "special_ids": dataclasses.asdict(self.special_ids),
            "chat": self.vocabulary.chat,
            "train": self.train.summary(),
            "val": self.val.summary(),
        }
        write_json(self.folder / CORPUS_FILE, meta | facts)
        seal(self.folder)
