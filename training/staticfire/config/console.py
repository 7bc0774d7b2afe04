"""Text for the person watching. Messages go to standard error, and users' text is never markup."""

import errno
import json
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from staticfire.config.secrets import masked

_HUSHED = ContextVar("hushed", default=False)
_WARNINGS_HUSHED = ContextVar("warnings_hushed", default=False)
_EMITTING: ContextVar[tuple[bool, TextIO] | None] = ContextVar("emitting", default=None)
_SAID: deque[str] = deque(maxlen=10_000)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, so that data cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def hushed(*, warnings: bool = False) -> Iterator[None]:
    """Silences progress messages, as in a rehearsal. Pass `warnings` only where they will be given again."""
    token = _HUSHED.set(True)
    other = _WARNINGS_HUSHED.set(warnings or _WARNINGS_HUSHED.get())
    try:
        yield
    finally:
        _HUSHED.reset(token)
        _WARNINGS_HUSHED.reset(other)


def say(message: str) -> None:
    if not _HUSHED.get():
        _SAID.append(line := printable(masked(message)))
        write_line(line, sys.stderr)


def warn(message: str) -> None:
    if not _WARNINGS_HUSHED.get():
        _SAID.append(line := printable(masked(f"warning: {message}")))
        write_line(line, sys.stderr)


def take_transcript() -> list[str]:
    """Returns the messages since the last call, for a run's log."""
    return [_SAID.popleft() for _ in range(len(_SAID))]


def write_line(text: str, stream: TextIO, end: str = "\n") -> None:
    """Prints a line, and ignores a closed pipe or terminal so that it cannot end a run. The log has the rest."""
    try:
        print(text, end=end, file=stream, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def emitting(as_json: bool, stream: TextIO) -> Iterator[None]:
    """Sets the stream that `emit` writes to, and whether it writes JSON."""
    token = _EMITTING.set((as_json, stream))
    try:
        yield
    finally:
        _EMITTING.reset(token)


def emit(record: dict[str, Any], text: str) -> None:
    """Prints one answer of a stage that goes on running: a line of JSON under --json, and otherwise the text."""
    as_json, stream = _EMITTING.get() or (False, sys.stdout)
    write_line(json.dumps(record) if as_json else printable(text), stream)


@contextmanager
def live_text() -> Iterator[Callable[[str], None] | None]:
    """Yields `show(text)`, which redraws the text in place and erases it at the end, or None without a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    console = Console(stderr=True)
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:

        def show(text: str) -> None:
            lines = Text(printable(text)).wrap(console, console.width)
            live.update(Text("\n").join(lines[-max(console.height - 1, 1) :]), refresh=True)

        yield show


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


@contextmanager
def progress(title: str, total: float | None, line_seconds: float = 5) -> Iterator[Callable[[float, str], None]]:
    """Yields `show(done, text)`: a bar on a terminal, else a plain line at most every `line_seconds`."""
    if sys.stderr.isatty() and not _HUSHED.get():
        columns = (
            TextColumn(title, markup=False),
            BarColumn(None),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, expand=True) as bar:
            task = bar.add_task("", total=total)

            def redraw(done: float, text: str) -> None:
                _SAID.append(f"{title} {text}")
                bar.update(task, completed=done, description=text)

            yield redraw
        return

    last_line = time.monotonic()

    def show(done: float, text: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= line_seconds:
            last_line = time.monotonic()
            say(f"{title} {text}")

    yield show


Table = tuple[list[str], list[list[str]]]
"""A header and rows."""


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]


def counted(number: float, noun: str) -> str:
    """Writes "1 step", "2,000 steps" or "0.25 passes"."""
    figure = f"{number:,.0f}" if number >= 100 else f"{number:.3g}" if number >= 0.001 or not number else "under 0.001"
    return f"{figure} {noun}{'' if figure == '1' else 'es' if noun.endswith('s') else 's'}"
