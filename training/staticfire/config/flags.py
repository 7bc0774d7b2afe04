"""A stage's flags are the fields of its config. This module turns them into a command line and back."""

import argparse
import difflib
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from staticfire.config.console import warn
from staticfire.config.errors import InputError

_COUNT = re.compile(r"(-?\d+(?:\.\d+)?(?:e\d\d?)?)([kmbt]?)")
_OTHER_TRAINERS_NAMES = {"learning_rate": "lr", "dataset": "data", "max_length": "seq_len", "lora_r": "lora_rank"}
_OTHER_TRAINERS_NAMES |= {"num_generations": "generations", "max_completion_length": "max_new_tokens"}
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def parse_count(value: object) -> object:
    """Parses a count such as 200M, 1.5B, 2e9 or 614_400."""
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

    repeatable: ClassVar[tuple[str, ...]] = ("data", "reward")
    """The flags of which every value counts. A stage that takes only one refuses more."""

    def given(self, group: type["Flags"] | None = None) -> dict[str, Any]:
        """Returns the flags that the user gave, or those of them that belong to `group`."""
        values = self.model_dump(exclude_unset=True, exclude_none=True)
        return {name: value for name, value in values.items() if group is None or name in group.model_fields}

    def files_of(self, name: str, path: Path) -> list[Path] | None:
        """Returns the files to upload to Modal for the flag `name`, set to `path`. None means the usual ones."""
        return None


F = TypeVar("F", bound=Flags)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def build_config(kind: type[F], values: Mapping[str, Any], config_file: str | None = None) -> F:
    """Returns the validated config. `values` override those in the file, and None means not given."""
    merged = read_settings(Path(config_file), "--config") if config_file else {}
    merged |= {name: value for name, value in values.items() if value is not None}
    try:
        return kind.model_validate(merged)
    except ValidationError as error:
        raise InputError("\n".join(_explain(kind, problem) for problem in error.errors())) from None


def groups(kind: type[Flags]) -> dict[str, dict[str, FieldInfo]]:
    """Returns the flags, grouped by the titles of the classes that declare them."""
    found: dict[str, dict[str, FieldInfo]] = {}
    for group in kind.__mro__:
        if issubclass(group, Flags):
            names = [n for n in group.model_fields if not any(n in _fields(b) for b in group.__bases__)]
            if names:
                title = (group.__doc__ or "Its own flags").strip().splitlines()[0].rstrip(".")
                found[title] = found.get(title, {}) | {n: kind.model_fields[n] for n in names}
    return found


def is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def help_text(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if get_origin(field.annotation) is Literal:
        text += f" One of: {', '.join(get_args(field.annotation))}."
    stated = "Default:" in text or "It is needed" in text  # where a new run does not take the field's own default
    if field.default is not None and not (field.is_required() or is_switch(field) or stated):
        text += f" Default: {field.default}."
    return text


class _Repeatable(argparse.Action):
    """An argparse action that stores one value, or a list if the flag is repeated."""

    def __call__(self, parser: object, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        before = getattr(namespace, self.dest, None)
        values = [*(before if isinstance(before, list) else [before]), value]
        setattr(namespace, self.dest, value if before is None else values)


def add_arguments(parser: argparse.ArgumentParser, kind: type[Flags], taken: Container[str] = ()) -> None:
    """Adds the flags to a parser. Values stay strings, so that both runners leave all checking to `build_config`."""
    for title, fields in groups(kind).items():
        section = parser.add_argument_group(title)
        for name, field in ((name, field) for name, field in fields.items() if name not in taken):
            text = help_text(field).replace("%", "%%")
            if is_switch(field):
                section.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
            else:
                action = _Repeatable if name in kind.repeatable else "store"
                section.add_argument(flag(name), action=action, metavar=name.split("_")[-1].upper(), help=text)


def peek(words: Sequence[str], name: str) -> str | None:
    """Returns one flag's value from a command line or its --config file, before all the flags are known."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for each in (name, "config"):
        parser.add_argument(flag(each), nargs="?")
    given = vars(parser.parse_known_args(words)[0])
    value = given[name] or (given["config"] and read_settings(Path(given["config"]), "--config").get(name))
    return value if isinstance(value, str) else None


def did_you_mean(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def no_such_flag(word: str, known: Iterable[str]) -> InputError:
    if not word.startswith("-") and os.path.lexists(word):
        return InputError(f"There is no flag {word}. If the shell expanded a glob, put the glob in quotes.")
    close = closest_flag(word.partition("=")[0].lstrip("-").replace("-", "_"), known)
    return InputError(f"There is no flag {word}. {f'Did you mean {flag(close)}?' if close else 'See --help.'}")


def closest_flag(typed: str, known: Iterable[str]) -> str | None:
    """Returns the flag that `typed` misspells, extends or shortens, or that other trainers call by that name."""
    names = sorted(known, key=len)
    typed = _OTHER_TRAINERS_NAMES.get(typed, typed)
    candidates = [
        *difflib.get_close_matches(typed, names, n=1, cutoff=0.75),
        *(name for name in reversed(names) if typed.startswith(f"{name}_")),
        *(name for name in reversed(names) if typed.endswith(f"_{name}")),
        *(name for name in names if len(typed) > 2 and (name.startswith(typed) or name.endswith(f"_{typed}"))),
    ]
    return next(iter(candidates), None)


def warn_of_repeats(names: Iterable[str], repeatable: Container[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1 and name not in repeatable:
            warn(f"{flag(name)} is given {count} times. Only its last value counts.")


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
        close = closest_flag(name, kind.model_fields)
        return f"There is no setting {name!r}." + (f" Did you mean {close}?" if close else "")
    if name in kind.repeatable and isinstance(problem["input"], list) and problem["type"] != "value_error":
        return f"This stage takes one {flag(name)}, and not {len(problem['input'])}. Give a folder that holds them all."
    return f"{flag(name)} {problem['input']!r:.200}: {message.replace('Input should', 'it should', 1).rstrip('.')}."


def read_settings(path: Path, option: str) -> dict[str, Any]:
    """Reads a TOML or JSON file of named values. A dash in a name reads as an underscore."""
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
