"""What a `--data` value points at, its fingerprint, and its documents, rows or prompts."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from staticfire.config.console import hushed
from staticfire.config.errors import InputError
from staticfire.config.storage import file_sha256, json_sha256
from staticfire.data.flags import BUILTIN_SOURCE, DataFlags
from staticfire.data.readers.decoding import BadRows, DataFile
from staticfire.data.readers.documents import Columns, Document, Row, clean_cell, cleaned_cells, text_document
from staticfire.data.readers.files import DataFiles, File
from staticfire.data.readers.folders import Listing
from staticfire.data.readers.formats import PLAIN_TEXT, file_format
from staticfire.data.readers.hub_dataset import HubDataset


class Source(Protocol):
    @property
    def label(self) -> str:
        """A short name for people."""

    def fingerprint(self) -> str:
        """Changes when the content does, and not when it is moved or renamed."""

    def documents(self, flags: DataFlags) -> Iterator[Document]: ...

    def share_read(self) -> float | None:
        """How far `documents` has come, if the size is known."""


class RowSource(Source, Protocol):
    bad_rows: BadRows

    @property
    def contents(self) -> DataFiles: ...

    def rows(self, flags: DataFlags, columns: Columns) -> Iterator[Row]:
        """Plain text has none, and is refused."""


def each_source(flags: DataFlags) -> list[DataFlags]:
    """The flags of each source of a mix, without those that are meant for its other sources."""
    if not flags.mix:
        return [flags]
    ingredients = flags.ingredients()
    found = []
    remote = any(each.data.startswith("hf:") for each in ingredients)
    for data, _ in ingredients:
        others = {"mix", *(("subset", "split") if remote and not data.startswith("hf:") else ())}
        if len(ingredients) > 1 and Path(data).is_file() and (file_format(Path(data)) or "text") in PLAIN_TEXT:
            others.add("text_field")
        own = {name: value for name, value in flags.given(DataFlags).items() if name not in others}
        found.append(DataFlags(**own, data=data))
    return found


def open_sources(flags: DataFlags, *, held_out: bool = True, quiet: bool = False) -> tuple[RowSource, RowSource | None]:
    """That of --data, and that of --val-data or of the validation split beside the data, if `held_out` wants one."""
    with hushed(warnings=True) if quiet else contextlib.nullcontext():
        opened = [_with_validation(each, held_out and not flags.val_data) for each in each_source(flags)]
        source = _joined([pair[0] for pair in opened])
        validation = [pair[1] for pair in opened if pair[1]]
        if flags.val_data:
            validation = [_open(flags.val_data, flags, None, False, is_held_out=True)[0]]
    source.bad_rows.most, given = flags.skip_bad_rows or 0, _joined(validation) if validation else None
    if given:
        given.bad_rows = source.bad_rows
    return source, given


def _with_validation(flags: DataFlags, wanted: bool) -> tuple[RowSource, RowSource | None]:
    remote = any(value and value.startswith("hf:") for value in (flags.data, flags.val_data))
    if not remote and (flags.subset or (flags.split and flags.data == BUILTIN_SOURCE)):
        raise InputError("--subset and --split are for hf: data sets. Drop them, or give hf:OWNER/NAME.")
    return _open(flags.data, flags, None if remote else flags.split, wanted)


def _joined(sources: list[RowSource]) -> RowSource:
    """Several as one, for a job that does not mix them."""
    local = [source for source in sources if isinstance(source, LocalFiles)]
    if len(sources) > 1 and len(local) < len(sources):
        raise InputError("This job reads several sources as one, and they must be files or folders.")
    return LocalFiles(local[0].root, [path for each in local for path in each.files]) if sources[1:] else sources[0]


def _open(
    value: str, flags: DataFlags, split: str | None, with_validation: bool, is_held_out: bool = False
) -> tuple[RowSource, RowSource | None]:
    """Only the `hf:` prefix leads to the Hub: a mistyped path is an error."""
    if value == BUILTIN_SOURCE:
        return PythonDocs(), None
    if value.startswith("hf:"):
        return HubDataset.resolve(value, flags.subset, flags.split, flags.first_rules), None
    listing = Listing.of(value, flags.first_rules)
    files, validation = listing.choose(split, is_held_out)
    validation = validation if with_validation else []
    listing.explain(files, validation)
    local = functools.partial(LocalFiles, listing.root, first_rules=flags.first_rules)
    return local(files), local(validation) if validation else None


def content_sha256(path: Path) -> str:
    try:
        return file_sha256(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


@dataclass
class LocalFiles:
    root: Path
    files: list[Path]
    first_rules: bool = False
    bad_rows: BadRows = field(default_factory=BadRows)

    @classmethod
    def find(cls, value: str, *, quiet: bool = False) -> "LocalFiles":
        """Of a folder with splits, the training files."""
        listing = Listing.of(value)
        files, _ = listing.choose(None)
        if not quiet:
            listing.explain(files, [])
        return cls(listing.root, files)

    @property
    def label(self) -> str:
        return self.root.resolve().name.split(".")[0]

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        return json_sha256([(entry.format, content_sha256(Path(entry.location))) for entry in self.contents.entries])

    @functools.cached_property
    def contents(self) -> DataFiles:
        try:
            sizes = [path.stat().st_size for path in self.files]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}.") from error
        entries = [
            File(str(path), size, file_format(path, self.first_rules) or "text")
            for path, size in zip(self.files, sizes, strict=True)
        ]
        return DataFiles(entries, self.bad_rows)

    def documents(self, flags: DataFlags) -> Iterator[Document]:
        return self.contents.documents(flags)

    def rows(self, flags: DataFlags, columns: Columns) -> Iterator[Row]:
        self.contents.require_rows(columns)
        return self.contents.rows(flags, columns)

    def share_read(self) -> float | None:
        return self.contents.share_read()


class PythonDocs:
    """The topics behind `help()`: about half a megabyte of real prose that every Python has."""

    label = "python-docs"

    def __init__(self) -> None:
        self.contents = DataFiles([])
        self.bad_rows = BadRows()

    def text(self) -> str:
        from pydoc_data.topics import topics

        return "\n\n".join(topics[name] for name in sorted(topics))

    def fingerprint(self) -> str:
        return json_sha256(self.text())

    def documents(self, flags: DataFlags) -> Iterator[Document]:
        yield text_document([self.text()], keep_line_breaks=False, verbatim=flags.verbatim)

    def rows(self, flags: DataFlags, columns: Columns) -> Iterator[Row]:
        raise InputError(f"This job needs rows with {' and '.join(columns.layouts[0])}. Give their file as --data.")

    def share_read(self) -> float | None:
        return None


def read_prompts(flags: DataFlags, names: Sequence[str], advice: str = "--text-field") -> list[tuple[str, str]]:
    """Each with its file and line. Its column is `flags.text_field`, or one of `names`."""
    prompts = [(where, text) for where, text in _cells(flags, names, advice) if text]
    if not prompts:
        raise InputError(f"{flags.data} holds no {names[0]}: it is empty, or all its rows are.")
    return prompts


def is_plain_text(source: LocalFiles) -> bool:
    return all(entry.format in PLAIN_TEXT for entry in source.contents.entries)


def text_lines(source: LocalFiles, flags: DataFlags) -> Iterator[tuple[str, str]]:
    """Each with its file and number."""
    for file in (DataFile(path, flags.encoding) for path in source.files):
        lines = enumerate(file.lines(), 1)
        yield from ((file.where(at), line.rstrip("\r\n") if flags.verbatim else clean_cell(line)) for at, line in lines)


def _cells(flags: DataFlags, names: Sequence[str], advice: str) -> Iterator[tuple[str, str]]:
    source = LocalFiles.find(flags.data)
    if is_plain_text(source):
        yield from text_lines(source, flags)
        return
    layouts = [flags.text_field.split("+")] if flags.text_field else [[name] for name in names]
    for row in source.rows(flags, Columns(layouts, advice, optional=["input"] if "instruction" in names else [])):
        yield row.where, "\n\n".join(filter(None, cleaned_cells(row, flags)))
