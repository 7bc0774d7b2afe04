"""This module asks Modal for its rates, and for what it has billed for each command. Both need a login."""

import datetime
import importlib.util
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from staticfire.config.console import warn
from staticfire.config.errors import StaticfireError, UnreachableError
from staticfire.costs.prices import LIVE_RATES

APP_TAGS = {"product": "staticfire"}
LAUNCH_TAG = "staticfire-launch"
_PATIENCE_SECONDS = 10
_LONGEST_REPORT = datetime.timedelta(days=31)
_RATE_KEYS = {"core": "cpu_hour_cost", "gib": "mem_gib_hour_cost"} | {
    gpu: f"gpu_hour_cost_{key}"
    for gpu, key in [
        *((gpu, gpu.lower()) for gpu in ("T4", "L4", "L40S", "H100", "H200", "B200")),
        *[("A10", "a10g"), ("A100", "a100_40gb"), ("A100-80GB", "a100_80gb")],
    ]
}
T = TypeVar("T")


def use_live_rates() -> None:
    """Makes this process price jobs at Modal's live rates. Without a login it does nothing."""
    if LIVE_RATES or not importlib.util.find_spec("modal"):
        return
    from staticfire.cloud.on_modal import is_logged_in

    if not is_logged_in():
        return
    try:
        hourly = _ask(lambda billing: billing.rates())
    except StaticfireError as error:
        warn(f"{error} The built-in prices are used, and not its live ones.")
        return
    rates = {name: float(hourly[key]) / 3600 for name, key in _RATE_KEYS.items() if key in hourly and hourly[key] > 0}
    if missing := [name for name in _RATE_KEYS if name not in rates]:
        warn(f"Modal's live rates have no price for {', '.join(missing)}. The built-in one is used.")
    if rates:
        LIVE_RATES.update(rates, date=f"{datetime.date.today()}, live from Modal")


def billed_by_launch(since: float) -> dict[str, float]:
    """Returns the USD billed for each launch, from the Unix time `since` up to the last whole hour."""
    now = datetime.datetime.now(datetime.UTC)
    start = datetime.datetime.fromtimestamp(since, datetime.UTC)
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    billed = defaultdict[str, float](float)
    days = [start.replace(hour=0, minute=0, second=0, microsecond=0)]
    while days[-1] < today:
        days.append(min(days[-1] + _LONGEST_REPORT, today))
    for first, end, resolution in [*((*span, "d") for span in itertools.pairwise(days)), (today, now, "h")]:
        span = {"start": first, "end": end, "resolution": resolution, "tag_names": [LAUNCH_TAG]}
        try:
            items = _ask(lambda billing: billing.report(**span)) if first < end else []  # noqa: B023
        except StaticfireError as error:
            warn(f"The billed amounts are unknown. {error}")
            return {}
        for item in (item for item in items if LAUNCH_TAG in item.tags):
            billed[item.tags[LAUNCH_TAG]] += float(item.cost)
    return dict(billed)


def _ask(question: Callable[[Any], T]) -> T:
    """Calls the billing API on a thread that can be abandoned, because offline the client retries for minutes."""
    from staticfire.cloud.on_modal import billing, modal_errors

    answer: Future[T] = Future()

    def ask() -> None:
        try:
            with modal_errors():
                answer.set_result(question(billing()))
        except Exception as error:  # noqa: BLE001 - raised again by `result`
            answer.set_exception(error)

    threading.Thread(target=ask, name="billing", daemon=True).start()
    try:
        return answer.result(_PATIENCE_SECONDS)
    except TimeoutError:
        raise UnreachableError(f"Modal did not answer within {_PATIENCE_SECONDS} seconds.") from None
