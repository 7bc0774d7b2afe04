"""Talking to the Hugging Face Hub: names, retries and plain errors.

The client finds its token itself, in HF_TOKEN or the login. No code of ours stores or prints it.
"""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from training.console import say
from training.errors import InputError, UnreachableError

REPO_ID = r"\w[\w.-]*/\w[\w.-]*"
RETRY_SECONDS = (0.5, 1, 2, 4, 8)
LONGEST_WAIT_SECONDS = 300
TIMEOUT_SECONDS = 60

T = TypeVar("T")


def parse_reference(value: str) -> tuple[str, str | None]:
    """Split hf:OWNER/NAME[@REV] into the repo and the revision."""
    match = re.fullmatch(rf"hf:({REPO_ID})(?:@(\S+))?", value, re.ASCII)
    if not match:
        raise InputError(f"{value!r} is not a Hub name. Write hf:OWNER/NAME or hf:OWNER/NAME@REVISION.")
    return match[1], match[2]


def hub_environment() -> dict[str, str]:
    """What another machine needs in order to reach the Hub as this one does."""
    from huggingface_hub import get_token

    values = {name: os.environ.get(name) for name in ("HF_ENDPOINT", "HF_HUB_DISABLE_XET")}
    return {name: value for name, value in (values | {"HF_TOKEN": get_token()}).items() if value}


def hub_call(purpose: str, call: Callable[[], T]) -> T:
    """Run `call`, and again after rate limits and outages. `purpose` completes "Could not ..."."""
    from huggingface_hub import get_session
    from huggingface_hub.errors import HFValidationError

    waits = iter(RETRY_SECONDS)
    while True:
        get_session().timeout = TIMEOUT_SECONDS  # the client's own default is to wait for ever
        try:
            return call()
        except HFValidationError as error:
            raise InputError(f"Could not {purpose}: {error}") from error
        except Exception as error:
            cause, wait = diagnose(purpose, error)
            if (backoff := next(waits, None)) is None:
                raise UnreachableError(f"Could not {purpose}: {cause}. Try again later.") from error
            wait = min(max(wait, backoff), LONGEST_WAIT_SECONDS)
            say(f"Could not {purpose}: {cause}. Trying again in {wait:g} s.")
            time.sleep(wait)


def download_snapshot(purpose: str, repo: str, revision: str | None, **options: Any) -> Path:
    """The folder in the Hub's cache. The options are `snapshot_download`'s, and say which files."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    return Path(hub_call(purpose, lambda: snapshot_download(repo, revision=revision, **options)))


def diagnose(purpose: str, error: Exception) -> tuple[str, float]:
    """The cause of a passing failure and how long the Hub asks us to wait. Any other failure is raised.

    The client wraps HTTP errors in several ways, so this looks down the chain of causes. It does not
    quote them, because their URLs can be signed.
    """
    link: BaseException | None = error
    while link is not None:
        response = getattr(link, "response", None)
        if status := getattr(response, "status_code", None):
            if status in (408, 412, 429) or status >= 500:
                asked = getattr(response, "headers", {}).get("Retry-After", "")
                return f"the Hub answered {status}", float(asked) if asked.isdigit() else 0
            raise InputError(
                f"Could not {purpose}: the Hub answered {status}. Check the name, and that HF_TOKEN "
                "or `hf auth login` gives a token with access to it."
            ) from error
        kinds = {kind.__name__ for kind in type(link).__mro__}
        if kinds & {"TransportError", "ConnectionError", "TimeoutError"}:
            return f"the Hub is unreachable ({type(link).__name__})", 0
        link = link.__cause__
    raise error
