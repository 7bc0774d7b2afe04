"""What follows a source's head, tokenised as far as it is wanted, on all cores of this machine.

Each time that more is wanted, the new pieces go into a new folder, which is sealed and never changes again.
"""

import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from staticfire.config.children import end_with_parent, import_environment
from staticfire.config.console import duration, progress, say, warn
from staticfire.config.errors import InputError, RunError
from staticfire.config.storage import DamagedError, Json, json_sha256, read_json, seal, verify, write_json
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Conversations
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.pieces.head import Cursor, parts_of
from staticfire.data.pieces.worker import Note, PieceJob, finished_pieces, piece_chars, write_pieces
from staticfire.data.readers.files import File
from staticfire.data.readers.sources import RowSource


def on_this_machine(jobs: Sequence[Json], workers: int | None) -> Iterator[None]:
    """Runs tokenising jobs on this machine, and yields about every second.

    The tokenizer has threads for all cores, so the extra processes are for reading.
    """
    if len(jobs) == 1 and not workers:
        yield from (None for _ in write_pieces(PieceJob.model_validate(jobs[0])))
        return
    import loky

    processes = min(workers or loky.cpu_count(), len(jobs))
    threads = math.ceil(workers / processes) if workers else loky.cpu_count()
    environment = {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": str(threads > 1).lower()}
    environment |= import_environment()
    pool = loky.ProcessPoolExecutor(processes, initializer=end_with_parent, initargs=(os.getpid(),), env=environment)
    try:
        running = {pool.submit(do_job, job) for job in jobs}
        while running:
            done, running = wait(running, 1, FIRST_EXCEPTION)
            for future in done:
                future.result()
            yield
    except BrokenExecutor as error:
        raise RunError(
            "A process that was tokenising was killed, perhaps for want of memory. Repeat the command, which keeps "
            "the finished pieces, with fewer --workers."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def do_job(job: Json) -> None:
    for _ in write_pieces(PieceJob.model_validate(job)):
        pass


PIECES_FILE = "pieces.json"
PIECES_VERSION = 1
_WORTH_SPREADING_TOKENS = 5_000_000
_TO_SPARE = 1.02


@dataclass(frozen=True)
class Pieces:
    folder: Path
    notes: list[Note]
    ends_source: bool

    @classmethod
    def open(cls, folder: Path) -> "Pieces":
        stored = read_json(folder / PIECES_FILE, PIECES_VERSION)
        return cls(folder, list(map(Note.model_validate, stored["pieces"])), stored["ends_source"])

    @property
    def tokens(self) -> int:
        return sum(note.tokens for note in self.notes)


def read_rest(
    head: Corpus, tokens: float, reopen: Callable[[], tuple[RowSource, DataFlags]], workspace: Workspace
) -> list[Pieces]:
    """Returns the pieces that bring the head to more than `tokens`, or to the end of the source.

    The source is reopened only if some pieces must be made.
    """
    found: list[Pieces] = []
    start = Cursor(*head.meta["rest"]["start"])
    have = head.train_tokens
    while have <= tokens and not (found and found[-1].ends_source):
        key = json_sha256([head.name[-12:], start])[:8]
        with workspace.claim(f"data/{key}", wait=True):
            if not (pieces := _sealed(workspace, key)):
                pieces = _Reading(head, start, *reopen(), workspace, key).until(tokens - have)
        found.append(pieces)
        start = pieces.notes[-1].end
        have += pieces.tokens
    return found


def _sealed(workspace: Workspace, key: str) -> Pieces | None:
    for folder in sorted(workspace.data.glob(f"*-{key}????")):
        try:
            verify(folder)
            return Pieces.open(folder)
        except DamagedError as error:
            warn(f"{error}. Preparing it again.")
            shutil.rmtree(folder)
    return None


class _Reading:
    def __init__(
        self, head: Corpus, start: Cursor, source: RowSource, flags: DataFlags, workspace: Workspace, key: str
    ) -> None:
        rest = head.meta["rest"]
        if source.fingerprint() != rest["source_sha256"]:
            raise InputError(f"{flags.data} has changed since its beginning was prepared. Restore it, or use --fresh.")
        self._head = head
        self._start = start
        self._flags = flags
        self._workspace = workspace
        self._parts = parts_of(source, flags, Conversations() if head.examples else None, rest["shuffled"], workspace)
        self._name = f"{head.name[:-13]}-{key}"
        self._folder = workspace.data / f"{self._name}.unfinished"
        self._tokens_per_byte = rest["tokens"] / max(sum(file.size for files in self._parts for file in files), 1)
        self._size = rest["tokens"]

    def until(self, tokens: float) -> Pieces:
        """Tokenises and seals the fewest pieces that hold more than `tokens`."""
        self._folder.mkdir(exist_ok=True)
        for partial in self._folder.glob(".*.partial"):
            partial.unlink()
        notes = self._enough(tokens)
        expected = min(tokens, max(self._size - self._start.position * self._tokens_per_char, 1))
        with progress("Tokenising", expected) as show:
            tally = _Tally(self._folder, expected, show)
            while (have := sum(note.tokens for note in notes)) <= tokens and not self._ends_source(notes):
                self._run(
                    list(self._jobs(notes[-1].end if notes else self._start, tokens - have)), tokens - have, tally
                )
                notes = self._enough(tokens)
            show(expected, f"100%, {have:,} tokens")
        return self._seal(notes)

    @property
    def _tokens_per_char(self) -> float:
        return self._head.train_tokens / self._head.meta["rest"]["start"][2]

    def _ends_source(self, notes: list[Note]) -> bool:
        return bool(notes) and notes[-1].end.part == len(self._parts)

    def _enough(self, tokens: float) -> list[Note]:
        notes: list[Note] = []
        for note in finished_pieces(self._folder, self._start, len(self._parts)):
            notes.append(note)
            if (tokens := tokens - note.tokens) < 0:
                break
        return notes

    def _jobs(self, start: Cursor, tokens: float) -> Iterator[PieceJob]:
        """Yields the jobs that should produce `tokens`, to judge by the head."""
        flags = self._flags.given(DataFlags)
        for first, end, size in _spans(self._parts):
            if end.part > start.part and tokens >= 0:
                begin = max(start, first)
                yield PieceJob(
                    head=str(self._head.folder),
                    folder=str(self._folder),
                    flags=flags,
                    rules=self._flags.rules.number,
                    parts=self._parts[begin.part : end.part],
                    start=begin,
                    end=end,
                    most_tokens=None if math.isinf(tokens) else tokens,
                )
                taken = max(begin.position - first.position, 0) * self._tokens_per_char
                tokens -= max(size * self._tokens_per_byte - taken, 0) / _TO_SPARE

    def _run(self, jobs: list[PieceJob], tokens: float, tally: "_Tally") -> None:
        plain = [job.model_dump(mode="json") for job in jobs]
        workers = self._flags.workers
        if min(tokens, self._size) < _WORTH_SPREADING_TOKENS and not workers:
            for job in plain:
                do_job(job)
            return
        spread = self._workspace.spread if self._workspace.spread and len(jobs) > 1 else on_this_machine
        for _ in spread(plain, workers):
            tally.show()

    def _seal(self, notes: list[Note]) -> Pieces:
        shards = {file["name"]: file["sha256"] for note in notes for file in note.files.values()}
        stored = {"ends_source": self._ends_source(notes), "pieces": [note.model_dump(mode="json") for note in notes]}
        write_json(self._folder / PIECES_FILE, {"format_version": PIECES_VERSION} | stored)
        for path in self._folder.iterdir():
            if path.name not in shards and path.name != PIECES_FILE:
                path.unlink()
        seal(self._folder, shards)
        folder = self._folder.rename(self._folder.with_name(self._name + json_sha256(notes[-1].end)[:4]))
        self._workspace.commit()
        pieces = Pieces.open(folder)
        say(f"Prepared {pieces.tokens:,} more tokens of {self._flags.data}, in {len(notes):,} piece(s).")
        for remark, count in sum((Counter(note.remarks) for note in notes), Counter[str]()).items():
            warn(f"Of those, {count:,} row(s) {remark}.")
        return pieces


def _spans(parts: list[list[File]]) -> Iterator[tuple[Cursor, Cursor, int]]:
    """Yields where each job begins and ends, and its stored size. Small files share a job."""
    start = Cursor(0, 0, 0)
    position = 0
    for count, files in enumerate(parts, 1):
        position += sum(file.size for file in files)
        if position - start.position >= piece_chars(start.position) or count == len(parts):
            yield start, (end := Cursor(count, 0, position)), position - start.position
            start = end


class _Tally:
    """Shows how far the workers have come, by the shards that they have written."""

    def __init__(self, folder: Path, expected: float, show: Callable[[float, str], None]) -> None:
        self._folder = folder
        self._expected = expected
        self._show = show
        self._tokens = dict[str, int]()
        self._started = time.monotonic()
        self._shown = 0.0
        if before := self._count():
            say(f"Going on after the {before:,} tokens that are prepared already.")
        self._before = before

    def show(self) -> None:
        if time.monotonic() - self._shown < 1:
            return
        done = self._count()
        self._shown = time.monotonic()
        text = f"{min(done / self._expected, 0.99):.0%}, {done:,} tokens"
        if done > self._before:
            pace = (self._shown - self._started) / (done - self._before)
            text += f", {duration(max(self._expected - done, 0) * pace)} left"
        self._show(done, text)

    def _count(self) -> int:
        for path in self._folder.glob("piece_*.json"):
            if path.name not in self._tokens:
                self._tokens[path.name] = Note.model_validate_json(path.read_bytes()).tokens
        return sum(self._tokens.values())
