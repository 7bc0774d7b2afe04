"""Prompts as prepared data. A run's copy also holds its reward functions, which makes them part of the recipe."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from staticfire.config.errors import InputError
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Example, characters, read_examples
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.chat.template import read_template
from staticfire.data.chat.tokenizing import tokenize_examples
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import BUILTIN_SOURCE, DataFlags
from staticfire.data.readers.decoding import SKIPPED_FILE, write_skipped
from staticfire.data.readers.sources import RowSource, open_sources
from staticfire.data.user_code import PythonFile
from staticfire.data.vocabulary import Vocabulary
from staticfire.grading.flags import Function, MetricFlags, files_of, parse_functions
from staticfire.grading.grader import Grader, require_math_verify
from staticfire.grading.rows import PROMPTS_KIND, Prompts

MOST_PROMPTS = 500_000
_CHARACTERS_IN_A_TOKEN = 4


@dataclass(frozen=True)
class PromptCorpus:
    kind: ClassVar[str] = PROMPTS_KIND

    named: str | None
    """The value of --reward or --metric. Data that is prepared already needs none."""
    trains: bool = True
    """Otherwise all rows are held out, and no function is stored."""

    @property
    def functions(self) -> list[Function]:
        if not self.named:
            raise InputError("--reward is needed: exact, number, math, or FILE.py:FUNCTION with TRL's signature.")
        return parse_functions(self.named)

    def key(self, flags: DataFlags, workspace: Workspace) -> tuple[str, object]:
        source, held_out = self._open(flags, quiet=True)
        reading = flags.model_dump(include={"text_field", "encoding", "limit", "verbatim", "skip_bad_rows"})
        content = [source.fingerprint(), held_out and held_out.fingerprint(), reading, _template(flags)]
        return source.label, [self.kind, content, self._format.built_ins, self.trains and self._identity()]

    def sizes(self, flags: DataFlags) -> ExampleSizes:
        self._identity()  # which checks the files
        rows = self._read(self._open(flags)[0], flags.data, flags, flags.limit)
        prompts = np.array([1 + characters(row) // _CHARACTERS_IN_A_TOKEN for row in rows])
        return ExampleSizes(prompts + 1, prompts)

    def build(self, flags: DataFlags, vocabulary: Vocabulary, workspace: Workspace, destination: Path) -> None:
        source, held_out = self._open(flags)
        vocabulary = vocabulary.with_template(template) if (template := _template(flags)) else vocabulary
        stored = self._store_functions(destination) if self.trains else {}

        def read(source: RowSource, name: str, limit: int | None) -> Iterator[Example]:
            for example in self._read(source, name, flags, limit):
                try:
                    if flags.skip_bad_rows:  # here, so that the tokens and the columns keep the same rows
                        vocabulary.rows(example)
                        if flags.rules.reads_whole_rows:
                            vocabulary.require_untemplated(example)
                except InputError as error:
                    source.bad_rows.add(f"{getattr(example, 'where', name)}: {error}")
                else:
                    yield example

        def finishing(*_: object) -> Json:
            write_skipped(destination / SKIPPED_FILE, source.bad_rows.found)
            # The rows' tokens say nothing of their other columns.
            paths = sorted(destination.glob("*_rows.jsonl"))
            rows = (json.loads(line) | {"where": ""} for path in paths for line in path.read_bytes().splitlines())
            return stored | {"besides_sha256": json_sha256([list(map(json_sha256, rows)), stored and self._identity()])}

        rows = read(source, flags.data, flags.limit)
        given = read(held_out, flags.held_out_name, None) if held_out else None
        training, given = (rows, given) if self.trains else (None, rows)
        with tempfile.TemporaryDirectory(prefix="staticfire-") as scratch:
            options: Json = {"rules": flags.rules, "bad_rows": source.bad_rows, "finishing": finishing}
            tokenize_examples(training, given, vocabulary, self._format, destination, Path(scratch), **options)

    @property
    def _format(self) -> Prompts:
        if "math" in (kind := Prompts.marked_by(self.functions)).built_ins:
            require_math_verify()
        return kind

    def _open(self, flags: DataFlags, quiet: bool = False) -> tuple[RowSource, RowSource | None]:
        if flags.data == BUILTIN_SOURCE and not flags.mix:
            more = ", and any columns that the reward takes" if self.functions else ""
            raise InputError(f"--data is needed: rows that have a prompt{more}.")
        flags.require_unweighted()
        return open_sources(flags, rows=True, to_score=not self.trains, quiet=quiet)

    def _read(self, source: RowSource, name: str, flags: DataFlags, limit: int | None) -> Iterator[Example]:
        rows = read_examples(source, name, flags, self._format, limit)
        yield from itertools.islice(rows, MOST_PROMPTS)
        if next(rows, None):
            raise InputError(f"{name} has over {MOST_PROMPTS:,} prompts, which is the most. Give a --limit.")

    def _identity(self) -> list[object]:
        """The same wherever the files are."""
        return [(name, file and PythonFile.find(file).hashes, weight) for name, file, weight in self.functions]

    def _store_functions(self, destination: Path) -> Json:
        """It also runs the files, so that a missing import shows before a GPU is rented."""
        require_loading(self.functions)
        places = {file: f"code/{at}" for at, file in enumerate(dict.fromkeys(each.file for each in self.functions))}
        stored = []
        for function in self.functions:
            if function.file:
                code = PythonFile.find(function.file)
                place = places[function.file]
                for name, path in zip(code.hashes, code.files, strict=True):
                    (destination / place / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, destination / place / name)
                function = function._replace(file=f"{place}/{code.path.name}")
            stored.append(function)
        return {"rewards": stored}


def stored_functions(corpus: Corpus) -> list[Function]:
    stored = corpus.meta["rewards"]
    return [Function(name, file and str(corpus.folder / file), weight) for name, file, weight in stored]


def require_loading(functions: Sequence[Function]) -> None:
    with closing(Grader(functions, MetricFlags().reward_timeout)) as grader:
        if files_of(functions):
            grader.start()


def _template(flags: DataFlags) -> str | None:
    return read_template(flags.chat_template) if flags.chat_template else None
