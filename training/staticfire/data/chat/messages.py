"""Messages in the spellings of OpenAI, ShareGPT and trl, as the turns that chat templates take."""

import contextlib
import json
import math
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from staticfire.config.errors import InputError
from staticfire.data.chat.template import Turn
from staticfire.data.flags import DataFlags
from staticfire.data.readers.documents import Number, Row, cleaned_cells, fold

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
_VERBATIM = DataFlags(verbatim=True)
_TRUTH = {"true": True, "false": False}


@dataclass
class RowReader:
    """Reads the values of one row, and names the row when it refuses one."""

    where: str
    flags: DataFlags
    unused: set[str] = field(default_factory=set)
    """The fields of its messages that were not read."""

    def refuse(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def text(self, name: str, value: object) -> str:
        if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
            if other := next((part["type"] for part in value if not str(part["type"]).endswith("text")), None):
                raise self.refuse(f"{name!r} has a part of the type {other!r}. Only text is read.")
            return "\n".join(self.text(name, part.get("text")) for part in value)
        if isinstance(value, bool | int | float):  # pandas stores an empty cell as NaN
            value = None if isinstance(value, float) and math.isnan(value) else json.dumps(value)
        return cleaned_cells(Row(self.where, {name: value}), self.flags)[0]

    def parsed(self, value: object) -> Any:
        """A spreadsheet's cell, and OpenAI's arguments, hold their JSON as text."""
        if type(value) is str:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(value, parse_int=Number, parse_float=Number)
        return value

    def objects(self, name: str, value: object) -> list[dict[str, Any]]:
        if not (isinstance(value := self.parsed(value), list) and all(isinstance(entry, dict) for entry in value)):
            raise self.refuse(
                f"{name!r} must be a list of objects. For a prompt and a response in two columns, "
                "write --text-field PROMPT+RESPONSE."
            )
        return [{fold(key): cell for key, cell in entry.items()} for entry in value]

    def plain_data(self, name: str, value: object) -> Any:
        """With numbers as numbers, and text checked but not trimmed."""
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
        """A weight. Without one, an answer is scored."""
        text = self.text(name, value).strip().lower()
        if text not in ("", *_TRUTH, "0", "1", "0.0", "1.0"):
            raise self.refuse(f"{name!r} is {text[:20]}. It may be 1, which scores an answer, or 0, which does not.")
        return text not in ("false", "0", "0.0")

    def refuse_media(self, values: dict[str, Any]) -> None:
        for name in MEDIA_FIELDS:
            if values.pop(name, None):
                raise self.refuse(f"it has {name!r}, and only text is trained on. Remove that, or the row.")

    def thinking(self, values: dict[str, Any]) -> Turn:
        """Takes it out of `values`."""
        texts = {text for name in THINKING_FIELDS if (text := self.text(name, values.pop(name, None)))}
        if len(texts) > 1:
            raise self.refuse(f"{' and '.join(THINKING_FIELDS[:2])}, or reasoning, differ. Keep one of them.")
        return {"reasoning_content": texts.pop()} if texts else {}

    def tools(self, name: str, value: object) -> list[Any]:
        """As JSON schemas in OpenAI's wrapping, which ShareGPT and the older `functions` lack."""
        tools = self.parsed(value) or []
        tools = [self.parsed(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise self.refuse(f"{name!r} must be a list of JSON schemas.")
        wrapped = [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]
        return self.plain_data(name, wrapped)

    def messages(self, name: str, value: object) -> list[Turn]:
        return [self._message(message) for message in self.objects(name, value)]

    def _message(self, message: dict[str, Any]) -> Turn:
        given = _take(message, "role", "from")
        if not (role := _ROLES.get(fold(str(given)))):
            raise self.refuse(f"a message has the role {given!r}. The roles are system, user, assistant and tool.")
        if not (message.keys() & {"content", "value"} or message.get("tool_calls") or message.get(_CALL)):
            raise self.refuse("a message has no 'content'. Correct that row.")
        content = _take(message, "content", "value")
        if self.flags.first_rules:
            return {"role": role, "content": self.text("content", content)}
        self.refuse_media(message)
        turn = self._answer(message, content, role) if role in ("assistant", _CALL) else self._said(content, role)
        for key in ("name", "tool_call_id"):
            turn |= {key: text} if (text := self.text(key, message.pop(key, None))) else {}
        if turn["role"] != "assistant":
            weights = [(key, message.pop(key, None)) for key in _WEIGHT_FIELDS]
            if asked := [key for key, value in weights if value not in (None, "") and self.is_scored(key, value)]:
                self.unused.add(f"{asked[0]} of a {role} message")
        self.unused.update(key for key, value in message.items() if value not in (None, "", []))
        return turn

    def _said(self, content: object, role: str) -> Turn:
        is_parts = isinstance(content, list) and content and all(isinstance(p, dict) and "text" in p for p in content)
        if role == "tool" and isinstance(content, dict | list) and not is_parts:
            content = json.dumps(self.plain_data("content", content), ensure_ascii=False)
        return {"role": role, "content": self.text("content", content)}

    def _answer(self, message: dict[str, Any], content: object, role: str) -> Turn:
        calls = _take(message, "tool_calls", _CALL)
        if role == _CALL:
            calls = content
            content = None
        elif isinstance(content, list):
            thoughts = [part for part in content if isinstance(part, dict) and part.get("type") == "thinking"]
            content = [part for part in content if part not in thoughts]
            if thoughts:
                message["thinking"] = [{"type": "text", "text": _take(dict(p), "thinking", "text")} for p in thoughts]
        text = self.text("content", content) or self.text("refusal", message.pop("refusal", None))
        turn = {"role": "assistant", "content": text} | self.thinking(message)
        if calls := self.parsed(calls):
            turn["tool_calls"] = [self._call(call) for call in (calls if isinstance(calls, list) else [calls])]
        scored = [self.is_scored(key, message.pop(key, None)) for key in _WEIGHT_FIELDS]
        return turn | ({} if all(scored) else {"weight": 0})

    def _call(self, call: object) -> Turn:
        call = self.parsed(call)
        function = call.get("function") or call if isinstance(call, dict) else None
        if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise self.refuse("a tool call must be an object with the function's 'name' and its 'arguments'.")
        arguments = self.parsed(_take(dict(function), "arguments", "parameters", "args") or {})
        if not isinstance(arguments, dict):
            raise self.refuse(f"the 'arguments' of the call to {function['name']!r} are not a JSON object.")
        called = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        return self.plain_data("tool_calls", ({"id": str(call["id"])} if call.get("id") else {}) | called)


def _take(values: dict[str, Any], *names: str) -> Any:
    """The first of these that has a value. It is removed, and so are the empty ones."""
    for name in names:
        if (value := values.pop(name, None)) not in (None, "", []):
            return value
    return None
