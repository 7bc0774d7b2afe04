"""Reads the rows that `generate` answers. Each keeps its own columns, for the file that it is written to."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from staticfire.config.errors import InputError
from staticfire.data.chat.template import Turn
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import ASKED, Columns, require_columns
from staticfire.data.readers.sources import RowSource, open_sources
from staticfire.grading.corpus import lines_as_rows
from staticfire.grading.rows import Prompts


class Question(NamedTuple):
    where: str
    prompt: str | list[Turn] | None
    """This is a conversation if the row has more than one message, and None if its prompt is empty."""
    cells: dict[str, object]
    used: tuple[str, ...] = ()
    """The columns that the prompt was made of."""

    @property
    def text(self) -> str:
        """Returns the prompt, or the last message of a conversation."""
        return self.prompt[-1]["content"] if isinstance(self.prompt, list) else self.prompt or ""


@dataclass(frozen=True)
class _Questions(Prompts):
    has_references: ClassVar[bool] = False

    def columns(self, flags: DataFlags) -> Columns:
        layouts = [flags.text_field.split("+")] if flags.text_field else [[name] for name in ASKED]
        return Columns(layouts, "--text-field", exact_numbers=True, all_others=True)


def open_questions(flags: DataFlags) -> RowSource:
    return lines_as_rows(open_sources(flags, rows=True)[0], flags)


def read_questions(source: RowSource, flags: DataFlags) -> Iterator[Question]:
    """Yields the rows in their order, with the prompt that training would make of each."""
    return itertools.islice(_questions(source, flags), flags.limit)


def _questions(source: RowSource, flags: DataFlags) -> Iterator[Question]:
    kind = _Questions()
    columns = kind.columns(flags)
    has_prompts = False
    for row in source.rows(flags, columns._replace(in_file_order=True)):
        if not row.cells:
            continue
        names = list(row.cells)
        prompt_first = {names[at]: row.cells[names[at]] for at in require_columns(names, columns, row.where)}
        if parsed := kind.parse(row._replace(cells=prompt_first), flags):
            kept = parsed[0][-1]["row"]
            has_prompts = True
            yield Question(row.where, kept.get("turns") or kept["prompt"], row.cells, tuple(parsed.used or ()))
        else:
            yield Question(row.where, None, row.cells)
    if not has_prompts:
        raise InputError(f"{flags.data} holds no prompt: it is empty, or all its rows are.")
