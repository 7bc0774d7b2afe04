"""The two places that keep runs, this machine and Modal, behind one interface for `logs`, `stop` and `rm`."""

import shutil
from dataclasses import dataclass
from typing import Protocol

from staticfire.cli.listing import History, find_history, local_names, remote_name, remote_names
from staticfire.cloud.volume_workspace import is_leased, stop_key
from staticfire.config.workspace import Workspace
from staticfire.models.of_runs import MODELS_FOLDER


class Place(Protocol):
    label: str

    def names(self) -> list[str]: ...
    def history(self, name: str) -> History: ...
    def is_running(self, name: str) -> bool: ...
    def request_stop(self, name: str) -> None: ...

    def read(self, name: str, file: str, start: int) -> bytes:
        """A run's file from this byte on. Nothing if it does not exist."""

    def size(self, name: str) -> int:
        """The bytes that `remove` frees."""

    def remove(self, name: str) -> None:
        """With the models that were made from its checkpoints."""


@dataclass
class Here:
    workspace: Workspace
    label: str = "on this machine"

    def names(self) -> list[str]:
        return local_names(self.workspace)

    def history(self, name: str) -> History:
        return find_history(name, self.workspace, None)

    def is_running(self, name: str) -> bool:
        return self.workspace.is_claimed(f"runs/{name}")

    def request_stop(self, name: str) -> None:
        self.workspace.request_stop(name)

    def read(self, name: str, file: str, start: int) -> bytes:
        if not (path := self.workspace.runs / name / file).is_file():
            return b""
        with path.open("rb") as opened:
            opened.seek(start)
            return opened.read()

    def size(self, name: str) -> int:
        folders = self.workspace.runs / name, self.workspace.cache / MODELS_FOLDER / name
        return sum(path.lstat().st_size for folder in folders for path in folder.rglob("*") if not path.is_dir())

    def remove(self, name: str) -> None:
        with self.workspace.claim(f"runs/{name}"):
            if (run := self.workspace.runs / name).is_symlink():
                run.unlink()
            for folder in (run, self.workspace.cache / MODELS_FOLDER / name):
                if folder.exists():
                    shutil.rmtree(folder)


class OnModal:
    label = "on Modal"

    def __init__(self, workspace: Workspace) -> None:
        from staticfire.cloud import on_modal

        self._workspace, self._errors, self._shared = workspace, on_modal.modal_errors, on_modal.shared_dict()
        self.runs = on_modal.VolumeFiles("staticfire-runs", create=False)
        self._models = on_modal.VolumeFiles("staticfire-cache", MODELS_FOLDER, create=False)

    @classmethod
    def if_logged_in(cls, workspace: Workspace) -> "OnModal | None":
        from staticfire.cloud.on_modal import is_logged_in

        return cls(workspace) if is_logged_in() else None

    def names(self) -> list[str]:
        return remote_names(self.runs)

    def history(self, name: str) -> History:
        return find_history(f"modal:{name}", self._workspace, self.runs, self.is_running)

    def is_running(self, name: str) -> bool:
        with self._errors():
            return is_leased(self._shared, f"runs/{name}")

    def request_stop(self, name: str) -> None:
        with self._errors():
            self._shared.put(stop_key(name), True)

    def read(self, name: str, file: str, start: int) -> bytes:
        return (self.runs.read(f"{name}/{file}") or b"")[start:]

    def size(self, name: str) -> int:
        return sum(size for volume in (self.runs, self._models) for size in volume.sizes(name).values())

    def remove(self, name: str) -> None:
        self.request_stop(name)  # for a container that is on its way
        for volume in (self.runs, self._models):
            volume.remove(name)


def locate(value: str, workspace: Workspace) -> tuple[Place, str]:
    """`modal:NAME` is the run on Modal. Without that, one on this machine comes first."""
    if value in (local := local_names(workspace)):
        return Here(workspace), value
    modal = OnModal.if_logged_in(workspace)
    name = remote_name(value.removeprefix("modal:"), modal.runs if modal else None, local)
    assert modal
    return modal, name
