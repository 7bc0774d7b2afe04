"""Prepares prompts as data. A run's copy also holds its reward functions, which makes them part of the recipe."""

import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from staticfire.config.console import hushed
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Example, characters, read_examples
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.chat.template import read_template
from staticfire.data.chat.tokenizing import tokenize_examples
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import BUILTIN_SOURCE, DataFlags
from staticfire.data.readers.columns import Columns, Row
from staticfire.data.readers.decoding import SKIPPED_FILE, write_skipped
from staticfire.data.readers.sources import LocalFiles, RowSource, is_plain_text, open_sources, text_lines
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
    """Whether the data is for training. If not, all rows are held out, and no function is stored."""

    @property
    def functions(self) -> list[Function]:
        if not self.named:
            raise InputError("--reward is needed: exact, number, math, json, or FILE.py:FUNCTION with TRL's signature.")
        return parse_functions(self.named)

    def key(self, flags: DataFlags, workspace: Workspace) -> tuple[str, object]:
        source, held_out = self._open(flags, quiet=True)
        reading = flags.model_dump(include={"text_field", "encoding", "limit", "verbatim", "skip_bad_rows"})
        content = [source.fingerprint(), held_out and held_out.fingerprint(), reading, _template(flags)]
        return source.label, [self.kind, content, self._format.built_ins, self.trains and self._identity()]

    def sizes(self, flags: DataFlags) -> ExampleSizes:
        self._identity()  # which checks the files
        self._require_few_rows(flags)
        rows = self._read(self._open(flags)[0], flags.data, flags, flags.limit)
        counts = np.array([(characters(row), len(_longest_reference(row[-1]["row"]))) for row in rows])
        prompts, references = 1 + counts.T // _CHARACTERS_IN_A_TOKEN
        return ExampleSizes(prompts + references, prompts)

    def build(self, flags: DataFlags, vocabulary: Vocabulary, workspace: Workspace, destination: Path) -> None:
        self._require_few_rows(flags)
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
            digests = []
            longest = ""
            for row in rows:
                digests.append(json_sha256(row))
                longest = max(longest, _longest_reference(row), key=len)
            besides = json_sha256([digests, stored and self._identity()])
            return stored | {"besides_sha256": besides, "longest_reference": len(vocabulary.encode(longest))}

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
        rows = read_examples(self._with_rows(source, flags), name, flags, self._format, limit)
        yield from itertools.islice(rows, MOST_PROMPTS)
        if next(rows, None):
            raise _too_many(name)

    def _require_few_rows(self, flags: DataFlags) -> None:
        """Raises if local files have too many rows. Counting them first takes far less time than checking them."""
        source = self._open(flags, quiet=True)[0]
        if not isinstance(source, LocalFiles) or (flags.limit or math.inf) <= MOST_PROMPTS:
            return
        if sum(path.stat().st_size for path in source.files) > MOST_PROMPTS:
            with hushed():
                rows = self._with_rows(source, flags).rows(flags, self._format.columns(flags))
                if next(itertools.islice(rows, MOST_PROMPTS, None), None):
                    raise _too_many(flags.data)

    def _with_rows(self, source: RowSource, flags: DataFlags) -> RowSource:
        return source

    def _identity(self) -> list[object]:
        """Identifies the functions by name, file hashes and weight, so that moving their files changes nothing."""
        return [(name, file and PythonFile.find(file).hashes, weight) for name, file, weight in self.functions]

    def _store_functions(self, destination: Path) -> Json:
        """Copies the functions' files into the data, and runs them so a missing import shows before a GPU is rented."""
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


def _too_many(name: str) -> InputError:
    return InputError(f"{name} has over {MOST_PROMPTS:,} prompts, which is the most. Give a --limit.")


def _longest_reference(row: Json) -> str:
    reference = row["reference"] or ""
    return max(reference, key=len) if isinstance(reference, list) else reference


def stored_functions(corpus: Corpus) -> list[Function]:
    stored = corpus.meta["rewards"]
    return [Function(name, file and str(corpus.folder / file), weight) for name, file, weight in stored]


def require_loading(functions: Sequence[Function]) -> None:
    with closing(Grader(functions, MetricFlags().reward_timeout)) as grader:
        if files_of(functions):
            grader.start()


def _template(flags: DataFlags) -> str | None:
    return read_template(flags.chat_template) if flags.chat_template else None


class _Lines(LocalFiles):
    def rows(self, flags: DataFlags, columns: Columns) -> Iterator[Row]:
        return (Row(where, {"prompt": line}) for where, line in text_lines(self, flags) if line)


@dataclass(frozen=True)
class PlainPrompts(PromptCorpus):
    """Prompts that nothing marks, which may also be the lines of a text file."""

    @property
    def functions(self) -> list[Function]:
        return []

    def _with_rows(self, source: RowSource, flags: DataFlags) -> RowSource:
        return lines_as_rows(source, flags)


def lines_as_rows(source: RowSource, flags: DataFlags) -> RowSource:
    """Returns a source of plain text as one whose rows are its lines, and any other as it is."""
    if isinstance(source, LocalFiles) and is_plain_text(source) and not flags.text_field:
        return _Lines(source.root, source.files, bad_rows=source.bad_rows)
    return source
