"""This module wraps Modal's client: it translates errors, reads and writes volumes, and waits for spawned calls."""

import io
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import modal
import modal.config
import tenacity
from grpclib.exceptions import StreamTerminatedError
from modal import exception
from modal.exception import NotFoundError
from modal.types import FileEntryType

from staticfire.config.console import warn
from staticfire.config.errors import InputError, RunError, StaticfireError, UnreachableError
from staticfire.config.storage import MANIFEST, Json
from staticfire.runs.files import Content, Files

ENDINGS = (
    exception.ExecutionError,
    exception.FunctionTimeoutError,
    exception.InternalFailure,
    exception.NotFoundError,
    exception.OutputExpiredError,
    exception.RemoteError,
)
"""Asking for a call's answer raises one of these when Modal has ended that call."""
NETWORK_ERRORS = (exception.ConnectionError, exception.ServiceError, exception.InternalError, StreamTerminatedError)
_POLL_SECONDS = 50
_SECONDS_BETWEEN_TRIES = 3


class ConnectionLostError(UnreachableError):
    """The network failed, so what Modal did with the last request is unknown."""

    def for_job(self, app_id: str, detached: bool, started: bool) -> UnreachableError:
        """Returns the error to show when the laptop has lost contact with its job."""
        if not detached:
            return UnreachableError(
                f"{self} Without --detach, Modal stops the job soon. The same command continues a run from its last "
                "checkpoint."
            )
        return UnreachableError(
            f"{self} {'The job' if started else 'If the job had started, it'} goes on without this machine. Once you "
            f"are online, `modal app logs {app_id}` shows its output, `staticfire runs` shows how far a run is, and "
            f"`staticfire stop NAME` stops it."
        )


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except NETWORK_ERRORS as error:
        logging.getLogger("asyncio").addFilter(_is_not_the_log_stream)
        raise ConnectionLostError(f"Modal did not answer: {str(error).rstrip('.') or 'it timed out'}.") from error
    except modal.Error as error:
        if "payment method" in str(error).lower():
            raise InputError(
                f'Modal says: "{error}" It rents no GPU to an account without one, even within the free credit. '
                "Add a card under Settings, Usage and Billing, and repeat the command."
            ) from error
        if isinstance(error, exception.AuthError):
            raise InputError(f"Modal refuses this login: {error}") from error
        raise UnreachableError(f"Modal refused or did not answer: {error}") from error


def wait_for_answer(call_id: str, patience: float, if_timed_out: str | None = None) -> Json:
    """Returns a call's answer, or a failed result that says why. It bears a network outage of `patience` seconds."""

    def announce(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            warn(f"{state.outcome.exception()} Trying again for {patience:g} seconds.")

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(ConnectionLostError),
        stop=tenacity.stop_after_attempt(1 + math.ceil(patience / _SECONDS_BETWEEN_TRIES)),
        wait=tenacity.wait_fixed(_SECONDS_BETWEEN_TRIES),
        before_sleep=announce,
        reraise=True,
    )
    def poll() -> Json | None:
        with translated_errors():
            return _poll(call_id, if_timed_out)

    while not (answer := poll()):
        pass
    return answer


def _is_not_the_log_stream(record: logging.LogRecord) -> bool:
    """Filters out asyncio's traceback for the client's log stream, which dies of an outage that is reported already."""
    return "get_app_logs_loop" not in record.getMessage()


def _poll(call_id: str, if_timed_out: str | None) -> Json | None:
    try:
        return modal.FunctionCall.from_id(call_id).get(timeout=_POLL_SECONDS)
    except StaticfireError as error:
        return {"result": error.as_result()}
    except ENDINGS as error:
        message = f"Modal ended the job: {error!r}. The same command continues a run from its last checkpoint."
        timed_out = isinstance(error, exception.FunctionTimeoutError)
        return {"result": RunError(if_timed_out if timed_out and if_timed_out else message).as_result()}
    except TimeoutError as error:
        if not error.args:  # the client's way to say that the call is still running
            return None
        return _crashed(error)
    except (modal.Error, StreamTerminatedError):
        raise
    except Exception as error:  # noqa: BLE001 - the job's own, raised again here after its last retry
        return _crashed(error)


def _crashed(error: Exception) -> Json:
    return {"result": RunError(f"The job crashed with {error!r}. Its log has the traceback.").as_result()}


APP = "staticfire"
SHARED_DICT = "staticfire-state"


def is_logged_in() -> bool:
    return bool(modal.config.config.get("token_id"))


@contextmanager
def modal_errors() -> Iterator[None]:
    if modal.is_local() and not is_logged_in():
        raise InputError("Modal needs a login on this machine. Run `modal setup`.")
    try:
        with translated_errors():
            yield
    except (ConnectionError, TimeoutError) as error:
        raise UnreachableError(f"Modal refused or did not answer: {error}") from error


def shared_dict() -> modal.Dict:
    return modal.Dict.from_name(SHARED_DICT, create_if_missing=True)


def billing() -> Any:
    return modal.Workspace.from_context().billing


def stop_deployed_app(name: str = APP) -> None:
    with modal_errors():
        modal.App.lookup(name).stop()


def is_deployed(name: str) -> bool:
    with modal_errors(), suppress(NotFoundError):
        return bool(modal.App.lookup(name).app_id)
    return False


class VolumeFiles(Files):
    """Accesses a Modal volume through the client's API, which works alike on a laptop and in a container."""

    def __init__(self, name: str, root: str = "", create: bool = True) -> None:
        self._volume = modal.Volume.from_name(name, create_if_missing=create)
        self._root = PurePosixPath("/", root)

    def names(self, folder: str) -> list[str]:
        with modal_errors(), suppress(NotFoundError, FileNotFoundError):
            return sorted(PurePosixPath(entry.path).name for entry in self._volume.listdir(str(self._root / folder)))
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        with modal_errors(), suppress(NotFoundError, FileNotFoundError):
            entries = self._volume.listdir(str(root := self._root / folder), recursive=True)
            files = [entry for entry in entries if entry.type == FileEntryType.FILE]
            return {str(PurePosixPath("/", file.path).relative_to(root)): file.size for file in files}
        return {}

    def upload(self, files: Mapping[str, Content]) -> None:
        manifests = [path for path in files if PurePosixPath(path).name == MANIFEST]
        for paths in filter(None, [files.keys() - manifests, manifests]):
            with modal_errors(), self._volume.batch_upload(force=True) as batch:
                for path in sorted(paths):
                    content = files[path]
                    batch.put_file(
                        io.BytesIO(content) if isinstance(content, bytes) else content, str(self._root / path)
                    )

    def fetch(self, path: str, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        with modal_errors(), suppress(FileNotFoundError), target.open("wb") as file:
            file.writelines(self._volume.read_file(str(self._root / path)))
            return True
        target.unlink()
        return False

    def remove(self, path: str) -> None:
        with modal_errors(), suppress(NotFoundError, FileNotFoundError):
            self._volume.remove_file(str(self._root / path), recursive=True)
