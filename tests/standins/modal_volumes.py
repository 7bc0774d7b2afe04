"""A Modal container's workspace inside the test's own process, for behaviour that needs no client."""

import os
from pathlib import Path

from staticfire.cloud.volume_workspace import VolumeWorkspace


class Shared(dict):
    """As much of `modal.Dict` as leases use."""

    def put(self, key, value, skip_if_exists=False):
        if skip_if_exists and key in self:
            return False
        self[key] = value
        return True


class Volume:
    """A commit reloads the volume, which fails while this process has a file on it open."""

    def __init__(self, folder):
        self.folder, self.on_commit = folder, lambda: None

    def commit(self):
        self.on_commit()
        self.reload()

    def reload(self):
        targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        if any(f"{self.folder}/" in text for text in [*targets, Path("/proc/self/maps").read_text()]):
            raise RuntimeError("there are open files preventing the operation")


def container_workspace(home, launch="launch"):
    """Returns the workspace of a new container, and its volumes by name."""
    volumes = {name: Volume(home / name) for name in ("data", "runs", "cache")}
    return VolumeWorkspace(home, volumes, Shared(), "call", launch, None), volumes
