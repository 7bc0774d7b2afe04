"""Stopping between two pieces of work, where the state is whole."""

import atexit
import functools
import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, Protocol

from staticfire.config.storage import Json


class Stop(Exception):
    """Raised by a check to have the loop save and end. Without `save`, there is no time left for a checkpoint."""

    def __init__(self, status: Literal["paused", "interrupted"], reason: str, message: str, save: bool = True) -> None:
        super().__init__(status, reason, message, save)
        self.status = status
        self.reason = reason
        self.message = message
        self.save = save


class Supervisor(Protocol):
    """What stands outside the loop: signals, limits and stores. Only the last four methods may write."""

    def check(self, step: int) -> None:
        """Raises Stop to have the loop save and end. The loop calls it often."""

    def seconds_used(self) -> float:
        """Returns the seconds used by all attempts."""

    def spare_seconds(self) -> float:
        """Returns the seconds until `check` would raise for want of money or time."""

    def keep_alive(self) -> None:
        """Reports that the loop is making progress. The loop calls it every second or so."""

    def logged(self, row: Json) -> Json:
        """Sees each row of metrics, and returns it with the time and money used so far."""

    def saved(self, checkpoint: Path) -> None:
        """Makes a new checkpoint outlive this machine."""

    def commit(self) -> None:
        """Makes everything else that has been written outlive this machine."""


_DEFERRED: ContextVar[list[signal.Signals]] = ContextVar("deferred")


@contextmanager
def signals_delivered_afterwards() -> Iterator[None]:
    """Once the work inside has saved and returned, hands the first signal that it deferred to the caller's handler."""
    token = _DEFERRED.set(deferred := list[signal.Signals]())
    try:
        yield
    finally:
        _DEFERRED.reset(token)
    if deferred:
        signal.raise_signal(deferred[0])


@contextmanager
def deferred_signals() -> Iterator[list[signal.Signals]]:
    """Collects the signals that would end the process, for the caller to act on at a safe point."""
    received: list[signal.Signals] = []
    wanted = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP"):
        wanted.append(signal.SIGUSR1)  # Modal's cancellation, and Slurm's warning
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            wanted.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # only that one receives signals
        wanted = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(signal.Signals(number))) for number in wanted
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)  # None was not set from Python
        _DEFERRED.get([]).extend(received)


@functools.cache
def exit_quickly() -> None:
    """Makes full garbage collections rare, with only one at exit. With torch loaded, they take paid seconds."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # whoever needs a model's memory back collects by itself
    atexit.register(gc.freeze)
    atexit.register(gc.collect)  # the last to be registered runs first
