"""One source of text or rows to a corpus: all of it, or its head if it is large."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from staticfire.config.console import hushed, say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, json_sha256, seal
from staticfire.config.workspace import Workspace
from staticfire.data.cache import cached_corpus, cached_folder, corpus_key
from staticfire.data.chat.examples import Conversations, Example, ExampleFormat, read_examples
from staticfire.data.chat.template import read_template
from staticfire.data.chat.tokenizing import example_texts, tokenize_examples
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.tokenizing import TOKENIZER_SAMPLE_CHARS, tokenize_text, training_text
from staticfire.data.flags import DataFlags
from staticfire.data.pieces.head import Head
from staticfire.data.pieces.worker import HELD_OUT_KEYS
from staticfire.data.readers.decoding import SKIPPED_FILE, BadRows, skipped_rows, write_skipped
from staticfire.data.readers.hub_dataset import HubDataset
from staticfire.data.readers.sources import RowSource, content_sha256, open_sources
from staticfire.data.tokenizer import TOKENIZER_FILE, load_tokenizer, train_tokenizer
from staticfire.data.vocabulary import Vocabulary

READING_RULES = 2
"""Part of the cache's key. Raise it when the same files and flags come to give other tokens."""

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
        return cls(*open_sources(flags), flags, kind)

    def template(self) -> str | None:
        return read_template(self.flags.chat_template) if self.flags.chat_template else None

    def key(self, tokenizer: object) -> list[object]:
        flags = self.flags
        held_out = self.held_out and self.held_out.fingerprint()
        content = [self.source.fingerprint(), held_out, tokenizer, flags.text_field, flags.encoding, flags.limit]
        if self.kind:
            content.append(repr(self.kind))
        return content if flags.first_rules else [*content, READING_RULES, flags.verbatim, self.template()]

    def name_suffix(self, tokenizer: TokenizerChoice) -> str:
        """That of the folder into which `prepare_head` puts it."""
        return corpus_key(self.key(_identity(tokenizer)))

    def head(self) -> Head | None:
        """None for what is always read whole: rows that are no plain conversations, and data of the first release."""
        is_whole = self.flags.first_rules or self.kind not in (None, Conversations())
        return None if is_whole else Head(self.source, self.flags, self.kind)

    def examples(self, head: Head | None) -> tuple[Iterator[Example], Iterator[Example] | None]:
        assert self.kind
        flags = self.flags
        rows = (
            head.examples(flags.data) if head else read_examples(self.source, flags.data, flags, self.kind, flags.limit)
        )
        return rows, read_examples(
            self.held_out, flags.held_out_name, flags, self.kind, None
        ) if self.held_out else None


def prepare_head(opened: Opened, tokenizer: TokenizerChoice, seq_len: int, workspace: Workspace) -> Corpus:
    source = opened.source
    flags = opened.flags

    def build(destination: Path, scratch: Path) -> None:
        head = opened.head()

        def finishing(held_out_keys: bytes, tokens: int, documents: int) -> Json:
            write_skipped(destination / SKIPPED_FILE, source.bad_rows.found)
            if not (head and head.rest):
                return {}
            (destination / HELD_OUT_KEYS).write_bytes(held_out_keys)
            share = max(head.share, documents / (flags.limit or float("inf")), 1e-9)
            rest = {"start": head.rest, "shuffled": head.shuffled, "tokens": round(tokens / share)}
            pinned = {"commit": source.commit} if isinstance(source, HubDataset) else {}
            return {"rest": rest | pinned | {"source_sha256": source.fingerprint()}}

        if opened.kind:
            options: Json = {
                "template": opened.template(),
                "first_rules": flags.first_rules,
                "bad_rows": source.bad_rows,
            }
            examples = opened.examples(head)
            tokenize_examples(*examples, tokenizer, opened.kind, destination, scratch, finishing=finishing, **options)
        else:
            tokenize_text(head or source, opened.held_out, tokenizer, flags, seq_len, destination, scratch, finishing)

    return cached_corpus(workspace, source.label, opened.key(_identity(tokenizer)), build)


def shared_vocabulary(sources: Sequence[Opened], size: int, workspace: Workspace) -> Vocabulary:
    """Trained on all the sources alike, so that other weights need no other tokens."""

    def build(destination: Path, scratch: Path) -> None:
        def texts() -> Iterator[str]:
            for opened in sources:
                head = opened.head()
                if opened.kind:
                    yield from example_texts(*opened.examples(head), opened.kind, scratch)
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
    """What was prepared with a higher --skip-bad-rows serves only a command that allows as much."""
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
