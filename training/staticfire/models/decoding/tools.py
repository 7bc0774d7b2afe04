"""Reads the tool calls in an answer, and writes the grammar under which a call is valid by construction.

No template is known by name. A few probe calls are rendered, and what surrounds their parts is the model's syntax.
transformers' response parser then reads answers in that syntax, or by the tokenizer's own `response_template`.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from staticfire.config.errors import InputError
from staticfire.config.storage import Json, json_sha256
from staticfire.data.chat.template import Turn, in_common
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.decoding.grammars import any_of, literal, schema_rule

TOOL_CHOICES = ("auto", "required", "none")
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

_NAME = "Qz1name"
_KEY = "Qz2key"
_VALUE = "Qz3value"
_ID = "Qz4callid"  # nine letters and digits, which Mistral's template insists on
_TEXT = "Qz5text"
_PROBE_TYPES = {_KEY: "string", "count": "integer", "items": "array"}
_PROBE_PROPERTIES = {key: {"type": kind, "description": "?"} for key, kind in _PROBE_TYPES.items()}
_PROBE_SCHEMA = {"type": "object", "properties": _PROBE_PROPERTIES, "required": []}
_PROBE_TOOL = {"type": "function", "function": {"name": _NAME, "description": "?", "parameters": _PROBE_SCHEMA}}


class Tool(NamedTuple):
    name: str
    parameters: Json
    strict: bool

    def arguments_rule(self) -> str:
        return schema_rule(_ANY_OBJECT | self.parameters, f"The schema of the tool {self.name}")


def wrapped_tools(text: str) -> list[Json]:
    """Returns the tools of a --tools value in OpenAI's wrapping, which chat templates expect."""
    given = json.loads(text)
    tools = given if isinstance(given, list) else [given]
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool for tool in tools
    ]


def call_in_a_turn(call: Json) -> Json:
    """Returns a call of OpenAI's API as chat templates take it, with its arguments as an object."""
    function = call["function"]
    return call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}


def parse_tools(text: str) -> list[Tool]:
    tools = []
    for tool in wrapped_tools(text):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and _TOOL_NAME.fullmatch(str(function.get("name") or ""))):
            raise InputError("Each tool must be a function, whose name has letters, digits, '_', '.' and '-'.")
        if not isinstance(parameters := function.get("parameters") or _NO_ARGUMENTS, dict):
            raise InputError(f"The parameters of the tool {function['name']} must be a JSON Schema.")
        tools.append(Tool(function["name"], parameters, bool(function.get("strict"))))
    if not tools or len({tool.name for tool in tools}) < len(tools):
        raise InputError("Give one tool or more, and a name of its own to each.")
    return tools


