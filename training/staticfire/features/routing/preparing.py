"""A router's prepared data: its rows as text, the cheap routers, and the frozen encoder with what it makes of them."""

import dataclasses
import gc
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from staticfire.config.console import hushed, progress, say
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Example, Examples, SplitOff, read_examples
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.chat.tokenizing import tokenize_examples
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import Row
from staticfire.data.readers.sources import open_sources
from staticfire.data.vocabulary import Vocabulary
from staticfire.features.routing.encoder_files import ENCODER_FOLDER, EncoderFiles
from staticfire.features.routing.folder import FROZEN_FILE
from staticfire.features.routing.lexical import Lexical
from staticfire.features.routing.linear import (
    Scores,
    Vectors,
    centroids,
    fit_softmax,
    in_fp32,
    read_arrays,
    write_arrays,
)
from staticfire.features.routing.note_index import write_notes
from staticfire.features.routing.notes import Note, Notes, read_notes, with_written_queries
from staticfire.features.routing.rows import (
    Routes,
    TrainingRows,
    pairs_of,
    require_distinct,
    slug_words,
    write_held_out,
)

if TYPE_CHECKING:
    from staticfire.features.routing.encoder import SentenceEncoder

ALL_ROWS_FOLDER = "all_rows"
"""The folder of the baselines that were fitted to the held-out rows too."""
CENTROIDS_FILE = "centroids.safetensors"
CROSS_VALIDATED_FILE = "cross_validated.safetensors"
"""Scores of the calibration rows: in prepared data the cheap routers', and in a warm start its encoder's."""
_MOST_FROZEN_ROWS = 50_000
_FEWEST_OF_A_SLUG = 5
_SAMPLE_SLUGS = 8
_SAMPLE_ROWS_OF_A_SLUG = 5

Pair = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class RouterRows(Routes):
    """Rows for a router that has an encoder, or is calibrated."""

    calibration_share: float
    with_model: bool
    encoder_sha256: str | None = None
    encoder: EncoderFiles | None = field(default=None, repr=False)
    is_sample: bool = field(default=False, repr=False)
    """Whether this is for a dry run, which counts all rows and fits only a few."""

    def parse(self, row: Row, flags: DataFlags) -> list[Example]:
        """Parses a row. Without a language model the answer is empty, so only the encoder's input has tokens."""
        examples = super().parse(row, flags)
        return examples if self.with_model else [_example(query["content"], end["slug"]) for query, end in examples]

    def add_files(self, folder: Path, training: Examples | None, held_out: Examples) -> Json:
        assert training
        given, held = (list(zip(*pairs_of(each), strict=True)) for each in (training, held_out))
        require_distinct(slugs := sorted({slug for _, slug in given}), as_words=self.with_model)
        facts: Json = {"slugs": len(slugs)}
        if self.encoder_sha256:
            facts["besides_sha256"] = json_sha256([self.encoder_sha256, given, held])
        if self.is_sample:
            given = _few(given, slugs[:_SAMPLE_SLUGS])
            held = held[:_SAMPLE_SLUGS]
            held += [given[0]]  # so that one has a slug of the sample
        write_held_out(folder, *_apart(held))
        rows = TrainingRows.of(given, self.made_rows(folder, given), self.calibration_share)
        rows.write(folder)
        known = set(rows.slugs)
        self._fit_cheap_routers(rows, len(given), folder)
        late = [row for row in held if row[1] in known] if self.learns_held_out(held_out) else []
        if late:
            (folder / ALL_ROWS_FOLDER).mkdir()
            write_held_out(folder / ALL_ROWS_FOLDER, *_apart(late))
            self.lexical(*_apart([*given, *late])).write(folder / ALL_ROWS_FOLDER)
        if self.encoder:
            _fit_frozen_encoder(self.encoder, rows, len(given), late, folder)
            gc.collect()  # a model that is still alive keeps its files open, and a volume could not commit
        return facts

    def made_rows(self, folder: Path, given: Sequence[Pair]) -> list[Pair]:
        slugs = dict.fromkeys(slug for _, slug in given) if self.encoder else {}
        return [(words, slug) for slug in slugs if (words := slug_words(slug))]

    def learns_held_out(self, held_out: Examples) -> bool:
        """Returns whether the finished router's classifiers learn these rows too, after they have measured it."""
        return isinstance(held_out, SplitOff) and not self.with_model

    def lexical(self, queries: list[str], slugs: list[str]) -> Lexical:
        return Lexical.fit(queries, slugs)

    def _fit_cheap_routers(self, rows: TrainingRows, given: int, folder: Path) -> None:
        say(f"Fitting TF-IDF and BM25 to {len(rows.slugs):,} slugs.")
        self.lexical(*rows.pairs(slice(given))).write(folder)
        if queries := rows.pairs(rows.calibration_Q)[0]:
            without = self.lexical(*rows.pairs(rows.tuning[rows.tuning < given]))
            scores = {"tfidf": without.tfidf(queries), "bm25": without.bm25(queries)}
            write_arrays(folder / CROSS_VALIDATED_FILE, in_fp32(scores))


@dataclass(frozen=True, kw_only=True)
class _NoteRows(RouterRows):
    source: "NoteSource"
    notes: Notes
    workspace: Workspace

    def made_rows(self, folder: Path, given: Sequence[Pair]) -> list[Pair]:
        """Returns the model-written rows. It also stores the notes, so the router gets held-out passages too."""
        notes = self.notes
        writer = self.source.query_writer
        if self.is_sample:
            notes = {slug: Note([query for query, own in given if own == slug]) for _, slug in given}
        if writer:
            count = 1 if self.is_sample else self.source.written_queries
            notes = with_written_queries(notes, writer, count, self.workspace)
            say(f"The notes have {sum(len(note.model_written) for note in notes.values()):,} model-written queries.")
        write_notes(folder, notes)
        return [(query, slug) for slug, note in notes.items() for query in note.model_written]

    def learns_held_out(self, held_out: Examples) -> bool:
        return False  # they are among its notes

    def lexical(self, queries: list[str], slugs: list[str]) -> Lexical:
        return Lexical.fit(queries, slugs, by_centroids=True)


