"""Rows that have a prompt and any other columns: reading them, and finding them again in prepared data."""

import json
import math
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, overload

import numpy as np

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.data.chat.examples import Conversations, Example, Examples, Parsed
from staticfire.data.chat.messages import RowReader
from staticfire.data.chat.template import Turn
from staticfire.data.corpus.folder import Corpus, SplitName
from staticfire.data.flags import DataFlags
from staticfire.data.readers.documents import Columns, Number, Row, fold
from staticfire.grading.builtin import require_markable
from staticfire.grading.flags import Function

PROMPTS_KIND = "prompts"
_PROMPTS = ("prompt", "messages", "conversations", "instruction", "question", "problem", "query")
_RESPONSES = ("response", "completion", "output")
_REFERENCES = ("answer", "solution", "ground_truth", "reference", "target", *_RESPONSES, "label")
_BESIDE_THE_PROMPT = ("system", "tools", "history", "chat_template_kwargs")
_PLACEHOLDER = "."
"""Prepared data holds examples, and an example ends with an answer."""


@dataclass(frozen=True)
class PromptRow:
    where: str
    ids: list[int]
    """The tokens after which the model answers."""
    prompt: str | list[Turn]
    reference: str | None
    """The right answer, for the built-in rewards."""
    columns: Json

    @property
    def question(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]


@dataclass(frozen=True)
class Prompts:
    """The format of such rows. An example's last turn carries all but its prompt."""

    kind: ClassVar[str] = PROMPTS_KIND

    built_ins: tuple[str, ...] = ()
    """Those that must be able to mark each row."""

    @classmethod
    def marked_by(cls, functions: Iterable[Function]) -> "Prompts":
        return cls(tuple(each.name for each in functions if not each.file))

    def columns(self, flags: DataFlags) -> Columns:
        layouts = [flags.text_field.split("+")] if flags.text_field else [[name] for name in _PROMPTS]
        return Columns(layouts, "--text-field PROMPT[+ANSWER]", exact_numbers=True, all_others=True)

    def parse(self, row: Row, flags: DataFlags) -> list[Example]:
        read = RowReader(row.where, flags)
        cells = {fold(name): value for name, value in row.cells.items()}
        named = list(cells)[: len((flags.text_field or "").split("+"))]
        asked = {name: cells.pop(name) for name in named[:-1] or named}
        holder = named[-1] if named[1:] else next((name for name in _REFERENCES if name in cells), None)
        reference = cells.get(holder) if holder else None
        turns = _messages(read, name := named[0], asked[name])
        if turns and turns[-1]["role"] == "assistant":
            if name == "prompt":
                raise read.refuse("its prompt ends with an assistant's message. An answer cannot be begun for it.")
            last = turns.pop()["content"]
            reference = last if reference is None else reference
        # Where train_sft could read the row, the prompt is the one that it would make.
        joins = not turns and (name == "instruction" or cells.keys() & _RESPONSES)
        beside = {
            key: cells[key] for key in (*_BESIDE_THE_PROMPT, *(("input", "context") if joins else ())) if key in cells
        }
        beside = {key: value for key, value in beside.items() if key in Conversations().columns(flags).optional}
        pair = ({name: turns} if turns else asked) | {"": _PLACEHOLDER}
        if not (found := Conversations().parse(Row(row.where, pair | beside), flags)):
            return Parsed(left_out="with no prompt")
        *before, placeholder = found[0]
        kept = {
            "prompt": turns or before[-1]["content"],
            "reference": self._reference(read, holder or "answer", reference),
            "columns": {k.strip("\ufeff \t"): _plain(v, flags) for k, v in row.cells.items() if fold(k) != "prompt"},
        }
        return [[*before, placeholder | {"row": kept}]]

    def indispensable(self, examples: Examples) -> list[Example]:
        return []

    def add_files(self, folder: Path, training: Examples | None, held_out: Examples) -> None:
        splits = {"train": training or (lambda: iter(())), "val": held_out}
        # As in a table, every row has every column.
        names = dict.fromkeys(
            name for split in splits.values() for each in split() for name in each[-1]["row"]["columns"]
        )
        for split, examples in splits.items():
            with (folder / f"{split}_rows.jsonl").open("w", encoding="ascii") as file:
                for example in examples():
                    row = example[-1]["row"] | {"where": getattr(example, "where", "a row")}
                    file.write(json.dumps(row | {"columns": names | row["columns"]}) + "\n")

    def _reference(self, read: RowReader, name: str, value: object) -> str | None:
        if not self.built_ins:  # the user's own function may want any value in that column
            return read.text(name, value) or None if isinstance(value, str | int | float) else None
        if isinstance(value, list) and value and isinstance(value[-1], dict) and "content" in value[-1]:
            value = value[-1]["content"]
        text = read.text(name, value) or None
        require_reference(read.where, text, self.built_ins)
        return text


