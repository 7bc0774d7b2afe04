"""Keeping keys out of what is stored and printed, and the flags by which a job asks for the secrets that it needs."""

import os
import re
import shlex
from collections.abc import Iterable

MASK = "***"
ARGUMENT_PREFIX = "STATICFIRE_SECRET_"
"""The prefix of the environment variables that carry the keys of a script's arguments to Modal."""

_KEY_SHAPES = (
    r"(?<![A-Za-z0-9_-])(?:hf_[A-Za-z0-9]{24,}|sk-[A-Za-z0-9_-]{16,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|xox[abprs]-[\w-]{10,}|AIza[\w-]{30,}|[aw]s-[A-Za-z0-9]{20,}"
    r"|wandb_v1_\w{20,}|KGAT_\w{20,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]{10,})"
    r"|(?<=://)[^/\s:@]{1,100}:[^/\s@]{1,300}(?=@)"
)
_KEY_NAME = (
    r"(?:[\w.-]*?(?:api|access|secret|auth|private|wandb|hf|hub|bearer|openai|github|license)[-_.]?(?:key|token)"
    r"|[\w.-]*?(?:password|passwd|secret)|key|token)"
)
_KEY_ARGUMENT = re.compile(
    rf"(?<![^\s\"'])(?P<name>--?{_KEY_NAME}(?:=|\s+)|{_KEY_NAME}=)(?P<value>\"[^\"]*\"|'[^']*'|[^\s\"'-][^\s\"']*)",
    re.IGNORECASE,
)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_SHORTEST_KEY = 6


def masked(text: str) -> str:
    """Hides whatever has the shape of a well-known key, and the password in a URL."""
    return re.sub(_KEY_SHAPES, MASK, text)


def keys_in(arguments: str) -> list[str]:
    """Returns the keys in a command line: the values of flags such as --api-key, and all that has a key's shape."""
    values = (match["value"].strip("\"'") for match in _KEY_ARGUMENT.finditer(arguments))
    named = [value for value in values if value and value != MASK and not _VARIABLE.fullmatch(value)]
    return list(dict.fromkeys([*named, *re.findall(_KEY_SHAPES, arguments)]))


def masked_arguments(arguments: str) -> str:
    keys = keys_in(arguments)
    hidden = _KEY_ARGUMENT.sub(lambda m: m["name"] + MASK if m["value"].strip("\"'") in keys else m[0], arguments)
    return masked(hidden)


def keys_as_variables(arguments: str) -> tuple[str, dict[str, str]]:
    """Returns a command line that names a variable in place of each word with a key, and the values of those."""
    words = shlex.split(arguments)
    keys = keys_in(arguments)
    values = {f"{ARGUMENT_PREFIX}{at}": word for at, word in enumerate(words) if any(key in word for key in keys)}
    if not values:
        return arguments, {}
    named = (f"${name}" if (name := f"{ARGUMENT_PREFIX}{at}") in values else word for at, word in enumerate(words))
    return shlex.join(named), values


def key_variables(arguments: str) -> set[str]:
    """Returns the variables that stand for keys, as in --api-key $OPENAI_API_KEY."""
    values = (_VARIABLE.fullmatch(match["value"].strip("\"'")) for match in _KEY_ARGUMENT.finditer(arguments))
    return {match[1] or match[2] for match in values if match} | set(re.findall(rf"{ARGUMENT_PREFIX}\d+", arguments))


def key_pattern(known: Iterable[str]) -> str:
    """Returns a regular expression for these keys, for those in the environment, and for the shapes of keys."""
    names = re.compile(rf"{_KEY_NAME}|\w+_(?:KEY|TOKEN)|{ARGUMENT_PREFIX}\d+", re.IGNORECASE)
    values = {*known, *(value for name, value in os.environ.items() if names.fullmatch(name))}
    long_enough = sorted((value for value in values if len(value) >= _SHORTEST_KEY), key=len, reverse=True)
    return "|".join([*map(re.escape, long_enough), _KEY_SHAPES])
