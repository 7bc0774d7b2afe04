"""One source of text or rows to a corpus: all of it, or its head if it is large."""

import functools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from staticfire.config.console import hushed, say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, json_sha256, seal
from staticfire.config.workspace import Workspace
from staticfire.data.cache import cached_corpus, cached_folder, corpus_key
from staticfire.data.chat.examples import Conversations, Example, ExampleFormat, read_examples
from staticfire.data.chat.split import ExampleSplit
from staticfire.data.chat.template import read_template
from staticfire.data.chat.tokenizing import tokenize_examples
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.split import HeldElsewhere
from staticfire.data.corpus.tokenizing import TOKENIZER_SAMPLE_CHARS, split_text, tokenize_text, training_text
from staticfire.data.flags import DataFlags
from staticfire.data.pieces.head import Head
from staticfire.data.pieces.worker import HELD_OUT_KEYS
from staticfire.data.readers.decoding import SKIPPED_FILE, BadRows, skipped_rows, write_skipped
from staticfire.data.readers.hub_dataset import HubDataset
from staticfire.data.readers.sources import RowSource, content_sha256, open_sources
from staticfire.data.tokenizer import TOKENIZER_FILE, load_tokenizer, train_tokenizer
from staticfire.data.vocabulary import Vocabulary

TokenizerChoice = Vocabulary | Path | int
"""A model's own, a tokenizer.json, or the vocabulary size of one to train."""


@dataclass(frozen=True)
class Opened:
    """One source, with its held-out data if that is apart, and how both are read."""

    source: RowSource
    held_out: RowSource | None
    flags: DataFlags
    kind: ExampleFormat | None

    @classmethod
    def of(cls, flags: DataFlags, kind: ExampleFormat | None) -> "Opened":
        if flags.chat_template and not isinstance(kind, Conversations):
            raise InputError("--chat-template is for conversations: train_sft, train_dpo or --response-only. Drop it.")
        return cls(*open_sources(flags, rows=bool(kind)), flags, kind)

    def template(self) -> str | None:
        return read_template(self.flags.chat_template) if self.flags.chat_template else None

    def key(self, tokenizer: object) -> list[object]:
        flags = self.flags
        held_out = self.held_out and self.held_out.fingerprint()
        content = [self.source.fingerprint(), held_out, tokenizer, flags.text_field, flags.encoding, flags.limit]
        if self.kind:
            content.append(repr(self.kind))
        return [*content, *flags.rules.key(flags.verbatim, self.template())]

    def name_suffix(self, tokenizer: TokenizerChoice) -> str:
        """Returns the suffix of the folder name under which `prepare_head` stores this source."""
        return corpus_key(self.key(_identity(tokenizer)))

    def head(self, workspace: Workspace) -> Head | None:
        """Returns the source's head, or None for data that is read whole, such as rows other than conversations."""
        in_pieces = self.flags.rules.reads_in_pieces and self.kind in (None, Conversations())
        return Head(self.source, self.flags, self.kind, workspace) if in_pieces else None

    def examples(self, head: Head | None) -> tuple[Iterator[Example], Iterator[Example] | None]:
        assert self.kind
        flags = self.flags
        rows = (
            head.examples(flags.data) if head else read_examples(self.source, flags.data, flags, self.kind, flags.limit)
        )
        if not self.held_out:
            return rows, None
        return rows, read_examples(self.held_out, flags.held_out_name, flags, self.kind, None)


class Mix:
    """The sources of a mix. Each is prepared by itself, once all have been read to see what they hold out."""

    def __init__(self, sources: Sequence[Opened], workspace: Workspace) -> None:
        self._sources = sources
        self._workspace = workspace
        self.key = sorted(json_sha256(opened.key(None)) for opened in sources)

    @functools.cached_property
    def held(self) -> HeldElsewhere:
        with (
            self._workspace.scratch(f"data/mix-{json_sha256(self.key)[:12]}-{os.getpid()}") as scratch,
            hushed(warnings=True),
        ):
            folders = [scratch / str(number) for number in range(len(self._sources))]
            for folder in folders:
                folder.mkdir()
            held = (self._of_examples if self._sources[0].kind else self._of_text)(folders)
        for opened in self._sources:
            opened.source.bad_rows.found.clear()
        return held

    def _of_examples(self, folders: list[Path]) -> HeldElsewhere:
        rules = self._sources[0].flags.rules
        kind = Conversations()
        splits = [
            ExampleSplit.of(*opened.examples(opened.head(self._workspace)), kind, folder, rules)
            for opened, folder in zip(self._sources, folders, strict=True)
        ]
        greetings = frozenset(key for split in splits for key in split.families.greetings or ())
        agreed = HeldElsewhere(frozenset(), greetings=greetings)
        keys = set[int]()
        for opened, split, folder in zip(self._sources, splits, folders, strict=True):
            if split.families.greetings != greetings:
                opened.source.bad_rows.found.clear()
                split = ExampleSplit.of(*opened.examples(opened.head(self._workspace)), kind, folder, rules, agreed)
            keys |= split.held
        return HeldElsewhere(frozenset(keys), greetings=greetings)

    def _of_text(self, folders: list[Path]) -> HeldElsewhere:
        splits = [
            split_text(opened.head(self._workspace) or opened.source, opened.held_out, opened.flags, folder)[2]
            for opened, folder in zip(self._sources, folders, strict=True)
        ]
        keys = frozenset(key for split in splits for key in split.held_out_keys())
        lines = np.concatenate([split.held_out_lines() for split in splits])
        for split in splits:
            split.elsewhere = HeldElsewhere(keys)
        return HeldElsewhere(keys, np.concatenate([split.trained_among(lines) for split in splits]))


