"""A stage's flags are the fields of its config. This module turns them into a command line and back."""

import argparse
import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from training.errors import InputError

_COUNT = re.compile(r"(-?\d+(?:\.\d+)?(?:e\d\d?)?)([kmbt]?)")
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def parse_count(value: object) -> object:
    """Read 200M, 1.5B, 2e9 or 614_400."""
    if isinstance(value, str | bool):
        match = _COUNT.fullmatch(str(value).strip().lower().replace("_", ""))
        count = Decimal(match[1]) * _MULTIPLIERS[match[2]] if match else None
        if count is None or count != int(count):
            raise ValueError("expected a whole number, such as 5000, 200M or 1.5B")
        return int(count)
    return value


Count = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=10**15)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


class Flags(BaseModel):
    """A group of flags. The class's first line titles the group, and a field's docstring is its help.

    `model_fields_set` tells the flags that the user gave from the defaults.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    def given(self, group: type["Flags"] | None = None) -> dict[str, Any]:
        """The flags that the user gave, or those of them that belong to `group`."""
        values = self.model_dump(exclude_unset=True, exclude_none=True)
        return {name: value for name, value in values.items() if group is None or name in group.model_fields}


F = TypeVar("F", bound=Flags)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def build_config(kind: type[F], values: Mapping[str, Any], config_file: str | None = None) -> F:
    """Check flags, of which None means not given. They override those in the file."""
    merged = read_settings(Path(config_file), "--config") if config_file else {}
    merged |= {name: value for name, value in values.items() if value is not None}
    try:
        return kind.model_validate(merged)
    except ValidationError as error:
        raise InputError("\n".join(_explain(kind, problem) for problem in error.errors())) from None


def groups(kind: type[Flags]) -> dict[str, dict[str, FieldInfo]]:
    """The flags under the titles of the classes that declare them."""
    found = {}
    for group in kind.__mro__:
        if issubclass(group, Flags):
            names = [n for n in group.model_fields if not any(n in _fields(b) for b in group.__bases__)]
            if names and group.__doc__:
                found[group.__doc__.splitlines()[0].rstrip(".")] = {n: kind.model_fields[n] for n in names}
    return found


def is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def help_text(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if get_origin(field.annotation) is Literal:
        text += f" One of: {', '.join(get_args(field.annotation))}."
    if field.default is not None and not field.is_required() and not is_switch(field):
        text += f" Default: {field.default}."
    return text


def add_arguments(parser: argparse.ArgumentParser, kind: type[Flags]) -> None:
    """Values stay strings here, so that both runners leave all checking to `build_config`."""
    for title, fields in groups(kind).items():
        section = parser.add_argument_group(title)
        for name, field in fields.items():
            text = help_text(field).replace("%", "%%")
            if is_switch(field):
                section.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
            else:
                section.add_argument(flag(name), metavar=name.split("_")[-1].upper(), help=text)


def did_you_mean(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _fields(kind: type) -> Mapping[str, FieldInfo]:
    return kind.model_fields if issubclass(kind, BaseModel) else {}


def _explain(kind: type[Flags], problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"{flag(name)} is needed. {kind.model_fields[name].description}"
    if problem["type"] == "extra_forbidden":
        return f"There is no setting {name!r}." + did_you_mean(name, list(kind.model_fields))
    return f"{flag(name)} {problem['input']!r}: {message.replace('Input should', 'it should', 1).rstrip('.')}."


def read_settings(path: Path, option: str) -> dict[str, Any]:
    """Read a TOML or JSON file of named values. A dash in a name reads as an underscore."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        values = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except OSError as error:
        raise InputError(f"{option} {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{option} {path}: {error}. Write it as TOML, or as JSON in a .json file.") from error
    if not isinstance(values, dict):
        raise InputError(f"{option} {path}: expected values by name, in an object.")
    return {name.replace("-", "_"): value for name, value in values.items() if value is not None}
