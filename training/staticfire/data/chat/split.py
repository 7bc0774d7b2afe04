"""Which examples are held out, such that training sees neither their prompts nor conversations that open alike."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.data.chat.examples import Example, ExampleFormat, Examples, Located, SplitOff
from staticfire.data.corpus.split import HELD_OUT_SHARE, HeldElsewhere, essence
from staticfire.migrations.reading import Rules

MOST_HELD_OUT_ROWS = 5000
_TOKENIZER_SAMPLE_ROWS = 50_000
_LEAST_CONVERSATIONS_OF_A_GREETING = 50


@dataclass(frozen=True)
class Families:
    """Gives related examples one key: that of their first prompt, whatever its letter case and spacing.

    A greeting that many different conversations open with relates none of them, so the next prompt counts too.
    """

    greetings: frozenset[int] | None = frozenset()
    """The keys of those greetings. With None, examples are related only if all their prompts are the same."""

    @classmethod
    def of(cls, examples: Iterable[Example]) -> "Families":
        paths = set(map(_openings, examples))
        extended = {key for path in paths for key in path[:-1]}
        whole = [path for path in paths if path[-1] not in extended]
        counts = Counter(key for path in whole for key in path[:-1])
        least = min(max(HELD_OUT_SHARE * len(whole), _LEAST_CONVERSATIONS_OF_A_GREETING), max(len(whole), 2))
        return cls(frozenset(key for key, count in counts.items() if count >= least))

    def key(self, example: Example) -> int:
        openings = _openings(example)
        if self.greetings is None:
            return openings[-1]
        return next((key for key in openings if key not in self.greetings), openings[-1])


def _openings(example: Example) -> tuple[int, ...]:
    """Returns a hash of all that has been asked before each answer."""
    asked = hashlib.blake2b(digest_size=8)
    keys = []
    separator = b""
    for turn in example:
        if turn["role"] == "assistant":
            keys.append(int.from_bytes(asked.digest()))
        else:
            asked.update(separator + essence(turn["content"]))
            separator = b"\0"
    return tuple(dict.fromkeys(keys))


@dataclass(frozen=True)
class ExampleSplit:
    training: Examples
    held_out: Examples
    families: Families
    held: set[int]
    """The families that training must not see."""
    count: int

    @classmethod
    def of(
        cls,
        rows: Iterable[Example] | None,
        given: Iterable[Example] | None,
        kind: ExampleFormat,
        scratch: Path,
        rules: Rules,
        elsewhere: HeldElsewhere | None = None,
    ) -> "ExampleSplit":
        """Splits the examples. `given` are the held-out ones, and without them some of `rows` are held out."""
        data = _spooled(rows or [], scratch / "data.jsonl")
        if elsewhere:
            families = Families(elsewhere.greetings)
        else:
            families = Families.of(data()) if rules.separates_relatives else Families(None)
        counts = Counter(map(families.key, data()))
        if given is None:
            own = _choose_held_out(counts, {*map(families.key, kind.indispensable(data)), *(families.greetings or ())})
            held_out: Examples = SplitOff(lambda: (example for example in data() if families.key(example) in own))
        else:
            held_out = _spooled(given, scratch / "val.jsonl")
            own = set(map(families.key, held_out()))
            if copies := sum(counts[key] for key in own):
                warn(
                    f"{copies:,} row(s) have a prompt that is also in the held-out data, and are left out of training."
                )
        held = own.union(elsewhere.keys if elsewhere else ())
        if copies := sum(counts[key] for key in held - own):
            say(f"{copies:,} row(s) have a prompt that another source holds out, and are left out of training.")
        if rows is not None and counts.keys() <= held:
            raise InputError("Nothing is left to train on: every prompt of --data is held out. Add rows that are not.")
        return cls(
            lambda: (each for each in data() if families.key(each) not in held),
            held_out,
            families,
            held,
            counts.total(),
        )

    def texts(self) -> Iterator[str]:
        """Yields a sample of the training text, for a tokenizer."""
        sample = itertools.islice(self.training(), 0, None, 1 + self.count // _TOKENIZER_SAMPLE_ROWS)
        return (
            turn[key] for each in sample for turn in each for key in ("content", "reasoning_content") if key in turn
        )


def _spooled(examples: Iterable[Example], path: Path) -> Examples:
    with path.open("w", encoding="ascii") as file:
        file.writelines(json.dumps([example, getattr(example, "where", "a row")]) + "\n" for example in examples)

    def read() -> Iterator[Example]:
        with path.open(encoding="ascii") as file:
            yield from itertools.starmap(Located, map(json.loads, file))

    return read


def _choose_held_out(counts: Counter[int], indispensable: Collection[int]) -> set[int]:
    candidates = sorted(counts.keys() - indispensable)
    if len(counts) < 2 or not candidates:
        raise InputError("The data has too few different prompts to hold one out. Add rows, or give --val-data.")
    room = min(HELD_OUT_SHARE * counts.total(), MOST_HELD_OUT_ROWS)
    held = set()
    for key in candidates:
        if counts[key] <= room:
            held.add(key)
            room -= counts[key]
    return held or {min(candidates, key=counts.__getitem__)}
