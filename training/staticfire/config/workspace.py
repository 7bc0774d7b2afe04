"""Where a stage keeps things: the only part of a job that differs between runners."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import filelock

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.storage import Json


class Cluster(NamedTuple):
    rank: int
    addresses: list[str]


class Workspace:
    """Three folders on this machine. `VolumeWorkspace` is the same thing on Modal's volumes."""

    deadline: float | None = None
    """The Unix time by which the platform needs this process to have paused."""
    rented = False
    """Whether time here costs real money."""
    grace_seconds: float | None = None
    """How long after a signal the platform kills this process, if it does."""
    launch_id: str | None = None
    """Shared by the attempts that a platform makes by itself for one command."""
    call_id: str | None = None
    """The platform's name for the call that this process serves."""
    cluster: Cluster | None = None
    """This machine's place among several. Only the first writes."""
    spread: Callable[[Sequence[Json], int | None], Iterator[None]] | None = None
    """Runs tokenising jobs on at most the given number of other machines, and yields as they finish."""

    def __init__(self, home: Path | str | None = None) -> None:
        self.home = Path(home or os.environ.get("STATICFIRE_HOME") or ".staticfire").expanduser().absolute()
        self.data = self.home / "data"
        self.runs = self.home / "runs"
        self.cache = self.home / "cache"

    def nearest_existing(self) -> Path:
        """Returns the runs folder, or its nearest ancestor that exists."""
        return next(path for path in (self.runs, *self.runs.parents) if path.exists())

    def require_writable(self) -> None:
        nearest = self.nearest_existing()
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{nearest} is not a folder that can be written. Set STATICFIRE_HOME to one that is.")

    def commit(self, only: str | None = None) -> None:
        """Makes what has been written outlive this machine, in all three folders or `only` one. No file may be open."""

    def reload_data(self) -> None:
        """Makes visible what other machines have written to `data`. Call it with no file open."""

    def local_copy(self, folder: Path, after_each_file: Callable[[], None] = lambda: None) -> Path:
        """Returns a folder with the same content, whose files may stay open and be memory-mapped."""
        return folder

    def local_view(self, folder: Path, large: Collection[str], after_each_file: Callable[[], None]) -> Path:
        """Works like `local_copy`, but the files named in `large` may be links, which are fetched when read.

        The folder must be in `data`, to which nothing may be written from then on.
        """
        return self.local_copy(folder, after_each_file)

    def read_data_in_place(self) -> None:
        """Lets files in `data` stay open. Nothing may be written there from now on."""

    def working_folder(self, run_folder: Path) -> Path:
        """Returns where a program that keeps files open should write. The caller copies that to `run_folder`."""
        return run_folder

    @contextmanager
    def scratch(self, key: str) -> Iterator[Path]:
        """Yields an empty folder on local disk, for the holder of the claim on `key`.

        It is named by the key, so that what a killed process left is cleared by the next one.
        """
        folder = self._scratch_root() / key
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder)

    @contextmanager
    def claim(self, key: str, *, wait: bool = False) -> Iterator[None]:
        """Makes this process the only writer of `key`, such as "runs/NAME". A claim ends when its process does."""
        path = self._lock_file(key)
        self.require_writable()
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path)
        try:
            lock.acquire(timeout=0.2)  # `is_claimed` holds it for a moment
        except filelock.Timeout:
            if not wait:
                raise in_use(key) from None
            say(f"Waiting for another process, which is writing {key}.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def is_claimed(self, key: str) -> bool:
        try:
            if self._lock_file(key).exists():
                with filelock.FileLock(self._lock_file(key), blocking=False):
                    pass
        except filelock.Timeout:
            return True
        return False

    def stop_is_requested(self, run: str) -> bool:
        """Returns whether the `stop` command has asked this run to pause. It is cheap enough for every step."""
        return (self.cache / "stops" / run).exists()

    def request_stop(self, run: str, wanted: bool = True) -> None:
        if wanted:
            (self.cache / "stops").mkdir(parents=True, exist_ok=True)
            (self.cache / "stops" / run).touch()
        else:
            (self.cache / "stops" / run).unlink(missing_ok=True)

    def _lock_file(self, key: str) -> Path:
        return self.cache / "locks" / f"{key}.lock"

    def _scratch_root(self) -> Path:
        # Not the system's temporary folder, which may be memory.
        return self.cache / "scratch"


def files_in(root: Path, hidden: bool = True) -> list[Path]:
    """Returns a folder's files, or the file itself. It skips Python's and git's own folders, and the workspace."""
    if root.is_file():
        return [root]
    home = Workspace().home.resolve()
    found = []
    for folder, folders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        folders[:] = [
            name
            for name in folders
            if (hidden or not name.startswith("."))
            and name not in (".git", "__pycache__")
            and not (here / name / "pyvenv.cfg").exists()
            and (here / name).resolve() not in (home, here.resolve(), *here.resolve().parents)
        ]
        found += [here / name for name in files if (hidden or not name.startswith(".")) and (here / name).is_file()]
    return sorted(found)


def in_use(key: str) -> InputError:
    return InputError(
        f"{key} is in use: another process is writing it. Wait for that one, stop it, or name another --run."
    )
