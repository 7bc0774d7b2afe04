"""What preparing some data would give, found without preparing all of it."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from staticfire.config.console import hushed, warn
from staticfire.config.storage import Json, json_sha256, verify
from staticfire.config.workspace import Workspace
from staticfire.data.assembly import EVERYTHING, Member, describe, write_assembly
from staticfire.data.cache import slug_of
from staticfire.data.chat.examples import Example, characters, read_examples
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.chat.template import is_scored, sides
from staticfire.data.chat.tokenizing import tokenize_examples
from staticfire.data.corpus.folder import Corpus, is_corpus, require_window
from staticfire.data.corpus.pretokenized import Pretokenized
from staticfire.data.corpus.split import HELD_OUT_SHARE
from staticfire.data.corpus.tokenizing import no_text, tokenize_text
from staticfire.data.flags import DataFlags
from staticfire.data.heads import Opened, TokenizerChoice
from staticfire.data.prepare import (
    ANY_TEXT,
    Needs,
    is_prepared_name,
    local_folder,
    open_each,
    prepared_folder,
    refuse_text_flags,
)
from staticfire.data.readers.documents import Document
from staticfire.data.readers.sources import RowSource, Source
from staticfire.data.tokenizer import id_count, load_tokenizer

SAMPLE_CHARS = 4_000_000


@dataclass
class Survey:
    """The result of reading and checking a source. It also acts as a source, of the first text that it read."""

    label: str
    chars_read: int = 0
    documents_read: int = 0
    share: float | None = 1.0
    """How much of the source that is, if its size is known."""
    sample: list[Document] = field(default_factory=list)
    sample_chars: int = 0

    @classmethod
    def take(
        cls, source: Source, name: str, flags: DataFlags, limit: int | None, seconds: float, chars: int | None = None
    ) -> "Survey":
        """Keeps a sample of `chars` characters, and reads on with every check until the source or the time ends."""
        survey = cls(source.label)
        deadline = time.monotonic() + seconds
        chars = chars or SAMPLE_CHARS
        for document in source.documents(flags):
            before = survey.chars_read
            kept: list[str] = []
            for piece in document.pieces:
                if survey.chars_read == before:
                    survey.documents_read += 1
                    if survey.sample_chars < chars:
                        survey.sample.append(Document(kept, document.prompt))
                survey.chars_read += len(piece)
                if survey.sample_chars < chars:
                    kept.append(piece)
                    survey.sample_chars += len(piece)
                elif time.monotonic() > deadline:
                    shares = [source.share_read(), limit and survey.documents_read / limit]
                    survey.share = min(max(filter(None, shares), default=0), 0.999) or None
                    return survey
            if survey.documents_read == limit:
                break
        if not survey.chars_read:
            raise no_text(name)
        return survey

    @property
    def chars(self) -> float | None:
        """Returns the estimated characters of the whole source, or None if its size is unknown."""
        return self.chars_read / self.share if self.share else None

    def fingerprint(self) -> str:
        return json_sha256(self.sample)

    def documents(self, flags: DataFlags) -> Iterator[Document]:
        return iter(self.sample)

    def share_read(self) -> float | None:
        return self.share


READ_SECONDS = 10.0
"""How long a dry run reads a large source."""
_SAMPLE_TOKENS = 50_000_000


@dataclass(frozen=True)
class Preview:
    vocab_size: int
    train_tokens: float | None
    """An estimate, unless `whole`. None if the source does not tell its size."""
    whole: bool
    note: str
    """How much was read."""
    seq_len: int | None = None
    sample: Corpus | None = None
    all_checked: bool = True
    sizes: ExampleSizes | None = None
    """The sizes of the examples: of all of them if `whole`, and otherwise of a sample."""
    unit: str = "token"
    """What `train_tokens` counts."""
    prepared: bool = False
    files: int = 1
    """The number of files that can be tokenised in parallel."""
    longest_reference: int = 0
    """The tokens of the longest right answer, where rows are prompts."""

    @classmethod
    def of(cls, corpus: Corpus) -> "Preview":
        note = f"{corpus.name} is prepared already."
        sizes = corpus.example_sizes("train") if corpus.examples else None
        seq_len = corpus.meta.get("seq_len")
        tokens = sum(portion.size for portion in corpus.portions)
        data = cls(corpus.vocab_size, tokens, True, note, seq_len, corpus, True, sizes, prepared=True)
        return dataclasses.replace(data, longest_reference=corpus.meta.get("longest_reference", 0))

    def row_tokens(self, seq_len: int) -> float | None:
        """Returns the mean length of a row, if rows are examples."""
        if self.sizes is not None and self.sample and self.sample.is_assembled:
            return self.sample.row_tokens(seq_len)
        return None if self.sizes is None else float(self.sizes.kept_lengths(seq_len).mean())

    def longest_example(self) -> int:
        assert self.sizes
        return int(max(self.sizes.lengths.max(), self.sample.sizes("val").lengths.max() if self.sample else 0))

    def trained_tokens(self, seq_len: int) -> float | None:
        """Returns the tokens that one pass trains on. Examples lose what lies beyond `seq_len`."""
        if self.sizes is None or self.train_tokens is None:
            return self.train_tokens
        return round(self.train_tokens * self.sizes.kept_lengths(seq_len).sum() / (self.sizes.lengths + 1).sum())

    def facts(self) -> Json:
        return {"train_tokens": self.train_tokens, "exact": self.whole, "note": self.note}

    def require_window(self, seq_len: int) -> None:
        if self.sizes is not None:
            self.sizes.require_scored(seq_len, "training")
            if self.sample:
                self.sample.example_sizes("val").require_scored(seq_len, "held-out")
        elif self.train_tokens is not None:
            require_window(round(self.train_tokens), None, seq_len)


def preview_data(
    flags: DataFlags,
    workspace: Workspace,
    default_vocab_size: int,
    seconds: float,
    sample_in: Path | None,
    needs: Needs = ANY_TEXT,
) -> Preview:
    """Checks the data for about `seconds`. With `sample_in`, it also tokenises the beginning into that folder."""
    folder = prepared_folder(flags.data, workspace) if is_prepared_name(flags.data) else local_folder(flags.data)
    if folder and (is_prepared_name(flags.data) or is_corpus(folder)):
        verify(folder, hashes=False)
        refuse_text_flags(flags, Corpus.open(folder).vocab_size)
        needs.require_met(Corpus.open(folder), flags.data)
        return Preview.of(Corpus.open(folder))
    if sample_in:
        (sample_in / "sample-000000000000").mkdir(parents=True)
        sample_in = sample_in / "sample-000000000000"
    if needs.builder and sample_in and needs.vocabulary:
        needs.builder.build(flags, needs.vocabulary, workspace, sample_in)
        return dataclasses.replace(
            Preview.of(Corpus.open(sample_in)), note="Read and checked all of it.", prepared=False
        )
    if needs.builder:
        sizes = needs.builder.sizes(flags)
        data = Preview(default_vocab_size, int((sizes.lengths + 1).sum()), False, "", sizes=sizes)
        return dataclasses.replace(data, longest_reference=int((sizes.lengths - sizes.prompts).max()))
    if folder and (tokens := Pretokenized.find(folder)):
        refuse_text_flags(flags, tokens.vocab_size)
        preview = _of_tokens(tokens, sample_in)
        if preview.sample:
            needs.require_met(preview.sample, flags.data)
        return preview
    sources = open_each(flags, needs)
    vocab_size = flags.vocab_size or default_vocab_size
    tokenizer = needs.tokenizer(flags, vocab_size)
    if isinstance(tokenizer, Path):
        vocab_size = id_count(load_tokenizer(tokenizer))
    read = _of_examples if needs.examples else _of_text
    previews = []
    for number, opened in enumerate(sources):
        own = sample_in and sample_in.with_name(f"source-{number:012}") if sources[1:] else sample_in
        if own:
            own.mkdir(exist_ok=True)
        # What is on the Hub is fetched again when it is prepared, so no more than a sample of it is checked.
        remote = opened.source.contents.is_remote
        chars = SAMPLE_CHARS // (4 if needs.examples or (remote and not own) else 1)
        previews.append(
            preview := read(opened, tokenizer, vocab_size, seconds / len(sources) * (not remote), chars, own)
        )
        tokenizer = preview.sample.vocabulary() if preview.sample else tokenizer
        if bad := opened.source.bad_rows.found:
            warn(f"{len(bad):,} bad row(s) will be left out, and listed in a file. The first: {bad[0]}")
    files = 1 if flags.limit else sum(len(opened.source.contents.entries) for opened in sources)
    preview = _of_mix(flags, sources, previews, sample_in) if sources[1:] else previews[0]
    return dataclasses.replace(preview, files=files)


def _of_mix(flags: DataFlags, sources: list[Opened], previews: list[Preview], sample_in: Path | None) -> Preview:
    """Combines the sources' previews. A new tokenizer is trained on the first alone, so the figures are estimates."""
    labels = [slug_of(opened.source.label) for opened in sources]
    sample = None
    sizes = previews[0].sizes
    if sample_in:
        facts = zip(labels, previews, flags.ingredients(), strict=True)
        members = [Member(label, p.sample, each.weight or p.train_tokens) for label, p, each in facts if p.sample]
        meta = describe(members, bool(flags.val_data))
        for source, preview in zip(meta["sources"], previews, strict=True):
            source["size"] = round(preview.train_tokens or EVERYTHING)
        write_assembly(meta, members, sample_in)
        sample = Corpus.open(sample_in)
    if sizes is not None:
        every = [preview.sizes for preview in previews if preview.sizes]
        sizes = ExampleSizes(np.concatenate([s.lengths for s in every]), np.concatenate([s.prompts for s in every]))
    counts = [preview.train_tokens for preview in previews]
    note = "\n".join(f"{label}: {preview.note}" for label, preview in zip(labels, previews, strict=True))
    tokens = sum(filter(None, counts)) if all(counts) else None
    checked = all(p.all_checked for p in previews)
    return Preview(previews[0].vocab_size, tokens, False, note, None, sample, checked, sizes)


