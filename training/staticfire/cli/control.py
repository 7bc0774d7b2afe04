"""The commands that watch, stop and remove a run, whether it is on this machine or on Modal."""

import codecs
import itertools
import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import PurePosixPath

from rich.filesize import decimal

from staticfire.cli.listing import History, find_history, remote_name, remote_names
from staticfire.cloud.volume_workspace import is_leased, leased, stop_key
from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, RunError
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import OTHER_USES
from staticfire.features.scripts.process import OUTPUT
from staticfire.models.base import ABOUT_FILE, run_names
from staticfire.models.of_runs import MODELS_FOLDER, split_step
from staticfire.runs.files import Files, FolderFiles
from staticfire.runs.folder import LOG_FILE, SCRIPT_FOLDER
from staticfire.runs.promotions import promoted_model, protected_runs
from staticfire.serving.endpoints import endpoints


class Place(ABC):
    """Where runs are: on this machine, or on Modal."""

    label: str
    runs: Files
    data: Files
    models: Files
    """The models that were made from checkpoints."""

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def history(self, name: str) -> History: ...

    @abstractmethod
    def is_claimed(self, key: str) -> bool: ...

    @abstractmethod
    def claim(self, key: str) -> AbstractContextManager[None]:
        """Waits until this process is the only writer of `key`."""

    @abstractmethod
    def other_records(self) -> list[bytes]:
        """Returns the records, beside those of runs, that may name prepared data or an upload."""

    def is_running(self, name: str) -> bool:
        return self.is_claimed(f"runs/{name}")

    @abstractmethod
    def request_stop(self, name: str) -> None: ...

    def size(self, name: str) -> int:
        """Returns the bytes that `remove` frees."""
        return sum(size for files in (self.runs, self.models) for size in files.sizes(name).values())

    def remove(self, name: str) -> None:
        self.runs.remove(name)
        self.models.remove(name)


class Here(Place):
    label = "on this machine"

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.runs = FolderFiles(workspace.runs)
        self.data = FolderFiles(workspace.data)
        self.models = FolderFiles(workspace.cache / MODELS_FOLDER)

    def names(self) -> list[str]:
        return run_names(self.workspace)

    def history(self, name: str) -> History:
        return find_history(name, self.workspace, None)

    def is_claimed(self, key: str) -> bool:
        return self.workspace.is_claimed(key)

    def claim(self, key: str) -> AbstractContextManager[None]:
        return self.workspace.claim(key, wait=True)

    def other_records(self) -> list[bytes]:
        patterns = ("campaigns/*/runs/*/config.json", f"models/*/{ABOUT_FILE}")
        return [path.read_bytes() for pattern in patterns for path in self.workspace.home.glob(pattern)]

    def request_stop(self, name: str) -> None:
        self.workspace.request_stop(name)

    def remove(self, name: str) -> None:
        with self.workspace.claim(f"runs/{name}"):
            super().remove(name)


class OnModal(Place):
    label = "on Modal"

    def __init__(self, workspace: Workspace) -> None:
        from staticfire.cloud import on_modal

        self._workspace = workspace
        self._errors = on_modal.modal_errors
        self._shared = on_modal.shared_dict()
        self.runs = on_modal.VolumeFiles("staticfire-runs", create=False)
        self.data = on_modal.VolumeFiles("staticfire-data", create=False)
        self.models = on_modal.VolumeFiles("staticfire-cache", MODELS_FOLDER, create=False)

    @classmethod
    def if_logged_in(cls, workspace: Workspace) -> "OnModal | None":
        from staticfire.cloud.on_modal import is_logged_in

        return cls(workspace) if is_logged_in() else None

    def names(self) -> list[str]:
        return remote_names(self.runs)

    def history(self, name: str) -> History:
        return find_history(f"modal:{name}", self._workspace, self.runs, self.is_running)

    def is_claimed(self, key: str) -> bool:
        with self._errors():
            return is_leased(self._shared, key)

    @contextmanager
    def claim(self, key: str) -> Iterator[None]:
        with self._errors(), leased(self._shared, key, uuid.uuid4().hex):
            yield

    def other_records(self) -> list[bytes]:
        serving = [each for each in endpoints(self.runs) if each.is_deployed()]
        if unknown := [each.name for each in serving if each.flags is None and each.ledger == OTHER_USES]:
            raise InputError(f"The endpoint {unknown[0]} has not recorded which files it needs. Deploy it again first.")
        return [each.model_dump_json().encode() for each in serving]

    def request_stop(self, name: str) -> None:
        with self._errors():
            self._shared.put(stop_key(name), True)

    def remove(self, name: str) -> None:
        self.request_stop(name)  # for a container that is on its way
        super().remove(name)


def locate(value: str, workspace: Workspace) -> tuple[Place, str]:
    """Returns a run's place and name. `modal:NAME` is the run on Modal, and otherwise a local run comes first."""
    if value in (local := run_names(workspace)):
        return Here(workspace), value
    if promoted := promoted_model(value, workspace.runs):
        return Here(workspace), promoted.run
    modal = OnModal.if_logged_in(workspace)
    name = remote_name(value.removeprefix("modal:"), modal.runs if modal else None, local)
    assert modal
    return modal, name


_STOP_SECONDS = 600


def _with_members(place: Place, name: str) -> list[str]:
    """Returns a run with those that it consists of: a sweep's trials, or a pipeline's steps, begun or not."""
    known = place.names()
    members = place.history(name).record.members
    return [name, *(run for each in members for run in (_with_members(place, each) if each in known else [each]))]


