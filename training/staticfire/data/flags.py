"""The flags that say what text to read and how to tokenise it."""

import codecs
import functools
import math
import re
import shlex
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Text, parse_count
from staticfire.migrations.reading import TODAY, Rules

BUILTIN_SOURCE = "builtin:python-docs"
DEFAULT_VOCAB_SIZE = 32_768
SMALLEST_VOCAB_SIZE = 260  # 256 bytes and four special tokens
MOST_SOURCES = 32
LONGEST_WINDOW = 8192


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("no such text encoding; try cp1252, latin-1, gbk or shift_jis") from None
    return codecs.lookup(name).name


SeqLen = Annotated[Count, Field(ge=2, le=LONGEST_WINDOW)]
Encoding = Annotated[Text, AfterValidator(_known_encoding)]
RowCount = Annotated[int, BeforeValidator(parse_count), Field(ge=0, le=1_000_000)]


class Ingredient(NamedTuple):
    """One source of a mix."""

    data: str
    weight: float | None
    """None, for all of them, leaves the weights to their sizes."""


def parse_mix(text: str) -> list[Ingredient]:
    words = shlex.shlex(re.sub(r"(=[\d.]+%?),", r"\1 ", text), posix=True)
    words.whitespace_split = True
    words.escape = ""  # a backslash is part of a Windows path
    words.commenters = ""
    found = []
    units = set()
    for word in words:
        match = re.fullmatch(r"(.+)=([-+\d.e]*)(%?)", word, re.DOTALL)
        if match and match[2]:
            units.add(match[3])
        found.append(Ingredient(match[1], _weight(match[2]) if match[2] else None) if match else Ingredient(word, None))
    if not 0 < len(found) <= MOST_SOURCES:
        raise ValueError(f"a mix has 1 to {MOST_SOURCES} sources. For many files, give their folder or a quoted glob")
    if len({each.weight is None for each in found}) > 1:
        raise ValueError('give every source a weight, or none, as in "web/=3 code/=1"')
    if len(units) > 1:
        raise ValueError("give every weight as a percentage, or none")
    if len({each.data for each in found}) < len(found):
        raise ValueError("a source is named twice. Name it once, and give it a weight")
    return found


def write_mix(ingredients: Iterable[Ingredient]) -> str:
    return " ".join(
        shlex.quote(data) + (("=" if "=" in data else "") if weight is None else f"={weight:.12g}")
        for data, weight in ingredients
    )


def _weight(text: str) -> float:
    if not (re.fullmatch(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text) and 0 < float(text) < math.inf):
        raise ValueError(f"a weight is a number above 0, and not {text}")
    return float(text)


class DataFlags(Flags):
    """Data."""

    may_mix: ClassVar[bool] = True

    data: Text = BUILTIN_SOURCE
    """A file, a folder, a quoted glob, hf:OWNER/NAME[@REV], or a name that prepare_data printed. It may be repeated."""
    mix: Annotated[Text, AfterValidator(lambda text: write_mix(parse_mix(text)))] | None = None
    """Sources with their shares of the rows, as in "web/=3 code/=1". Without it, each --data counts by its size."""
    val_data: Text | None = None
    """Held-out text. Without it, about 5% of --data is held out."""
    text_field: Text | None = None
    """The column that holds the text, or several joined by +. Without it: text, or prompt+response."""
    encoding: Encoding | None = None
    """The encoding of those files that are neither UTF-8 nor marked by a byte-order mark, such as cp1252."""
    subset: Text | None = None
    """The configuration of an hf: data set."""
    split: Text | None = None
    """The split of an hf: data set or of a folder. Without it: train."""
    limit: Count | None = None
    """Read only this many documents of --data. A row is a document, and so is a text file."""
    verbatim: bool = False
    """Keep text exactly as it is: trim no space, and compose no accent."""
    skip_bad_rows: RowCount | None = None
    """Leave out up to this many rows that cannot be read, and list them in a file. Without it, one is an error."""
    chat_template: Text | None = None
    """For conversations, use this chat template: a Jinja file, or the folder or hf:OWNER/NAME of a chat model."""
    workers: Annotated[Count, Field(le=1000)] | None = None
    """The most cores that tokenise large data. Without it: all. On Modal it counts containers, of which 4 at most."""
    vocab_size: Annotated[Count, Field(ge=2, le=2**20)] | None = None
    """The size of the byte-level BPE to train. Without it: what --size says, or 32768 in prepare_data."""
    tokenizer: Text | None = None
    """Train no tokenizer and use this one: a tokenizer.json, its folder, or hf:OWNER/NAME[@REV]."""

    @model_validator(mode="before")
    @classmethod
    def _several_sources(cls, values: Any) -> Any:
        """Turns a repeated --data into a --mix, so that there is one form, which every command line can carry."""
        if not isinstance(values, dict) or not (values.get("mix") or isinstance(values.get("data"), list | tuple)):
            return values
        data = values.get("data") or []
        mix = values.get("mix")
        sources = [str(each) for each in (data if isinstance(data, list | tuple) else [data])]
        rest = {name: value for name, value in values.items() if name not in ("data", "mix")}
        if len(sources) == 1 and not mix:
            return rest | {"data": sources[0]}
        if not cls.may_mix:
            raise ValueError("This stage reads one source. Give --data once, and no --mix.")
        if not mix:
            mix = write_mix(Ingredient(each, None) for each in sources)
        elif sources and len(weights := re.findall(r"[\d.]+", str(mix))) == len(sources) and _only_numbers(str(mix)):
            mix = write_mix(map(Ingredient, sources, map(_weight, weights)))
        elif {each.rstrip("/") for each in sources} - {each.data.rstrip("/") for each in parse_mix(str(mix))}:
            raise ValueError('--mix must name every --data, as in "web/=3 code/=1", or give a weight for each: "3 1".')
        return rest | {"mix": mix}

    @model_validator(mode="after")
    def _consistent_data(self) -> Self:
        if self.tokenizer and self.vocab_size:
            raise ValueError("--tokenizer brings its own vocabulary. Drop --vocab-size, or --tokenizer.")
        return self

    def only_data(self) -> "DataFlags":
        if self.vocab_size and self.vocab_size < SMALLEST_VOCAB_SIZE:  # a recipe may have a smaller one from its base
            raise InputError(f"--vocab-size {self.vocab_size}: a byte-level BPE needs at least {SMALLEST_VOCAB_SIZE}.")
        return DataFlags(**self.given(DataFlags)).under(self.rules)

    @functools.cached_property
    def rules(self) -> Rules:
        """Returns the rules by which files are read. They are cached, because every cell asks for them."""
        return TODAY

    def under(self, rules: Rules) -> Self:
        """Returns the flags for a run that began under these reading rules."""
        flags = self.model_copy()
        vars(flags)["rules"] = rules
        return flags

    @property
    def held_out_name(self) -> str:
        return self.val_data or f"The validation split of {self.data}"

    def require_unweighted(self) -> None:
        """Refuses --mix weights, for a job that reads its sources as one."""
        if self.ingredients()[0].weight:
            raise InputError("This job reads every row of its sources once, so --mix cannot weigh them. Repeat --data.")

    def ingredients(self) -> list[Ingredient]:
        return parse_mix(self.mix) if self.mix else [Ingredient(self.data, None)]


def _only_numbers(text: str) -> bool:
    return not text.strip("0123456789.,:% ")
