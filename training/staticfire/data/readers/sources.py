"""This module opens the source that `--data` names, fingerprints it, and reads its documents, rows or prompts."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from staticfire.config.console import hushed
from staticfire.config.errors import InputError
from staticfire.config.storage import file_sha256, json_sha256
from staticfire.data.flags import BUILTIN_SOURCE, DataFlags
from staticfire.data.readers.columns import AFTER_THE_PROMPT, PROMPTS, Columns, Row, combined
from staticfire.data.readers.decoding import BadRows, DataFile
from staticfire.data.readers.documents import Document, clean_cell, cleaned_cells, text_document
from staticfire.data.readers.files import DataFiles, File
from staticfire.data.readers.folders import Listing
from staticfire.data.readers.formats import PLAIN_TEXT, file_format
from staticfire.data.readers.hub_dataset import HubDataset
from staticfire.migrations.reading import TODAY, Rules


class Source(Protocol):
    @property
    def label(self) -> str:
        """Returns a short name to show to users."""

    def fingerprint(self) -> str:
        """Returns a hash that changes with the content, and not when the source is moved or renamed."""

    def documents(self, flags: DataFlags) -> Iterator[Document]: ...

    def share_read(self) -> float | None:
        """Returns the share of the source that `documents` has read, if the size is known."""


class RowSource(Source, Protocol):
    bad_rows: BadRows

    @property
    def contents(self) -> DataFiles: ...

    def rows(self, flags: DataFlags, columns: Columns) -> Iterator[Row]:
        """Yields the source's rows, and raises for plain text, which has none."""


def each_source(flags: DataFlags) -> list[DataFlags]:
    """Returns the flags of each source of a mix, without those that are meant for its other sources."""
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
        found.append(DataFlags(**own, data=data).under(flags.rules))
    return found


def open_sources(
    flags: DataFlags, *, rows: bool = False, to_score: bool = False, quiet: bool = False
) -> tuple[RowSource, RowSource | None]:
    """Opens --data, and --val-data or else the validation split beside the data.

    `rows` says that the job reads no source code. Data `to_score` is all held out: of a folder, it is the test split.
    """
    with hushed(warnings=True) if quiet else contextlib.nullcontext():
        preferred = ("test", "validation", "train") if to_score else ()
        opened = [_open_data(each, rows, preferred, not (to_score or flags.val_data)) for each in each_source(flags)]
        source = _joined([pair[0] for pair in opened])
        validation = [pair[1] for pair in opened if pair[1]]
        if flags.val_data:
            validation = [_open(flags.val_data, flags, None, rows, ("validation", "train", "test"), False)[0]]
    source.bad_rows.most = flags.skip_bad_rows or 0
    given = _joined(validation) if validation else None
    if given:
        given.bad_rows = source.bad_rows
    return source, given


def _open_data(
    flags: DataFlags, rows: bool, preferred: Sequence[str], with_validation: bool
) -> tuple[RowSource, RowSource | None]:
    remote = any(value and value.startswith("hf:") for value in (flags.data, flags.val_data))
    if not remote and (flags.subset or (flags.split and flags.data == BUILTIN_SOURCE)):
        raise InputError("--subset and --split are for hf: data sets. Drop them, or give hf:OWNER/NAME.")
    if flags.data.startswith("hf:") and preferred and not flags.split:
        return HubDataset.resolve(flags.data, flags.subset, None).with_first_split_of(preferred), None
    return _open(flags.data, flags, None if remote else flags.split, rows, preferred, with_validation)


def _joined(sources: list[RowSource]) -> RowSource:
    """Joins several sources into one, for a job that does not mix them."""
    local = [source for source in sources if isinstance(source, LocalFiles)]
    if len(sources) > 1 and len(local) < len(sources):
        raise InputError("This job reads several sources as one, and they must be files or folders.")
    if len(sources) == 1:
        return sources[0]
    partitions = {path: values for each in local for path, values in each.partitions.items()}
    return dataclasses.replace(local[0], files=[path for each in local for path in each.files], partitions=partitions)


def _open(
    value: str, flags: DataFlags, split: str | None, rows: bool, preferred: Sequence[str], with_validation: bool
) -> tuple[RowSource, RowSource | None]:
    """Opens a source and its validation split. Only `hf:` leads to the Hub, so a mistyped path is an error."""
    if value == BUILTIN_SOURCE:
        return PythonDocs(), None
    if value.startswith("hf:"):
        return HubDataset.resolve(value, flags.subset, flags.split, flags.rules), None
    listing = Listing.of(value, flags.rules, rows)
    files, validation = listing.choose(split, preferred)
    validation = validation if with_validation else []
    listing.explain(files, validation)
    partitions = {path: listing.partition(path) for path in listing.files} if flags.rules.checks_folder_names else {}
    local = functools.partial(LocalFiles, listing.root, rules=flags.rules, partitions=partitions)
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
    rules: Rules = TODAY
    bad_rows: BadRows = field(default_factory=BadRows)
    partitions: Mapping[Path, tuple[tuple[str, str | None], ...]] = field(default_factory=dict)

    @classmethod
    def find(cls, value: str, *, quiet: bool = False) -> "LocalFiles":
        """Finds the files that `value` names. In a folder with splits, it takes the training files."""
        listing = Listing.of(value, for_rows=True)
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
        entries = self.contents.entries
        return json_sha256(
            [(entry.format, content_sha256(Path(entry.location)), *entry.partition) for entry in entries]
        )

    @functools.cached_property
    def contents(self) -> DataFiles:
        try:
            sizes = [path.stat().st_size for path in self.files]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}.") from error
        entries = [
            File(
                str(path),
                size,
                file_format(path, self.rules) or "text",
                partition=self.partitions.get(path, ()),
                has_company=len(self.files) > 1,
            )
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
    """This built-in source holds the topics of `help()`: about half a megabyte of real prose that every Python has."""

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
    """Returns each prompt with its file and line. Its column is `flags.text_field`, or one of `names`."""
    prompts = [(where, text) for where, text in _cells(flags, names, advice) if text]
    if not prompts:
        raise InputError(f"{flags.data} holds no {names[0]}: it is empty, or all its rows are.")
    return prompts


def is_plain_text(source: LocalFiles) -> bool:
    return all(entry.format in PLAIN_TEXT for entry in source.contents.entries)


def text_lines(source: LocalFiles, flags: DataFlags) -> Iterator[tuple[str, str]]:
    """Yields each line of the files, with its file name and line number."""
    for file in (DataFile(path, flags.encoding) for path in source.files):
        lines = enumerate(file.lines(), 1)
        yield from ((file.where(at), line.rstrip("\r\n") if flags.verbatim else clean_cell(line)) for at, line in lines)


def _cells(flags: DataFlags, names: Sequence[str], advice: str) -> Iterator[tuple[str, str]]:
    source = LocalFiles.find(flags.data)
    if is_plain_text(source):
        yield from text_lines(source, flags)
        return
    if flags.text_field:
        columns = Columns([flags.text_field.split("+")], advice)
    else:
        beside = AFTER_THE_PROMPT if "prompt" in names else ()
        columns = Columns(combined(names), advice, beside, fallbacks=[combined(PROMPTS), [["input"]]])
    for row in source.rows(flags, columns):
        yield row.where, "\n\n".join(filter(None, cleaned_cells(row, flags)))
