"""Runs an endpoint's container on Modal. It charges its time, idle or not, and stops its app at the spending cap.

As in training, it never lives past what the stored ledger has charged it: it reserves the next seconds, stores that,
and only then moves its watchdog. The ledger is read and written through the client's API, because a mounted volume
cannot be committed while a model has files open on it.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from staticfire.cloud.calls import Backend, Job
from staticfire.cloud.volume_workspace import SharedDict, leased
from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, RunError, StaticfireError
from staticfire.config.flags import build_config
from staticfire.costs.ledger import Charge, Ledger
from staticfire.costs.meter import CRASHES_WITHOUT_PROGRESS, STARTUP_SECONDS
from staticfire.costs.prices import LIVE_RATES, Prices
from staticfire.costs.watchdog import Watchdog
from staticfire.runs.files import Files
from staticfire.serving.endpoints import Endpoint
from staticfire.serving.engine import ApiError
from staticfire.serving.flags import KEY_VARIABLE, ServerFlags
from staticfire.serving.following import Served, promoted_models
from staticfire.train.rented_gpu import on_cuda

RENEWAL_SECONDS = 20.0
RESERVED_SECONDS = 90.0
ENDING_SECONDS = 15.0
"""A container that has no money left gets this long to record that, and to stop its app."""


def seconds_affordable(usd: float, usd_per_second: float) -> float:
    """Returns how long a container may live. It keeps back the cost of one more start, which any request may cause."""
    return usd / usd_per_second - 2 * STARTUP_SECONDS - ENDING_SECONDS


class EndpointMeter:
    def __init__(
        self,
        endpoint: Endpoint,
        usd_per_second: float,
        runs: Files,
        shared: SharedDict,
        arm: Callable[[float], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._endpoint = endpoint
        self._runs = runs
        self._shared = shared
        self._arm = arm
        self._clock = clock
        self._began = clock()
        self._lifetime = 0.0
        facts = {"id": uuid.uuid4().hex[:12], "launch": endpoint.launch, "purpose": endpoint.purpose("container")}
        self._charge = Charge(**facts, started=time.time(), seconds=0, usd_per_second=usd_per_second)

    @property
    def seconds_left(self) -> float:
        """Returns the seconds for which the container may still answer requests."""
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
        """Refunds the time that was reserved and not used."""
        with self._ledger():
            self._charge.seconds = STARTUP_SECONDS + self._elapsed

    @property
    def _elapsed(self) -> float:
        return self._clock() - self._began

    @contextmanager
    def _ledger(self) -> Iterator[Ledger]:
        """Yields the ledger under the lease that all its writers take, and then stores the container's charge."""
        with leased(self._shared, f"runs/{self._endpoint.ledger}/uses", self._charge.id):
            yield (ledger := self._endpoint.read_ledger(self._runs))
            ledger.merge(Ledger(charges=[self._charge]))
            self._endpoint.write_ledger(ledger, self._runs)


JOB_VARIABLE = "STATICFIRE_ENDPOINT"
_PROMOTION_POLL_SECONDS = 5
_CLOSING_SECONDS = 5  # for the forward pass that is under way


def endpoint_app(backend: Backend) -> Any:
    """Returns the ASGI app of the deployment that the environment describes."""
    return Container(Job.model_validate_json(os.environ[JOB_VARIABLE]), backend, Watchdog()).app()