@dataclass(frozen=True)
class NoteSource:
    """Builds the prepared data of `--documents`."""

    kind: ClassVar[str] = Routes.kind

    folder: str
    rows: RouterRows
    """The row format, which also reads --val-data."""
    query_writer: str | None
    written_queries: int

    def key(self, flags: DataFlags, workspace: Workspace) -> tuple[str, object]:
        notes = {slug: note.passages for slug, note in read_notes(self.folder, flags.encoding).items()}
        writing = [self.query_writer, self.written_queries]
        return Path(self.folder).resolve().name, [notes, repr(self.rows), writing, self._held_out(flags)]

    def sizes(self, flags: DataFlags) -> ExampleSizes:
        self._held_out(flags)
        notes = read_notes(self.folder, flags.encoding).values()
        lengths = np.array([2 + len(passage) // 4 for note in notes for passage in note.passages])
        return ExampleSizes(lengths, lengths - 1)

    def build(self, flags: DataFlags, vocabulary: Vocabulary, workspace: Workspace, destination: Path) -> None:
        with hushed(warnings=not self.rows.is_sample):  # `key` has warned
            notes = read_notes(self.folder, flags.encoding)
        examples = [_example(passage, slug) for slug, note in notes.items() for passage in note.passages]
        say(f"Read {len(notes):,} notes, with {len(examples):,} titles, headings and passages.")
        own = {each.name: getattr(self.rows, each.name) for each in dataclasses.fields(self.rows)}
        kind = _NoteRows(source=self, notes=notes, workspace=workspace, **own)
        with workspace.scratch(f"data/notes-{destination.name}") as scratch:
            tokenize_examples(
                examples, self._held_out(flags), vocabulary, kind, destination, scratch, rules=flags.rules
            )

    def _held_out(self, flags: DataFlags) -> list[Example] | None:
        if not flags.val_data:
            return None
        flags = flags.model_copy(update={"data": flags.val_data, "val_data": None})
        return list(read_examples(open_sources(flags, rows=True)[0], flags.data, flags, self.rows, None))


def cross_validated(folder: Path) -> dict[str, Scores]:
    path = folder / CROSS_VALIDATED_FILE
    return {kind: scores.astype(float) for kind, scores in read_arrays(path).items()} if path.is_file() else {}


def _example(query: str, slug: str) -> Example:
    return [{"role": "user", "content": query}, {"role": "assistant", "content": "", "slug": slug}]


def _apart(rows: Sequence[Pair]) -> tuple[list[str], list[str]]:
    return [query for query, _ in rows], [slug for _, slug in rows]


def _few(rows: list[Pair], slugs: list[str]) -> list[Pair]:
    return [row for slug in slugs for row in [row for row in rows if row[1] == slug][:_SAMPLE_ROWS_OF_A_SLUG]]


def frozen_embeddings(encoder: "SentenceEncoder", rows: TrainingRows) -> tuple[NDArray[np.intp], Vectors]:
    """Returns the indices and the embeddings of the rows that the baseline learns. Very many rows are sampled."""
    by_slug = defaultdict(list)
    calibrates = {*rows.calibration_Q}
    for at, target in enumerate(rows.targets_R):
        by_slug[target].append(at)
    most = len(rows.queries)
    most = most if most <= _MOST_FROZEN_ROWS else max(_MOST_FROZEN_ROWS // len(rows.slugs), _FEWEST_OF_A_SLUG)
    ordered = (sorted(own, key=calibrates.__contains__) for own in by_slug.values())  # each keeps a tuning row
    chosen_R = np.array(sorted(own[at] for own in ordered for at in evenly_spaced(len(own), most)))
    parts = []
    queries = rows.pairs(chosen_R)[0]
    with progress("Embedding with the frozen encoder", len(queries)) as show:
        for start in range(0, len(queries), 512):
            parts.append(encoder.encode(queries[start : start + 512]))
            show(done := sum(map(len, parts)), f"{done:,} of {len(queries):,} queries")
    return chosen_R, np.concatenate(parts)


def _fit_frozen_encoder(files: EncoderFiles, rows: TrainingRows, given: int, late: list[Pair], folder: Path) -> None:
    """Writes the frozen encoder's baseline, and the slugs' centroids, from which fine-tuning starts."""
    from staticfire.features.routing.encoder import SentenceEncoder

    files.copy_to(folder / ENCODER_FOLDER)
    chosen_R, embeddings_RD = frozen_embeddings(encoder := SentenceEncoder(folder / ENCODER_FOLDER), rows)
    targets_R = rows.targets_R[chosen_R]
    own = chosen_R < given
    tuning = np.isin(chosen_R, rows.tuning)
    write_arrays(folder / FROZEN_FILE, in_fp32(fit_softmax(embeddings_RD[own], targets_R[own])))
    if late:
        queries, slugs = _apart(late)
        all_RD = np.concatenate([embeddings_RD[own], encoder.encode(queries)])
        fitted = fit_softmax(all_RD, np.concatenate([targets_R[own], rows.places(slugs)]))
        write_arrays(folder / ALL_ROWS_FOLDER / FROZEN_FILE, in_fp32(fitted))
    write_arrays(folder / CENTROIDS_FILE, in_fp32({"centroids": centroids(embeddings_RD[tuning], targets_R[tuning])}))
