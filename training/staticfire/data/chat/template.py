"""This module finds a chat template, and renders a conversation's turns with it into prompts and answers.

Templates differ in where they want thinking and tool calls, and many write an answer differently once it is history.
So nothing here knows a template by name: each is asked, by rendering a few probes. transformers' own assistant mask
needs `{% generation %}` tags, which few templates have, and trl's patched templates give other prompts than inference.
"""

import datetime
import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from staticfire.config.errors import InputError
from staticfire.config.hub import download_snapshot, parse_reference
from staticfire.config.storage import Json
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.folders import existing_path

Turn = dict[str, Any]
"""A turn has a `role` and its `content`, as in transformers' chat templates.

An answer may have `reasoning_content`, `tool_calls`, and a `weight` of 0, which makes it context only. A tool's reply
may have its `name` and `tool_call_id`. The first turn carries the conversation's `tools` and `chat_template_kwargs`.
In a preference pair, the first scored answer carries under `rejected` the turns that could stand from there on instead.
"""

OPEN_THINKING = "<think>"
CLOSE_THINKING = "</think>"
_INLINE = re.compile(rf"(\s*{OPEN_THINKING}|)(.*?)({CLOSE_THINKING}\n*)(.*)", re.DOTALL)


class Answer(NamedTuple):
    """An answer is split into these parts. Joined, they give its content with the thinking inline."""

    opening: str
    thinking: str
    closing: str
    text: str

    @classmethod
    def of(cls, turn: Turn, *, may_lack_opening: bool = False) -> "Answer":
        """Splits a turn. `may_lack_opening` accepts a lone closing tag, as follows a prompt that opens the block."""
        if thinking := turn.get("reasoning_content"):
            return cls(OPEN_THINKING, f"\n{thinking}\n", f"{CLOSE_THINKING}\n\n", turn["content"])
        if CLOSE_THINKING in turn["content"] and (match := _INLINE.fullmatch(turn["content"])):
            found = cls(*match.groups())
            if found.opening or (may_lack_opening and OPEN_THINKING not in found.thinking):
                return found
        return cls("", "", "", turn["content"])


