"""Messages in the spellings of OpenAI, ShareGPT and trl, as the turns that chat templates take."""

import ast
import contextlib
import json
import math
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from staticfire.config.errors import InputError
from staticfire.data.chat.template import Turn
from staticfire.data.corpus.split import essence
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import Number, Row, fold, listed
from staticfire.data.readers.documents import cleaned_cells

THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")

_CALL = "function_call"
_ROLE_NAMES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "chatbot", "ai", "bard", "bing"),
    "tool": ("function", "observation", "ipython", "tool_response", "function_response"),
    _CALL: ("tool_call",),
}
_ROLES = {name: role for role, others in _ROLE_NAMES.items() for name in (role, *others)}
_WEIGHT_FIELDS = ("weight", "train", "training", "loss")
_PART_FIELDS = ("text", "value", "content")
_THINKING_PARTS = ("thinking", "reasoning")
_PYTHON_LIST = re.compile(r"\s*\[\s*\{\s*'")
_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_VERBATIM = DataFlags(verbatim=True)
_TRUTH = {"true": True, "false": False}


@dataclass
class RowReader:
    """Reads the values of one row, and names the row when it refuses one."""

    where: str
    flags: DataFlags
    unused: set[str] = field(default_factory=set)
    """The fields of its messages that were not read."""

    @property
    def _weight_fields(self) -> tuple[str, ...]:
        return (*_WEIGHT_FIELDS, "loss_weight") if self.flags.rules.reads_whole_rows else _WEIGHT_FIELDS

    def refuse(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def text(self, name: str, value: object) -> str:
        if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
            if other := next((part["type"] for part in value if not str(part["type"]).endswith("text")), None):
                raise self.refuse(f"{name!r} has a part of the type {other!r}. Only text is read.")
            return "\n".join(self.text(name, self._text_of_part(name, part)) for part in value)
        if isinstance(value, bool | int | float):  # pandas stores an empty cell as NaN
            value = None if isinstance(value, float) and math.isnan(value) else json.dumps(value)
        return cleaned_cells(Row(self.where, {name: value}), self.flags)[0]

    def parsed(self, value: object) -> Any:
        """Parses a string as JSON if it can. Spreadsheet cells and OpenAI's arguments hold their JSON as text."""
        if type(value) is str:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(value, parse_int=Number, parse_float=Number)
            if _PYTHON_LIST.match(value):  # as pandas writes a list into a CSV file
                with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    return ast.literal_eval(value.strip())
        return value

    def conversation(self, name: str, value: object) -> list[Turn] | None:
        """Returns the messages that a cell holds, as a list or as its text. Returns None if it is plain text."""
        parsed = self.parsed(value)
        if isinstance(value, list) and not (value and all(isinstance(part, dict) and "type" in part for part in value)):
            return self.messages(name, value)  # which names what is wrong with them
        if isinstance(parsed, list) and parsed and all(map(is_message, parsed)):
            return self.messages(name, parsed)
        if type(parsed) is str and _LIKE_MESSAGES.match(parsed):
            raise self.refuse(
                f"{name!r} begins like a list of messages, and is not valid JSON. Write it with json.dumps."
            )
        return None

    def require_within(self, others: dict[str, Any], turns: list[Turn], advice: str) -> None:
        """Refuses a row whose `others` hold a part of its prompt that the turns lack."""
        texts = {name: value for name, value in others.items() if isinstance(value, str) and value.strip()}
        said = essence("".join(turn["content"] for turn in turns)) if texts else b""
        if lost := [name for name, text in texts.items() if essence(self.text(name, text)) not in said]:
            raise self.refuse(
                f"its prompt lacks the text of {listed(lost)}. Name the columns to use, in their order, with {advice}."
            )

    def _text_of_part(self, name: str, part: dict[str, Any]) -> object:
        if not self.flags.rules.reads_whole_rows:
            return part.get("text")
        if not part.keys() & _PART_FIELDS:
            raise self.refuse(f"{name!r} has a part without its 'text'. Correct that row.")
        return _take(dict(part), *_PART_FIELDS)

    def objects(self, name: str, value: object) -> list[dict[str, Any]]:
        if not (isinstance(value := self.parsed(value), list) and all(isinstance(entry, dict) for entry in value)):
            raise self.refuse(
                f"{name!r} must be a list of objects. For a prompt and a response in two columns, "
                "write --text-field PROMPT+RESPONSE."
            )
        return [{fold(key): cell for key, cell in entry.items()} for entry in value]

    def plain_data(self, name: str, value: object) -> Any:
        """Returns the value as plain JSON data, with numbers as numbers, and text checked but not trimmed."""
        if isinstance(value, dict):
            return {self.plain_data(name, key): self.plain_data(name, child) for key, child in value.items()}
        if isinstance(value, list):
            return [self.plain_data(name, child) for child in value]
        if isinstance(value, Number):
            return json.loads(value) if len(value) < 100 else float(value)
        if value is None or isinstance(value, bool | int | float):
            return value
        [text] = cleaned_cells(Row(self.where, {name: value}), _VERBATIM)
        return text if self.flags.verbatim else unicodedata.normalize("NFC", text)

    def is_scored(self, name: str, value: object) -> bool:
        """Returns whether a message's weight says to score it. An answer without a weight is scored."""
        text = self.text(name, value).strip().lower()
        if text not in ("", *_TRUTH, "0", "1", "0.0", "1.0"):
            raise self.refuse(f"{name!r} is {text[:20]}. It may be 1, which scores an answer, or 0, which does not.")
        return text not in ("false", "0", "0.0")

    def refuse_media(self, values: dict[str, Any]) -> None:
        for name in MEDIA_FIELDS:
            if values.pop(name, None):
                raise self.refuse(f"it has {name!r}, and only text is trained on. Remove that, or the row.")

    def thinking(self, values: dict[str, Any]) -> Turn:
        """Removes the thinking fields from `values`, and returns their text as `reasoning_content`."""
        texts = {text for name in THINKING_FIELDS if (text := self.text(name, values.pop(name, None)))}
        if len(texts) > 1:
            raise self.refuse(f"{' and '.join(THINKING_FIELDS[:2])}, or reasoning, differ. Keep one of them.")
        return {"reasoning_content": texts.pop()} if texts else {}

    def tools(self, name: str, value: object) -> list[Any]:
        """Returns the tools as JSON schemas in OpenAI's wrapping, which ShareGPT and the older `functions` lack."""
        tools = self.parsed(value) or []
        tools = [self.parsed(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise self.refuse(f"{name!r} must be a list of JSON schemas.")
        wrapped = [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]
        return self.plain_data(name, wrapped)

    def messages(self, name: str, value: object) -> list[Turn]:
        turns: list[Turn] = []
        for message in self.objects(name, value):
            turn = self._message(message)
            if turns and self.flags.rules.reads_whole_rows and _adds_calls(turn, turns[-1]):
                turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", ()), *turn["tool_calls"]]
            else:
                turns.append(turn)
        return turns

    def _message(self, message: dict[str, Any]) -> Turn:
        given = _take(message, "role", "from")
        if not (role := _ROLES.get(fold(str(given)))):
            raise self.refuse(f"a message has the role {given!r}. The roles are system, user, assistant and tool.")
        if not (message.keys() & {"content", "value"} or message.get("tool_calls") or message.get(_CALL)):
            raise self.refuse("a message has no 'content'. Correct that row.")
        content = _take(message, "content", "value")
        if not self.flags.rules.reads_tools_and_thinking:
            return {"role": role, "content": self.text("content", content)}
        self.refuse_media(message)
        turn = self._answer(message, content, role) if role in ("assistant", _CALL) else self._said(content, role)
        for key in ("name", "tool_call_id"):
            turn |= {key: text} if (text := self.text(key, message.pop(key, None))) else {}
        if turn["role"] != "assistant":
            weights = [(key, message.pop(key, None)) for key in self._weight_fields]
            if asked := [key for key, value in weights if value not in (None, "") and self.is_scored(key, value)]:
                self.unused.add(f"{asked[0]} of a {role} message")
        self.unused.update(key for key, value in message.items() if value not in (None, "", []))
        return turn

    def _said(self, content: object, role: str) -> Turn:
        is_parts = isinstance(content, list) and content and all(self._is_part(p) for p in content)
        if role == "tool" and isinstance(content, dict | list) and not is_parts:
            content = json.dumps(self.plain_data("content", content), ensure_ascii=False)
        return {"role": role, "content": self.text("content", content)}

    def _is_part(self, value: object) -> bool:
        if not isinstance(value, dict):
            return False
        return "text" in value or (
            self.flags.rules.reads_whole_rows and value.get("type") == "text" and "value" in value
        )

    def _answer(self, message: dict[str, Any], content: object, role: str) -> Turn:
        calls = _take(message, "tool_calls", _CALL)
        if role == _CALL:
            calls = content
            content = None
        elif isinstance(content, list):
            thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in _THINKING_PARTS]
            content = [part for part in content if part not in thoughts]
            if thoughts:
                message["thinking"] = [
                    {"type": "text", "text": _take(dict(p), *_THINKING_PARTS, *_PART_FIELDS)} for p in thoughts
                ]
        text = self.text("content", content) or self.text("refusal", message.pop("refusal", None))
        turn = {"role": "assistant", "content": text} | self.thinking(message)
        if calls := self.parsed(calls):
            turn["tool_calls"] = [self._call(call) for call in (calls if isinstance(calls, list) else [calls])]
        scored = [self.is_scored(key, message.pop(key, None)) for key in self._weight_fields]
        return turn | ({} if all(scored) else {"weight": 0})

    def _call(self, call: object) -> Turn:
        call = self.parsed(call)
        function = call.get("function") or call if isinstance(call, dict) else None
        if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise self.refuse("a tool call must be an object with the function's 'name' and its 'arguments'.")
        arguments = self.parsed(
            self.parsed(_take(dict(function), "arguments", "parameters", "args") or {})
        )  # some encode twice
        if not isinstance(arguments, dict):
            raise self.refuse(f"the 'arguments' of the call to {function['name']!r} are not a JSON object.")
        called = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        return self.plain_data("tool_calls", ({"id": str(call["id"])} if call.get("id") else {}) | called)


def is_message(value: object) -> bool:
    """Returns whether a value is a chat message, and not other JSON, such as an answer may hold."""
    keys = {fold(str(key)) for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls", _CALL})


def _adds_calls(turn: Turn, before: Turn) -> bool:
    """Returns whether a message only adds tool calls before any is answered. They then belong to one turn."""
    is_bare = turn.keys() - {"weight"} == {"role", "content", "tool_calls"} and not turn["content"]
    return is_bare and before["role"] == "assistant" and turn.get("weight") == before.get("weight")


def _take(values: dict[str, Any], *names: str) -> Any:
    """Returns the first of these fields that has a value. It removes that field and the empty ones before it."""
    for name in names:
        if (value := values.pop(name, None)) not in (None, "", []):
            return value
    return None
