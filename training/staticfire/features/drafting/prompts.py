"""Prompts alone, as prepared data: the rows of train_grpo with no reward to mark them, or a prompt on each line."""

from collections.abc import Iterator
from dataclasses import dataclass

from staticfire.data.chat.examples import Example
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import Columns, Row
from staticfire.data.readers.sources import LocalFiles, RowSource, is_plain_text, text_lines
from staticfire.grading.corpus import PromptCorpus
from staticfire.grading.flags import Function


class _Lines(LocalFiles):
    def rows(self, flags: DataFlags, columns: Columns) -> Iterator[Row]:
        return (Row(where, {"prompt": line}) for where, line in text_lines(self, flags) if line)


@dataclass(frozen=True)
class PlainPrompts(PromptCorpus):
    @property
    def functions(self) -> list[Function]:
        return []

    def _read(self, source: RowSource, name: str, flags: DataFlags, limit: int | None) -> Iterator[Example]:
        if isinstance(source, LocalFiles) and is_plain_text(source) and not flags.text_field:
            source = _Lines(source.root, source.files, bad_rows=source.bad_rows)
        return super()._read(source, name, flags, limit)
