"""Any `--data` to a corpus in the workspace, built once for each content."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from staticfire.config.console import hushed
from staticfire.config.errors import InputError
from staticfire.config.flags import flag
from staticfire.config.storage import DamagedError, Json, copy_folder, is_sealed, verify
from staticfire.config.workspace import Workspace
from staticfire.data.assembly import Member, assemble, read_further, reads_for_tokens
from staticfire.data.cache import cached_corpus, corpus_key, slug_of
from staticfire.data.chat.examples import Conversations, ExampleFormat, read_examples
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.chat.tokenizing import tokenize_examples
from staticfire.data.corpus.folder import Corpus, is_corpus
from staticfire.data.corpus.pretokenized import Pretokenized
from staticfire.data.corpus.tokenizing import tokenize_held_out_text
from staticfire.data.flags import BUILTIN_SOURCE, DataFlags
from staticfire.data.heads import (
    Mix,
    Opened,
    TokenizerChoice,
    prepare_head,
    require_few_bad_rows,
    shared_vocabulary,
)
from staticfire.data.readers.decoding import SKIPPED_FILE, write_skipped
from staticfire.data.readers.folders import split_glob
from staticfire.data.readers.sources import each_source, open_sources
from staticfire.data.tokenizer import find_tokenizer
from staticfire.data.vocabulary import Vocabulary

PREPARED_NAME = re.compile(r"[a-z0-9_-]+-[0-9a-f]{12}")
_HARMLESS = ("data", "workers")


class CorpusBuilder(Protocol):
    """Builds a corpus of examples whose source is more than rows of text."""

    kind: ClassVar[str]

    def key(self, flags: DataFlags, workspace: Workspace) -> tuple[str, object]:
        """Returns a label, and a value that changes whenever the corpus would."""

    def sizes(self, flags: DataFlags) -> ExampleSizes:
        """Checks all of the data, and estimates the examples' sizes without a tokenizer."""

    def build(self, flags: DataFlags, vocabulary: Vocabulary, workspace: Workspace, destination: Path) -> None: ...


@dataclass(frozen=True)
class Needs:
    """What a model asks of its data, beyond the flags."""

    vocabulary: Vocabulary | None = None
    """None leaves the tokenizer to the flags."""
    examples: ExampleFormat | None = None
    """None means a stream of text, unless there is a builder."""
    builder: CorpusBuilder | None = None

    def tokenizer(self, flags: DataFlags, vocab_size: int) -> TokenizerChoice:
        return self.vocabulary or (find_tokenizer(flags.tokenizer) if flags.tokenizer else vocab_size)

    def require_met(self, corpus: Corpus, name: str) -> None:
        """Refuses data that was prepared as another kind of corpus, or with another tokenizer."""
        maker = self.examples or self.builder
        if (corpus.examples or "text") != (wanted := maker.kind if maker else "text"):
            raise InputError(
                f"{name} was prepared as {corpus.examples or 'text'}, and this job needs {wanted}. "
                "Give the files themselves."
            )
        if self.vocabulary and self.vocabulary.tokens_sha256() != corpus.vocabulary().tokens_sha256():
            raise InputError(f"{name} was prepared with another tokenizer than the model's. Give the files themselves.")


ANY_TEXT = Needs()


def prepare_corpus(
    flags: DataFlags,
    workspace: Workspace,
    default_vocab_size: int,
    seq_len: int,
    needs: Needs = ANY_TEXT,
    tokens: int | None = None,
) -> Corpus:
    """Opens or builds the corpus. It is refused if it has no window of `seq_len` tokens.

    Large data is read only as far as `tokens`, if those are given. With 0, `read_further` can go on later.
    """
    if is_prepared_name(flags.data):
        corpus = _open_prepared(prepared_folder(flags.data, workspace), flags)
    elif (folder := local_folder(flags.data)) and is_corpus(folder):
        corpus = _copied(_open_prepared(folder, flags), workspace)
    elif (builder := needs.builder) and (vocabulary := needs.vocabulary):
        label, key = _builders_key(builder, flags, vocabulary, workspace)
        corpus = cached_corpus(workspace, label, key, lambda to, _: builder.build(flags, vocabulary, workspace, to))
    elif folder and (given := Pretokenized.find(folder)):
        refuse_text_flags(flags, given.vocab_size)
        corpus = cached_corpus(workspace, given.label, given.fingerprint(), lambda to, _: given.convert(to, seq_len))
    else:
        corpus = _from_sources(flags, workspace, flags.vocab_size or default_vocab_size, seq_len, needs)
        if tokens != 0 and not all(portion.whole for portion in corpus.portions):
            corpus = read_further(corpus, reads_for_tokens(corpus, tokens), lambda: flags, workspace, closed=True)
        require_few_bad_rows(corpus, flags)
    needs.require_met(corpus, flags.data)
    corpus.require_window(seq_len)
    return corpus


