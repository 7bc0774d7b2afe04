"""Examples, which are rows that hold a conversation whose answers the model learns, and the layouts of such rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.data.chat.messages import MEDIA_FIELDS, THINKING_FIELDS, RowReader
from staticfire.data.chat.template import Turn, is_scored
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import (
    AFTER_THE_PROMPT,
    ANSWERS,
    ASKED,
    CONVERSATIONS,
    GENERATED,
    PROMPTS,
    RESPONSES,
    Columns,
    Row,
    combined,
    fold,
    listed,
)
from staticfire.data.readers.decoding import BadRows
from staticfire.data.readers.sources import RowSource

Example = list[Turn]
"""A conversation that ends with an answer."""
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
        used: Collection[str] | None = None,
        unused: Collection[str] = (),
        passed_on: Collection[str] = (),
        remarks: Collection[str] = (),
    ) -> None:
        super().__init__(examples)
        self.left_out = left_out
        self.used = used
        """The columns that the examples were made of. None means all that were read."""
        self.unused = unused
        self.passed_on = passed_on
        """The columns that only a reward function sees."""
        self.remarks = remarks


class ExampleFormat(Protocol):
    """How rows become examples. Its repr is part of the key under which they are cached."""

    kind: ClassVar[str]

    def columns(self, flags: DataFlags) -> Columns: ...

    def parse(self, row: Row, flags: DataFlags) -> list[Example]:
        """Returns the row's examples, or none if it has nothing to learn. A `Parsed` also carries remarks."""

    def indispensable(self, examples: Examples) -> list[Example]:
        """Returns the examples that must not be held out."""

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
    """The number of rows left out, by reason."""
    used: dict[str, None] = field(default_factory=dict)
    passed_on: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)
    remarks: Counter[str] = field(default_factory=Counter)
    """The number of rows that each remark applies to."""

    def examples(self, row: Row) -> list[Example]:
        try:
            found = self.kind.parse(row, self.flags) if row.cells else []
        except InputError as error:
            self.bad_rows.add(error, alone=bool(self.count))
            return []
        found = found if isinstance(found, Parsed) else Parsed(found)
        if len(self.unused) <= _MOST_NAMES:
            self.unused.update(row.unused, found.unused)
        if found and len(self.used) <= _MOST_NAMES:
            self.used |= dict.fromkeys(row.cells if found.used is None else found.used)
            self.passed_on.update(found.passed_on)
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
        say(f"Read {count:,} row(s){f', and skipped {skipped}' if skipped else ''}. Columns used: {listed(self.used)}.")
        if self.passed_on:
            say(f"The model does not see {listed(sorted(self.passed_on))}. A function of yours gets those columns.")
        for remark, number in self.remarks.items():
            warn(f"{number:,} row(s) {remark}.")
        if self.unused:
            warn(f"{name} has columns or fields that are not used: {listed(sorted(self.unused))}.")


def characters(example: Example) -> int:
    return sum(len(turn["content"]) + len(turn.get("reasoning_content", "")) for turn in example)


def read_examples(
    source: RowSource, name: str, flags: DataFlags, kind: ExampleFormat, limit: int | None
) -> Iterator[Example]:
    reader = ExampleReader(kind, flags, source.bad_rows)
    count = 0
    examples = (example for row in source.rows(flags, kind.columns(flags)) for example in reader.examples(row))
    for count, example in enumerate(examples, 1):
        yield example
        if count == limit:
            break
    reader.report(name, count)


_PAIRS = ["prompt+response", "prompt+completion", "instruction+output", "instruction+response"]
_LAYOUTS = [layout.split("+") for layout in (*_PAIRS, "instruction+instances", "messages", "conversations")]
_OTHER_LAYOUTS = [
    combined(PROMPTS, (*RESPONSES, "answer")),
    combined(PROMPTS, ANSWERS),
    combined(["input"], (*RESPONSES, *ANSWERS)),
]
_PART_OF_THE_PROMPT = [*AFTER_THE_PROMPT, "system"]
_ADVICE = "--text-field PROMPT+RESPONSE"
_WHOLE = ("", "stop", "tool_calls", "function_call", "end_turn", "stop_sequence", "tool_use", "eos", "eos_token")
"""APIs name a whole answer's end in these ways. After any other finish_reason, a completion is cut off or missing."""
_VERDICTS = ("label", "kto_tag", "weight")
_NOT_TRAINED = ("chosen", "rejected", "documents", *MEDIA_FIELDS)
_MEANINGFUL = [
    *("tools", "functions", "history", "chat_template_kwargs"),
    *(*_VERDICTS, *THINKING_FIELDS, *_NOT_TRAINED),
]


