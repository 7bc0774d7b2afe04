"""One attempt's limits on time and money, and whether a checkpoint fits between Modal's signal and its kill.

The cap holds because of one rule: *an attempt never lives past what the stored ledger has charged it.*
It reserves the next minutes, stores that, and only then moves its watchdog. Killed or hung, it is
already paid for. Nothing here reads a clock or a file by itself, so tests can simulate both.
"""

import math
import signal
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from staticfire.config.errors import RunError
from staticfire.costs.host import HOST_GIB_VARIABLE
from staticfire.costs.ledger import REHEARSAL_ENTRY_SECONDS, Attempt, Ledger, Outcome
from staticfire.engine.stopping import Stop

STARTUP_SECONDS = 60.0
"""Allowed for each rented container: booting and importing before our code runs, and shutting down."""
RESERVE_SECONDS = 600.0
CRASHES_WITHOUT_PROGRESS = 3
_SHORTEST_ATTEMPT_SECONDS = 6.0
_REFUSAL_SECONDS = 2.0  # for a container to find that the money is gone
_MEMORY_HINT = f" If a container was killed for its memory, set {HOST_GIB_VARIABLE} above what it had."


@dataclass(frozen=True)
class Limits:
    hours: float | None = None
    max_usd: float | None = None
    gpu: str | None = None
    usd_per_second: float = 0.0
    rented: bool = False
    save_seconds: float = 0.0
    """A generous guess at storing the last checkpoint, after one that is under way."""
    kept_usd: float = 0.0
    """The part of the cap that is kept for the containers that follow the last attempt."""

    @property
    def rehearsed(self) -> bool:
        return self.usd_per_second > 0 and not self.rented

    @property
    def startup_seconds(self) -> float:
        return STARTUP_SECONDS if self.rented else 0.0

    def seconds_affordable(self, ledger: Ledger) -> float:
        """Returns how many seconds a new attempt may live within the cap.

        Besides its own start-up it leaves the price of one more: if it dies, the platform starts
        another container unasked, which then finds that the money is gone.
        """
        if not (self.max_usd and self.usd_per_second):
            return math.inf
        left = self.max_usd - self.kept_usd - ledger.usd(rehearsed=self.rehearsed)
        refusal_seconds = _REFUSAL_SECONDS if self.rented else 0.0
        return left / self.usd_per_second - 2 * self.startup_seconds - refusal_seconds

    def smallest_useful_usd(self) -> float:
        return self.kept_usd + self.usd_per_second * (
            2 * self.startup_seconds + _REFUSAL_SECONDS + self.save_seconds + _SHORTEST_ATTEMPT_SECONDS
        )

    def refusal(self, ledger: Ledger) -> Stop | None:
        """Returns the Stop to raise if the time or money left is too little for a new attempt."""
        if self.hours and ledger.seconds() >= self.hours * 3600:
            return self.out_of_time()
        if self.seconds_affordable(ledger) < self.save_seconds + _SHORTEST_ATTEMPT_SECONDS:
            return self.out_of_money()
        return None

    def out_of_time(self) -> Stop:
        return Stop("paused", "hours", f"It has used its --hours {self.hours:g}. A higher limit continues it.")

    def out_of_money(self) -> Stop:
        return Stop("paused", "max_usd", f"It is close to --max-usd {self.max_usd:g}. A higher cap continues it.")


