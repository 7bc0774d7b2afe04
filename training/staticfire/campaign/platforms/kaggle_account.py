"""A Kaggle account, through Kaggle's client, with silent failures made errors. Its command line exits 0 on most."""

import contextlib
import functools
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from datetime import UTC
from pathlib import Path
from typing import Any

from staticfire.campaign.decide import WEEK
from staticfire.campaign.state import Quota
from staticfire.config.errors import InputError, UnreachableError
from staticfire.config.extras import require_installed
from staticfire.config.storage import Json

MOST_FILES_PER_DATASET = 50
PRIVATE_DATASET_BYTES = 200e9
"""The limit for one data set, and also for all of an account's private ones together."""
OUTPUT_BYTES = 20e9


def require_room_for_inputs(size: float) -> None:
    if size > PRIVATE_DATASET_BYTES:
        raise InputError(
            f"A job's data, base and checkpoint take {size / 1e9:,.1f} GB, and Kaggle holds "
            f"{PRIVATE_DATASET_BYTES / 1e9:g} GB of private data sets at most. Use less data (see limit in [flags]), "
            "or remove Kaggle from the platforms."
        )


def require_room_for_output(size: float) -> None:
    if size > OUTPUT_BYTES:
        raise InputError(
            f"A job leaves {size / 1e9:,.1f} GB, and Kaggle keeps {OUTPUT_BYTES / 1e9:g} GB of a kernel's output at "
            "most. Train a smaller model, or remove Kaggle from the platforms."
        )


ENDPOINT_VARIABLE = "KAGGLE_API_ENDPOINT"
_TIMEOUT_SECONDS = 120
_READY_SECONDS = 1800
_LOG_QUIET_SECONDS = 5
_LOG_SECONDS = 30