def prepare_head(
    opened: Opened, tokenizer: TokenizerChoice, seq_len: int, workspace: Workspace, mix: Mix | None = None
) -> Corpus:
    source = opened.source
    flags = opened.flags

    def build(destination: Path, scratch: Path) -> None:
        elsewhere = mix.held if mix else None
        head = opened.head(workspace)

        def finishing(held_out_keys: Collection[int], tokens: int, documents: int) -> Json:
            write_skipped(destination / SKIPPED_FILE, source.bad_rows.found)
            if not (head and head.rest):
                return {}
            (destination / HELD_OUT_KEYS).write_bytes(np.array(sorted(held_out_keys), ">u8").tobytes())
            share = max(head.share, documents / (flags.limit or float("inf")), 1e-9)
            rest = {"start": head.rest, "shuffled": head.shuffled, "tokens": round(tokens / share)}
            pinned = {"commit": source.commit} if isinstance(source, HubDataset) else {}
            return {"rest": rest | pinned | {"source_sha256": source.fingerprint()}}

        if opened.kind:
            options: Json = {
                "template": opened.template(),
                "rules": flags.rules,
                "elsewhere": elsewhere,
                "bad_rows": source.bad_rows,
            }
            examples = opened.examples(head)
            tokenize_examples(*examples, tokenizer, opened.kind, destination, scratch, finishing=finishing, **options)
        else:
            tokenize_text(
                head or source, opened.held_out, tokenizer, flags, seq_len, destination, scratch, finishing, elsewhere
            )

    key = [*opened.key(_identity(tokenizer)), *(mix.key if mix else ())]
    return cached_corpus(workspace, source.label, key, build)


def shared_vocabulary(sources: Sequence[Opened], size: int, workspace: Workspace) -> Vocabulary:
    """Returns a vocabulary trained on all the sources equally, so that new mix weights need no new tokens."""

    def build(destination: Path, scratch: Path) -> None:
        def texts() -> Iterator[str]:
            for opened in sources:
                head = opened.head(workspace)
                if opened.kind:
                    yield from ExampleSplit.of(*opened.examples(head), opened.kind, scratch, opened.flags.rules).texts()
                else:
                    share = TOKENIZER_SAMPLE_CHARS // len(sources)
                    yield from training_text(head or opened.source, opened.held_out, opened.flags, share, scratch)
                opened.source.bad_rows.found.clear()

        say(f"Training a tokenizer of {size:,} tokens on all {len(sources)} sources.")
        with hushed(warnings=True):  # each source has its say when it is tokenised
            sample = list(texts())
        (destination / TOKENIZER_FILE).write_text(train_tokenizer(sample, size).to_str(), encoding="utf-8")
        seal(destination)

    key = json_sha256(sorted(json_sha256(opened.key(size)) for opened in sources))[:12]
    sources = sorted(sources, key=lambda opened: opened.source.fingerprint())
    return Vocabulary.of(load_tokenizer(cached_folder(workspace, "tokenizer", key, build)[0] / TOKENIZER_FILE), size)


def require_few_bad_rows(corpus: Corpus, flags: DataFlags) -> None:
    """Refuses a corpus that left out more bad rows than this command's --skip-bad-rows allows."""
    allowed = BadRows(flags.skip_bad_rows or 0)
    found = skipped_rows(corpus.folder)
    for row in found:
        allowed.add(row)
    if found:
        warn(f"Left out {len(found):,} bad row(s). They are listed in {corpus.folder / SKIPPED_FILE}.")


def _identity(tokenizer: TokenizerChoice) -> object:
    if isinstance(tokenizer, Vocabulary):
        return tokenizer.sha256()
    return content_sha256(tokenizer) if isinstance(tokenizer, Path) else tokenizer
