"""Talking to the Hugging Face Hub: names, retries and plain errors.

The client finds its token itself, in HF_TOKEN or the login. No code of ours stores or prints it.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from staticfire.config.console import duration, say
from staticfire.config.errors import InputError, StaticfireError, UnreachableError

REPO_ID = r"\w[\w.-]*/\w[\w.-]*"
LONGEST_WAIT_SECONDS = 300
"""The Hub counts requests in windows of this length. A call that is asked to wait for longer fails instead."""
TIMEOUT_SECONDS = 60
FREE_ACCOUNT_BYTES = 100e9
"""The private storage of a free account, over all of its repos."""

_TRIES = 6
_FIRST_RETRY_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 3600
_MAY_WAIT = ContextVar("may_wait_for_the_hub", default=True)
_STORAGE_FULL = re.compile(r"storage (limit|quota|space)", re.IGNORECASE)

T = TypeVar("T")


class StorageFullError(InputError):
    """The account that owns a repo has used up its storage."""


class RateLimitedError(UnreachableError):
    """The Hub has asked for a pause. Whoever tries again should first wait for `seconds`, an hour at most."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = min(seconds, _LONGEST_PAUSE_SECONDS)


@dataclass
class _OutageError(Exception):
    cause: str
    asked: float
    """The seconds that the Hub has asked us to wait."""


def parse_reference(value: str) -> tuple[str, str | None]:
    """Splits hf:OWNER/NAME[@REV] into the repo and the revision."""
    match = re.fullmatch(rf"hf:({REPO_ID})(?:@(\S+))?", value, re.ASCII)
    if not match:
        raise InputError(f"{value!r} is not a Hub name. Write hf:OWNER/NAME or hf:OWNER/NAME@REVISION.")
    return match[1], match[2]


def hub_environment() -> dict[str, str]:
    """Returns the environment variables that another machine needs to reach the Hub as this one does."""
    from huggingface_hub import get_token

    values = {name: os.environ.get(name) for name in ("HF_ENDPOINT", "HF_HUB_DISABLE_XET")}
    return {name: value for name, value in (values | {"HF_TOKEN": get_token()}).items() if value}


def hub_call(purpose: str, call: Callable[[], T]) -> T:
    """Runs `call`, and retries it after rate limits and outages. `purpose` completes the message "Could not ..."."""
    import tenacity
    from huggingface_hub.errors import HFValidationError

    def attempt() -> T:
        _bound_the_clients_waits()
        try:
            return call()
        except StaticfireError:  # from a call within this one, which has had its own tries
            raise
        except HFValidationError as error:
            raise InputError(f"Could not {purpose}: {error}") from error
        except Exception as error:
            raise _OutageError(*diagnose(purpose, error)) from error

    def wait(state: Any) -> float:
        return max(state.outcome.exception().asked, _FIRST_RETRY_SECONDS * 2 ** (state.attempt_number - 1))

    def announce(state: Any) -> None:
        say(f"Could not {purpose}: {state.outcome.exception().cause}. Trying again in {state.upcoming_sleep:g} s.")

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda e: isinstance(e, _OutageError) and e.asked <= LONGEST_WAIT_SECONDS
            ),
            stop=tenacity.stop_after_attempt(_TRIES if _MAY_WAIT.get() else 1),
            wait=wait,
            before_sleep=announce,
            reraise=True,
        )(attempt)
    except _OutageError as outage:
        failure = f"Could not {purpose}: {outage.cause}."
        if outage.asked:
            raise RateLimitedError(f"{failure} Try again in {duration(outage.asked)}.", outage.asked) from outage
        raise UnreachableError(f"{failure} Try again later.") from outage


@contextmanager
def without_waiting() -> Iterator[None]:
    """Makes Hub calls fail where they would wait and retry. It is for work that can be left until later."""
    token = _MAY_WAIT.set(False)
    try:
        yield
    finally:
        _MAY_WAIT.reset(token)


def _bound_the_clients_waits() -> None:
    """Limits the Hub client's waits. By default it has no timeout, and some calls sleep through any rate limit."""
    from huggingface_hub import get_session

    session = get_session()
    session.timeout = TIMEOUT_SECONDS
    if _refuse_a_long_wait not in session.event_hooks["response"]:
        session.event_hooks["response"].append(_refuse_a_long_wait)


def _refuse_a_long_wait(response: Any) -> None:
    if response.status_code >= 400 and _asked_wait(response) > (LONGEST_WAIT_SECONDS if _MAY_WAIT.get() else 0):
        response.raise_for_status()


def _asked_wait(response: Any) -> float:
    """Returns the seconds that the Hub asks us to wait.

    Every response has a RateLimit header, which explains a 429 only if it says that no request remains.
    """
    from huggingface_hub.utils import parse_ratelimit_headers

    headers = getattr(response, "headers", {})
    limit = parse_ratelimit_headers(headers)
    asked = headers.get("Retry-After", "")
    reset = limit.reset_in_seconds if limit and response.status_code == 429 and not limit.remaining else 0
    return max(reset, float(asked) if asked.isdecimal() else 0)


def download_snapshot(purpose: str, repo: str, revision: str | None, **options: Any) -> Path:
    """Downloads a repo into the Hub's cache and returns the folder. `options` select files for `snapshot_download`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    return Path(hub_call(purpose, lambda: snapshot_download(repo, revision=revision, **options)))


def diagnose(purpose: str, error: Exception) -> tuple[str, float]:
    """Returns the cause of a transient failure and how long the Hub asks us to wait. Any other failure is raised.

    The client wraps HTTP errors in several ways, so this looks down the chain of causes. It does not
    quote them, because their URLs can be signed.
    """
    link: BaseException | None = error
    while link is not None:
        if _STORAGE_FULL.search(str(link)):  # a 400, a 403, or an upload's error without a status
            raise StorageFullError(
                f"Could not {purpose}: the storage of the Hub account that owns the repo is full. A free account has "
                f"{FREE_ACCOUNT_BYTES / 1e9:g} GB for all its private repos. Delete repos, or large files under "
                "Storage in a repo's settings, or upgrade the account. Deleting a file in a commit frees nothing."
            ) from error
        response = getattr(link, "response", None)
        if status := getattr(response, "status_code", None):
            if status in (408, 412, 429) or status >= 500:
                return f"the Hub answered {status}{', its rate limit' if status == 429 else ''}", _asked_wait(response)
            raise InputError(f"Could not {purpose}: the Hub answered {status}. {_advice(status, link)}") from error
        kinds = {kind.__name__ for kind in type(link).__mro__}
        if kinds & {"TransportError", "ConnectionError", "TimeoutError"}:
            return f"the Hub is unreachable ({type(link).__name__})", 0
        link = link.__cause__
    raise error


def _advice(status: int, error: BaseException) -> str:
    """Returns advice on a refused request. It quotes the Hub, and names the token only where that can be at fault."""
    words = re.sub(r"\?\S+", "", " ".join((getattr(error, "server_message", None) or "").split()))[:300].rstrip(".")
    said = f"It says: {words}." if words else ""
    if status in (401, 403, 404):
        return f"Check the name, and that HF_TOKEN or `hf auth login` gives a token with access to it. {said}".rstrip()
    return said or "It gives no reason."