@dataclass(frozen=True)
class Conversations:
    kind: ClassVar[str] = "conversations"

    def columns(self, flags: DataFlags) -> Columns:
        layouts = [flags.text_field.split("+")] if flags.text_field else _LAYOUTS
        preferred = []
        optional = [] if flags.text_field else list(_PART_OF_THE_PROMPT)
        if flags.rules.reads_tools_and_thinking:
            optional += _MEANINGFUL
        if flags.rules.reads_whole_rows and not flags.text_field:
            optional += ["system_prompt", *PROMPTS]
            preferred = [[name, *GENERATED] for name in ASKED]
        if flags.rules.reads_whole_rows:
            optional += ["finish_reason", "tool_calls"]
        advice = f"{_ADVICE}, or give rows of chosen and rejected answers to train_dpo"
        return Columns(
            layouts,
            advice,
            optional,
            exact_numbers=True,
            fallbacks=() if flags.text_field else _OTHER_LAYOUTS,
            preferred=preferred,
        )

    def parse(self, row: Row, flags: DataFlags) -> list[Example]:
        read = RowReader(row.where, flags)
        cells: dict[str, Any] = {fold(name): value for name, value in row.cells.items()}
        is_generated = cells.keys() >= set(GENERATED)
        usual = 1 if next(iter(cells)) in CONVERSATIONS and not is_generated else 2
        layout = list(cells)[: len(flags.text_field.split("+")) if flags.text_field else usual]
        extra = {name: cells.pop(name) for name in list(cells) if name not in layout}
        if is_generated and (reason := fold(read.text("finish_reason", extra.pop("finish_reason", "")))) not in _WHOLE:
            return Parsed(left_out=f"whose finish_reason is {reason!r:.30}")
        if is_generated:
            cells = _as_generated(read, cells, extra)
        found = self.examples(read, cells, extra)
        found.used = [name for name in row.cells if fold(name) not in found.unused]
        return found

    def examples(self, read: RowReader, cells: dict[str, Any], beside: dict[str, Any]) -> Parsed:
        """Returns a row's examples. `cells` are the columns of its layout, and `beside` are the optional ones."""
        flags = read.flags
        extra = {name: value for name, value in beside.items() if value not in (None, "", [], "[]")}
        if not flags.text_field and (refused := extra.keys() & _NOT_TRAINED):
            pairs = " Preference pairs are for train_dpo." if refused & {"chosen", "rejected"} else ""
            raise read.refuse(
                f"it has {min(refused)!r}, which is not trained on.{pairs} To ignore that, give --text-field."
            )
        if (rejection := _rejection(read, extra)) is not None:
            return Parsed(left_out=rejection)
        system = extra.pop("system", None) or extra.pop("system_prompt", None)
        other_prompts = {name: extra[name] for name in PROMPTS if name in extra}
        opening = [{"role": "system", "content": read.text("system", system)}]
        opening += history_turns(read, extra.pop("history", None))
        about = template_inputs(read, extra)
        thinking = read.thinking(extra)
        found = []
        for turns in _exchanges(read, cells, extra):
            if thinking and turns and turns[-1]["role"] == "assistant":
                if turns[-1].get("reasoning_content", thinking["reasoning_content"]) != thinking["reasoning_content"]:
                    raise read.refuse("its last answer has thinking, and the row has other thinking. Keep one.")
                turns[-1] |= thinking
            if turns := up_to_last_answer(read, opening + turns):
                found.append([turns[0] | about, *turns[1:]])
                if len(cells) > 1:  # beside whole conversations, such a column mostly tells where they came from
                    read.require_within(other_prompts, turns, "--text-field A+B+RESPONSE")
        return Parsed(found, unused=read.unused | extra.keys())

    def indispensable(self, examples: Examples) -> list[Example]:
        return []

    def add_files(self, folder: Path, training: Examples | None, held_out: Examples) -> None:
        pass