def require_reference(where: str, reference: str | None, built_ins: Iterable[str]) -> None:
    for name in built_ins:
        if not reference:
            raise InputError(
                f"{where}: `{name}` needs the right answer, and the row has none. Put it in a column such as "
                "'answer' or 'solution', or name its column with --text-field PROMPT+ANSWER."
            )
        try:
            require_markable(name, reference)
        except ValueError as error:
            raise InputError(
                f"{where}: `{name}` cannot mark it, because its answer {reference!r:.80} {error}."
            ) from None


def _messages(read: RowReader, name: str, value: object) -> list[Turn]:
    """None of them, if the prompt is text."""
    parsed = read.parsed(value)
    is_list = isinstance(parsed, list) and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in parsed)
    return read.messages(name, value) if isinstance(value, list) or (is_list and parsed) else []


def _plain(value: Any, flags: DataFlags) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(child, flags) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child, flags) for child in value]
    if isinstance(value, Number):
        return json.loads(value) if len(value) < 1000 else float(value)
    if isinstance(value, float) and math.isnan(value):  # pandas stores an empty cell so
        return None
    if value is None or isinstance(value, int | float):
        return value
    return str(value) if flags.verbatim else unicodedata.normalize("NFC", str(value))


class StoredRows(Sequence[PromptRow]):
    """A split of prepared prompts, or of conversations, whose last answer is the reference.

    Conversations keep only their tokens, so their prompt is text, and `answer` is their one column.
    """

    def __init__(self, corpus: Corpus, split: SplitName, longest_prompt: float = math.inf) -> None:
        sizes = corpus.sizes(split)
        self._vocabulary = corpus.vocabulary()
        self._tokens = corpus.stream(split)
        self._scored = corpus.scored(split)
        self._lengths = sizes.lengths + 1
        self._prompts = sizes.prompts + 1
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._kept = np.flatnonzero(self._prompts <= longest_prompt)
        self.too_long = len(self._prompts) - len(self._kept)
        if self.too_long and not len(self._kept):
            raise InputError(
                f"Every {'training' if split == 'train' else 'held-out'} prompt has over {longest_prompt:,} tokens, "
                "which is the most that can be read. Give shorter prompts."
            )
        path = corpus.folder / f"{split}_rows.jsonl"
        self._lines = path.read_bytes().splitlines() if corpus.examples == PROMPTS_KIND else None

    def __len__(self) -> int:
        return len(self._kept)

    @property
    def mean_tokens(self) -> float:
        """Of a row, with the answer that it was stored with."""
        return float(self._lengths[self._kept].mean())

    @overload
    def __getitem__(self, place: int) -> PromptRow: ...
    @overload
    def __getitem__(self, place: slice) -> list[PromptRow]: ...
    def __getitem__(self, place: int | slice) -> PromptRow | list[PromptRow]:
        if isinstance(place, slice):
            return [self[at] for at in range(len(self))[place]]
        index = int(self._kept[place])
        span = int(self._starts[index]), int(self._lengths[index])
        ids = self._tokens.read(*span).tolist()
        if self._lines is not None:
            return PromptRow(ids=ids[: self._prompts[index]], **json.loads(self._lines[index]))
        split = int(np.flatnonzero(self._scored.read(*span) == 0)[-1]) + 1
        prompt = self._vocabulary.decode(ids[:split])
        answer = self._vocabulary.decode(ids[split:])
        where = f"held-out row {index + 1} ({prompt.strip()[-80:]!r})"
        return PromptRow(where, ids[:split], prompt, answer, {"answer": answer})