def _of_tokens(tokens: Pretokenized, sample_in: Path | None) -> Preview:
    checked = min(tokens.n_tokens, _SAMPLE_TOKENS) if sample_in else 0
    if sample_in:
        dataclasses.replace(tokens, n_tokens=checked).convert(sample_in, 2)
    sample = Corpus.open(sample_in) if sample_in else None
    return Preview(
        sample.vocab_size if sample else tokens.vocab_size,
        round(tokens.n_tokens * (1 - HELD_OUT_SHARE)),
        checked == tokens.n_tokens,
        f"Checked {checked:,} of its {tokens.n_tokens:,} tokens.",
        tokens.seq_len,
        sample,
        checked == tokens.n_tokens,
    )


def _of_text(
    opened: Opened, tokenizer: TokenizerChoice, vocab_size: int, seconds: float, chars: int, sample_in: Path | None
) -> Preview:
    flags = opened.flags
    held_out = opened.held_out
    data = Survey.take(opened.source, flags.data, flags, flags.limit, seconds, chars)
    val = Survey.take(held_out, flags.held_out_name, flags, None, seconds / 4, chars) if held_out else None

    sample = None
    if sample_in:
        with hushed():
            tokenize_text(data, val, tokenizer, flags, 2, sample_in, sample_in.parent)
        sample = Corpus.open(sample_in)
        vocab_size = sample.vocab_size
        tokens_per_char = sample.train_tokens / data.sample_chars
    else:
        tokens_per_char = _usual_tokens_per_char(vocab_size)

    read = f"{data.chars_read:,} characters in {data.documents_read:,} document(s)"
    if data.share == 1:
        note = f"Read and checked all of it: {read}."
    else:
        share = f"about {data.share:.1%} of it" if data.share else "of an unknown total"
        note = f"Read and checked the first {read}, {share}."
    whole = all(survey.share == 1 and survey.sample_chars == survey.chars_read for survey in (data, val) if survey)
    if sample and not whole:
        note += f" Tokenised the first {data.sample_chars:,} characters."
    tokens = data.chars and data.chars * tokens_per_char
    return Preview(vocab_size, tokens and round(tokens), whole and bool(sample), note, None, sample, data.share == 1)


