"""Assembling sources into a corpus, and reading as much of them as a run's target needs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from staticfire.config.workspace import Workspace
from staticfire.data.assembly import Member, describe, write_assembly
from staticfire.data.cache import cached_corpus
from staticfire.data.corpus.folder import Corpus, Portion
from staticfire.data.corpus.order import Mixer, Read
from staticfire.data.flags import DataFlags
from staticfire.data.pieces.rest import read_rest
from staticfire.data.readers.sources import RowSource, each_source, open_sources

Reads = list[list[Read]]
"""For each source, how far it was read each time."""

EVERYTHING = 2**62
_SPARE_EXAMPLES = 1.05  # their lengths vary


def assemble(members: Sequence[Member], shares_held_out: bool, workspace: Workspace) -> Corpus:
    meta, label = describe(members, shares_held_out), members[0].label if len(members) == 1 else "mix"
    return cached_corpus(workspace, label, meta, lambda to, _: write_assembly(meta, members, to), announce=False)


def reads_for_rows(
    corpus: Corpus, before: Sequence[Portion], taken: int, rows: int, seq_len: int, spare: float = 1
) -> Reads:
    """For a run that has `taken` some of its `rows`. A source that falls short is read `spare` times as far."""
    mixer, found = Mixer([portion.weight for portion in before]), []
    for portion, done, count in zip(before, mixer.taken(taken), mixer.taken(rows), strict=True):
        reads, row_tokens = list(portion.reads), float(seq_len)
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
    """None is everything."""
    shares = [portion.weight / sum(each.weight for each in corpus.portions) for portion in corpus.portions]
    wanted = (math.ceil(tokens * share) if tokens else EVERYTHING for share in shares)
    return [
        [Read(0, max(count, portion.reads[0].tokens))] for count, portion in zip(wanted, corpus.portions, strict=True)
    ]


def read_further(
    corpus: Corpus, reads: Reads, flags: Callable[[], DataFlags], workspace: Workspace, closed: bool = False
) -> Corpus:
    """The same sources, read so far. `flags` name them, and are asked for only if a piece is missing."""

    def reopen(index: int, head: Corpus) -> tuple[RowSource, DataFlags]:
        own = each_source(flags())[index]
        if commit := head.meta["rest"].get("commit"):  # the Hub's branch may have moved on
            own = own.model_copy(update={"data": f"{own.data.partition('@')[0]}@{commit}"})
        return open_sources(own, quiet=True)[0], own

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