def prepare_held_out(flags: DataFlags, workspace: Workspace, needs: Needs) -> Corpus:
    """Returns all of `--data` as a held-out split. Data that is already prepared keeps its own held-out split."""
    vocabulary = needs.vocabulary
    examples = needs.examples
    assert vocabulary
    if is_tokenized(flags.data):
        return prepare_corpus(flags, workspace, vocabulary.size, 0, needs)
    if needs.builder:
        require_few_bad_rows(corpus := prepare_corpus(flags, workspace, vocabulary.size, 0, needs), flags)
        return corpus
    source, _ = open_sources(flags, rows=bool(examples), to_score=True)

    def build(destination: Path, scratch: Path) -> None:
        def finishing(*_: object) -> Json:
            write_skipped(destination / SKIPPED_FILE, source.bad_rows.found)
            return {}

        if examples:
            rows = read_examples(source, flags.data, flags, examples, flags.limit)
            bad = source.bad_rows
            tokenize_examples(None, rows, vocabulary, examples, destination, scratch, bad_rows=bad, finishing=finishing)
        else:
            tokenize_held_out_text(source, vocabulary, flags, destination, scratch, finishing)

    key = Opened(source, None, flags, examples).key(vocabulary.sha256())
    require_few_bad_rows(corpus := cached_corpus(workspace, source.label, ["held out", key], build), flags)
    return corpus


def prepared_suffix(flags: DataFlags, vocab_size: int, needs: Needs, workspace: Workspace) -> str | None:
    """Returns how the name of one source's prepared data ends, without preparing it. None if it cannot be read."""
    try:
        with hushed(warnings=True):
            if needs.builder and needs.vocabulary:
                return corpus_key(_builders_key(needs.builder, flags, needs.vocabulary, workspace)[1])
            return Opened.of(flags, needs.examples).name_suffix(needs.tokenizer(flags, flags.vocab_size or vocab_size))
    except InputError:
        return None


def _builders_key(
    builder: CorpusBuilder, flags: DataFlags, vocabulary: Vocabulary, workspace: Workspace
) -> tuple[str, object]:
    label, content = builder.key(flags, workspace)
    return label, [content, vocabulary.sha256(), *flags.rules.key()]


def is_prepared_name(value: str) -> bool:
    return bool(PREPARED_NAME.fullmatch(value)) and not os.path.lexists(value)


def is_tokenized(value: str) -> bool:
    folder = local_folder(value)
    return is_prepared_name(value) or bool(folder and (is_corpus(folder) or Pretokenized.find(folder)))


def prepared_folder(name: str, workspace: Workspace) -> Path:
    if not (workspace.data / name).is_dir():
        raise InputError(f"{name} is neither a file nor data prepared in {workspace.data}. Give the text itself.")
    return workspace.data / name


def is_path(value: str) -> bool:
    return not (value == BUILTIN_SOURCE or value.startswith("hf:") or is_prepared_name(value))


def local_folder(value: str) -> Path | None:
    if not is_path(value):
        return None
    path, pattern = split_glob(value)
    return path if not pattern and path.is_dir() else None


def refuse_text_flags(flags: DataFlags, vocab_size: int) -> None:
    given = flags.given(DataFlags)
    if unusable := [flag(name) for name, value in given.items() if name not in _HARMLESS and value != vocab_size]:
        raise InputError(
            f"{flags.data} is already tokenised, with a vocabulary of {vocab_size:,}, so "
            f"{' and '.join(unusable)} cannot apply. Drop that, or give the text itself."
        )


def _open_prepared(folder: Path, flags: DataFlags) -> Corpus:
    try:
        verify(folder)
        for name in (corpus := Corpus.open(folder)).other_folders:
            verify(corpus.beside(name))
    except DamagedError as error:
        raise InputError(f"{error}. Run prepare_data on the text again.") from error
    refuse_text_flags(flags, corpus.vocab_size)
    return corpus


def _from_sources(flags: DataFlags, workspace: Workspace, vocab_size: int, seq_len: int, needs: Needs) -> Corpus:
    """Prepares a corpus from the flags' sources. Of a large source it prepares only the head."""
    sources = open_each(flags, needs)
    tokenizer = needs.tokenizer(flags, vocab_size)
    if isinstance(tokenizer, int) and len(sources) > 1:
        tokenizer = shared_vocabulary(sources, tokenizer, workspace)
    mix = Mix(sources, workspace) if sources[1:] and flags.rules.separates_relatives and not flags.val_data else None
    heads = [prepare_head(opened, tokenizer, seq_len, workspace, mix) for opened in sources]
    if len(heads) == 1 and "rest" not in heads[0].meta:
        return heads[0]
    facts = zip(sources, heads, flags.ingredients(), strict=True)
    members = [Member(slug_of(opened.source.label), head, each.weight) for opened, head, each in facts]
    return assemble(members, bool(flags.val_data), workspace)


def open_each(flags: DataFlags, needs: Needs) -> list[Opened]:
    """Opens each source. Rows other than plain conversations are read from all the sources as from one."""
    if flags.mix and (tokenized := [each.data for each in flags.ingredients() if is_tokenized(each.data)]):
        raise InputError(f"{tokenized[0]} is already tokenised, and a mix takes text. Give its files themselves.")
    if needs.examples in (None, Conversations()):
        return [Opened.of(each, needs.examples) for each in each_source(flags)]
    flags.require_unweighted()
    return [Opened.of(flags, needs.examples)]


def _copied(corpus: Corpus, workspace: Workspace) -> Corpus:
    """Copies a corpus from outside into the workspace, with the sibling folders that it needs."""
    for name in corpus.other_folders:  # under the very names by which it knows them
        with workspace.claim(f"data/{name[-12:]}", wait=True):
            if not is_sealed(workspace.data / name):
                copy_folder(corpus.beside(name), workspace.data / name)
    content = [corpus.fingerprint, corpus.meta["sources"]] if corpus.is_assembled else corpus.fingerprint
    return cached_corpus(workspace, corpus.folder.resolve().name, content, lambda to, _: copy_folder(corpus.folder, to))
