"""Answers a file part by part. Each finished part is stored, so a job that is killed loses one part at most.

Every part starts on an empty batch. So a resumed job forms the very batches of an unbroken one, and gets the same
answers even in 16 bits, where a row's rounding depends on its neighbours.
"""

import contextlib
import gc
import hashlib
import itertools
import json
import math
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from staticfire.config.console import counted, duration, progress, say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import (
    DamagedError,
    Json,
    copy_folder,
    file_sha256,
    is_sealed,
    read_json,
    seal,
    write_atomically,
    write_json,
)
from staticfire.config.workspace import Workspace
from staticfire.data.readers.columns import GENERATED, exact_json, fold, listed
from staticfire.features.answering.questions import Question
from staticfire.models.decoding.flags import DEFAULT_NEW_TOKENS, DecodingFlags

if TYPE_CHECKING:
    from staticfire.models.language_model import Generation, LanguageModel, Request

NO_PROMPT = "no_prompt"
"""The finish_reason of a row whose prompt is empty."""
_VERSION = 1
_BATCHES_IN_A_PART = 8
_PART = re.compile(r"(\d{12})-(\d{12})-([0-9a-f]{16})\.jsonl")
_ADDED = (*GENERATED, "tool_calls", "logprobs")
_KEPT_AS = "original_"


def request_for(model: "LanguageModel", question: Question, flags: DecodingFlags, number: int) -> "Request":
    prompt = question.prompt if question.prompt and flags.chat is not False else question.text
    try:
        return model.request(prompt, flags, number)
    except InputError as error:
        raise InputError(f"{question.where}: {error}" if question.where else str(error)) from None


def survey(model: "LanguageModel", questions: Iterable[Question], flags: DecodingFlags) -> Json:
    """Checks every row before any is answered, says which columns are used, and returns the counts."""
    model.require_served(flags)
    counts = Counter(rows=0, prompts=0, prompt_tokens=0, most_new_tokens=0)
    used = dict[str, None]()
    renamed = set[str]()
    for question in questions:
        counts["rows"] += 1
        renamed.update(question.cells.keys() - _own_cells(question).keys())
        if question.prompt is not None:
            request = request_for(model, question, flags, 0)
            counts.update(prompts=1, prompt_tokens=len(request.context))
            counts["most_new_tokens"] += request.flags.max_new_tokens or DEFAULT_NEW_TOKENS
            used |= dict.fromkeys(question.used)
    if used:
        say(f"Read {counted(counts['rows'], 'row')}. The prompts are in {listed(used)}.")
    if empty := counts["rows"] - counts["prompts"]:
        warn(f"{counted(empty, 'row')} with no prompt will get no completion, and the finish_reason {NO_PROMPT}.")
    for name in sorted(renamed):
        say(f"The column {name!r} is written as {_KEPT_AS + name!r}, because the answers take its name.")
    return dict(counts)


def _own_cells(question: Question) -> Json:
    cells = {}
    for name, value in question.cells.items():
        while fold(name) in _ADDED or name in cells:
            name = _KEPT_AS + name
        cells[name] = None if isinstance(value, float) and math.isnan(value) else value  # pandas' empty cell
    return cells


def _line(question: Question, answer: "Generation | None") -> str:
    added: Json = {"completion": None, "finish_reason": NO_PROMPT}
    if answer:
        added = {"completion": answer.completion, "finish_reason": answer.finish_reason}
        added |= {"tool_calls": answer.tool_calls} if answer.tool_calls else {}
        added |= {} if answer.logprobs is None else {"logprobs": answer.logprobs}
    return exact_json(_own_cells(question) | added, only_ascii=False) + "\n"


class OutOfTime(Exception):
    """The money for this command has run out."""


@dataclass(frozen=True)
class Parts:
    """The stored parts of one job. A part's name has its rows and its hash, because a volume may keep half a file.

    They grow in the cache, because the model and the prompts keep files open in the workspace's other folders.
    """

    key: str
    workspace: Workspace

    @classmethod
    @contextlib.contextmanager
    def claimed(cls, key: str, workspace: Workspace) -> Iterator["Parts"]:
        with workspace.claim(f"cache/generations-{key}"):
            yield cls(key, workspace)

    @property
    def folder(self) -> Path:
        return self._retired if is_sealed(self._retired) else self.workspace.cache / "generations" / self.key

    @property
    def _retired(self) -> Path:
        return self.workspace.data / f"generations-{self.key}"

    def retire(self) -> None:
        """Moves the parts of a finished job to the data, where `clean` finds them."""
        if (folder := self.folder) != self._retired:
            copy_folder(folder, self._retired)
            seal(self._retired)
            shutil.rmtree(folder)
        gc.collect()  # a model that is still alive keeps its files open, and a volume could not commit
        self.workspace.commit()

    def counts(self, count: Callable[[], Json]) -> Json:
        """Returns the job's `survey`, which is made once, so that no GPU waits for it."""
        path = self.folder / "survey.json"
        with contextlib.suppress(FileNotFoundError, DamagedError):
            return read_json(path, _VERSION)
        counts = {"format_version": _VERSION} | count()
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(path, counts)
        self.workspace.commit("cache")
        return counts

    def rows_done(self) -> int:
        """Returns how many rows the sound parts hold from the first on, and removes any other part."""
        done = 0
        for path in sorted(self.folder.glob("*.jsonl")):
            match = _PART.fullmatch(path.name)
            if match and int(match[1]) == done and file_sha256(path).startswith(match[3]):
                done = int(match[2])
            else:
                warn(f"{path} is damaged, or follows a part that is. Answering its rows again.")
                path.unlink()
        return done

    def lines(self) -> Iterator[str]:
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open(encoding="utf-8", newline="\n") as file:
                yield from file

    def finish_reasons(self) -> Counter[str]:
        return Counter(json.loads(line)["finish_reason"] for line in self.lines())

    def add(self, start: int, lines: Sequence[str]) -> None:
        content = "".join(lines).encode(errors="backslashreplace")
        name = f"{start:012}-{start + len(lines):012}-{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
        write_atomically(self.folder / name, content)
        self.workspace.commit("cache")


@dataclass
class Answering:
    """Answers the rows from `done` on, and counts what this command has written."""

    parts: Parts
    rows: int
    done: int
    deadline: float | None
    new_tokens: int = 0
    seconds: float = 0.0

    def run(
        self, model: "LanguageModel", questions: Iterator[Question], flags: DecodingFlags, batch: int | None, slots: int
    ) -> None:
        """Raises OutOfTime at the deadline."""
        first = self.done
        started = time.monotonic()
        numbered = itertools.islice(enumerate(questions), first, None)
        with progress("Answering", self.rows) as show:

            def after_pass(finished: int) -> None:
                if self.deadline and time.time() > self.deadline:
                    raise OutOfTime
                done = self.done + finished
                left = (time.monotonic() - started) / (done - first) * (self.rows - done) if done > first else None
                show(done, f"{done:,} of {self.rows:,} rows" + ("" if left is None else f", {duration(left)} left"))

            while part := list(itertools.islice(numbered, _BATCHES_IN_A_PART * slots)):
                requests = {at: request_for(model, each, flags, at) for at, each in part if each.prompt is not None}
                answers = model.generate_each(list(requests.values()), batch=batch, on_progress=after_pass)
                by_row = dict(zip(requests, answers, strict=True))
                self.parts.add(self.done, [_line(question, by_row.get(at)) for at, question in part])
                self.done += len(part)
                self.new_tokens += sum(each.new_tokens for each in answers)
                self.seconds = time.monotonic() - started