@dataclass(frozen=True)
class Syntax:
    """Calls are written: opening NAME middle ARGUMENTS, then between NAME middle ARGUMENTS for each more, closing."""

    opening: str
    middle: str
    between: str | None
    """This is None if the template takes one call at most."""
    closing: str
    argument: str | None = None
    """How one argument is written, with probes for its key and its value. None means that all are one JSON object."""

    @property
    def marker(self) -> str:
        """Returns the text by which a call is told from an answer, such as <tool_call>."""
        opening = self.opening.lstrip()
        return match[0] if (match := re.match(r"<[^<>\s|]+>|\[[A-Z_]+\]", opening)) else opening

    def response_template(self) -> Json:
        openings = [self.opening, *filter(None, [self.between])]
        # A closing that is only brackets could also stand inside the arguments.
        last = _pattern(self.closing) + ("" if re.search(r"[^\W\d]", self.closing) else r"\s*$")
        calls: Json = {
            "open_pattern": rf"(?:{'|'.join(map(_pattern, openings))})(?P<name>[\w.-]+){_pattern(self.middle)}",
            "close_pattern": rf"(?={_pattern(self.between)}[\w.-])|{last}" if self.between else last,
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
        if self.argument:
            tag = re.escape(self.argument.strip()).replace(_KEY, r"(?P<key>[^<>\n]+)").replace(_VALUE, "(?P<value>.*?)")
            calls |= {"content": "xml-inline", "content_args": {"tag_pattern": tag}}
        content = {"content": "text", "content_args": {"strip": False}}
        return {"start_anchor": _TEXT, "fields": {"tool_calls": calls, "content": content}}


def _pattern(text: str) -> str:
    """Returns a regular expression for a template's text, with any spacing and any call id."""
    words = re.findall(r"\w+|[^\w\s]", text)
    return r"\s*".join(["", *(r"[\w-]*" if word == _ID else re.escape(word) for word in words), ""])


_PLAIN_JSON = Syntax(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


@dataclass(frozen=True)
class CallFormat:
    preamble: str
    """The template begins every answer with this text, such as an empty thought."""
    markers: tuple[str, ...]
    """Text from any of these on may be a call."""
    free: Json
    """The response template for the calls that the model writes by itself."""
    forced: Syntax
    """A grammar holds calls to this syntax. It is the model's own, if that has the arguments as JSON."""

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "CallFormat":
        """Raises if the model's chat template writes no calls, or writes them in a way that cannot be read back."""
        if not (one := _rendered(vocabulary, [{_KEY: _VALUE}])) or _NAME not in one:
            raise InputError(
                "The model's chat template has no tool calls. Fine-tune it on tool conversations, with a "
                "--chat-template that has them."
            )
        preamble = _rendered(vocabulary, []).partition(_TEXT)[0]
        preamble = preamble if one.startswith(preamble) else ""
        own = _syntax(vocabulary, preamble)
        marker = Syntax(one.removeprefix(preamble).partition(_NAME)[0], "", None, "").marker
        if own and _reads_back(reader := own.response_template(), vocabulary):
            forced = _PLAIN_JSON if own.argument else own
            return cls(preamble, (marker, forced.marker), reader, forced)
        if vocabulary.response_template and _reads_back(vocabulary.response_template, vocabulary):
            return cls(preamble, (marker, _PLAIN_JSON.marker), vocabulary.response_template, _PLAIN_JSON)
        raise InputError(
            "The tool calls of this model's chat template cannot be read back. Give its tokenizer a response_template."
        )

    def grammar(self, tools: Sequence[Tool], choice: str, parallel: bool, answer: str | None, markers: Json) -> str:
        """Returns the grammar of an answer that may call these tools. `answer` is the rule for one that calls none."""
        syntax = self.forced

        def text(value: str) -> str:
            return _text_rule(value, markers)

        tools = [tool for tool in tools if choice in (*TOOL_CHOICES, tool.name)]
        loose = schema_rule(_ANY_OBJECT)
        call = any_of(
            f"{text(tool.name + syntax.middle)} {tool.arguments_rule() if tool.strict or choice != 'auto' else loose}"
            for tool in tools
        )
        more = f"({text(syntax.between)} call)*" if parallel and syntax.between and choice in TOOL_CHOICES else ""
        rules = [f"calls: call {more} {text(syntax.closing)}", f"call: {call}"]
        whole = f"{text(self.preamble + syntax.opening)} calls"
        if choice != "auto" or answer:
            return "\n".join([f"start: {any_of([whole, answer]) if choice == 'auto' and answer else whole}", *rules])

        # Any text, in which the marker can only begin a call.
        marker = syntax.marker
        rest = f"{text(syntax.opening.partition(marker)[2])} calls"
        first = next((each for each in markers if marker.startswith(each)), None)
        others = [f"<[{id_}]>" for each, id_ in markers.items() if each != first]
        rules += ["TEXT: /(.|\\n)*/", f"said: (TEXT {any_of(others)})*"]
        if first:
            return "\n".join([f"start: said TEXT ({text(marker)} {rest})?", *rules])
        plain = re.split("|".join(map(re.escape, markers)), marker)[0]
        rest = f"{text(marker.removeprefix(plain))} {rest}"
        return "\n".join([f"start: said (TEXT | head {rest})", f"head[lazy]: TEXT {literal(plain)}", *rules])

    def read(self, text: str, tools: list[Json], was_forced: bool, seed: object) -> tuple[str, list[Json]]:
        """Returns an answer's content and its calls, in OpenAI's form. If a call is malformed, all is content."""
        start = self.start_of_calls(text)
        written = text[start:].removeprefix(self.preamble)
        after = ""
        if not (calls := _forced_calls(written, self.forced) if was_forced else []):
            after, calls = _parsed(written, self.free, tools)
        text = text[:start] + after if calls else text
        return text, [
            {
                "id": json_sha256([seed, text, calls, at])[:9],
                "type": "function",
                "function": {"name": call["function"]["name"], "arguments": _as_text(call["function"]["arguments"])},
            }
            for at, call in enumerate(calls)
        ]

    def start_of_calls(self, text: str) -> int:
        """Returns where the calls may begin, with the space before them. Text before that is sure to be content."""
        if self.preamble.startswith(text):
            return 0
        starts = [at for marker in self.markers if (at := text.find(marker)) >= 0]
        longest = max(map(len, self.markers))
        ending = range(max(len(text) - longest, 0), len(text) + 1)
        starts += [at for at in ending if any(marker.startswith(text[at:]) for marker in self.markers)]
        content = text[: min(starts)].rstrip()
        return 0 if content == self.preamble.rstrip() else len(content)


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _forced_calls(text: str, syntax: Syntax) -> list[Json]:
    """Reads calls that a grammar has formed. A pattern could be misled by a marker inside one of their strings."""
    calls = []
    opening = syntax.opening
    while match := re.match(rf"{_pattern(opening)}([\w.-]+){_pattern(syntax.middle)}", text):
        try:
            end = json.JSONDecoder().raw_decode(text, match.end())[1]
        except ValueError:  # it is an answer that only resembles a call
            return []
        calls.append({"function": {"name": match[1], "arguments": text[match.end() : end]}})
        text = text[end:]
        opening = syntax.between or _TEXT
    return calls


def _parsed(text: str, template: Json, tools: list[Json]) -> tuple[str, list[Json]]:
    """Returns the text around the calls, and the calls. There are none if any is malformed."""
    from transformers.utils.chat_parsing import parse_response

    try:
        message = parse_response(text, template, prefix="", tools=tools)
    except (ValueError, KeyError, TypeError, RecursionError):
        return text, []
    calls = message.get("tool_calls", [])
    functions = [call.get("function") if isinstance(call, dict) else None for call in calls]
    if not all(
        isinstance(each, dict) and "name" in each and isinstance(each.get("arguments"), dict) for each in functions
    ):
        return text, []
    after = message.get("content", "")
    return after if after.strip() else "", calls


def _text_rule(text: str, markers: Json) -> str:
    """Returns the Lark expression for a template's text, with its special tokens and its call id."""
    parts = re.split(f"({'|'.join(map(re.escape, [_ID, *sorted(markers, key=len, reverse=True)]))})", text)
    rules = {_ID: "/[a-zA-Z0-9]{9}/"} | {each: f"<[{id_}]>" for each, id_ in markers.items()}
    return " ".join(rules.get(part) or literal(part) for part in parts if part)


def _reads_back(template: Json, vocabulary: Vocabulary) -> bool:
    arguments = {_KEY: _VALUE, "count": 2, "items": [1, "a"]}
    calls = _parsed(_rendered(vocabulary, [arguments]), template, [_PROBE_TOOL])[1]
    return [call["function"] for call in calls] == [{"name": _NAME, "arguments": arguments}]


def _rendered(vocabulary: Vocabulary, arguments: Sequence[Json]) -> str:
    """Returns an answer that makes a call for each of `arguments`, or nothing if the template refuses it."""
    calls = [{"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": each}} for each in arguments]
    answer: Turn = {"content": "", "tool_calls": calls} if calls else {"content": _TEXT}
    try:
        row = vocabulary.rows(
            [{"role": "user", "content": "?", "tools": [_PROBE_TOOL]}, {"role": "assistant"} | answer]
        )[0][0]
    except InputError:
        return ""
    return vocabulary.decode(row.ids[row.scored.index(True) : -1])


def _syntax(vocabulary: Vocabulary, preamble: str) -> Syntax | None:
    opening, _, full = _rendered(vocabulary, [{_KEY: _VALUE}]).removeprefix(preamble).partition(_NAME)
    if match := re.search(rf'\{{\s*"{_KEY}":\s*"{_VALUE}"\s*\}}', full):
        syntax = Syntax(opening, full[: match.start()], None, full[match.end() :])
        written = match[0]
    else:  # each argument has tags of its own
        empty = _rendered(vocabulary, [{}]).partition(_NAME)[2]
        middle = re.sub(r"<[^<>]*$", "", empty[: in_common(empty, full)])
        written = full.removeprefix(middle).removesuffix(closing := empty.removeprefix(middle))
        if not re.fullmatch(rf"\s*<.*{_KEY}.*>.*{_VALUE}.*>\s*", written, re.DOTALL):
            return None
        syntax = Syntax(opening, middle, None, closing, written)
    parts = _rendered(vocabulary, [{_KEY: _VALUE}] * 2).split(_NAME + syntax.middle + written)
    return dataclasses.replace(syntax, between=parts[1]) if len(parts) == 3 else syntax
