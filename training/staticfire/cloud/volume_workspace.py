"""This module has a Modal container's workspace, and the lease that allows one writer at a time across containers."""

import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, RunError
from staticfire.config.storage import copy_folder
from staticfire.config.workspace import Workspace, in_use
from staticfire.costs.meter import GRACE_SECONDS

HEARTBEAT_SECONDS = 20.0
STALE_SECONDS = 180.0
_STOP_POLL_SECONDS = 5.0


class SharedDict(Protocol):
    """This is the part of `modal.Dict` that Staticfire uses."""

    def get(self, key: Any, /) -> Any: ...
    def put(self, key: Any, value: Any, /, *, skip_if_exists: bool = False) -> bool: ...
    def pop(self, key: Any, default: Any, /) -> Any: ...


class Lease:
    """A lease is a lock across containers. A call's retries share one `owner`, so none waits for a dead attempt's."""

    def __init__(self, shared: SharedDict, key: str, owner: str, clock: Callable[[], float] = time.time) -> None:
        self._shared = shared
        self._key = f"lease/{key}"
        self._owner = owner
        self._clock = clock
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)

    def acquire(self) -> bool:
        if not self._shared.put(self._key, self._entry(), skip_if_exists=True):
            held = self._shared.get(self._key)
            if held is None:  # released just now
                return self.acquire()
            # Of those who find the same holder gone, one wins this put. If the winner dies before it
            # takes over, the next contender succeeds it in turn.
            while self._is_gone(held):
                succession = f"{self._key}/after/{held['token']}"
                if self._shared.put(succession, self._entry(), skip_if_exists=True):
                    break
                held = self._shared.get(succession)
            else:
                return False
            self._shared.put(self._key, self._entry())
        self._heart.start()
        return True

    def require_held(self) -> None:
        if not self._is_held():
            raise RunError(f"Another job has taken over {self._key.removeprefix('lease/')}, so this one stops.")

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        if self._is_held():
            self._shared.pop(self._key, None)

    def _entry(self) -> dict[str, Any]:
        return {"owner": self._owner, "token": self._token, "heartbeat": self._clock()}

    def _is_gone(self, held: dict[str, Any]) -> bool:
        return held["owner"] == self._owner or self._clock() - held["heartbeat"] > STALE_SECONDS

    def _is_held(self) -> bool:
        return (self._shared.get(self._key) or {}).get("token") == self._token

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            try:
                if not self._is_held():
                    return
                self._shared.put(self._key, self._entry())
            except Exception as error:  # noqa: BLE001 - the next beat may pass, and commits check the lease
                warn(f"Could not renew {self._key}: {error!r}")


@contextmanager
def leased(shared: SharedDict, key: str, owner: str) -> Iterator[None]:
    """Waits for a lease that is only ever held for a moment."""
    lease = Lease(shared, key, owner)
    while not lease.acquire():
        time.sleep(0.5)
    try:
        yield
    finally:
        lease.release()


def is_leased(shared: SharedDict, key: str) -> bool:
    held = shared.get(f"lease/{key}")
    return bool(held) and time.time() - held["heartbeat"] <= STALE_SECONDS


def stop_key(run: str) -> str:
    return f"stop/{run}"


class MountedVolume(Protocol):
    def commit(self) -> None: ...
    def reload(self) -> None: ...


class VolumeWorkspace(Workspace):
    """A workspace on Modal consists of the `volumes` data, runs and cache, mounted under those names in `home`."""

    rented = True
    grace_seconds = GRACE_SECONDS

    def __init__(
        self,
        home: Path,
        volumes: Mapping[str, MountedVolume],
        shared: SharedDict,
        call_id: str,
        launch_id: str,
        deadline: float | None,
    ) -> None:
        super().__init__(home)
        self.launch_id = launch_id
        self.deadline = deadline
        self._volumes = volumes
        self._shared = shared
        self.call_id = call_id
        self._stops: dict[str, threading.Event] = {}
        self._leases: dict[str, Lease] = {}
        self._local = Path(tempfile.mkdtemp(prefix="staticfire-"))  # goes with the container

    def commit(self, only: str | None = None) -> None:
        for lease in self._leases.values():
            lease.require_held()
        for name, volume in self._volumes.items():
            if only in (None, name):
                volume.commit()

    def reload_data(self) -> None:
        self._volumes["data"].reload()

    def local_copy(self, folder: Path, after_each_file: Callable[[], None] = lambda: None) -> Path:
        # A commit may reload the volume, which fails while a file on it is open.
        copy_folder(folder, copy := self._local / "copies" / folder.name, after_each_file)
        return copy

    def read_data_in_place(self) -> None:
        # Other threads and processes may have a file open at any time, so it is never committed or reloaded again.
        self._volumes = {name: volume for name, volume in self._volumes.items() if name != "data"}

    def working_folder(self, run_folder: Path) -> Path:
        # The path is the same in every container, because programs store absolute paths.
        return Path(tempfile.gettempdir(), "staticfire", run_folder.relative_to(self.runs))

    def local_view(self, folder: Path, large: Collection[str], after_each_file: Callable[[], None]) -> Path:
        self.read_data_in_place()
        copy_folder(folder, view := self._local / "copies" / folder.name, after_each_file, linked=large)
        return view

    @contextmanager
    def claim(self, key: str, *, wait: bool = False) -> Iterator[None]:
        lease = Lease(self._shared, key, str(self.call_id))
        if not lease.acquire():
            if not wait:
                raise InputError(f"{in_use(key)} A killed job's claim lapses after {STALE_SECONDS:g} seconds.")
            say(f"Waiting for another job, which is writing {key}.")
            while not lease.acquire():
                time.sleep(5)
        self._leases[key] = lease
        try:
            self._volumes[key.split("/")[0]].reload()  # what the last holder wrote
            yield
        finally:
            self._leases.pop(key).release()

    def is_claimed(self, key: str) -> bool:
        return is_leased(self._shared, key)

    def stop_is_requested(self, run: str) -> bool:
        if run not in self._stops:  # a thread asks from now on, so that no step waits for the network
            self._stops[run] = threading.Event()
            if self._shared.get(stop_key(run)):
                self._stops[run].set()
            threading.Thread(target=self._await_stop, args=[run], name="stop", daemon=True).start()
        return self._stops[run].is_set()

    def request_stop(self, run: str, wanted: bool = True) -> None:
        self._shared.put(stop_key(run), wanted)

    def _await_stop(self, run: str) -> None:
        while not self._stops[run].wait(_STOP_POLL_SECONDS):
            try:
                if self._shared.get(stop_key(run)):
                    self._stops[run].set()
            except Exception as error:  # noqa: BLE001 - the next try may pass
                warn(f"Could not ask whether {run} is to stop: {error!r}")

    def _scratch_root(self) -> Path:
        return self._local / "scratch"
