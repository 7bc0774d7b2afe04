"""The money of an endpoint's container, idle or not.

As in training, it never lives past what the stored ledger has charged it: it reserves the next seconds, stores that,
and only then moves its watchdog. The ledger is read and written through the client's API, because a mounted volume
cannot be committed while a model has files open on it.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from staticfire.cloud.remote import RemoteVolume
from staticfire.cloud.volume_workspace import Lease, SharedDict
from staticfire.costs.ledger import Charge, Ledger
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.serving.endpoints import Endpoint

RENEWAL_SECONDS, RESERVED_SECONDS = 20.0, 90.0
ENDING_SECONDS = 15.0
"""For a container that has no money left to store that, and to stop its app."""


def seconds_affordable(usd: float, usd_per_second: float) -> float:
    """How long a container may live. That leaves the price of one more, which a request may start at any time."""
    return usd / usd_per_second - 2 * STARTUP_SECONDS - ENDING_SECONDS


class EndpointMeter:
    def __init__(
        self,
        endpoint: Endpoint,
        usd_per_second: float,
        runs: RemoteVolume,
        shared: SharedDict,
        arm: Callable[[float], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._endpoint, self._runs, self._shared, self._arm, self._clock = endpoint, runs, shared, arm, clock
        self._began, self._lifetime = clock(), 0.0
        facts = {"id": uuid.uuid4().hex[:12], "launch": endpoint.launch, "purpose": endpoint.purpose("container")}
        self._charge = Charge(**facts, started=time.time(), seconds=0, usd_per_second=usd_per_second)

    @property
    def seconds_left(self) -> float:
        """In which it may answer."""
        return self._lifetime - ENDING_SECONDS - self._elapsed

    def renew(self) -> None:
        with self._ledger() as ledger:
            others = sum(charge.usd for charge in self._endpoint.charges(ledger) if charge.id != self._charge.id)
            self._lifetime = seconds_affordable(self._endpoint.max_usd - others, self._charge.usd_per_second)
            until = min(self._elapsed + RESERVED_SECONDS, self._lifetime)
            if self.seconds_left <= 0:
                until = self._elapsed + ENDING_SECONDS
            self._charge.seconds = STARTUP_SECONDS + until
        self._arm(until - self._elapsed)

    def end(self) -> None:
        """Gives back what was reserved and not used."""
        with self._ledger():
            self._charge.seconds = STARTUP_SECONDS + self._elapsed

    @property
    def _elapsed(self) -> float:
        return self._clock() - self._began

    @contextmanager
    def _ledger(self) -> Iterator[Ledger]:
        """Under the lease that every writer of that file takes. The container's charge is stored at its end."""
        lease = Lease(self._shared, f"runs/{self._endpoint.ledger}/uses", self._charge.id)
        while not lease.acquire():
            time.sleep(0.5)
        try:
            yield (ledger := self._endpoint.read_ledger(self._runs))
            ledger.merge(Ledger(charges=[self._charge]))
            self._endpoint.write_ledger(ledger, self._runs)
        finally:
            lease.release()
