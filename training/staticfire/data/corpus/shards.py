"""Token streams on disk: little-endian ids in numbered files, read through memory maps.

On Modal a shard may be a link to a volume. Rows are shuffled over the whole corpus, so the first steps touch most
shards, and waiting for each would be as slow as copying them all. Instead a read takes only its own bytes from the
volume, and starts a copy of that shard in the background. All state is in the folder, so that the processes of one
machine share the copies.
"""

import copy
import hashlib
import itertools
import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import ArrayLike, NDArray

from staticfire.config.console import warn
from staticfire.config.storage import LINKS_MARK

_COPIES_AT_ONCE = threading.Semaphore(4)


class Shard:
    """One file of token ids. With `keep`, a shard that is a link to a volume is replaced by a local copy once read."""

    def __init__(self, path: Path, dtype: np.dtype[Any], keep: bool, mapped: bool = True) -> None:
        self._path = path
        self._dtype = dtype
        self._mapped = mapped
        self.length = path.stat().st_size // dtype.itemsize
        self._linked = (path.parent / LINKS_MARK).exists()
        self._map = None if self._linked or not mapped else np.memmap(path, dtype, mode="r")
        # The thread refers back to the shard, which would keep a mapped file open until garbage is collected.
        copies = keep and self._linked
        self._copier = threading.Thread(target=self._copy, name="shard-copy", daemon=True) if copies else None
        self._starting = threading.Lock()

    @property
    def is_local(self) -> bool:
        return not (self._linked and self._path.is_symlink())

    def read(self, offset: int, length: int) -> NDArray[Any]:
        """Returns at most `length` ids: fewer if the shard ends first."""
        if self._map is None and self._mapped and self.is_local:
            self._map = np.memmap(self._path, self._dtype, mode="r")
        if self._map is not None:
            return self._map[offset : offset + length]
        with self._starting:
            if self._copier and self._copier.ident is None and not self.is_local:
                self._copier.start()
        size = min(length, self.length - offset) * self._dtype.itemsize
        with self._path.open("rb") as file:
            file.seek(offset * self._dtype.itemsize)
            content = file.read(size)
        if len(content) != size:
            raise OSError(f"{self._path.resolve()} became shorter while it was being read")
        return np.frombuffer(content, self._dtype)

    def _copy(self) -> None:
        partial = self._path.with_name(f".{self._path.name}.partial")
        try:
            with _COPIES_AT_ONCE, filelock.FileLock(partial.with_suffix(".lock"), blocking=False):
                try:
                    if not self.is_local:
                        shutil.copyfile(self._path, partial)
                        partial.replace(self._path)
                finally:
                    partial.unlink(missing_ok=True)
        except filelock.Timeout:
            return  # another process is copying it
        except OSError as error:
            warn(f"Could not copy {self._path.name} to this machine: {error}. It is read from the volume instead.")


SHARD_TOKENS = 1 << 28
MOST_CACHED_BYTES = 256 << 30
"""Half of a Modal container's disk. The rest of a longer stream is always read from its volume."""
_READS_AT_ONCE = 32
_MOST_MAPS = 48  # each keeps a file open, and macOS allows a process 256


def dtype_for(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


class ShardWriter:
    def __init__(self, folder: Path, split: str, dtype: str, shard_tokens: int = SHARD_TOKENS) -> None:
        self._folder = folder
        self._split = split
        self._shard_tokens = shard_tokens
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._digest = hashlib.sha256()
        self._shards: list[str] = []
        self.tokens = 0

    def write(self, ids: ArrayLike) -> None:
        rest = np.asarray(ids, self._dtype)
        self._digest.update(rest.tobytes())
        while len(rest):
            index, used = divmod(self.tokens, self._shard_tokens)
            if not used:
                self._shards.append(f"{self._split}_{index:05}.bin")
            part, rest = np.split(rest, [self._shard_tokens - used])
            with (self._folder / self._shards[-1]).open("ab") as file:
                file.write(part.tobytes())
            self.tokens += len(part)

    def summary(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "sha256": self._digest.hexdigest(), "shards": self._shards}


class TokenStream:
    """Shards read as one sequence."""

    def __init__(self, paths: list[Path], dtype: str) -> None:
        kind = np.dtype(dtype).newbyteorder("<")
        ends = itertools.accumulate(path.stat().st_size for path in paths)
        mapped = len(paths) <= _MOST_MAPS
        self._shards = [Shard(p, kind, end <= MOST_CACHED_BYTES, mapped) for p, end in zip(paths, ends, strict=True)]
        self._starts = np.cumsum([0, *(shard.length for shard in self._shards)])
        self._offset = 0
        self._length = int(self._starts[-1])

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        """Returns `length` tokens from `start`, wrapping around at the end."""
        tokens = np.empty(length, np.int64)
        filled = 0
        while filled < length:
            position = self._offset + (start + filled) % len(self)
            wanted = min(length - filled, self._offset + len(self) - position)
            index = int(np.searchsorted(self._starts, position, "right")) - 1
            part = self._shards[index].read(position - int(self._starts[index]), wanted)
            tokens[filled : filled + len(part)] = part
            filled += len(part)
        return tokens

    def read_many(self, spans: Sequence[tuple[int, int]]) -> list[NDArray[np.int64]]:
        """Returns the tokens of each (start, length). Reads from a volume wait for the network, so they overlap."""
        if all(shard.is_local for shard in self._shards):
            return [self.read(*span) for span in spans]
        with ThreadPoolExecutor(_READS_AT_ONCE, "shard-read") as threads:
            return list(threads.map(lambda span: self.read(*span), spans))

    def part(self, start: int, end: int) -> "TokenStream":
        """Returns the tokens from `start` to `end` as a stream of their own, which wraps around at its end."""
        part = copy.copy(self)
        part._offset = self._offset + start
        part._length = end - start
        return part
