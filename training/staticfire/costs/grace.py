"""The time between Modal's signal and its kill, and whether a checkpoint can be saved in it."""

import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

GRACE_SECONDS = 30.0
"""What Modal allows a container after a preemption, a cancellation or the end of its app."""
_ENDING_SECONDS = 5.0  # for the ledger, the result and their commits
# A save copies the state to the host, then writes, hashes and commits it. Neither rate has been measured on Modal.
_ASSUMED_BYTES_PER_SECOND, _SLOWEST_BYTES_PER_SECOND = 100e6, 20e6


def saves_in_time(checkpoint_bytes: int) -> bool:
    """Whether a checkpoint of this size is expected to be safe before a preempted container is killed."""
    return Grace(checkpoint_bytes).allows_save(under_way=False)


@dataclass
class Grace:
    """Times an attempt's periodic saves, so that it knows at a signal whether another would fit."""

    checkpoint_bytes: int
    seconds: float = GRACE_SECONDS
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.save_seconds = self.checkpoint_bytes / _ASSUMED_BYTES_PER_SECOND
        self._idle_at = self.clock()
        self._signalled_at: float | None = None

    def watch_signals(self) -> None:
        """Note when the first one arrives, which may be long before the loop looks. Call it in `deferred_signals`."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._noting(signal.getsignal(number)))

    def writer_is_idle(self) -> None:
        """No save is under way now, so the next one is timed from here."""
        self._idle_at = self.clock()

    def saved(self) -> None:
        # The time since the writer was last idle may include a slow step, which must not cost a small checkpoint.
        self.save_seconds = min(self.clock() - self._idle_at, self.checkpoint_bytes / _SLOWEST_BYTES_PER_SECOND)
        self.writer_is_idle()

    def allows_save(self, under_way: bool) -> bool:
        """A save that is `under_way` has to end before another starts."""
        now = self.clock()
        used = 0.0 if self._signalled_at is None else now - self._signalled_at
        waiting = max(self._idle_at + self.save_seconds - now, 0) if under_way else 0.0
        return used + waiting + self.save_seconds + _ENDING_SECONDS <= self.seconds

    def _noting(self, handler: object) -> Callable[[int, object], None]:
        assert callable(handler)

        def note(number: int, frame: object) -> None:
            if self._signalled_at is None:
                self._signalled_at = self.clock()
            handler(number, frame)

        return note
