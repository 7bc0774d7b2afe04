"""Reads the final number of an answer or a reference, in the notations that people and models write."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

Value = Fraction | str
"""A value is a number, or the text of something like a time or a date, which equals only itself."""

_LONGEST = 400
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[−–‐‑‒﹣]", "-"),
        (r"\{,\}", ","),
        (r"(?<=\d)\\[,; ](?=\d{3}(?!\d))", ","),
        (r"\\(?:text\w*|math\w+|mbox)\{([^{}]*)\}", r" \1"),
        (r"\\(?:left|right|displaystyle|!)|\^\{?\\circ\}?|\*\*(?![-+(]?\d)|(?<![\d)])\*\*", ""),
        (r"\\[,;: ]|\\[()\[\]]", " "),
        (r"\\([$%])", r"\1"),
        (r"\\[dt]?frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
        (r"(-?)\\[dt]?frac\{\s*(-?[\d.,]+)\s*\}\{\s*(-?[\d.,]+)\s*\}", r"\1\2/\3"),
        (r"(?<![\w)])--(?=\d)", ""),
        (r"\*\*", "^"),
        (r"\^\s*[{(]\s*([-+]?\d+)\s*[})]", r"^\1"),
        (r"(?<=\d)\s*(?:\\times|\\cdot|[×x*·])\s*10\^([-+]?\d+)", r"e\1"),
        (r"(?<![\d.,])[1-9]\d{0,2}(?: \d{3})* 0\d\d(?: \d{3})*(?!\d)", lambda match: match[0].replace(" ", ",")),
    ]
]
_DECIMAL = r"(?:\d{1,3}(?:[,']\d{3})+|\d{1,2}(?:,\d\d)+,\d{3}|\d+)(?:\.\d+)?|\.\d+"
_PLAIN = re.compile(
    rf"(?:(?P<whole>\d+) (?=\d+/\d+$))?(?P<digits>{_DECIMAL})(?:[eE](?P<exponent>[-+]?\d{{1,3}}))?"
    rf"(?:/(?P<by>-?(?:{_DECIMAL}))|\^(?P<power>[-+]?\d{{1,3}}))?"
)
# A minus that follows a digit or a bracket subtracts, and one that follows a Latin letter is a hyphen.
_TOKEN = re.compile(
    r"(?P<minus>(?<![0-9A-Za-zÀ-ɏ)\]}-])-(?=[$€£¥₹]?\.?\d))?[$€£¥₹]?"
    r"(?P<body>(?:\d+ (?=\d+/\d))?(?:(?<![\w.])\.)?\d+(?:(?:[.,':-]|/-?|\^[-+]?|[eE][-+]?)\d+)*)"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_OPERATOR_BEFORE = re.compile(
    r"(?:[\^_√±∓<>≤≥≠/]|\\(?:sqrt|pm|mp|[lg]eq?|ne|log|ln|sin|cos|tan|frac|pi))[\s{(]*$|\}\{$"
)
_OPERATOR_AFTER = re.compile(r"\s?(?:\\(?:sqrt|pi\b|frac)|[√π^])|[ixyz]\b|\}\{")
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(?!\d+[.)] +\w)(?=[-+(\\$€£¥₹.*−–]*\d|\\|\$)(.*)")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_WORDS_OF_A_SOLUTION = 6


class _Found(NamedTuple):
    value: Value | None
    """The value is None if the number is part of an expression."""
    start: int
    end: int


def marked_answer(text: str) -> str | None:
    """Returns what the last \\boxed, <answer> or #### sets apart as the final answer. A heading is no such mark."""
    found = [(match.start(), match[1]) for pattern in (_AFTER_HASHES, _TAGGED) for match in pattern.finditer(text)]
    if (start := text.rfind("\\boxed")) >= 0:
        found.append((start, _argument(text[start + len("\\boxed") :].lstrip())))
    return max(found)[1].strip() if found else None


def final_number(text: str) -> Value | None:
    """Returns the number that is marked as the answer, or else the last of all."""
    marked = marked_answer(text)
    found = _numbers(_plain(text if marked is None else marked.rpartition("=")[2]))
    return found[-1].value if found and (marked is None or len(found) == 1) else None


def reference_number(text: str) -> Value:
    """Returns the number in a reference answer, or raises ValueError with the reason why it is not one clear number."""
    marked = marked_answer(text)
    plain = _plain(text if marked is None else marked)
    if not (found := _numbers(plain)):
        raise ValueError("holds no number")
    is_solution = marked is None and len(re.findall(r"[^\W\d]{2,}", plain)) >= _WORDS_OF_A_SOLUTION
    if plain.count("=") == 1 and not is_solution:
        found = _numbers(plain := plain.partition("=")[2]) or found
    last = found[-1]
    is_date_or_time = isinstance(last.value, str) and re.fullmatch(r"\d+(?::\d\d)+|\d+([-/.])\d+\1\d+", last.value)
    if (len(found) > 1 and not is_solution) or (isinstance(last.value, str) and not is_date_or_time):
        raise ValueError("may be one number or several. Write a number as 1234.5, and mark a list with `math`")
    in_brackets = re.fullmatch(r"\s*[$€£]?[(\[]", plain[: last.start]) or re.fullmatch(r"-\s*", plain[last.end :])
    if last.value is None or in_brackets or re.fullmatch(r"\s*-\s*", plain[: last.start]):
        raise ValueError("is no plain number. Write it as 3 or -3, and mark an expression with `math`")
    return last.value


def _argument(text: str) -> str:
    """Returns what the braces at the start enclose, or else the first word."""
    if not text.startswith("{"):
        return re.split(r"[\s$]", text, maxsplit=1)[0]
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[1 : brace.start()]
    return ""  # it was cut off


def _plain(text: str) -> str:
    """Rewrites LaTeX and typography, so that one pattern finds every number."""
    text = re.sub(r"(?<=\d)[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda match: "^" + match[0].translate(_SUPERSCRIPTS), text)
    text = re.sub(r"(?<=[^\W\d])[²³]|(?:(?<=[a-z])|(?<=[a-z]\}))\^\{?[23]\}?(?!\d)", "", text)  # as in m²
    text = re.sub(r"(?<=\d)(?=[¼½¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text.replace("，", ", ")).replace("⁄", "/")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return text


def _numbers(text: str) -> list[_Found]:
    found = []
    for match in _TOKEN.finditer(text):
        before = re.sub(r"</?\w+>|[-=]>", "", text[max(match.start() - 24, 0) : match.start()])
        in_expression = _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, match.end())
        found.append(_Found(None if in_expression else _value(match), *match.span()))
    return found


def _value(token: re.Match[str]) -> Value | None:
    if len(token["body"]) > _LONGEST:
        return None
    if not (parts := _PLAIN.fullmatch(token["body"])):
        return (token["minus"] or "") + token["body"]
    digits, by = (Fraction(re.sub("[,']", "", parts[name] or "1")) for name in ("digits", "by"))
    power = int(parts["power"] or 1)
    if not by or (not digits and power < 0):
        return None
    value = int(parts["whole"] or 0) + digits**power * Fraction(10) ** int(parts["exponent"] or 0) / by
    return (-value if token["minus"] else value) * _SCALES.get(token["scale"], 1)
