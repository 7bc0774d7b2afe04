"""Turns a JSON schema, a regular expression or a list of choices into a grammar, which llguidance enforces."""

import csv
import difflib
import functools
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

MOST_CHARACTERS = 200_000
# With free whitespace, a model that is at a loss writes spaces up to its limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_CONSTRAINING = {"type", "enum", "const", "properties", "items", "prefixItems", "$ref", "anyOf", "oneOf", "allOf"}
_HOLDING_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLDING_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_KEYWORDS = {
    *(*_CONSTRAINING, *_HOLDING_NAMED_SCHEMAS, *_HOLDING_SCHEMAS, "required", "pattern", "format", "multipleOf"),
    *(f"{end}{what}" for end in ("min", "max") for what in ("imum", "Length", "Items", "Properties")),
    *("exclusiveMinimum", "exclusiveMaximum"),
}
"""JSON Schema ignores a keyword that it does not know, so one that misspells any of these is refused."""
_KEPT_MATCHERS = 32


def json_text(value: object) -> object:
    """Returns a flag's JSON as text. The flag may hold that text, its file, plain data or a pydantic class."""
    if isinstance(value, type) and issubclass(value, BaseModel):
        value = value.model_json_schema()
    try:
        if isinstance(value, str):
            is_inline = value.lstrip().startswith(("{", "["))
            value = json.loads(value if is_inline else Path(value).expanduser().read_bytes())
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except OSError as error:
        raise ValueError(f"{error.strerror}. Give a JSON file, or the JSON itself") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, and the most is {MOST_CHARACTERS:,}")
    return text


def choices_text(value: object) -> object:
    """Returns a list of choices as one line of CSV, which every command line can carry."""
    if not isinstance(value, list | tuple):
        return value
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(value)
    return line.getvalue().removesuffix("\n")


def schema_rule(schema: object, name: str = "The schema") -> str:
    """Returns the Lark expression for JSON that fits the schema. It raises if any keyword cannot be enforced."""
    if isinstance(schema, dict) and "json_schema" in schema and schema.get("type") == "json_schema":
        schema = schema["json_schema"]  # OpenAI's response_format
    if isinstance(schema, dict) and "schema" in schema and not schema.keys() & _CONSTRAINING:
        schema = schema["schema"]
    if not isinstance(schema, dict) or (schema and not schema.keys() & _CONSTRAINING):
        raise InputError(f"{name} is no JSON Schema: it needs a keyword such as 'type'. It may be an example.")
    for keyword in _keywords(schema):
        if keyword not in _KEYWORDS and (close := difflib.get_close_matches(keyword, _KEYWORDS, n=1, cutoff=0.85)):
            raise InputError(f"{name} has {keyword!r}, which would enforce nothing. Did you mean {close[0]}?")
    return _checked(f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}", name)


def _keywords(schema: object) -> Iterator[str]:
    """Yields the keywords of a schema and of those within it, and not the names of properties or the keys of values."""
    for each in schema if isinstance(schema, list) else [schema]:
        for keyword, value in each.items() if isinstance(each, dict) else ():
            yield keyword
            if keyword in _HOLDING_NAMED_SCHEMAS and isinstance(value, dict):
                yield from _keywords(list(value.values()))
            elif keyword in _HOLDING_SCHEMAS:
                yield from _keywords(value)


def regex_rule(pattern: str) -> str:
    # Lark ends a pattern at a slash or a line break.
    escaped = re.sub(r"\\.|[/\n\r]", lambda m: m[0] if m[0][1:] else f"\\x{ord(m[0]):02x}", pattern)
    return _checked(f"/{escaped}/", "The regular expression")


def choices_rule(line: str) -> str:
    try:
        choices = [each.strip() for row in csv.reader(io.StringIO(line), skipinitialspace=True) for each in row]
    except csv.Error as error:
        raise InputError(f"The choices cannot be read: {error}.") from error
    if not (choices and all(choices)):
        raise InputError('A choice is empty. Write them as "yes,no", with double quotes around one that has a comma.')
    return _checked(any_of(map(literal, choices)), "The list of choices")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(rules: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(rules))})"


@functools.lru_cache(256)
def _checked(rule: str, name: str) -> str:
    from llguidance import LLMatcher

    # A warning is about a keyword that would be ignored, so it refuses too.
    if problems := LLMatcher.validate_grammar_with_warnings(f"start: {rule}")[1]:
        raise InputError(f"{name} cannot be enforced: {_cause(problems[0])}.")
    return rule


def _cause(message: str) -> str:
    """Returns llguidance's message without its quotation of the grammar, which the user never wrote."""
    lines = [line for line in message.splitlines() if line.strip() and not re.match(r"\s*(\d+ )?\||[\s^|]*$", line)]
    lines = [re.sub(r"Enable 'coerce_one_of'.*", "Write anyOf in its place", line) for line in lines]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(" ".join(lines).split()))[:400]


class Matchers:
    """Makes the matchers of one vocabulary. A matcher follows one answer, and says which tokens may come next."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        from llguidance import LLTokenizer

        try:
            ends = sorted(vocabulary.stop_ids)
            self._tokenizer = LLTokenizer(vocabulary.tokenizer.to_str(), n_vocab=vocabulary.size, eos_token=ends)
        except ValueError as error:
            raise InputError(f"llguidance cannot constrain answers in this model's tokenizer: {error}") from error
        added: dict[int, Any] = vocabulary.tokenizer.get_added_tokens_decoder()
        self.markers: Json = {
            token.content: id_ for id_, token in added.items() if self._tokenizer.is_special_token(id_)
        }
        """The ids of the tokens that a grammar must name by their number, because no text matches them."""
        self._compiled = functools.lru_cache(_KEPT_MATCHERS)(self._compile)

    def new(self, grammar: str) -> "LLMatcher":
        return self._compiled(grammar).deep_copy()

    def bytes_of(self, token: int) -> bytes:
        """Returns a token's bytes, which may be a part of a character."""
        return self._tokenizer.decode_bytes([token])

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        if (matcher := LLMatcher(self._tokenizer, grammar, log_level=0)).is_error():
            raise InputError(f"The constraint cannot be enforced: {_cause(matcher.get_error())}.")
        return matcher
