"""Reads rows that have a prompt and any other columns, and finds them again in prepared data."""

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
from staticfire.data.chat.messages import RowReader, is_message
from staticfire.data.chat.template import Turn
from staticfire.data.corpus.folder import Corpus, SplitName
from staticfire.data.corpus.rows import StoredExamples
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import (
    AFTER_THE_PROMPT,
    ANSWERS,
    CONVERSATIONS,
    PROMPTS,
    RESPONSES,
    Columns,
    Number,
    Row,
    exact_json,
    fold,
)
from staticfire.grading.builtin import require_markable
from staticfire.grading.flags import Function

PROMPTS_KIND = "prompts"
_PROMPTS = (PROMPTS[0], *CONVERSATIONS, *PROMPTS[1:], "input", "text")
_REFERENCES = (*ANSWERS, *RESPONSES, "label")
_OTHER_REFERENCES = ("answers", "final_answer", "golden_answers", "targets")
_ADVICE = "--text-field PROMPT[+ANSWER]"
_BESIDE_THE_PROMPT = ("system", "system_prompt", "tools", "history", "chat_template_kwargs")
_PLACEHOLDER = "."
"""This stands in for the answer, because prepared data holds examples, and an example ends with an answer."""


Reference = str | list[str] | None
"""A reference is the right answer, or a list of answers that are all right."""


