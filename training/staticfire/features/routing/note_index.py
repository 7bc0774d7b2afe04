"""What a router of notes keeps of them, and bringing that up to date without training."""

import dataclasses
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from staticfire.config.storage import read_json, reseal, write_json
from staticfire.features.routing.encoder_files import OnnxEncoder
from staticfire.features.routing.folder import (
    EMBEDDINGS_FILE,
    NOTES_FILE,
    ROUTER_VERSION,
    UPDATE_FOLDER,
    classifiers_of,
)
from staticfire.features.routing.lexical import Lexical
from staticfire.features.routing.linear import Ridge, Vectors, read_arrays, write_arrays
from staticfire.features.routing.notes import Note, Notes


@dataclass(frozen=True)
class Changes:
    """The slugs whose notes an update added, changed and removed."""

    added: list[str]
    changed: list[str]
    removed: list[str]


def write_notes(folder: Path, notes: Notes) -> None:
    stored = {slug: dataclasses.asdict(note) for slug, note in notes.items()}
    write_json(folder / NOTES_FILE, {"format_version": ROUTER_VERSION, "notes": stored})


def stored_notes(folder: Path) -> Notes | None:
    """Returns a router's stored notes, or None for a router that was trained on rows."""
    if not (path := folder / NOTES_FILE).is_file():
        return None
    return {slug: Note(**note) for slug, note in read_json(path, ROUTER_VERSION)["notes"].items()}


def rows_of(notes: Notes) -> tuple[list[str], list[str]]:
    """Returns all queries of the notes, and the slug of each."""
    return [q for note in notes.values() for q in note.queries], [s for s, note in notes.items() for _ in note.queries]


def write_index(folder: Path, model: Path, notes: Notes, known: Mapping[str, Vectors]) -> None:
    """Fits the classifiers to these notes. The model's encoder embeds the queries that are not `known`."""
    (queries, slugs) = rows_of(notes)
    known = dict(known)
    if new := [query for query in dict.fromkeys(queries) if query not in known]:
        known.update(zip(new, OnnxEncoder(model).encode(new), strict=True))
    # They are rounded before the fit, so that it is the same whether they were stored or not.
    embeddings_RD = np.stack([known[query] for query in queries]).astype(np.float16)
    targets_R = np.unique(np.array(slugs, object), return_inverse=True)[1]
    Ridge.fit(embeddings_RD.astype(np.float32), targets_R, balanced=True)[0].write(folder)
    Lexical.fit(queries, slugs, by_centroids=True).write(folder)
    write_arrays(folder / EMBEDDINGS_FILE, {"embeddings": embeddings_RD})
    write_notes(folder, notes)


def update_index(model: Path, notes: Notes, with_queries: Callable[[Notes], Notes]) -> Changes:
    """Updates a router to these notes. It stays the old one until its manifest is replaced.

    `with_queries` adds the model-written queries.
    """
    before = stored_notes(current := classifiers_of(model))
    assert before
    fresh = {slug: note for slug, note in notes.items() if slug not in before or before[slug].passages != note.passages}
    changes = Changes(sorted(fresh.keys() - before), sorted(fresh.keys() & before), sorted(before.keys() - notes))
    if not (fresh or changes.removed):
        return changes
    fresh = with_queries(fresh) if fresh else fresh
    known = dict(zip(rows_of(before)[0], read_arrays(current / EMBEDDINGS_FILE)["embeddings"], strict=True))
    earlier = {int(match[1]): path for path in model.iterdir() if (match := UPDATE_FOLDER.fullmatch(path.name))}
    (folder := model / f"update-{max(earlier, default=0) + 1}").mkdir()
    write_index(folder, model, {slug: fresh.get(slug) or before[slug] for slug in notes}, known)
    reseal(model, folder, without=current if current != model else None)
    for path in earlier.values():
        shutil.rmtree(path)
    return changes