def is_scored(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def sides(turns: Sequence[Turn]) -> list[Sequence[Turn]]:
    """Returns the conversation, followed by the rejected one if it is a preference pair."""
    return [turns, *([*turns[:at], *turn["rejected"]] for at, turn in enumerate(turns) if "rejected" in turn)]


def has_tools(turns: Sequence[Turn]) -> bool:
    return any(turn["role"] == "tool" or "tool_calls" in turn or "tools" in turn for turn in turns)


QUOTED = "\ufdd0"
"""This Unicode noncharacter marks the special tokens that a user merely typed, on their way through a template."""
TODAY = datetime.date(2026, 1, 1)
"""Templates get this fixed date, because some write the date and the tokens must not change with it."""

# transformers hands a template nothing but plain data, so the function that tells the date is a macro.
_DATE_PARTS = {f"%{code}": TODAY.strftime(f"%{code}") for code in "aAbBcdfHIjmMpSUwWxXyYzZ"}
_DATE_PARTS |= {"%-d": "1", "%-m": "1", "%e": " 1", "%F": TODAY.isoformat(), "%T": "00:00:00"}
_FIXED_DATE = (
    "{% macro strftime_now(text) %}{{ text"
    + "".join(f" | replace({code!r}, {part!r})" for code, part in _DATE_PARTS.items())
    + " }}{% endmacro %}{{ '' }}"
)
_PROBE = "Qz7probe"
_OTHER_PROBE = "Qz8probe"
_ASKED: Turn = {"role": "user", "content": "?"}
_TOOL = {"name": "f", "description": "?", "parameters": {"type": "object", "properties": {}, "required": []}}
_STRAY_MARK = re.compile(f"{QUOTED}(?![ \t])")  # in a user's text, it could unmake a special token that follows
_PASSED_ON = ("role", "content", "name", "tool_call_id")
_ADVICE = "Give another with --chat-template."


class Exchange(NamedTuple):
    prompt: str
    answer: str
    """The answer runs up to and including its end token, if the template writes one."""
    ended: bool
    lost: set[str]
    """The template left these kinds of text out of the prompt and the answer."""


@dataclass(frozen=True)
class _Dialect:
    """A dialect describes the message format that a template expects."""

    parts: bool = False
    """If true, content is a list of typed parts."""
    thinks: bool = False
    """If true, the template writes `reasoning_content`, under any of its names. Otherwise the thinking goes inline."""
    arguments_as_text: bool = False
    no_content: str | None = ""
    """This is the content of an answer that only calls tools."""
    calls: bool = True
    """This is false if the template writes no tool calls at all."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Json
    """The template may use these named special tokens."""
    specials: re.Pattern[str] = field(repr=False)
    eos: str

    def prompt(self, turns: Sequence[Turn]) -> str:
        return self._render(turns, True)

    def as_given(self, turns: Sequence[Turn], to_answer: bool) -> str:
        """Renders the turns with each message's content unchanged, wherever the template would prefer its thinking."""
        return self._render([turn | {"parts": Answer("", "", "", turn["content"])} for turn in turns], to_answer)

    def exchanges(self, turns: Sequence[Turn]) -> Iterator[Exchange]:
        """Yields the rendered prompt and answer for each answer that is scored."""
        if not self._dialect.calls and any("tool_calls" in turn for turn in turns):
            raise InputError(f"The chat template does not write 'tool_calls'. {_ADVICE}")
        since = 0
        for index, turn in enumerate(turns):
            if is_scored(turn):
                prompt = self.prompt(turns[:index])
                answer, ended = self._ended(self._answer(turns[:index], turn, prompt), "tool_calls" in turn)
                lost = self._lost_of_answer(turn, answer) | _lost_of_prompt(turns[since:index], prompt)
                yield Exchange(prompt, answer, ended, lost)
                since = index + 1

    @functools.cached_property
    def end_token(self) -> str | None:
        """Returns the special token that ends an answer, if any. Of several, it is the last that history also has."""
        exchange = [_ASKED, {"role": "assistant", "content": _PROBE}]
        tail = (text := self._render(exchange, False)).rpartition(_PROBE)[2]
        if not (found := self.specials.findall(tail)):
            return None
        if len(found) == 1 or self.specials.sub("", tail).strip() or text == self._probe(exchange, True):
            return found[0]
        in_history = self.specials.findall(self._probe([*exchange, _ASKED], True).rpartition(_PROBE)[2])
        return found[max(in_common(found, in_history) - 1, 0)]

    def after_question(self) -> str:
        return self._probe([{"role": "user", "content": _PROBE}], True).rpartition(_PROBE)[2]

    def after_answer(self) -> str:
        return self._render([_ASKED, {"role": "assistant", "content": _PROBE}], False).rpartition(_PROBE)[2]

    def _answer(self, before: Sequence[Turn], turn: Turn, prompt: str) -> str:
        # Most templates trim a message, and the indentation of an answer's first line is to be learnt.
        parts = self._parts(turn)
        if parts.text[:1] in (" ", "\t"):
            parts = parts._replace(text=QUOTED + parts.text)
        turn = {key: value for key, value in turn.items() if key != "reasoning_content"}
        whole = self._render([*before, turn | {"parts": parts}], False)
        thinking = self._quoted(parts.thinking.strip("\n"))
        opened = prompt.rstrip().endswith(OPEN_THINKING)
        answer = whole[len(prompt) :]
        if whole.startswith(prompt) and thinking.strip() in answer and (CLOSE_THINKING in answer or not opened):
            return answer

        # The template writes the turn otherwise than it prompts for it, so the thinking is put in here.
        unanswered, answer = self._diverging(before, turn | {"parts": Answer("", "", "", parts.text)})
        answer = re.sub(rf"^\s*({OPEN_THINKING})?\s*(?={CLOSE_THINKING})", "", answer)
        if opened:
            closed = answer if answer.startswith(CLOSE_THINKING) else f"\n{CLOSE_THINKING}\n\n{answer}"
            return thinking + closed
        if thinking and not unanswered and not prompt.rstrip().endswith(CLOSE_THINKING):
            return f"{OPEN_THINKING}\n{thinking}\n{CLOSE_THINKING}\n\n{answer}"
        return answer

    def _diverging(self, before: Sequence[Turn], turn: Turn) -> tuple[str, str]:
        """Returns the rest of the prompt and of the answered text, from where they differ after the last question."""
        marked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + _PROBE}]
        texts = [self.prompt(marked), self._render([*marked, turn], False)]
        if not all(_PROBE in text for text in texts):
            raise InputError(
                f"The chat template leaves out the {before[-1]['role']} message before an answer. {_ADVICE}"
            )
        prompt, whole = (text.partition(_PROBE)[2] for text in texts)
        shared = len(re.sub(r"<[^<>\s]*$", "", prompt[: in_common(prompt, whole)]))  # not into a marker
        return prompt[shared:], whole[shared:]

    def _ended(self, answer: str, calls: bool) -> tuple[str, bool]:
        written = [match for match in self.specials.finditer(answer) if answer[match.start() - 1] != QUOTED]
        ends = [[match for match in written if match[0] == token] for token in (self.end_token, self.eos)]
        if calls and self.end_token and written and written[-1].end() == len(answer.rstrip()):
            ends.append(written[-1:])  # a call may have an end token of its own
        end = next((found[0].end() for found in ends if found), None)
        return answer[:end], end is not None

    def _lost_of_answer(self, turn: Turn, answer: str) -> set[str]:
        parts = self._parts(turn)
        answer = answer.replace(QUOTED, "")
        if not all(_holds(answer, call["function"]["name"]) for call in turn.get("tool_calls", ())):
            raise InputError(f"The chat template does not write all 'tool_calls' of an answer. {_ADVICE}")
        lost = set() if _holds(answer, parts.thinking) else {"thinking"}
        if _holds(answer, parts.text):
            return lost
        if not ("tool_calls" in turn or _holds(answer, parts.text.strip()[-20:])):
            raise InputError(f"The chat template leaves out an answer. {_ADVICE}")
        return lost | {"text beside a tool call" if "tool_calls" in turn else "part of an answer"}

    def _parts(self, turn: Turn) -> Answer:
        return turn.get("parts") or Answer.of(turn, may_lack_opening=CLOSE_THINKING in self.source)

    def _render(self, turns: Sequence[Turn], to_answer: bool, dialect: _Dialect | None = None) -> str:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        first = turns[0] if turns else {}
        dialect = dialect or self._dialect
        messages = [self._message(turn, dialect) for turn in turns]
        try:
            rendered, _ = render_jinja_template(
                [messages],
                tools=self._quoted(first.get("tools")),
                chat_template=_FIXED_DATE + self.source,
                add_generation_prompt=to_answer,
                **self._quoted(first.get("chat_template_kwargs", {})) | self.tokens,
            )
        except TemplateSyntaxError as error:
            raise InputError(f"The chat template does not compile, at its line {error.lineno}: {error}") from error
        except Exception as error:  # a template is a program, and raises what it likes
            roles = ", ".join(
                turn["role"] + (" with tool_calls" if "tool_calls" in turn else "") for turn in turns[-6:]
            )
            raise InputError(f"The chat template refuses the turns {roles}: {str(error).rstrip('.')}.") from error
        return rendered[0]

    def _message(self, turn: Turn, dialect: _Dialect) -> Turn:
        message: Turn = {key: self._quoted(turn[key]) for key in _PASSED_ON if key in turn}
        if turn["role"] == "assistant":
            parts = self._parts(turn)
            thinking = self._quoted(parts.thinking)
            text = self._quoted(parts.text)
            if parts.closing and dialect.thinks:
                message |= {"reasoning_content": thinking.strip("\n"), "content": text}
            else:
                message["content"] = parts.opening + thinking + parts.closing + text
        if "tool_calls" in turn:
            message["tool_calls"] = calls = self._quoted(turn["tool_calls"])
            message["content"] = message["content"] or dialect.no_content
            for function in (call["function"] for call in calls if dialect.arguments_as_text):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return message | {"content": [{"type": "text", "text": message["content"]}]} if dialect.parts else message

    def _quoted(self, value: Any) -> Any:
        """Returns a copy of the value with QUOTED in front of every special token in its strings."""
        if isinstance(value, dict):
            return {self._quoted(key): self._quoted(child) for key, child in value.items()}
        if isinstance(value, list):
            return [self._quoted(child) for child in value]
        if not isinstance(value, str):
            return value
        return self.specials.sub(lambda match: QUOTED + match[0], _STRAY_MARK.sub("", value))

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        def writes(dialect: _Dialect, answer: Turn, asked: Turn = _ASKED) -> bool:
            return _OTHER_PROBE in self._probe([asked, {"role": "assistant", "content": ""} | answer], False, dialect)

        parts = not writes(_Dialect(), {"content": _OTHER_PROBE}) and writes(_Dialect(True), {"content": _OTHER_PROBE})
        thinks = writes(_Dialect(parts, True), {"content": "!", "reasoning_content": _OTHER_PROBE})
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": _OTHER_PROBE}}}
        asked = _ASKED | {"tools": [{"type": "function", "function": _TOOL}]}
        dialects = [_Dialect(parts, thinks, as_text, empty) for as_text in (False, True) for empty in ("", None)]
        without = _Dialect(parts, thinks, calls=False)
        return next((each for each in dialects if writes(each, {"tool_calls": [call]}, asked)), without)

    def _probe(self, turns: Sequence[Turn], to_answer: bool, dialect: _Dialect | None = None) -> str:
        """Renders a probe conversation, and returns an empty string if the template refuses it."""
        try:
            return self._render(turns, to_answer, dialect)
        except InputError:
            return ""