@dataclass(frozen=True)
class PromptRow:
    where: str
    ids: list[int]
    """The tokens after which the model answers."""
    prompt: str | list[Turn]
    reference: Reference
    """The right answer, which the built-in rewards compare with."""
    columns: Json
    turns: list[Turn] | None = None
    """The whole conversation, if it has more than `prompt`, such as a system message or tools."""
    has_its_turns: bool = True
    """This is false for a row that was stored as tokens alone, whose `prompt` has the chat template in it."""

    @property
    def conversation(self) -> list[Turn]:
        """Returns the turns from which another model's template makes its own prompt."""
        return self.turns or (
            [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        )

    @property
    def references(self) -> list[str]:
        return self.reference if isinstance(self.reference, list) else [self.reference] if self.reference else []

    @property
    def question(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]


@dataclass(frozen=True)
class Prompts:
    """This data format reads prompt rows. An example's last turn carries the row's reference and other columns."""

    kind: ClassVar[str] = PROMPTS_KIND

    has_references: ClassVar[bool] = True
    """If false, no column is taken for the right answer, and --text-field names only parts of the prompt."""

    built_ins: tuple[str, ...] = ()
    """The built-in rewards that must be able to score each row."""

    @classmethod
    def marked_by(cls, functions: Iterable[Function]) -> "Prompts":
        return cls(tuple(each.name for each in functions if not each.file))

    def columns(self, flags: DataFlags) -> Columns:
        layouts = [flags.text_field.split("+")] if flags.text_field else [[name] for name in _PROMPTS]
        return Columns(layouts, _ADVICE, exact_numbers=True, all_others=True)

    def parse(self, row: Row, flags: DataFlags) -> Parsed:
        read = RowReader(row.where, flags)
        cells = {fold(name): value for name, value in row.cells.items()}
        whole = flags.rules.reads_whole_rows
        named = list(cells)[: len((flags.text_field or "").split("+"))]
        asked = {name: cells.pop(name) for name in (self.has_references and named[:-1]) or named}
        holder, reference = self._reference_cell(cells, named, whole)
        name = named[0]
        turns = read.conversation(name, asked[name])
        if turns and turns[-1]["role"] == "assistant":
            if name == "prompt":
                raise read.refuse("its prompt ends with an assistant's message. An answer cannot be begun for it.")
            last = turns.pop()["content"]
            reference = last if reference is None else reference
        # The prompt is the one that train_sft would make. An `input` that is no text is for the reward.
        joined = [key for key in AFTER_THE_PROMPT if key in cells and (key == "context" or isinstance(cells[key], str))]
        if not whole:
            joined = list(AFTER_THE_PROMPT) if name == "instruction" or cells.keys() & RESPONSES else []
        known = Conversations().columns(flags).optional
        beside = {
            key: cells[key]
            for key in (*_BESIDE_THE_PROMPT, *([] if turns else joined))
            if key in cells and key in known
        }
        pair = ({name: turns} if turns else asked) | {"": _PLACEHOLDER}
        if not (found := Conversations().examples(read, pair, beside)):
            return Parsed(left_out="with no prompt")
        *before, placeholder = found[0]
        if whole and self.has_references and not flags.text_field:
            read.require_within(
                {key: cells[key] for key in (*PROMPTS, *joined) if key in cells}, before, "--text-field A+B+ANSWER"
            )
        kept: Json = {
            "prompt": turns or before[-1]["content"],
            "reference": self._reference(read, holder or "answer", reference),
            "columns": {k.strip("\ufeff \t"): _plain(v, flags) for k, v in row.cells.items() if fold(k) != "prompt"},
        }
        if whole and before != (turns or [{"role": "user", "content": kept["prompt"]}]):
            kept["turns"] = before
        used = [key for key in row.cells if fold(key) in (*asked, *beside, holder)]
        others = [key for key in row.cells if key not in used]
        return Parsed([[*before, placeholder | {"row": kept}]], used=used, passed_on=others)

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

    def _reference_cell(self, cells: dict[str, object], named: list[str], nested: bool) -> tuple[str | None, object]:
        if not self.has_references:
            return None, None
        if named[1:]:
            return named[-1], cells.get(named[-1])
        return _find_reference(cells, nested and "json" not in self.built_ins)

    def _reference(self, read: RowReader, name: str, value: object) -> Reference:
        is_whole = read.flags.rules.reads_whole_rows
        ends_with_message = isinstance(value, list) and value and isinstance(value[-1], dict) and "content" in value[-1]
        if (
            "json" in self.built_ins
            and isinstance(value, dict | list)
            and not (ends_with_message and is_message(value[-1]))
        ):
            value = exact_json(value, only_ascii=False)
        elif isinstance(value, list) and ends_with_message and self.built_ins:
            value = value[-1]["content"]
        if is_whole and isinstance(value, list) and all(isinstance(each, str | int | float) for each in value):
            reference: Reference = list(filter(None, (read.text(name, each) for each in value))) or None
        elif self.built_ins or isinstance(value, str | int | float):
            reference = read.text(name, value) or None
        else:  # the user's own function may want any value in that column
            reference = None
        require_reference(read.where, reference, self.built_ins)
        return reference


def require_reference(where: str, reference: Reference, built_ins: Iterable[str]) -> None:
    for name in built_ins:
        if not reference:
            raise InputError(
                f"{where}: `{name}` needs the right answer, and the row has none. Put it in a column such as "
                "'answer' or 'solution', or name its column with --text-field PROMPT+ANSWER."
            )
        for each in reference if isinstance(reference, list) else [reference]:
            try:
                require_markable(name, each)
            except ValueError as error:
                raise InputError(
                    f"{where}: `{name}` cannot mark it, because its answer {each!r:.80} {error}."
                ) from None


def _find_reference(cells: dict[str, object], nested: bool) -> tuple[str | None, object]:
    """Returns the column that holds the right answer, and that answer. It may stand inside an object."""
    names = (*_REFERENCES, *_OTHER_REFERENCES) if nested else _REFERENCES
    holder = next((name for name in names if name in cells), None)
    if not nested or (holder and not isinstance(cells[holder], dict)):
        return holder, cells.get(holder or "")
    objects = {name: value for name, value in cells.items() if isinstance(value, dict) and holder in (None, name)}
    for key in ("ground_truth", *names, *(("text", "value") if holder else ())):
        for name, value in objects.items():
            if value.get(key) is not None:
                return name, value[key]
    return holder, cells.get(holder or "")


def _plain(value: Any, flags: DataFlags) -> Any:
    """Converts a cell's value to types that JSON can hold."""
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
    """Reads a split of prepared prompts, or of conversations, whose last answer is the reference.

    Conversations keep only their tokens, so their prompt is text, and `answer` is their one column.
    """

    def __init__(self, corpus: Corpus, split: SplitName, longest_prompt: float = math.inf) -> None:
        self._examples = StoredExamples(corpus, split)
        self._vocabulary = corpus.vocabulary()
        self._prompts = self._examples.sizes.prompts + 1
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
        """Returns the mean number of tokens in a row, counting the answer that it was stored with."""
        return float(self._examples.sizes.lengths[self._kept].mean() + 1)

    @overload
    def __getitem__(self, place: int) -> PromptRow: ...
    @overload
    def __getitem__(self, place: slice) -> list[PromptRow]: ...
    def __getitem__(self, place: int | slice) -> PromptRow | list[PromptRow]:
        if isinstance(place, slice):
            return [self[at] for at in range(len(self))[place]]
        index = int(self._kept[place])
        ids = self._examples.ids(index).tolist()
        if self._lines is not None:
            return PromptRow(ids=ids[: self._prompts[index]], **json.loads(self._lines[index]))
        split = int(np.flatnonzero(~self._examples.scored(index))[-1]) + 1
        prompt = self._vocabulary.decode(ids[:split])
        answer = self._vocabulary.decode(ids[split:])
        where = f"held-out row {index + 1} ({prompt.strip()[-80:]!r})"
        return PromptRow(where, ids[:split], prompt, answer, {"answer": answer}, has_its_turns=False)
