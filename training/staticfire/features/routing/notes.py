"""A folder of notes as training queries: titles, headings and passages, and questions that a model writes for them."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from staticfire.config.console import progress, warn
from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.folders import existing_path, visible_files
from staticfire.features.routing.rows import LONGEST_SLUG, plain_query, slug_words
from staticfire.models.saved import SavedModel

SUFFIXES = (".md", ".markdown", ".txt")
_MOST_CHARACTERS = 200_000
_FEWEST_WORDS = 3
_MOST_WORDS = 60
_MOST_LETTERS = 400
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(\w[\w -]*:.*?)\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|(?<=[。？！])|\n")


@dataclass(frozen=True)
class Note:
    passages: list[str]
    """The note's passages, including its title and headings. The last is the words of its slug."""
    model_written: list[str] = field(default_factory=list)

    @property
    def queries(self) -> list[str]:
        return [*self.passages, *self.model_written]


Notes = dict[str, Note]
"""Notes by slug, in sorted order."""


def note_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"--documents {folder} is a file. Give the folder that has a note for each slug.")
    return [path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]


def read_notes(value: str, encoding: str | None = None) -> Notes:
    """Reads a folder of notes. A note's slug is its path within the folder, without the suffix."""
    folder = existing_path(value)
    paths = dict[str, Path]()
    for path in note_files(folder):
        slug = unicodedata.normalize("NFC", path.relative_to(folder).with_suffix("").as_posix())
        if (other := paths.setdefault(slug := plain_query(slug), path)) != path:
            raise InputError(f"{other} and {path} would both be the slug {slug!r}. Rename one.")
        if not 0 < len(slug) <= LONGEST_SLUG:
            raise InputError(f"{path}: a slug has 1 to {LONGEST_SLUG} characters. Rename the note.")
    if others := sorted({*visible_files(folder)} - {*paths.values()}):
        warn(f"{folder}: {len(others):,} file(s) are no {', '.join(SUFFIXES)} notes, such as {others[0].name}.")
    if len(paths) < 2:
        raise InputError(f"{folder} has {len(paths)} note(s), so there is nothing to route. Each slug needs one.")
    passages = {slug: _passages_of(paths[slug], encoding) for slug in sorted(paths)}
    if empty := [slug for slug, own in passages.items() if not own]:
        warn(f"{len(empty):,} note(s) are empty, such as {paths[empty[0]]}. Only their names can match a query.")
    names = {slug: slug_words(slug) or slug for slug in passages}
    return {slug: Note([*(p for p in own if p != names[slug]), names[slug]]) for slug, own in passages.items()}


def _passages_of(path: Path, encoding: str | None) -> list[str]:
    text = ""
    for block in DataFile(path, encoding).blocks():
        if len(text := text + block) > _MOST_CHARACTERS:
            raise InputError(f"{path}: a note may have {_MOST_CHARACTERS:,} characters at most. Split it.")
    blocks = re.split(r"\n\s*\n", text) if path.suffix.lower() == ".txt" else _markdown_blocks(text)
    return list(dict.fromkeys(passage for block in blocks for passage in _passages_in(block)))


def _markdown_blocks(text: str) -> Iterator[str]:
    """Yields the text of each heading, paragraph, list item, cell and block of code, without its markup."""
    from markdown_it import MarkdownIt

    if front := _FRONT_MATTER.match(text):
        yield from re.findall(r"^(?:title|description|summary):[ \t]*[\"']?(.*?)[\"']?[ \t]*$", front[1], re.MULTILINE)
        text = text[front.end() :]
    for token in MarkdownIt().enable("table").parse(text):
        if token.children:
            parts = (each for each in token.children if each.type != "html_inline")
            yield "".join("\n" if each.type.endswith("break") else each.content for each in parts)
        else:
            yield re.sub(r"<[^<>]*>", " ", token.content) if token.type == "html_block" else token.content


def _passages_in(block: str) -> Iterator[str]:
    """Yields a block's sentences. A short one, or a line that begins in lower case, joins the sentence before it."""
    lines = [line.strip() for line in block.split("\n")]
    text = "".join((" " if line[:1].islower() else "\n") + line for line in lines)
    sentences: list[list[str]] = []
    for words in filter(None, (plain_query(each).split() for each in _SENTENCE_END.split(text))):
        if sentences and (_is_short(words) or _is_short(sentences[-1])):
            sentences[-1] += words
        else:
            sentences.append(words)
    for words in sentences:
        pieces = (" ".join(words[start : start + _MOST_WORDS]) for start in range(0, len(words), _MOST_WORDS))
        parts = (piece[at : at + _MOST_LETTERS] for piece in pieces for at in range(0, len(piece), _MOST_LETTERS))
        yield from (part.strip() for part in parts if any(map(str.isalnum, part)))


def _is_short(words: list[str]) -> bool:
    """Returns whether a sentence is short. Letters count too, because some scripts put no space between words."""
    return len(words) < _FEWEST_WORDS and sum(map(len, words)) < (20 if "".join(words).isascii() else 8)


DEFAULT_WRITTEN_QUERIES = 3
_PROMPT = 'A note about "{title}" says:\n\n{passage}\n\nWrite one short question that this note answers.'
_NOTES_AT_ONCE = 8
_MOST_TOKENS = 32


def with_written_queries(notes: Notes, writer: str, count: int, workspace: Workspace) -> Notes:
    """Adds up to `count` model-written queries to each note, each from another passage.

    Decoding is greedy, so a note always gets the same queries.
    """
    model = SavedModel.find(writer, workspace).load("cpu", workspace)
    slugs = list(notes)
    found = {}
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
    """Returns an answer's first question, or else its first line. A small model may announce its question first."""
    lines = [line for line in answer.splitlines() if line.strip()]
    line = next((line[: line.index("?") + 1] for line in lines if "?" in line), lines[0] if lines else "")
    return plain_query(line.rpartition(": ")[2].strip("\"'*“” "))