def _lost_of_prompt(turns: Sequence[Turn], prompt: str) -> set[str]:
    """Returns the kinds of text that the prompt drops from its new turns, except thinking: inference has none."""
    lost = set()
    prompt = prompt.replace(QUOTED, "")
    for turn in turns:
        role = turn["role"]
        text = Answer.of(turn).text if turn["role"] == "assistant" else turn["content"]
        if not _holds(prompt, text):
            lost.add(f"{role} messages")
        elif text[:1] in (" ", "\t") and role != "tool" and text.rstrip() not in prompt:
            lost.add(f"the indentation of {role} messages")
        if role != "tool" and not _holds(prompt, turn.get("name", "")):
            lost.add("'name'")
        for key in ("tools", "tool_calls"):
            if not all(_holds(prompt, str(each.get("function", {}).get("name", ""))) for each in turn.get(key, ())):
                lost.add(repr(key))
    return lost


def in_common(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns the length of the common prefix of two sequences."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _holds(rendered: str, text: str) -> bool:
    """Returns whether `rendered` contains the text, as it is or escaped by a template's filters."""
    if (text := text.replace(QUOTED, "").strip()) in rendered:
        return True
    escaped = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    return any(each[1:-1] in rendered for each in escaped)


_FILES = ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"]


def find_template(value: str) -> Path:
    """Returns the template's file: the value itself, or that of the model in a folder or at hf:OWNER/NAME."""
    if value.startswith("hf:"):
        repo, revision = parse_reference(value)
        path = download_snapshot(f"download the chat template of {repo}", repo, revision, allow_patterns=_FILES)
    elif (path := existing_path(value)).is_file():
        return path
    if not (found := [path / name for name in _FILES if (path / name).is_file()]):
        raise InputError(f"--chat-template {value} has none of {', '.join(_FILES)}. Give a Jinja file.")
    return found[0]


def read_template(value: str) -> str:
    text = "".join(DataFile(path := find_template(value)).blocks())
    if path.suffix.lower() != ".json":
        return text
    try:
        template = json.loads(text)["chat_template"]
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}["default"]
    except (ValueError, KeyError, TypeError):
        template = None
    if not isinstance(template, str):
        raise InputError(f"--chat-template {value} has no chat_template. Give a Jinja file, or a chat model.")
    return template
