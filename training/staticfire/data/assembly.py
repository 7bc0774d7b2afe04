"""A corpus of several folders, for a mix or a large source, and reading as much of them as a run's target needs."""

import dataclasses
import functools
import math
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from staticfire.config.storage import Json, json_sha256, seal, write_json
from staticfire.config.workspace import Workspace
from staticfire.data.cache import cached_corpus
from staticfire.data.corpus.folder import ASSEMBLY_VERSION, CORPUS_FILE, EXAMPLE_PARTS, Corpus, Portion
from staticfire.data.corpus.order import Mixer, Read
from staticfire.data.flags import DataFlags
from staticfire.data.pieces.rest import Pieces, read_rest
from staticfire.data.readers.decoding import SKIPPED_FILE, skipped_rows, write_skipped
from staticfire.data.readers.sources import RowSource, each_source, open_sources
from staticfire.data.tokenizer import TOKENIZER_FILE


@dataclass(frozen=True)
class Member:
    """A source, as far as it is prepared and used."""

    label: str
    head: Corpus
    weight: float | None
    reads: Sequence[Read] = ()
    """How far the source was read each time. Empty means the head alone."""
    rest: Sequence[Pieces] = ()
    closed: bool = False
    """Whether what has been read is all there is to be."""

    @property
    def size(self) -> int:
        """Returns the source's training tokens. For a large source that is an estimate from its head."""
        return self.head.meta["rest"]["tokens"] if "rest" in self.head.meta else self.head.train_tokens

    @property
    def tokens(self) -> int:
        return self.head.train_tokens + sum(pieces.tokens for pieces in self.rest)

    def bad_rows(self) -> list[str]:
        later = (row for pieces in self.rest for note in pieces.notes for row in note.bad_rows)
        return [*skipped_rows(self.head.folder), *later]

    def portion(self, label: str, weight: float) -> Portion:
        wanted = list(self.reads) or [Read(0, self.head.train_tokens)]
        ended = "rest" not in self.head.meta or (self.rest and self.rest[-1].ends_source)
        whole = self.closed or bool(ended and self.tokens <= wanted[-1].tokens)
        reads = [Read(row, min(tokens, self.tokens)) for row, tokens in wanted]
        return Portion(
            label=label,
            folders=[self.head.name, *(pieces.folder.name for pieces in self.rest)],
            weight=weight,
            reads=reads,
            whole=whole,
            size=reads[-1].tokens if whole else max(self.size, reads[-1].tokens),
            train_tokens=self.tokens,
            val_tokens=self.head.val_tokens,
        )


def describe(members: Sequence[Member], shares_held_out: bool) -> Json:
    """Returns the assembly's corpus.json. `shares_held_out` means that all sources have the same held-out data."""
    first = members[0].head
    weights = [member.weight or member.size for member in members]
    labels = []
    seen = Counter[str]()
    for member in members:
        seen[member.label] += 1
        labels.append(member.label + (f"-{seen[member.label]}" if seen[member.label] > 1 else ""))
    portions = list(map(Member.portion, members, labels, weights))
    if shares_held_out:
        portions[1:] = [dataclasses.replace(portion, val_tokens=0) for portion in portions[1:]]
    meta = {name: first.meta.get(name) for name in ("vocab_size", "dtype", "special_ids", "chat", "examples")}
    for stream in ["train", "val", *(EXAMPLE_PARTS if first.examples else ())]:
        meta[stream] = _stream(members[: 1 if shares_held_out and stream.startswith("val") else None], stream)

    # Neither depends on how far the sources have been read, so a run stays the same run when its target is raised.
    shares = [round(weight / math.fsum(weights), 12) for weight in weights]
    rests = [[m.head.meta.get("rest", {}).get("source_sha256"), m.closed and m.reads] for m in members]
    later_documents = (note.documents for member in members for pieces in member.rest for note in pieces.notes)
    return meta | {
        "format_version": ASSEMBLY_VERSION,
        "text_sha256": json_sha256([[m.head.text_fingerprint for m in members], rests, [m.weight for m in members]]),
        "tokens_sha256": json_sha256([[member.head.fingerprint for member in members], rests, shares]),
        "documents": sum(member.head.meta.get("documents", 0) for member in members) + sum(later_documents),
        "weights": [member.weight for member in members],
        "sources": [dataclasses.asdict(portion) for portion in portions],
    }