def log_of(place: Place, name: str, follow: bool) -> Iterator[str]:
    """Yields a run's log. With `follow`, it also yields what the run goes on to write, until the run stops."""
    logs = [(run, file) for run in _with_members(place, name) for file in (LOG_FILE, f"{SCRIPT_FOLDER}/{OUTPUT}")]
    read = dict.fromkeys(logs, 0)
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    shown = name
    while True:
        going_on = follow and place.is_running(name)  # asked first, so that its last words are not missed
        for (run, file), start in read.items():
            more = place.runs.read_bytes(f"{run}/{file}", start) or b""
            read[run, file] += len(more)
            if more:
                yield (f"== {run}\n" if run != shown else "") + decoder.decode(more)
                shown = run
        if not going_on:
            break
        time.sleep(_pause(place))
    if not any(read.values()):
        say(f"Run {name} has no log. Its status: {place.history(name).status}.")


def stop(place: Place, name: str) -> tuple[Json, str]:
    """Asks a run to stop, and waits until it has saved."""
    names = _with_members(place, name)
    was_running = any(map(place.is_running, names))
    for each in names:  # even if it is not running: a launch may be waiting for its GPU
        place.request_stop(each)
    if was_running:
        say(f"Asking {name} to save and stop. It does that even if you end this command.")
    deadline = time.monotonic() + _STOP_SECONDS
    while any(map(place.is_running, names)):
        if time.monotonic() > deadline:
            raise RunError(f"Run {name} has not stopped in {_STOP_SECONDS // 60} minutes. `logs {name}` shows why.")
        time.sleep(_pause(place))
        for each in filter(place.is_running, names):  # a step that was just starting has cleared its request
            place.request_stop(each)
    facts = place.history(name).overview()
    state = f"{facts['status']}" + (f" at step {facts['step']:,}" if facts["step"] else "")
    text = f"Run {name} is {state}." + (" Its command continues it." if facts["status"] == "paused" else "")
    result = {"status": "finished", "run": name, "was_running": was_running, "run_status": facts["status"]}
    return result | {"step": facts["step"]}, text if was_running else f"Run {name} was not running. It is {state}."


def remove(runs: Sequence[tuple[Place, str]], confirm: Callable[[], bool]) -> tuple[Json, str]:
    """Removes runs, with a sweep's trials and a pipeline's steps. Nothing is removed unless all of them can be."""
    places = {place.label: place for place, _ in runs}
    doomed: list[tuple[Place, str]] = []
    for label, place in places.items():
        others = {name: _readable(place, name) for name in place.names()}
        names = [name for each, name in runs if each.label == label]
        members = [member for name in names for member in _members(name, others)]
        kept = _kept_for_promotion(place, others)
        if staying := [name for name in members if name in kept and name not in names]:
            say(f"{' and '.join(staying)} {'stay' if staying[1:] else 'stays'}, for a promoted model.")
        names = [name for name in dict.fromkeys(names + members) if name in others and name not in staying]
        for name in names:
            _require_unused(place, name, [run for key, run in others.items() if run and key not in names])
        doomed += [(place, name) for name in names]
    sizes = [place.size(name) for place, name in doomed]
    for (place, name), size in zip(doomed, sizes, strict=True):
        say(f"{name}, {place.label}: {decimal(size)}")
    say(f"Removing that frees {decimal(sum(sizes))}, and cannot be undone.")
    say("Copies on the Hub stay, and so does the data, until `clean`.")
    if not confirm():
        return {"status": "finished", "removed": [], "freed_bytes": 0}, "Nothing was removed."
    for place, name in doomed:  # the answer may have taken a while
        _require_unused(place, name, [])
    for place, name in doomed:
        place.remove(name)
    removed = [name for _, name in doomed]
    text = f"Removed {', '.join(removed)}, which freed {decimal(sum(sizes))}."
    return {"status": "finished", "removed": removed, "freed_bytes": sum(sizes)}, text


def _members(name: str, runs: dict[str, History | None]) -> list[str]:
    members = run.record.members if (run := runs.get(name)) else []
    return [each for member in members for each in (member, *_members(member, runs))]


def _kept_for_promotion(place: Place, runs: dict[str, History | None]) -> set[str]:
    """Returns the promoted runs, and those that they were trained from."""
    kept = set(protected_runs(place.runs))
    while more := {
        name for name in runs.keys() - kept for each in kept if (run := runs.get(each)) and _needs(run, name)
    }:
        kept |= more
    return kept


def ask_to_remove() -> bool:
    if not sys.stdin.isatty():
        raise InputError("Nothing was removed, because there is no terminal to ask on. Give --yes.")
    print("Remove? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _require_unused(place: Place, name: str, others: list[History]) -> None:
    if place.is_running(name):
        raise InputError(f"Run {name} is running. `stop {name}` saves and stops it.")
    if why := protected_runs(place.runs).get(name):
        raise InputError(f"Run {name} is {why}. Promote another run, or remove the name with `promote --remove`.")
    if users := [other.name for other in others if _needs(other, name)]:
        raise InputError(f"Run {name} is needed by {' and '.join(users)}. Remove them together, or keep it.")


def _needs(run: History, name: str) -> bool:
    record = run.record
    if name in record.members:
        return run.status != "finished" and not (run.pipeline and name not in (s.run for s in run.pipeline.steps))
    base = record.base or {}
    for source in filter(
        None, [base.get("source"), record.source.get("world_model"), record.config.get("world_model")]
    ):
        parts = PurePosixPath(source).parts
        if split_step(source)[0] == name or {("runs", name), (MODELS_FOLDER, name)} & set(itertools.pairwise(parts)):
            return True
    return False


def _readable(place: Place, name: str) -> History | None:
    try:
        return place.history(name)
    except InputError as error:
        warn(str(error))
        return None


def _pause(place: Place) -> float:
    return 0.2 if isinstance(place, Here) else 2