class Meter:
    """Charges one attempt to the ledger, and stops it at its limits.

    `store` makes the ledger durable, and `arm(seconds)` has this process killed that far from now.
    """

    def __init__(
        self,
        ledger: Ledger,
        limits: Limits,
        store: Callable[[], None],
        arm: Callable[[float], None],
        clock: Callable[[], float],
    ) -> None:
        self.ledger = ledger
        self.limits = limits
        self._store = store
        self._arm = arm
        self._clock = clock
        self._began = clock()
        self._last_check: float | None = None
        self._longest_gap = 0.0
        self.earlier_crashes = 0
        """The crashes of this launch since its last checkpoint."""

    def begin(self, launch: str, step: int, unix_time: float, call: str | None = None) -> None:
        """Adds the attempt to the ledger. Raises Stop or RunError if it should not go on; call `end` in any case."""
        self.ledger.settle_lost(unix_time, STARTUP_SECONDS)  # a run has one writer
        here = [a for a in self.ledger.attempts if a.launch == launch and a.from_step == step]
        self.earlier_crashes = sum(attempt.outcome in ("lost", "crashed") for attempt in here)
        refusal = self.limits.refusal(self.ledger)
        self._seconds_before = self.ledger.seconds()
        self._usd_before = self.ledger.usd(rehearsed=self.limits.rehearsed)
        self._lifetime = self.limits.seconds_affordable(self.ledger)
        self.attempt = Attempt(
            id=uuid.uuid4().hex[:12],
            launch=launch,
            started=unix_time,
            gpu=self.limits.gpu,
            usd_per_second=self.limits.usd_per_second,
            rehearsed=self.limits.rehearsed,
            from_step=step,
            to_step=step,
            call=call,
        )
        self.ledger.attempts.append(self.attempt)
        if refusal:
            raise refusal
        if self.earlier_crashes >= CRASHES_WITHOUT_PROGRESS:
            raise RunError(
                f"{self.earlier_crashes} attempts crashed or hung without getting past step {step}, so the run has "
                f"stopped. Their logs have the cause.{_MEMORY_HINT if self.limits.rented else ''} "
                "Launching it again tries "
                "afresh."
            )
        self.renew()

    @property
    def elapsed(self) -> float:
        return self._clock() - self._began

    @property
    def seconds(self) -> float:
        """Returns the seconds used by all attempts, as `usd` does for the money."""
        return self._seconds_before + self.elapsed

    @property
    def usd(self) -> float:
        return self._usd_before + (self.limits.startup_seconds + self.elapsed) * self.limits.usd_per_second

    @property
    def seconds_left(self) -> float:
        """Returns the seconds that the remaining money pays for."""
        return self._lifetime - self.elapsed

    @property
    def spare_seconds(self) -> float:
        """Returns the seconds until `check` raises, if no wait between two checks is longer than those so far."""
        by_hours = (self.limits.hours or math.inf) * 3600 - self.seconds
        return min(self.seconds_left - 2 * self._longest_gap - self.limits.save_seconds, by_hours)

    def check(self) -> None:
        """Raises Stop when a limit is near, while there is still time to save."""
        now = self.elapsed
        if self._last_check is not None:
            self._longest_gap = max(self._longest_gap, now - self._last_check)
        self._last_check = now
        if self.seconds_left < 2 * self._longest_gap + self.limits.save_seconds:
            raise self.limits.out_of_money()
        if self.limits.hours and self.seconds >= self.limits.hours * 3600:
            raise self.limits.out_of_time()

    def keep_alive(self) -> None:
        """Renews the reservation if that is due. It is due less often on a volume, where it takes a commit."""
        if self.elapsed - self.attempt.seconds >= (120 if self.limits.rented else REHEARSAL_ENTRY_SECONDS):
            self.renew()

    def renew(self) -> None:
        self.attempt.seconds = self.elapsed
        until = min(self.attempt.seconds + max(RESERVE_SECONDS, 4 * self.limits.save_seconds), self._lifetime)
        self.attempt.charged_seconds = self.limits.startup_seconds + until
        self._store()
        if self._lifetime < math.inf:
            self._arm(until - self.elapsed)

    def end(self, outcome: Outcome) -> None:
        """Records the outcome, and gives back the time that was reserved and not used."""
        self.attempt.outcome = outcome
        self.attempt.seconds = self.elapsed
        self.attempt.charged_seconds = self.limits.startup_seconds + self.attempt.seconds
        self._store()


GRACE_SECONDS = 30.0
"""What Modal allows a container after a preemption, a cancellation or the end of its app."""
_ENDING_SECONDS = 5.0  # for the ledger, the result and their commits
# A save copies the state to the host, then writes, hashes and commits it. Neither rate has been measured on Modal.
_ASSUMED_BYTES_PER_SECOND = 100e6
_SLOWEST_BYTES_PER_SECOND = 20e6


def saves_in_time(checkpoint_bytes: int) -> bool:
    """Returns whether a checkpoint of this size is expected to be safe before a preempted container is killed."""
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
        """Records when the first signal arrives, maybe long before the loop looks. Call it in `deferred_signals`."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._noting(signal.getsignal(number)))

    def writer_is_idle(self) -> None:
        """Records that no save is under way, so that the next one is timed from now."""
        self._idle_at = self.clock()

    def saved(self) -> None:
        # The time since the writer was last idle may include a slow step, which must not cost a small checkpoint.
        self.save_seconds = min(self.clock() - self._idle_at, self.checkpoint_bytes / _SLOWEST_BYTES_PER_SECOND)
        self.writer_is_idle()

    def allows_save(self, under_way: bool) -> bool:
        """Returns whether another save would end before the kill. A save that is `under_way` has to end first."""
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