def _of_examples(
    opened: Opened, tokenizer: TokenizerChoice, vocab_size: int, seconds: float, most_chars: int, sample_in: Path | None
) -> Preview:
    kind = opened.kind
    flags = opened.flags
    source = opened.source
    val_source = opened.held_out
    template = opened.template()
    assert kind

    def survey(source: RowSource, name: str, limit: int | None) -> tuple[list[Example], int, float | None]:
        """Returns the first examples, how many were checked, and their share of the whole source."""
        kept = []
        chars = 0
        count = 0
        deadline = time.monotonic() + seconds
        for count, example in enumerate(read_examples(source, name, flags, kind, limit), 1):
            if chars < most_chars:
                kept.append(example)
                chars += characters(example)
            elif time.monotonic() > deadline:
                return kept, count, min(max(source.share_read() or 0, count / limit if limit else 0), 0.999) or None
        return kept, count, 1.0

    rows, count, share = survey(source, flags.data, flags.limit)
    val, val_count, _ = survey(val_source, flags.held_out_name, None) if val_source else (None, 0, 1.0)
    sample = None
    if sample_in:
        options: Json = {"template": template, "rules": flags.rules, "bad_rows": source.bad_rows}
        with hushed():
            tokenize_examples(rows, val, tokenizer, kind, sample_in, sample_in.parent, **options)
        sample = Corpus.open(sample_in)
        vocab_size = sample.vocab_size
        sizes = sample.sizes("train")
    else:
        chars = np.array([each for row in rows for each in _characters_of_rows(row)])
        sizes = ExampleSizes(*(1 + chars.T * _usual_tokens_per_char(vocab_size)).astype(np.int64))
    part = "all of it:" if share == 1 else f"about {share:.1%} of it:" if share else "the first"
    tokens = round(int((sizes.lengths + 1).sum()) * count / len(rows) / share) if share else None
    whole = bool(sample) and share == 1 and (count, val_count) == (len(rows), len(val or []))
    note = f"Read and checked {part} {count:,} rows."
    return Preview(
        vocab_size, tokens, whole, note, None, sample, share == 1, sizes.of_kind(kind.kind, flags.rules.drops_cut_pairs)
    )


def _characters_of_rows(example: Example) -> list[tuple[int, int]]:
    """Returns, for each row of the example, the characters of the whole row and of its prompt."""
    rows = sides(example)
    prompt = list(itertools.takewhile(lambda turn: not is_scored(turn), example)) if rows[1:] else None
    return [(characters(list(row)), characters(prompt) if prompt else len(row[0]["content"])) for row in rows]


def _usual_tokens_per_char(vocab_size: int) -> float:
    """Returns the typical number of tokens per character of English text."""
    return 1 / 4 if vocab_size >= 8192 else 1 / 2.5
