"""Parses the functions that `--reward` and `--metric` name, and defines the flags of GRPO."""

import re
import shlex
from collections.abc import Callable, Iterable
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from staticfire.config.flags import Count, Flags, Positive, Text, did_you_mean
from staticfire.data.user_code import PythonFile
from staticfire.engine.flags import RunFlags

BUILT_INS = ("exact", "number", "math", "json")
FUNCTION_FLAGS = ("reward", "metric")
MOST_FUNCTIONS = 16
_ONE = re.compile(r"(?:(?P<file>.+\.py)::?)?(?P<name>[^\W\d]\w*)(?:=(?P<weight>-?(?:\d+\.?\d*|\.\d+)(?:e-?\d\d?)?))?")

LossType = Literal["dapo", "grpo", "dr_grpo"]


class Function(NamedTuple):
    name: str
    file: str | None = None
    """The file that defines the function, or None for a built-in one."""
    weight: float = 1.0


def parse_functions(text: str) -> list[Function]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.escape = ""  # a backslash is part of a Windows path
    words.commenters = ""
    words.whitespace += ","
    alone = text.count(".py:") == 1 and not re.match(rf"['\"]|({'|'.join(BUILT_INS)})\b(?![./\\])", text)
    found = list(map(_parse_one, [text] if alone and _ONE.fullmatch(text) else words))  # its path may have spaces
    if not 0 < len(found) <= MOST_FUNCTIONS:
        raise ValueError(f"name 1 to {MOST_FUNCTIONS} functions")
    if len({each.name for each in found}) < len(found):
        raise ValueError("two functions have one name, under which both would be logged. Rename one, or name it once")
    return found


def write_functions(functions: Iterable[Function]) -> str:
    return " ".join(
        shlex.quote(f"{file}:{name}" if file else name) + (f"={weight:.12g}" if weight != 1 else "")
        for name, file, weight in functions
    )


def files_of(functions: Iterable[Function]) -> list[PythonFile]:
    """Returns the functions' files. Raises if one is missing, or is not Python."""
    return [PythonFile.find(each.file) for each in functions if each.file]


def with_files(value: object, change: Callable[[str], str]) -> object:
    """Returns a flag's value with `change` applied to each file path in it. A value with none stays as it is."""
    if isinstance(value, list):
        return [with_files(each, change) for each in value]
    if not (isinstance(value, str) and ".py:" in value):
        return value
    return write_functions(each._replace(file=each.file and change(each.file)) for each in parse_functions(value))


def _parse_one(word: str) -> Function:
    match = _ONE.fullmatch(word)
    if not match or not (match["file"] or match["name"] in BUILT_INS):
        hint = f" Name the function too: {word}:FUNCTION." if word.endswith(".py") else did_you_mean(word, [*BUILT_INS])
        raise ValueError(f"write {', '.join(BUILT_INS)} or FILE.py:FUNCTION, and any weight as =0.5.{hint}")
    return Function(match["name"], match["file"], float(match["weight"] or 1))


def _joined(value: object) -> object:
    """Joins the values of a repeated flag into one, because Modal's command line has no lists."""
    if callable(value) or (isinstance(value, list | tuple) and any(map(callable, value))):
        raise ValueError("a function has to travel with the run, so name it by its file, as FILE.py:FUNCTION")
    parts = value if isinstance(value, list | tuple) else [value]
    return " ".join(write_functions(parse_functions(str(part).strip())) for part in parts)


def _some_weight(text: str) -> str:
    if not any(each.weight for each in parse_functions(text)):
        raise ValueError("every weight is 0, so no answer would be better than another")
    return text


def _only_one(text: str) -> str:
    if len(found := parse_functions(text)) > 1 or found[0].weight != 1:
        raise ValueError("name one function, with no weight")
    return text


Rewards = Annotated[Text, BeforeValidator(_joined), AfterValidator(_some_weight)]
OneMetric = Annotated[Text, BeforeValidator(_joined), AfterValidator(_only_one)]


class MetricFlags(Flags):
    """Marking answers."""

    metric: OneMetric | None = None
    """Generate answers to the held-out prompts, and mark them by exact, number, math, json or FILE.py:FUNCTION."""
    reward_timeout: Positive = 60.0
    """The seconds that a reward or a metric may take over the answers to one prompt."""


class TrackingFlags(MetricFlags, RunFlags):
    """All that is not part of the recipe, in a stage that can track a metric."""


class PolicyFlags(Flags):
    """GRPO (part of the recipe)."""

    generations: Annotated[Count, Field(ge=2, le=256)] = 8
    """Answers to each prompt. GRPO compares them with each other."""
    max_new_tokens: Annotated[Count, Field(le=2**16)] = 512
    """The most tokens of an answer. Default: 512, twice the longest reference, or 4,096 for a model that thinks."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """At which answers are drawn."""
    beta: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the KL term, which holds the model near its base. 0 saves the pass that it takes."""
    loss_type: LossType = "dapo"
    """The loss is divided by the step's answer tokens, by each answer's own, or by --max-new-tokens."""
