"""Examples: rows that hold a conversation, of which the model learns the answers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.data.chat.turns import Turn
from staticfire.data.flags import DataFlags
from staticfire.data.readers.bad_rows import BadRows
from staticfire.data.readers.columns import Columns, Row
from staticfire.data.readers.sources import RowSource

Example = list[Turn]
"""It ends with an answer."""
Examples = Callable[[], Iterator[Example]]

_NOTHING_TO_LEARN = "with no prompt or no answer"
_MOST_NAMES = 20


class Located(list[Turn]):
    """An example that knows its file and line."""

    def __init__(self, turns: Iterable[Turn], where: str) -> None:
        super().__init__(turns)
        self.where = where


@dataclass(frozen=True)
class SplitOff:
    """Held-out examples that were taken from the training data, and not given apart from it."""

    examples: Examples

    def __call__(self) -> Iterator[Example]:
        return self.examples()


class Parsed(list[Example]):
    """A row's examples, with what the user should hear about it."""

    def __init__(
        self,
        examples: Iterable[Example] = (),
        *,
        left_out: str = _NOTHING_TO_LEARN,
        unused: Collection[str] = (),
        remarks: Collection[str] = (),
    ) -> None:
        super().__init__(examples)
        self.left_out, self.unused, self.remarks = left_out, unused, remarks


class ExampleFormat(Protocol):
    """How rows become examples. Its repr is part of the key under which they are cached."""

    kind: ClassVar[str]

    def columns(self, flags: DataFlags) -> Columns: ...

    def parse(self, row: Row, flags: DataFlags) -> list[Example]:
        """Empty for a row with nothing to learn. A `Parsed` can say more."""

    def indispensable(self, examples: Examples) -> list[Example]:
        """Those that must not be held out."""

    def add_files(self, folder: Path, training: Examples | None, held_out: Examples) -> Json | None:
        """Writes what else the prepared data should hold, and returns any facts for its corpus.json."""


@dataclass
class ExampleReader:
    """Turns rows into examples, and keeps count of all that does not become part of one."""

    kind: ExampleFormat
    flags: DataFlags
    bad_rows: BadRows
    count: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    """Rows, by the reason."""
    unused: set[str] = field(default_factory=set)
    remarks: Counter[str] = field(default_factory=Counter)
    """How many rows each is true of."""

    def examples(self, row: Row) -> list[Example]:
        try:
            found = self.kind.parse(row, self.flags) if row.cells else []
        except InputError as error:
            self.bad_rows.add(error, alone=bool(self.count))
            return []
        found = found if isinstance(found, Parsed) else Parsed(found)
        if len(self.unused) <= _MOST_NAMES:
            self.unused.update(row.unused, found.unused)
        if not found:
            self.left_out[found.left_out] += 1
        self.count += len(found)
        self.remarks.update(found.remarks)
        return [Located(example, row.where) for example in found]

    def report(self, name: str, count: int) -> None:
        skipped = " and ".join(f"{number:,} {why}" for why, number in self.left_out.items())
        if not count:
            cause = f"of its rows, there are {skipped}" if self.left_out.keys() - {_NOTHING_TO_LEARN} else ""
            wanted = "a prompt" if self.kind.kind == "prompts" else "both a prompt and an answer"
            cause = cause or f"it is empty, or no row has {wanted}"
            raise InputError(f"{name} has nothing to score: {cause}. Check the export.")
        say(f"Read {count:,} row(s){f', and skipped {skipped}' * bool(skipped)}.")
        for remark, number in self.remarks.items():
            warn(f"{number:,} row(s) {remark}.")
        if self.unused:
            names = ", ".join(repr(name[:40]) for name in sorted(self.unused)[:_MOST_NAMES])
            warn(f"{name} has columns or fields that are not used: {names}.")


def characters(example: Example) -> int:
    return sum(len(turn["content"]) + len(turn.get("reasoning_content", "")) for turn in example)


def read_examples(
    source: RowSource, name: str, flags: DataFlags, kind: ExampleFormat, limit: int | None
) -> Iterator[Example]:
    reader, count = ExampleReader(kind, flags, source.bad_rows), 0
    examples = (example for row in source.rows(flags, kind.columns(flags)) for example in reader.examples(row))
    for count, example in enumerate(examples, 1):
        yield example
        if count == limit:
            break
    reader.report(name, count)