def _as_generated(read: RowReader, cells: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """Returns the exchange in a row that `generate` wrote. What the row said of an earlier answer no longer holds."""
    for name in extra.keys() & {*_VERDICTS, *THINKING_FIELDS, "chosen", "rejected", *PROMPTS}:
        del extra[name]
        read.unused.add(name)
    first = next(iter(cells))
    if (turns := read.conversation(first, cells[first])) and turns[-1]["role"] == "assistant":
        cells = cells | {first: turns[:-1]}
    if calls := extra.pop("tool_calls", None):
        return cells | {"completion": [{"role": "assistant", "content": cells["completion"], "tool_calls": calls}]}
    return cells


def _exchanges(read: RowReader, cells: dict[str, Any], extra: dict[str, Any]) -> list[list[Turn]]:
    """Returns the conversations that the row holds. Only Self-Instruct's layout has more than one."""
    *asked, (name, answer) = cells.items()
    if not asked:
        return [read.messages(name, answer)]
    rules = read.flags.rules
    listed_prompt = read.conversation(*asked[0]) if rules.reads_whole_rows or isinstance(asked[0][1], list) else None
    if listed_prompt is not None:
        if rules.reads_whole_rows:
            beside = dict(asked[1:]) | {key: extra[key] for key in AFTER_THE_PROMPT if key in extra}
            read.require_within(beside, listed_prompt, _ADVICE)
        # In trl's layout the prompt is context, and so are the answers within it.
        context = {"weight": 0} if rules.reads_tools_and_thinking else {}
        prompt = [turn | context if is_scored(turn) else turn for turn in listed_prompt]
        return [prompt + (read.conversation(name, answer) or _pair("", read.text(name, answer))[1:])]
    given = {key: extra.pop(key, None) for key in ("input", "context")} | {"output": answer}
    exchanges = []
    for instance in read.objects(name, answer) if name == "instances" else [given]:
        if "output" not in instance:
            raise read.refuse("an entry of 'instances' has no 'output'. Correct that row.")
        parts = [*asked, *((key, instance.get(key)) for key in ("input", "context"))]
        prompt_text = "\n\n".join(filter(None, (read.text(*part) for part in parts)))
        exchanges.append([{"role": "user", "content": prompt_text}, *_answer_turns(read, name, instance["output"])])
    return exchanges


def _answer_turns(read: RowReader, name: str, value: object) -> list[Turn]:
    """Returns the answer to a plain prompt. A cell that holds a whole dialogue counts as the text to write."""
    first = parsed[0] if isinstance(parsed := read.parsed(value), list) and parsed else None
    if read.flags.rules.reads_whole_rows and isinstance(first, dict) and first.get("role") == "assistant":
        return read.messages(name, parsed)
    return [{"role": "assistant", "content": read.text(name, value)}]


def _pair(prompt: str, answer: str) -> list[Turn]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def history_turns(read: RowReader, value: object) -> list[Turn]:
    """Returns the turns of a `history` cell, which holds Alpaca's [prompt, answer] pairs or messages."""
    history = read.parsed(value) or []
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return [turn for pair in history for turn in _pair(*(read.text("history", text) for text in pair))]
    if isinstance(history, list) and all(isinstance(message, dict) for message in history):
        return read.messages("history", history)
    raise read.refuse("'history' must be a list of [prompt, answer] pairs, or of messages.")


def template_inputs(read: RowReader, extra: dict[str, Any]) -> Turn:
    """Takes from `extra` what the chat template needs beside the messages: tools and template options."""
    tools = [tool for name in ("tools", "functions") for tool in read.tools(name, extra.pop(name, None))]
    options = read.plain_data(name := "chat_template_kwargs", read.parsed(extra.pop(name, {})))
    if not isinstance(options, dict):
        raise read.refuse(f"{name!r} must be an object.")
    options = {key: value for key, value in options.items() if value is not None}
    return {key: value for key, value in (("tools", tools), (name, options)) if value}


def _rejection(read: RowReader, extra: dict[str, Any]) -> str | None:
    """Returns why the row is left out, if its label says so. A label that is a word is a category, not a verdict."""
    for name in (name for name in _VERDICTS if isinstance(extra.get(name), str | int | float)):
        label = read.text(name, extra[name]).strip().lower().removesuffix(".0")
        if name == "label" and label == "0" and read.flags.rules.reads_whole_rows and not read.flags.text_field:
            raise read.refuse(
                "'label' is 0, which may be a class or may mark a bad answer. To train on every row, give "
                f"{_ADVICE}. To leave out the rows with 0, name the column 'weight'."
            )
        # Beside columns that the user has named, a label of 0 or 1 is as likely to be a class.
        if label in ("true", "false") or (label in ("0", "1") and (name == "weight" or not read.flags.text_field)):
            del extra[name]
            if label in ("false", "0"):
                return f"whose {name} is {'0' if name == 'weight' else 'false'}"
        elif label.lstrip("-").replace(".", "", 1).isdecimal() and not read.flags.text_field:
            raise read.refuse(f"{name!r} is {label}, which is neither true nor false. To ignore it, give --text-field.")
    return None


def up_to_last_answer(read: RowReader, turns: list[Turn]) -> Example:
    turns = [turn for turn in turns if turn["content"] or turn["role"] != "system"]
    while turns and not (is_scored(turns[-1]) and (turns[-1]["content"] or "tool_calls" in turns[-1])):
        turns.pop()
    if turns and turns[0]["role"] == "assistant":
        raise read.refuse("the conversation begins with an answer. Put a user message before it.")
    return turns if any(turn["content"] for turn in turns if turn["role"] != "assistant") else []
