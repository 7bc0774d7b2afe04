"""The built-in rewards. Each compares an answer with its row's reference, and gives 1 or 0."""

import re
import unicodedata
from fractions import Fraction

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A minus that follows a digit or a bracket subtracts, and one that follows a letter is a hyphen.
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)\]])-)?[$€£]?(?P<digits>{_DIGITS})(?:e(?P<power>[-+]?\d\d?))?(?:/(?P<by>\d+))?"
)
_LIST = re.compile(r", |\d[-+]")
_LONGEST_NUMBER = 400


def exact(answer: str, reference: str) -> float:
    return float(_final(answer).split() == _final(reference).split())


def number(answer: str, reference: str) -> float:
    expected = final_number(reference)
    return float(expected is not None and final_number(answer) == expected)


def math(answer: str, reference: str) -> float:
    from math_verify import parse, verify

    return float(verify(parse_reference(reference), parse(_final(answer))))


def require_markable(name: str, reference: str) -> None:
    """Raises ValueError for a reference that no answer could match."""
    if name == "number" and final_number(reference) is None:
        raise ValueError("holds no number")
    bare = reference.rpartition("####")[2]
    if (
        name != "exact"
        and re.fullmatch(r"[-+\d\s.,']+", bare)
        and len(_NUMBER.findall(bare)) > 1
        and not _LIST.search(bare)
    ):
        raise ValueError(
            "may be one number or several. Write a number as 1234.5, and a list with ', ' between its parts"
        )
    if name == "math" and not parse_reference(reference):
        raise ValueError("is nothing that math-verify can parse")


def final_number(text: str) -> Fraction | None:
    """The first after the last #### or \\boxed, or else the last of all."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", _final(text).replace("−", "-"))
    text = text.replace("{,}", ",").replace("\\$", "$")
    *before, after = re.split(r"####|\\boxed", text)
    marked = _NUMBER.search(after) if before else None
    found = marked or next(reversed(list(_NUMBER.finditer(text))), None)
    if not found or len(found[0]) > _LONGEST_NUMBER or not int(found["by"] or 1):
        return None
    value = Fraction(f"{found['digits'].replace(',', '')}e{found['power'] or 0}") / int(found["by"] or 1)
    return -value if found["minus"] else value


def parse_reference(reference: str) -> list[object]:
    """Data sets write a bare answer in LaTeX without its dollar signs, and math-verify would take a part of that."""
    from math_verify import parse

    text = _final(reference).rpartition("####")[2].strip()
    bare = not re.search(r"\$|\\boxed|\\[(\[]|(?<![\\a-zA-Z])[a-zA-Z]{3,} ", text)
    return (bare and parse(f"${text}$")) or parse(text)


def _final(text: str) -> str:
    """Without the thinking."""
    return unicodedata.normalize("NFC", text.rpartition("</think>")[2])
