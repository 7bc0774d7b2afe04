"""What every store offers, and the simplest one: a folder, whose state a file lock makes atomic."""

import os
from abc import abstractmethod
from collections.abc import Callable

import filelock

from staticfire.campaign.state import State
from staticfire.config.errors import InputError
from staticfire.config.storage import write_atomically
from staticfire.runs.files import Files, FolderFiles

STATE_FILE = "campaign.json"


class Store(Files):
    """A campaign's state and files. Paths are relative to a folder with the campaign's name."""

    @abstractmethod
    def check(self) -> None:
        """Refuses a store that this supervisor cannot write. It changes nothing."""

    @abstractmethod
    def read(self) -> State | None:
        """Returns the latest state, or None only if the campaign has never begun."""

    @abstractmethod
    def replace(self, state: State) -> bool:
        """Stores the state in one atomic step, and only if the stored revision is the one before it."""

    def free_removed(self, folder: str, is_removed: Callable[[str], bool]) -> None:
        """Frees any storage that removed entries of a folder still use. `is_removed` is asked about their names."""


def follows(state: State, stored: State | None) -> bool:
    return state.revision == (stored.revision if stored else 0) + 1


def encoded(state: State) -> bytes:
    return state.model_dump_json(indent=1).encode() + b"\n"


class FolderStore(FolderFiles, Store):
    def check(self) -> None:
        nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"The store {self.root.parent} cannot be written: see {nearest}.")

    def read(self) -> State | None:
        path = self.root / STATE_FILE
        return State.parse(path.read_bytes(), str(path)) if path.exists() else None

    def replace(self, state: State) -> bool:
        self.root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.root / f"{STATE_FILE}.lock"):
            if fits := follows(state, self.read()):
                write_atomically(self.root / STATE_FILE, encoded(state))
        return fits
