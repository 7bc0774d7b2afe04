"""An `hf:` data set at one commit."""

import dataclasses
import functools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from staticfire.config.console import say
from staticfire.config.hub import hub_call, parse_reference
from staticfire.config.storage import json_sha256
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import Row, Wanted
from staticfire.data.readers.decoding import BadRows
from staticfire.data.readers.documents import Document
from staticfire.data.readers.files import WHOLE_DATASET, DataFiles, File, with_datasets
from staticfire.data.readers.formats import file_format
from staticfire.migrations.reading import TODAY, Rules

_READ_BY_FILE = ("json", "parquet", "arrow")
_REQUEST_BYTES = (1 << 16, 1 << 24)


@dataclass
class HubDataset:
    repo: str
    commit: str
    subset: str | None
    split: str
    rules: Rules = TODAY
    bad_rows: BadRows = field(default_factory=BadRows)

    @classmethod
    def resolve(cls, value: str, subset: str | None, split: str | None, rules: Rules = TODAY) -> "HubDataset":
        from huggingface_hub import HfApi

        repo, revision = parse_reference(value)
        info = hub_call(f"find the data set {value}", lambda: HfApi().dataset_info(repo, revision=revision))
        return cls(repo, str(info.sha), subset, split or "train", rules=rules)

    def with_first_split_of(self, preferred: Sequence[str]) -> "HubDataset":
        def splits(datasets: Any) -> list[str]:
            builder = datasets.load_dataset_builder(self.repo, self.subset, revision=self.commit)
            return list(map(str, builder.config.data_files))

        known = with_datasets(self.repo, splits)
        split = next((each for each in preferred if each in known), self.split)
        say(f"Reading the {split} split of hf:{self.repo}.")
        return dataclasses.replace(self, split=split)

    @property
    def label(self) -> str:
        return self.repo.split("/")[1]

    def fingerprint(self) -> str:
        return json_sha256([self.repo, self.commit, self.subset, self.split])

    def documents(self, flags: DataFlags) -> Iterator[Document]:
        return self.contents.documents(flags)

    def rows(self, flags: DataFlags, columns: Wanted) -> Iterator[Row]:
        return self.contents.rows(flags, columns)

    def share_read(self) -> float | None:
        return self.contents.share_read() or None

    @functools.cached_property
    def contents(self) -> DataFiles:
        """Returns the files that the datasets library lists for the split. Our readers fetch only what is used."""
        from huggingface_hub import HfApi

        def listed(datasets: Any) -> tuple[Any, dict[str, int]]:
            builder = datasets.load_dataset_builder(self.repo, self.subset, revision=self.commit)
            if self.split not in (splits := builder.config.data_files):
                raise ValueError(f"It has no split {self.split!r}, but {', '.join(map(str, splits))}.")
            paths = {url: url.partition(f"@{self.commit}/")[2] for url in splits[self.split]}
            folder = posixpath.commonpath([posixpath.dirname(path) for path in paths.values()]) or None
            tree = HfApi().list_repo_tree(self.repo, folder, recursive=True, revision=self.commit, repo_type="dataset")
            sizes = {entry.path: getattr(entry, "size", 0) for entry in tree}
            return builder, {url: sizes.get(path, 0) for url, path in paths.items()}

        builder, sizes = with_datasets(self.repo, listed)
        total = sum(sizes.values())
        formats = {file_format(PurePosixPath(url)) for url in sizes}
        options = [getattr(builder.config, name, None) for name in ("field", "columns", "filters")]
        card_says_more = any(options) or not all(sizes.values()) or "ClassLabel" in repr(builder.info.features)
        if (
            not self.rules.reads_in_pieces
            or card_says_more
            or builder.name not in _READ_BY_FILE
            or formats != {builder.name}
        ):
            return DataFiles([File(f"{self.repo}@{self.commit}@{self.split}", total, WHOLE_DATASET)], self.bad_rows)
        request_bytes = min(max(total // 512, _REQUEST_BYTES[0]), _REQUEST_BYTES[1])
        return DataFiles([File(url, size, builder.name, request_bytes) for url, size in sizes.items()], self.bad_rows)