class KaggleAccount:
    def environment(self) -> dict[str, str]:
        """Returns the environment variables with which another machine logs in to this account."""
        values = self._api.config_values
        if "oauth" in values.get("auth_method", "").lower():
            raise InputError(
                "The token of `kaggle auth login` expires, so the cron cannot use it. Set KAGGLE_API_TOKEN."
            )
        login = {"KAGGLE_API_TOKEN": values.get("token"), "KAGGLE_USERNAME": self.user, "KAGGLE_KEY": values.get("key")}
        return {
            name: value
            for name, value in (login | {ENDPOINT_VARIABLE: os.environ.get(ENDPOINT_VARIABLE)}).items()
            if value
        }

    @property
    def user(self) -> str:
        return self._api.config_values["username"]

    def quota(self, tpu: bool) -> Quota:
        with _asking("read the quota"):
            answer = self._api.quota_view()
        if not (quota := answer.tpu_quota if tpu else answer.gpu_quota) or not quota.total_time_allowed:
            raise InputError(
                f"This Kaggle account has no {'TPU' if tpu else 'GPU'} quota. Kaggle gives one after verification."
            )
        total, used = (span.total_seconds() if span else 0 for span in (quota.total_time_allowed, quota.time_used))
        reserved = quota.time_reserved.total_seconds() if quota.time_reserved else 0
        refresh = answer.quota_refresh_time
        resets = refresh.replace(tzinfo=refresh.tzinfo or UTC).timestamp() if refresh else time.time() + WEEK / 7
        return Quota(seconds_left=total - used - reserved, seconds_a_week=total, resets=max(resets, time.time() + 60))

    def has_dataset(self, slug: str) -> bool:
        return self._dataset_status(slug) is not None

    def create_dataset(self, slug: str, folder: Path) -> None:
        about = {"id": f"{self.user}/{slug}", "title": slug, "licenses": [{"name": "unknown"}]}
        (folder / "dataset-metadata.json").write_text(json.dumps(about))
        with _asking(f"upload {slug}"):
            answer = self._api.dataset_create_new(str(folder), public=False, quiet=True, convert_to_csv=False)
        if answer.error:
            raise InputError(f"Kaggle refused the data set {slug}: {answer.error}")

    def await_dataset(self, slug: str) -> None:
        """Waits until Kaggle has processed the data set. A kernel that is pushed earlier would run without it."""
        deadline = time.monotonic() + _READY_SECONDS
        while (status := self._dataset_status(slug)) != "ready":
            if status == "failed" or time.monotonic() > deadline:
                self.delete_dataset(slug)
                raise UnreachableError(f"Kaggle did not process the data set {slug}: it is {status or 'missing'}.")
            time.sleep(5)

    def push(self, slug: str, folder: Path, settings: Json, seconds: int) -> None:
        about = {"id": f"{self.user}/{slug}", "title": slug, "language": "python", "kernel_type": "script"}
        (folder / "kernel-metadata.json").write_text(json.dumps(about | {"is_private": True} | settings))
        with _asking(f"push {slug}"):
            answer = self._api.kernels_push(str(folder), str(seconds))
        if answer.error or answer.invalid_dataset_sources:
            raise InputError(f"Kaggle rejected the kernel {slug}: {answer.error or 'it does not know its data sets'}")

    def status(self, slug: str) -> tuple[str, str] | None:
        """Returns a kernel's status and its failure message, or None if there is no such kernel."""
        with _asking(f"ask for {slug}"), self._unless_missing():
            answer = self._api.kernels_status(f"{self.user}/{slug}")
            return answer.status.name.lower(), answer.failure_message or ""
        return None

    def log(self, slug: str) -> Iterator[str]:
        """Yields a kernel's log lines from the start. A running kernel's log is read until it pauses."""
        deadline = time.monotonic() + _LOG_SECONDS
        lines = 0
        with _asking(f"read the log of {slug}"):
            try:
                for event in self._api.kernels_logs_stream(f"{self.user}/{slug}"):
                    lines += 1
                    yield from str(event.get("data", "")).splitlines()
                    if time.monotonic() > deadline:
                        return
            except OSError:  # a pause shows as a timeout, and Kaggle also cuts a stream that is idle
                if not lines:
                    raise

    def download(self, slug: str, folder: Path, pattern: str) -> None:
        with _asking(f"download the output of {slug}"):
            self._api.kernels_output(f"{self.user}/{slug}", str(folder), pattern, force=True, quiet=True)

    def delete_kernel(self, slug: str) -> None:
        with _asking(f"delete {slug}"), self._unless_missing():
            self._api.kernels_delete(f"{self.user}/{slug}", no_confirm=True)

    def delete_dataset(self, slug: str) -> None:
        with _asking(f"delete {slug}"), self._unless_missing():
            self._api.dataset_delete(self.user, slug, no_confirm=True)

    def _dataset_status(self, slug: str) -> str | None:
        with _asking(f"ask for {slug}"), self._unless_missing():
            return self._api.dataset_status(f"{self.user}/{slug}")
        return None

    @contextlib.contextmanager
    def _unless_missing(self) -> Iterator[None]:
        """Suppresses a "not found" error. Kaggle also answers 403 for a bad login, which a quota request reveals."""
        try:
            yield
        except (OSError, ValueError) as error:
            if _status_of(error) not in (403, 404):
                raise
            self._api.quota_view()

    @functools.cached_property
    def _api(self) -> Any:
        require_installed("A campaign on Kaggle", "kaggle")
        with contextlib.redirect_stdout(sys.stderr):
            from kaggle import api
        if not api.config_values.get("username"):
            raise InputError("Kaggle needs a login that works. Set KAGGLE_API_TOKEN to a token from its settings page.")
        build = functools.partial(type(api).build_kaggle_client, api)

        def patient() -> Any:
            """Builds a client with timeouts and our endpoint. It has no settings for them, so its version is pinned."""
            http = (client := build())._http_client
            http._endpoint = os.environ.get(ENDPOINT_VARIABLE, http._endpoint)
            http._init_session()
            send = http._session.send

            def send_with_timeout(request: Any, **options: Any) -> Any:
                reading = _LOG_QUIET_SECONDS if "/logs/stream/" in request.url else _TIMEOUT_SECONDS
                return send(request, **options | {"timeout": (_TIMEOUT_SECONDS, reading)})

            http._session.send = send_with_timeout
            return client

        api.build_kaggle_client = patient
        return api


@contextlib.contextmanager
def _asking(purpose: str) -> Iterator[None]:
    """Turns the client's errors into Staticfire's. The causes are not quoted, because their URLs can be signed."""
    try:
        yield
    except (OSError, ValueError) as error:  # those of requests are OSErrors
        if (status := _status_of(error)) and 400 <= status < 500 and status not in (408, 409, 429):
            advice = " Check the login." if status in (401, 403) else ""
            raise InputError(f"Could not {purpose}: Kaggle answered {status}.{_reason_of(error)}{advice}") from error
        cause = f"Kaggle answered {status}" if status else f"Kaggle is unreachable ({type(error).__name__})"
        raise UnreachableError(f"Could not {purpose}: {cause}.") from error


def _status_of(error: BaseException) -> int | None:
    return getattr(_response_of(error), "status_code", None)


def _reason_of(error: BaseException) -> str:
    """Returns Kaggle's own message for a refusal, such as a full account, if it gave one."""
    message = re.search(r'"message":\s*"([^"?]{1,300})', _response_of(error).text)
    return f" It says: {message[1].rstrip('.')}." if message else ""


def _response_of(error: BaseException | None) -> Any:
    """Returns the HTTP response behind an error or its causes: the client turns some HTTP errors into ValueErrors."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response
        error = error.__context__
    return None
