"""Files somewhere: in a folder, on a Modal volume or in a Hub repo. Paths have forward slashes."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

from staticfire.config.errors import UnreachableError
from staticfire.config.storage import MANIFEST, DamagedError, copy_folder, verify


class Files(Protocol):
    """What does not answer raises UnreachableError. It never passes for what does not exist."""

    def names(self, folder: str) -> list[str]:
        """What is directly in a folder; nothing if it does not exist."""

    def fetch(self, path: str, target: Path) -> bool:
        """False if there is no such file."""

    def send(self, source: Path, folder: str) -> None:
        """All that is in a local folder."""

    def remove(self, folder: str) -> None: ...


@dataclass(frozen=True)
class FolderFiles:
    root: Path

    def names(self, folder: str) -> list[str]:
        return sorted(path.name for path in (self.root / folder).glob("*"))

    def fetch(self, path: str, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(self.root / path, target)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise UnreachableError(f"Could not copy {self.root / path}: {error.strerror}.") from error
        return True

    def send(self, source: Path, folder: str) -> None:
        try:
            copy_folder(source, self.root / folder, durable=True)
        except OSError as error:
            raise UnreachableError(f"Could not write {self.root / folder}: {error.strerror}.") from error

    def remove(self, folder: str) -> None:
        if (self.root / folder).exists():
            shutil.rmtree(self.root / folder)


def fetch_sealed(files: Files, folder: str, into: Path) -> Path:
    """Raises DamagedError unless what arrives is what its manifest says."""
    manifest = into / f".{MANIFEST}.partial"
    if not files.fetch(f"{folder}/{MANIFEST}", manifest):
        raise DamagedError(f"{folder} has no {MANIFEST}")
    try:
        names = [PurePosixPath(name) for name in json.loads(manifest.read_bytes())["files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{folder}/{MANIFEST} is damaged") from error
    if any(name.is_absolute() or ".." in name.parts for name in names):
        raise DamagedError(f"{folder}/{MANIFEST} names a file outside its folder")
    for name in names:
        files.fetch(f"{folder}/{name}", into / name)
    manifest.rename(into / MANIFEST)
    try:
        verify(into)
    except DamagedError as error:
        (into / MANIFEST).unlink()
        raise DamagedError(str(error).replace(str(into), folder)) from error
    return into


def read_bytes(files: Files, path: str, scratch: Path) -> bytes | None:
    target = scratch / "read" / path
    return target.read_bytes() if files.fetch(path, target) else None
