"""A volume as the laptop sees it. on_modal.py implements this."""

from pathlib import Path
from typing import Any, Protocol


class RemoteVolume(Protocol):
    def names(self, folder: str) -> list[str]:
        """What is directly in a folder; nothing if it does not exist."""

    def walk(self, folder: str) -> list[str]:
        """The paths, below a folder, of all files in it."""

    def read(self, path: str) -> bytes | None: ...

    def upload(self, files: dict[str, Any]) -> None:
        """Store local paths or file objects under these names."""


def download(volume: RemoteVolume, folder: str, names: list[str], into: Path) -> Path:
    """Copy those of a folder's files that exist, in this order."""
    into.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (content := volume.read(f"{folder}/{name}")) is not None:
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            (into / name).write_bytes(content)
    return into
