"""Each built-in reward compares an answer with its row's reference, and gives 1 or 0."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from json import loads
from math import floor, log10
from typing import Any

from staticfire.grading.numbers import final_number, marked_answer, reference_number

THOUGHT_OPENS = re.compile(r"<think(?:ing)?>|<reasoning>|\[THINK\]|<\|channel\|>analysis<\|message\|>")
_THOUGHT_CLOSES = re.compile(r"</think(?:ing)?>|</reasoning>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_PROSE = re.compile(r"(?<!\\)\$|\\[(\[]|(?<![\\a-zA-Z])[a-zA-Z]{3,}[ :]")
_DECIMALS_COMPARED = 6


def exact(answer: str, reference: str) -> float:
    words = _after_thinking(answer).split()
    return float(bool(words) and words == _after_thinking(reference).split())


def number(answer: str, reference: str) -> float:
    expected = final_number(_after_thinking(reference))
    return float(expected is not None and final_number(_after_thinking(answer)) == expected)


def math(answer: str, reference: str) -> float:
    from math_verify import verify

    given = _stated(answer)
    right = _stated(reference)
    if given.split() == right.split():
        return float(bool(given))
    values = [_plain_number(given), _plain_number(right)]
    if all(value is not None and 10**1000 % value.denominator == 0 for value in values):  # neither needs rounding
        return float(values[0] == values[1])
    ours = _parsed(given)
    theirs = _parsed(right)
    return float(verify(theirs, ours, float_rounding=_decimals([*ours, *theirs])))


def json(answer: str, reference: str) -> float:
    given = json_fields(answer)
    return float(given is not None and given == json_fields(reference))


def json_fields(text: str) -> dict[tuple[str, ...], object] | None:
    """Returns the values of a JSON text by their paths, in a form that compares as JSON does, or None if it is none.

    The order of keys, spacing, escapes, the spelling of a number and a code fence around it all make no difference.
    """
    text = _after_thinking(text).strip()
    fenced = re.fullmatch(r"```(?:json)?\s(.*)```", text, re.DOTALL | re.IGNORECASE)
    try:
        value = loads(fenced[1] if fenced else text, parse_float=Decimal, parse_int=Decimal, parse_constant=int)
        return dict(_leaves(value, ()))
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _leaves(each, (*path, key))
    elif isinstance(value, list):
        yield path, [dict(_leaves(each, ())) for each in value]
    else:  # with its type, because Python takes true for 1
        yield path, (type(value), unicodedata.normalize("NFC", value) if isinstance(value, str) else value)


def require_markable(name: str, reference: str) -> None:
    """Raises ValueError for a reference that no answer could match, or that unequal ones would."""
    if not _after_thinking(reference).strip():
        raise ValueError("has nothing but thinking")
    if name == "json" and json_fields(reference) is None:
        raise ValueError("is not valid JSON")
    if name == "number":
        reference_number(_after_thinking(reference))
    if name == "math":
        stated = _stated(reference)
        if re.fullmatch(r"-?\d+(?:[.,'\s]\d+)+", stated):
            reference_number(stated)
        if _is_prose(stated) and not _parsed(stated):
            raise ValueError("is nothing that math-verify can parse")


def _after_thinking(text: str) -> str:
    """Returns the text after the model's reasoning, which is empty if the reasoning never ends."""
    answer = _THOUGHT_CLOSES.split(text)[-1]
    return "" if THOUGHT_OPENS.search(answer) else unicodedata.normalize("NFC", answer)


def _stated(text: str) -> str:
    """Returns what a text marks as its answer, or else all of it."""
    text = _after_thinking(text)
    marked = marked_answer(text)
    if marked is None and (last_line := re.search(r"(?<!#)#### (.+)\s*$", text)):  # which cannot be a heading
        marked = last_line[1]
    return (text if marked is None else marked).strip()


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(re.sub(r"\\(?:text\w*|mbox)\{[^{}]*\}", "", text)))


def _plain_number(text: str) -> Fraction | None:
    if re.search(r"[^\W\d]|[%=(\[]", re.sub(r"\\(?:[dt]?frac|times|cdot)|(?<=\d)[eE](?=[-+]?\d)", "", text)):
        return None
    with contextlib.suppress(ValueError):
        if isinstance(value := reference_number(text), Fraction):
            return value
    return None


def _parsed(text: str) -> list[Any]:
    """Parses an answer with math-verify, which would take only a part of the bare LaTeX that data sets write."""
    from math_verify import parse
    from sympy import Rational

    text = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})\b", _written_out, text.replace("\\$", ""))
    if not _is_prose(text):
        if (value := _plain_number(text)) is not None:  # also in notations that are no LaTeX, such as 1 1/2
            exactly = Rational(value.numerator, value.denominator)
            return [exactly.evalf() if "." in text else exactly]
        return parse(f"$\\boxed{{{text}}}$")
    # math-verify finds LaTeX only between dollars, and would take the 2 out of a closing 2\sqrt{3}.
    closing = re.search(r"(?<=[a-zA-Z]{2}[ :])[^$a-zA-Z]*\\[a-zA-Z](?:(?![a-zA-Z]{2} )[^$\n])*$", text)
    if closing and not re.search(r"\\[()\[\]]", text):
        return parse(f"$\\boxed{{{closing[0].strip().rstrip('.')}}}$")
    return parse(text)


def _written_out(match: re.Match[str]) -> str:
    return f"{Decimal(match[0]):f}"


def _decimals(parsed: list[Any]) -> int:
    """Returns how many decimals math-verify must compare to see six digits of the smallest number."""
    from sympy import Number

    sizes = [abs(atom) for each in parsed if hasattr(each, "atoms") for atom in each.atoms(Number) if atom.is_finite]
    smallest = min((float(size) for size in sizes if 0 < float(size) < 1), default=1)
    return _DECIMALS_COMPARED + max(-floor(log10(smallest)) - 1, 0)
