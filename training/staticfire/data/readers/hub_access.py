"""Reading a Hub data set: a file by ranges of bytes, or rows through the datasets library."""

import io
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from staticfire.config.errors import InputError, StaticfireError, UnreachableError
from staticfire.config.hub import diagnose, hub_call
from staticfire.data.readers.columns import Row, Wanted, require_columns, unused_columns
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.tables import as_meant, class_names_of

T = TypeVar("T")


class _Ranges(io.RawIOBase):
    """Each read is one request, with the Hub's retries."""

    def __init__(self, url: str, size: int) -> None:
        from huggingface_hub import HfFileSystem

        self._url, self._size, self._position = url, size, 0
        self._file = hub_call(f"open {url}", lambda: HfFileSystem().open(url, "rb", cache_type="none", size=size))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        def fetch() -> bytes:
            self._file.seek(self._position)
            return self._file.read(len(buffer))

        content = hub_call(f"read {self._url}", fetch)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_on_hub(url: str, size: int, request_bytes: int) -> BinaryIO:
    return io.BufferedReader(_Ranges(url, size), request_bytes)


def with_datasets(repo: str, call: Callable[[Any], T]) -> T:
    """Runs `call(datasets)`."""
    import datasets

    try:
        return hub_call(f"read hf:{repo}", lambda: call(datasets))
    except Exception as error:
        raise _explained(repo, error) from error


def streamed_rows(
    file: DataFile, repo: str, commit: str, subset: str | None, split: str, wanted: Wanted
) -> Iterator[Row]:
    """Of a data set in any format that the library knows. `file` is told how far they have come."""
    rows = with_datasets(repo, lambda lib: lib.load_dataset(repo, subset, split=split, revision=commit, streaming=True))
    total = getattr((rows.info.splits or {}).get(split), "num_examples", None)
    labels = class_names_of(rows.features.to_dict()) if rows.features and not file.first_rules else {}
    try:
        for number, cells in enumerate(rows, 1):
            file.share_read = number / total if total else 0
            where, names = f"hf:{repo}, row {number}", list(cells)
            positions = require_columns(names, wanted, where)
            picked = {name: as_meant(cells[name], labels.get(name)) for name in (names[i] for i in positions)}
            yield Row(where, picked, unused_columns(names, positions))
    except Exception as error:
        raise _explained(repo, error) from error


def _explained(repo: str, error: Exception) -> Exception:
    if isinstance(error, StaticfireError):
        return error
    if isinstance(error, ValueError | FileNotFoundError | RuntimeError):
        return InputError(f"Could not read hf:{repo}: {error} Check --subset and --split.")
    return UnreachableError(f"Could not read hf:{repo}: {diagnose(f'read hf:{repo}', error)[0]}.")
