"""Model-written queries: a language model asks what a note's passages answer."""

from pathlib import Path

from staticfire.config.console import progress
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.features.routing.notes import Note, Notes
from staticfire.features.routing.rows import plain_query
from staticfire.models.saved import SavedModel

DEFAULT_WRITTEN_QUERIES = 3
_PROMPT = 'A note about "{title}" says:\n\n{passage}\n\nWrite one short question that this note answers.'
_NOTES_AT_ONCE, _MOST_TOKENS = 8, 32


def with_written_queries(notes: Notes, writer: str, count: int, workspace: Workspace) -> Notes:
    """Up to `count` for each note, each from another passage. Decoding is greedy, so a note always gets the same."""
    model, slugs, found = SavedModel.find(writer, workspace).load("cpu", workspace), list(notes), {}
    with progress(f"Writing queries with {Path(writer).name}", len(slugs)) as show:
        for start in range(0, len(slugs), _NOTES_AT_ONCE):
            prompts = {slug: _prompts(notes[slug], count) for slug in slugs[start : start + _NOTES_AT_ONCE]}
            chats = [[{"role": "user", "content": prompt}] for own in prompts.values() for prompt in own]
            answers = iter(model.generate_many(chats, max_new_tokens=_MOST_TOKENS, temperature=0))
            for slug, own in prompts.items():
                written = dict.fromkeys(_first_question(next(answers).completion) for _ in own)
                found[slug] = Note(notes[slug].passages, [q for q in written if q and q not in notes[slug].passages])
            show(len(found), f"{len(found):,} of {len(slugs):,} notes")
    return found


def _prompts(note: Note, count: int) -> list[str]:
    *passages, title = note.passages
    longest = sorted(passages, key=len, reverse=True)[: max(count, len(passages) // 2)] or [title]
    return [_PROMPT.format(title=title, passage=longest[at]) for at in evenly_spaced(len(longest), count)]


def _first_question(answer: str) -> str:
    """Or else its first line. A small model may announce its question first."""
    lines = [line for line in answer.splitlines() if line.strip()]
    line = next((line[: line.index("?") + 1] for line in lines if "?" in line), lines[0] if lines else "")
    return plain_query(line.rpartition(": ")[2].strip("\"'*“” "))
