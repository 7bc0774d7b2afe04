"""Writing files so that a crash leaves the old state or the new one, and knowing which on reading.

A *sealed* folder has a manifest.json, written last, with each file's size and hash. Sealing relies
on neither locks nor atomic renames, which Modal's volumes do not promise.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from staticfire.config.errors import InputError, RunError, StaticfireError

MANIFEST = "manifest.json"
MANIFEST_VERSION = 1
LINKS_MARK = ".links"
"""A copy that holds this file has links in place of some files. A reader may replace a link by its target."""

Json = dict[str, Any]


class DamagedError(InputError):
    """A stored file is not what was written."""


@contextmanager
def full_disk_errors(advice: str) -> Iterator[None]:
    """Turns any sign of a full disk into a RunError with this advice.

    Rust libraries report a full disk as an error of their own, and numpy and shutil report it without an errno.
    """
    try:
        yield
    except StaticfireError:
        raise
    except Exception as error:
        numbers = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        named = any(os.strerror(number) in str(error) for number in numbers)
        short_write = isinstance(error, OSError) and "requested and" in str(error)
        if not (named or short_write or getattr(error, "errno", None) in numbers):
            raise
        raise RunError(f"There is no room to write: {error}. {advice}") from error


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_atomically(path: Path, content: bytes | Path) -> None:
    """Replaces `path` atomically with `content`, which is either bytes or a file to copy."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        if isinstance(content, Path):
            shutil.copyfile(content, partial)
        else:
            partial.write_bytes(content)
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _flush(path.parent)


def write_json(path: Path, value: Json) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path, version: int) -> Json:
    """Reads one of our own files, whose `format_version` may be `version` at most."""
    return parse_json(path.read_bytes(), path, version)


def parse_json(content: bytes, path: Path | str, version: int) -> Json:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise DamagedError(f"{path} is damaged: {error}") from error
    return require_known_version(value, path, version)


def require_known_version(value: Any, path: Path | str, version: int) -> Json:
    if not isinstance(value, dict) or not isinstance(value.get("format_version"), int):
        raise DamagedError(f"{path} is damaged: it has no format_version")
    if value["format_version"] > version:
        raise InputError(
            f"{path} has format version {value['format_version']}, and this release reads up to "
            f"{version}. Upgrade Staticfire."
        )
    return value


def seal(folder: Path, hashed: Mapping[str, str] | None = None) -> None:
    """Writes the folder's manifest. `hashed` has the hashes of files that are already flushed and hashed."""
    _write_manifest(folder, folder.rglob("*"), hashed)


def reseal(folder: Path, added: Path, without: Path | None = None) -> None:
    """Rewrites a sealed folder's manifest in one step, to include one subfolder and drop another."""
    kept = {
        name: sha256
        for name, sha256 in verify(folder, hashes=False).items()
        if not (without and (folder / name).is_relative_to(without))
    }
    _write_manifest(folder, [*(folder / name for name in kept), *added.rglob("*")], kept)


def _write_manifest(folder: Path, paths: Iterable[Path], hashed: Mapping[str, str] | None) -> None:
    files = {}
    for path in sorted(filter(Path.is_file, paths)):
        if not (sha256 := (hashed or {}).get(name := path.relative_to(folder).as_posix())):
            _flush(path)
        files[name] = {"bytes": path.stat().st_size, "sha256": sha256 or file_sha256(path)}
    write_json(folder / MANIFEST, {"format_version": MANIFEST_VERSION, "files": files})
    _flush(folder.parent)


def copy_folder(
    source: Path,
    target: Path,
    after_each_file: Callable[[], None] = lambda: None,
    linked: Collection[str] = (),
) -> None:
    """Copies a folder, with symbolic links in place of the files that `linked` names.

    Manifests go last, so that a copy that was cut short never looks sealed.
    """
    for path in sorted(filter(Path.is_file, source.rglob("*")), key=manifests_last):
        (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        if path.relative_to(source).as_posix() in linked:
            (target / LINKS_MARK).touch()
            copy.symlink_to(path.absolute())
            continue
        shutil.copyfile(path, copy)
        after_each_file()


def manifests_last(path: PurePath) -> tuple[bool, int]:
    """Returns a sort key for copying, which puts manifests last, and an inner folder's before an outer one's."""
    return path.name == MANIFEST, -len(path.parts)


def is_sealed(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def verify(folder: Path, *, hashes: bool | Callable[[str], bool] = True) -> dict[str, str]:
    """Returns the files' hashes by name. Raises DamagedError unless the folder is sealed and matches its manifest.

    `hashes` says which files' content is checked, beside their size.
    """
    if not is_sealed(folder):
        raise DamagedError(f"{folder} was never finished: it has no {MANIFEST}")
    files = read_json(folder / MANIFEST, MANIFEST_VERSION).get("files")
    try:
        expected = [(folder / name, entry["bytes"], entry["sha256"]) for name, entry in files.items()]  # type: ignore[union-attr]
    except (AttributeError, KeyError, TypeError) as error:
        raise DamagedError(f"{folder / MANIFEST} is damaged: its list of files is malformed") from error
    if not expected:
        raise DamagedError(f"{folder / MANIFEST} is damaged: it lists no file")
    for path, size, sha256 in expected:
        if not path.is_file():
            raise DamagedError(f"{path} is missing")
        if path.stat().st_size != size:
            raise DamagedError(f"{path} is damaged: it has {path.stat().st_size} bytes, not {size}")
        wanted = hashes(path.relative_to(folder).as_posix()) if callable(hashes) else hashes
        if wanted and (found := file_sha256(path)) != sha256:
            raise DamagedError(f"{path} is damaged: its hash differs from the manifest's, and begins {found[:8]}")
    return {path.relative_to(folder).as_posix(): sha256 for path, _, sha256 in expected}


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
