"""Keeps a folder on a volume equal to one on local disk, where a script may hold files open."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

Stamps = dict[Path, tuple[int, int]]
"""Each file's time of change and its size, by its path from the folder."""


class Mirror:
    """If both are the same folder, it only lists that."""

    def __init__(self, working: Path, stored: Path, after_each_file: Callable[[], None]) -> None:
        self._working, self._stored, self._after_each_file = working, stored, after_each_file
        working.mkdir(parents=True, exist_ok=True)
        if working != stored:
            self._copy(stored, working, stamps(stored))
        self._copied = stamps(working)

    @property
    def bytes(self) -> int:
        """What a last `store` might have to copy."""
        return 0 if self._working == self._stored else sum(size for _, size in self._copied.values())

    def store(self) -> None:
        """Files go in the order in which they were written, and deletions last, so a cut leaves what a crash might."""
        if self._working == self._stored:
            return
        now = stamps(self._working)
        if not self._copy(self._working, self._stored, dict(now.items() - self._copied.items())):
            self._copied = dict.fromkeys(now, (0, 0)) | self._copied  # so that the next round clears what arrived
            return
        for name in self._copied.keys() - now.keys():
            (self._stored / name).unlink(missing_ok=True)
            for parent in (self._stored / parent for parent in name.parents[:-1]):
                if parent.is_dir() and not any(parent.iterdir()):
                    parent.rmdir()
        self._copied = now

    def _copy(self, source: Path, target: Path, files: Stamps) -> bool:
        """Returns False if the script removed a file meanwhile."""
        for name in sorted(files, key=files.__getitem__):
            (partial := target / name.with_name(f".{name.name}.partial")).parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
            try:
                shutil.copy2(source / name, partial, follow_symlinks=False)
            except FileNotFoundError:
                partial.unlink(missing_ok=True)
                return False
            partial.replace(target / name)
            self._after_each_file()
        return True


def stamps(folder: Path) -> Stamps:
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        paths = [Path(parent, name) for name in (*files, *folders)]
        for path in (path for path in paths if path.is_symlink() or path.is_file()):
            try:
                stat = path.lstat()
            except FileNotFoundError:  # the script has just removed it
                continue
            found[path.relative_to(folder)] = stat.st_mtime_ns, stat.st_size
    return found