class Container:
    def __init__(self, job: Job, backend: Backend, watchdog: Watchdog) -> None:
        LIVE_RATES.update(job.rates)
        self._job = job
        self._backend = backend
        self._watchdog = watchdog
        self._endpoint = Endpoint.model_validate(job.state)
        rate = Prices.load().usd_per_second(self._endpoint.gpu, host=job.host)
        self._meter = EndpointMeter(self._endpoint, rate, backend.runs, backend.shared, watchdog.arm)
        self._served: Served | None = None
        self._refusal: ApiError | None = None
        self._closing = threading.Event()
        self._paying = threading.Thread(target=self._pay, name="meter", daemon=True)

    def app(self) -> Any:
        """Loads the model, and returns the ASGI app.

        Modal restarts a container that raises, without end. So this raises only errors that a restart may cure.
        """
        self._meter.renew()
        if self._meter.seconds_left <= 0:
            self._out_of_money()
        self._paying.start()
        try:
            key = self._key()
            if not self._refusal:
                self._load()
        except (InputError, RunError) as error:
            self._end_the_endpoint(ApiError(503, str(error)))
            key = os.environ.get(KEY_VARIABLE) or (None if self._endpoint.proxy_auth else os.urandom(16).hex())
        except BaseException:
            self.close()
            raise

        from staticfire.serving.app import make_app, refusing_app

        if self._refusal:
            return refusing_app(self._refusal, key, self.close)
        assert self._served
        return make_app(self._served, key, self.close, behind_proxy=self._endpoint.proxy_auth)

    def close(self) -> None:
        self._closing.set()
        if self._served:
            self._served.engine.close(wait_seconds=_CLOSING_SECONDS)
        self._paying.join()
        self._meter.end()
        self._watchdog.close()

    def _key(self) -> str | None:
        key = build_config(ServerFlags, self._job.flags).key_of_endpoint()
        if not (key or self._endpoint.proxy_auth):
            raise InputError(f"The secret has no {KEY_VARIABLE}.")
        return key

    def _load(self) -> None:
        shared = self._backend.shared
        counter = f"failed-starts/{self._job.launch}"
        if (failures := shared.get(counter) or 0) >= CRASHES_WITHOUT_PROGRESS:
            raise RunError(f"{failures} containers in a row did not get as far as loading the model. See their logs.")
        shared.put(counter, failures + 1)
        config = on_cuda(build_config(ServerFlags, self._job.flags))
        workspace = self._backend.workspace(self._job.launch)
        served = Served(config, workspace)
        shared.put(counter, 0)
        served.engine.start()
        self._served = served
        if served.models:
            threading.Thread(target=self._retire_on_promotion, args=[served], name="follower", daemon=True).start()
        say(f"Serving {config.served_name}, with money for {self._meter.seconds_left:,.0f} seconds.")

    def _retire_on_promotion(self, served: Served) -> None:
        """Leaves a newly promoted model to the next container: this one has files open, so it cannot see new runs."""
        while not self._closing.wait(_PROMOTION_POLL_SECONDS):
            try:
                models = promoted_models(served.engine.config, self._backend.runs)
                if models.keys() == served.models.keys() and models != served.models:
                    say("Another model is promoted. This container finishes its answers, and the next one loads it.")
                    self._backend.retire_container()
                    return
            except StaticfireError as error:  # the next try may pass
                warn(f"Could not look for a newly promoted model: {error}")

    def _pay(self) -> None:
        while not self._closing.wait(min(RENEWAL_SECONDS, max(self._meter.seconds_left, 0))) and not self._refusal:
            try:
                if self._meter.seconds_left > 0:
                    self._meter.renew()
                else:
                    self._out_of_money()
            except StaticfireError as error:  # the next try may pass, or else the watchdog ends the container
                warn(f"Could not keep the endpoint's accounts: {error}")

    def _out_of_money(self) -> None:
        message = (
            f"It has reached --max-usd {self._endpoint.max_usd:g}. The same command with a higher cap continues it."
        )
        self._end_the_endpoint(
            ApiError(402, f"The endpoint has stopped. {message}", code="insufficient_quota"), message
        )

    def _end_the_endpoint(self, refusal: ApiError, why: str | None = None) -> None:
        """Refuses requests and stops the app. Otherwise each request would start another billed container."""
        self._refusal = refusal
        say(f"error: {refusal}")
        if self._served:
            self._served.engine.close(refusal, wait_seconds=0)
        stored = self._endpoint.stored(self._backend.runs)
        if not stored or stored.launch == self._job.launch:  # a newer deployment has its own cap
            try:
                (stored or self._endpoint).but(ended=why or str(refusal)).write(self._backend.runs)
            finally:
                self._backend.stop_app(self._endpoint.app)
