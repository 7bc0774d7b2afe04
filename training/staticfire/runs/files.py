"""This is one interface to files in a folder, on a Modal volume or in a Hub repo. Paths have forward slashes."""

import contextlib
import json
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from staticfire.config.errors import UnreachableError
from staticfire.config.storage import MANIFEST, DamagedError, manifests_last, verify, write_atomically

Content = Path | bytes


class Files(ABC):
    """A file store that does not answer raises UnreachableError, and never reports the file as missing."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Lists what is directly in a folder, and nothing if it does not exist."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size in bytes of every file in a folder, by its path below that folder."""

    @abstractmethod
    def fetch(self, path: str, target: Path) -> bool:
        """Copies a file to `target`, and returns False if there is no such file."""

    @abstractmethod
    def upload(self, files: Mapping[str, Content]) -> None:
        """Stores the contents under their paths. Manifests go last, so that a partial folder never looks sealed."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    def walk(self, folder: str) -> list[str]:
        return sorted(self.sizes(folder))

    def read_bytes(self, path: str, start: int = 0) -> bytes | None:
        with tempfile.TemporaryDirectory() as scratch:
            return target.read_bytes()[start:] if self.fetch(path, target := Path(scratch, "file")) else None

    def download(self, folder: str, names: Iterable[str], into: Path) -> Path:
        """Copies those of a folder's files that exist, in this order."""
        into.mkdir(parents=True, exist_ok=True)
        for name in names:
            self.fetch(f"{folder}/{name}", into / name)
        return into

    def send(self, source: Path, folder: str) -> None:
        """Uploads all that is in a local folder."""
        paths = filter(Path.is_file, source.rglob("*"))
        self.upload({f"{folder}/{path.relative_to(source).as_posix()}": path for path in paths})


@dataclass(frozen=True)
class FolderFiles(Files):
    root: Path

    def names(self, folder: str) -> list[str]:
        return sorted(path.name for path in (self.root / folder).glob("*"))

    def sizes(self, folder: str) -> dict[str, int]:
        paths = (path for path in (self.root / folder).rglob("*") if not path.is_dir())
        return {path.relative_to(self.root / folder).as_posix(): path.lstat().st_size for path in paths}

    def fetch(self, path: str, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(self.root / path, target)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise UnreachableError(f"Could not copy {self.root / path}: {error.strerror}.") from error
        return True

    def read_bytes(self, path: str, start: int = 0) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), (self.root / path).open("rb") as file:
            file.seek(start)
            return file.read()
        return None

    def upload(self, files: Mapping[str, Content]) -> None:
        for name in sorted(files, key=lambda name: manifests_last(Path(name))):
            try:
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self.root / name, files[name])
            except OSError as error:
                raise UnreachableError(f"Could not write {self.root / name}: {error.strerror}.") from error

    def remove(self, path: str) -> None:
        if (target := self.root / path).is_symlink() or target.is_file():
            target.unlink()
        elif target.exists():
            shutil.rmtree(target)


def fetch_sealed(files: Files, folder: str, into: Path) -> Path:
    """Downloads a sealed folder, and raises DamagedError unless it matches its manifest."""
    manifest = into / f".{MANIFEST}.partial"
    if not files.fetch(f"{folder}/{MANIFEST}", manifest):
        raise DamagedError(f"{folder} has no {MANIFEST}")
    try:
        names = [PurePosixPath(name) for name in json.loads(manifest.read_bytes())["files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{folder}/{MANIFEST} is damaged") from error
    if any(name.is_absolute() or ".." in name.parts for name in names):
        raise DamagedError(f"{folder}/{MANIFEST} names a file outside its folder")
    files.download(folder, map(str, names), into)
    manifest.rename(into / MANIFEST)
    try:
        verify(into)
    except DamagedError as error:
        (into / MANIFEST).unlink()
        raise DamagedError(str(error).replace(str(into), folder)) from error
    return into
