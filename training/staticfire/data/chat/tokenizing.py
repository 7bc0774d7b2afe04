"""Examples to a corpus: read once, split by prompt, encode. They are stored whole, and cut when they are used."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from staticfire.config.console import progress, say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.data.chat.examples import Example, ExampleFormat, Located
from staticfire.data.chat.sizes import PAIRS
from staticfire.data.chat.split import ExampleSplit
from staticfire.data.chat.template import in_common, sides
from staticfire.data.corpus.folder import EXAMPLE_PARTS, CorpusWriter, Finishing
from staticfire.data.corpus.shards import ShardWriter
from staticfire.data.corpus.split import HeldElsewhere
from staticfire.data.readers.decoding import BadRows
from staticfire.data.tokenizer import load_tokenizer, train_tokenizer
from staticfire.data.vocabulary import Vocabulary
from staticfire.migrations.reading import TODAY, Rules

_SEVERAL_ROWS = "become several rows each, because the chat template rewrites their history"
_SAME_TOKENS = "are left out, because the chat template gives their chosen and rejected answers the same tokens"
_THINKING_IS_OFF = (
    ". It prompts for an answer without thinking: to change that, give rows "
    '"chat_template_kwargs": {"enable_thinking": true}, or use --chat-template'
)


@dataclass
class ExampleEncoder:
    vocabulary: Vocabulary
    bad_rows: BadRows = field(default_factory=BadRows)
    rules: Rules = TODAY
    remarks: Counter[str] = field(default_factory=Counter)
    """The number of examples that each remark applies to."""

    def encode(self, examples: Sequence[Example]) -> tuple[list[int], list[bool], list[int]]:
        """Returns the ids, which of them are scored, and for each row its length and that of its prompt."""
        rows = [row for example in examples for row in self._rows(example)]
        sizes = [count - 1 for ids, _, prompt in rows for count in (len(ids), prompt)]
        return [id_ for ids, *_ in rows for id_ in ids], [flag for _, scored, _ in rows for flag in scored], sizes

    def _rows(self, example: Example) -> list[tuple[list[int], list[bool], int]]:
        if not self.rules.follows_the_template:
            ids, scored = self.vocabulary.conversation(example)
            return [(ids, scored, scored.index(True))]
        try:
            for side in sides(example) if self.rules.reads_whole_rows else ():
                self.vocabulary.require_untemplated(side)
            encoded = [self.vocabulary.rows(side) for side in sides(example)]
            rows = [row for own, _ in encoded for row in own]
            lost = set[str]().union(*(own for _, own in encoded))
            if len(rows) > len(encoded) > 1:
                raise InputError(
                    "The chat template rewrites an answer once it is history, so chosen and rejected may each hold "
                    "only one. Split the pair, or give another with --chat-template."
                )
        except InputError as error:
            self.bad_rows.add(f"{example.where}: {error}" if isinstance(example, Located) else error)
            return []
        self.remarks.update(
            f"lose {what} to the chat template{_THINKING_IS_OFF if what == 'thinking' else ''}" for what in lost
        )
        if len(encoded) == 1:
            self.remarks.update([_SEVERAL_ROWS] if len(rows) > 1 else [])
            return [(ids, scored, scored.index(True)) for ids, scored in rows]
        if rows[0].ids == rows[1].ids:
            self.remarks.update([_SAME_TOKENS])
            return []
        return [(ids, scored, in_common(rows[0].ids, rows[1].ids)) for ids, scored in rows]


def tokenize_examples(
    rows: Iterable[Example] | None,
    given: Iterable[Example] | None,
    tokenizer: Vocabulary | Path | int,
    kind: ExampleFormat,
    destination: Path,
    scratch: Path,
    *,
    template: str | None = None,
    rules: Rules = TODAY,
    bad_rows: BadRows | None = None,
    finishing: Finishing | None = None,
    elsewhere: HeldElsewhere | None = None,
) -> None:
    """Writes a corpus of examples. `given` are the held-out ones, and without them some of `rows` are held out."""
    split = ExampleSplit.of(rows, given, kind, scratch, rules, elsewhere)
    if isinstance(tokenizer, int):
        say(f"Training a tokenizer of {tokenizer:,} tokens.")
        tokenizer = Vocabulary.of(train_tokenizer(split.texts(), tokenizer), tokenizer)
    elif isinstance(tokenizer, Path):
        tokenizer = Vocabulary.of(load_tokenizer(tokenizer), None)
    writer = CorpusWriter(destination, tokenizer.with_template(template) if template else tokenizer)
    encoder = ExampleEncoder(writer.vocabulary, bad_rows or BadRows(), rules)
    facts = write_examples(writer, split.training(), split.held_out(), encoder)
    if not writer.val.tokens or (rows is not None and not writer.train.tokens):
        if not encoder.bad_rows.found:
            raise InputError(f"All pairs of a split {_SAME_TOKENS}. Give another with --chat-template.")
        raise InputError(f"Every row of a split is bad. The first: {encoder.bad_rows.found[0]}")
    facts |= kind.add_files(destination, None if rows is None else split.training, split.held_out) or {}
    if finishing:
        facts |= finishing(split.held, writer.train.tokens + writer.val.tokens, split.count)
    if split.families.greetings:
        facts["greetings"] = sorted(split.families.greetings)
    if rules.heeds_all_ends:
        facts["all_ends"] = True
    if kind.kind == PAIRS and rules.drops_cut_pairs:
        facts["whole_pairs"] = True
    writer.finish(0, {"examples": kind.kind} | facts)


def write_examples(
    writer: CorpusWriter,
    training: Iterator[Example],
    held_out: Iterator[Example],
    encoder: ExampleEncoder | None = None,
) -> Json:
    """Tokenises the examples into shards, and returns the facts about them for corpus.json."""
    parts = {name: ShardWriter(writer.folder, name, dtype) for name, dtype in EXAMPLE_PARTS.items()}
    digest = hashlib.sha256()
    done = 0
    encoder = encoder or ExampleEncoder(writer.vocabulary)
    with progress("Tokenising", None) as show:
        for split, shards, examples in (("train", writer.train, training), ("val", writer.val, held_out)):
            while batch := list(itertools.islice(examples, 500)):
                ids, scored, sizes = encoder.encode(batch)
                shards.write(ids)
                parts[f"{split}_scored"].write(scored)
                parts[f"{split}_sizes"].write(sizes)
                digest.update(json.dumps(batch).encode())
                show(done := done + len(batch), f"{done:,} rows")
            digest.update(b"\xff")
    for remark, count in encoder.remarks.items():
        (say if remark == _SEVERAL_ROWS else warn)(f"{count:,} conversation(s) {remark}.")
    return {"text_sha256": digest.hexdigest(), "documents": done} | {name: p.summary() for name, p in parts.items()}