def write_assembly(meta: Json, members: Sequence[Member], destination: Path) -> None:
    shutil.copyfile(members[0].head.folder / TOKENIZER_FILE, destination / TOKENIZER_FILE)
    write_skipped(destination / SKIPPED_FILE, [row for member in members for row in member.bad_rows()])
    write_json(destination / CORPUS_FILE, meta)
    seal(destination)


def _stream(members: Sequence[Member], name: str) -> Json:
    shards = []
    tokens = 0
    for member in members:
        shards += [f"../{member.head.name}/{shard}" for shard in member.head.meta[name]["shards"]]
        tokens += member.tokens if name == "train" else member.head.meta[name]["tokens"]
        for pieces in member.rest:
            shards += [f"../{pieces.folder.name}/{n.files[name]['name']}" for n in pieces.notes if name in n.files]
    return {"shards": shards} | ({"tokens": tokens} if name in ("train", "val") else {})


Reads = list[list[Read]]
"""For each source, how far it was read each time."""

EVERYTHING = 2**62
_SPARE_EXAMPLES = 1.05  # their lengths vary


def assemble(members: Sequence[Member], shares_held_out: bool, workspace: Workspace) -> Corpus:
    meta = describe(members, shares_held_out)
    label = members[0].label if len(members) == 1 else "mix"
    return cached_corpus(workspace, label, meta, lambda to, _: write_assembly(meta, members, to), announce=False)


def reads_for_rows(
    corpus: Corpus, before: Sequence[Portion], taken: int, rows: int, seq_len: int, spare: float = 1
) -> Reads:
    """Returns how far to read each source for a run that has `taken` some of its `rows`.

    A source that falls short is read `spare` times as far as it needs.
    """
    mixer = Mixer([portion.weight for portion in before])
    found = []
    for portion, done, count in zip(before, mixer.taken(taken), mixer.taken(rows), strict=True):
        reads = list(portion.reads)
        row_tokens = float(seq_len)
        if not portion.whole:
            if (head := Corpus.open(corpus.beside(portion.folders[0]))).examples:
                row_tokens = _SPARE_EXAMPLES * head.train_tokens / max(len(head.sizes("train").kept(seq_len)), 1)
            if count * row_tokens > reads[-1].tokens:
                # Each earlier read may end in part of a row. Before the first step, there is none to keep.
                reads = reads if taken or reads[1:] else []
                reads.append(Read(done, math.ceil((count + len(reads)) * row_tokens * spare)))
        found.append(reads)
    return found


def reads_for_tokens(corpus: Corpus, tokens: int | None) -> Reads:
    """Returns how far to read each source for this many tokens in all. None means everything."""
    shares = [portion.weight / sum(each.weight for each in corpus.portions) for portion in corpus.portions]
    wanted = (math.ceil(tokens * share) if tokens else EVERYTHING for share in shares)
    return [
        [Read(0, max(count, portion.reads[0].tokens))] for count, portion in zip(wanted, corpus.portions, strict=True)
    ]


def read_further(
    corpus: Corpus, reads: Reads, flags: Callable[[], DataFlags], workspace: Workspace, closed: bool = False
) -> Corpus:
    """Returns the corpus with its sources read as far as `reads`. `flags` is called only if a piece is missing."""

    def reopen(index: int, head: Corpus) -> tuple[RowSource, DataFlags]:
        own = each_source(flags())[index]
        if commit := head.meta["rest"].get("commit"):  # the Hub's branch may have moved on
            own = own.model_copy(update={"data": f"{own.data.partition('@')[0]}@{commit}"})
        return open_sources(own, rows=bool(head.examples), quiet=True)[0], own

    members = []
    for index, (portion, wanted) in enumerate(zip(corpus.portions, reads, strict=True)):
        head = Corpus.open(workspace.data / portion.folders[0])
        member = Member(portion.label, head, corpus.meta["weights"][index], wanted)
        if "rest" in head.meta and (tokens := wanted[-1].tokens) > head.train_tokens:
            again = functools.partial(reopen, index, head)
            rest = read_rest(head, math.inf if tokens == EVERYTHING else tokens, again, workspace)
            member = dataclasses.replace(member, rest=rest)
        members.append(dataclasses.replace(member, closed=closed and not member.portion("", 1).whole))
    return assemble(members, not corpus.portions[-1].val_tokens, workspace)
