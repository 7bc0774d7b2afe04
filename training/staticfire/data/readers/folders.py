"""Which files a path or a glob means, and which split each belongs to by the Hub's conventions."""

import codecs
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import did_you_mean
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.formats import FORMATS, PLAIN_TEXT, bare_name, file_format, is_source_code
from staticfire.migrations.reading import RULES, TODAY, Rules

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_FILLERS = ("", "data", "dataset", "set", "split", "part", "shard", "rows", "v")
_MOSTLY_SPLITS = {"test", "val", "valid", "validation", "eval"}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|markdown|rst|txt))?"
    r"|(config|dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f_of]+\.arrow"
)
_NEVER_DATA = (".", "~$", "__MACOSX")
_LEAST_SHARE_OF_CODE = 0.25
_LEAST_SHARE_OF_ROWS = 0.1
"""A share of the code's size. A folder with more rows than that near its top is data."""
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def existing_path(value: str) -> Path:
    path = Path(os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on an over-long name
        siblings = [str(other) for other in path.parent.iterdir()] if os.path.isdir(path.parent) else []  # noqa: PTH112
        hint = did_you_mean(str(path), siblings) or " Check the path; for the Hub, write hf:OWNER/NAME."
        raise InputError(f"{value}: no such file or folder.{hint}")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{value} is a pipe or a device, and data is read twice. Save it to a file.")
    return path


def split_glob(value: str) -> tuple[Path, str | None]:
    """Returns the file or folder that a value names, and the pattern within it. An existing name is never a pattern."""
    parts = Path(expanded := os.path.expanduser(value)).parts  # noqa: PTH111 - as above
    if os.path.lexists(expanded) or not re.search(r"[*?[]", value):
        return existing_path(value), None
    fixed = next(count for count in range(len(parts)) if not os.path.lexists(Path(*parts[: count + 1])))
    return Path(*parts[:fixed]), "/".join(parts[fixed:])


@dataclass(frozen=True)
class Listing:
    root: Path
    files: list[Path]
    """The files that can be read, of every split, in name order."""
    about: Sequence[Path] = ()
    """A README, and what else describes the data."""
    foreign: Sequence[Path] = ()
    splits: Mapping[Path, str] | None = None
    """The split of each file, unless the folder cannot have any."""
    is_code: bool = False

    @classmethod
    def of(cls, value: str, rules: Rules = TODAY, for_rows: bool = False) -> "Listing":
        """Lists the files that a path or a glob means. With `for_rows`, source code never counts as data."""
        root, pattern = split_glob(value)
        if root.is_file() and not pattern:
            return cls(root, [root])
        visible = _matches(root, pattern, value, rules) if pattern else list(_walk(root, set(), rules))
        if not rules.knows_folders:
            return cls(root, [path for path in visible if file_format(path, rules)])._not_empty()
        about = {path for path in visible if _ABOUT_THE_DATA.fullmatch(path.name.lower())}
        about = set() if pattern and len(about) == len(visible) else about  # which are then what is asked for
        rest = [path for path in visible if path not in about]
        if code := not for_rows and _is_code(root, rest, rules):
            about = {path for path in about if path.parent == root}
            files = [p for p in visible if p not in about and (is_source_code(p) or file_format(p) in PLAIN_TEXT)]
        else:
            files = [path for path in rest if file_format(path, rules)]
        files = [path for path in visible if path not in about] if pattern else files
        foreign = sorted(set(visible) - about - set(files))
        return cls(
            root, files, sorted(about), foreign, None if code else _splits(root, files, rules), code
        )._not_empty()

    def choose(self, split: str | None, preferred: Sequence[str] = ()) -> tuple[list[Path], list[Path]]:
        """Returns the files to read, and the validation files that go with them.

        Without a `split`, held-out data is the first of the `preferred` splits that the folder has.
        """
        if split == "all":
            return self.files, []
        if split and self.splits is None:
            raise InputError(
                f"--subset and --split are for hf: data sets and folders of data, not {self.root}. Drop them."
            )
        if split:
            named = self._named(split)
            if not named:
                raise InputError(f"{self.root} has no file or folder that is named for the split {split!r}.")
            return named, self._of_split("validation") if _SPLIT_OF_WORD.get(split) == "train" else []
        if doubtful := [path for path, own in (self.splits or {}).items() if own.startswith("perhaps")]:
            raise InputError(
                f"In {self.root}, {self._few(doubtful)} may be held-out data, or named for a topic. To read every "
                "file, give --split all. To leave it out, give --split train."
            )
        training, validation, test = map(self._of_split, _SPLIT_WORDS)
        if preferred:
            return next(filter(None, map(self._of_split, preferred))), []
        if not training and validation and test:
            raise InputError(f"{self.root} has a validation and a test split, and no other. Choose one with --split.")
        return (training, validation) if training else (validation or test, [])

    def explain(self, chosen: Sequence[Path], validation: Sequence[Path]) -> None:
        """Tells the user which files are read, held out and left out."""
        other = sorted({*self.files} - {*chosen, *validation})
        if self.root.is_dir():
            kinds = {
                "read as source code" if self.is_code else "read": chosen,
                "held out, as the validation split": validation,
                "left out, as another split": other,
                "left out, as a description of the data": self.about,
            }
            say(f"In {self.root}: " + "; ".join(f"{how}: {self._few(p)}" for how, p in kinds.items() if p) + ".")
        if self.foreign:
            names = ", ".join(str(path.relative_to(self.root)) for path in self.foreign[:3])
            warn(f"{self.root}: {len(self.foreign)} file(s) of other types are not read, such as {names}.")

    def uploads(self) -> list[Path]:
        """Returns the files from which another machine makes the same choice, under any release's rules."""
        earlier = _is_code(self.root, [*self.files, *self.foreign], RULES[2]) and self.root.is_dir()
        others = [
            path for path in (*self.about, *self.foreign) if file_format(path) or (earlier and is_source_code(path))
        ]
        return sorted([*self.files, *others])

    def partition(self, path: Path) -> tuple[tuple[str, str | None], ...]:
        """Returns the columns that Arrow, pandas and Spark write into the names of folders, as in label=a/."""
        parts = (part.partition("=") for part in path.relative_to(self.root).parts[:-1])
        return tuple((name, None if value == _NO_VALUE else unquote(value)) for name, is_one, value in parts if is_one)

    def _of_split(self, split: str) -> list[Path]:
        return [path for path in self.files if (self.splits or {}).get(path, "train") == split]

    def _named(self, split: str) -> list[Path]:
        if split in _SPLIT_OF_WORD:
            known = _SPLIT_OF_WORD[split]
            return self._of_split(known) + (self._of_split(f"perhaps {known}") if known != "train" else [])
        pattern = re.compile(rf"(^|[-._ /]){re.escape(split)}[-._ /0-9]")
        return [path for path in self.files if pattern.search(path.relative_to(self.root).as_posix())]

    def _few(self, paths: Sequence[Path]) -> str:
        names = ", ".join(str(path.relative_to(self.root)) for path in paths[:3])
        return names + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")

    def _not_empty(self) -> "Listing":
        if not self.files:
            raise InputError(f"{self.root} holds no data. A folder may hold source code, or: {' '.join(FORMATS)}")
        return self


def _splits(root: Path, files: Sequence[Path], rules: Rules) -> dict[Path, str]:
    """Returns each file's split, by the outermost name in its path that has a split's word.

    As on the Hub, a word within a name must be in lower case.
    """
    parts = {path: [*path.relative_to(root).parts[:-1], path.name[: len(bare_name(path).stem)]] for path in files}
    names = {name: _Name.of(name) for own in parts.values() for name in own}
    by_topic: dict[tuple[str, ...], set[str | None]] = {}
    for name in names.values():
        by_topic.setdefault(name.topic, set()).add(name.split)
    has_training = any(name.split == "train" and not (name.is_phrase and name.topic) for name in names.values())

    def split_of(name: _Name) -> str | None:
        """Returns the split that a name stands for. Beside other words, "test" may be only the file's topic."""
        is_sure = (
            not name.topic or name.is_suffix or len(by_topic[name.topic]) > 1 or (has_training and not name.is_phrase)
        )
        if is_sure or not rules.checks_folder_names:
            return name.split
        return f"perhaps {name.split}" if name.is_doubtful else None

    return {path: next(filter(None, (split_of(names[name]) for name in own)), "train") for path, own in parts.items()}


class _Name(NamedTuple):
    split: str | None
    topic: tuple[str, ...]
    """Its other words."""
    is_phrase: bool
    is_doubtful: bool
    is_suffix: bool
    """Whether the split's word is the last suffix, as in wiki.test.txt."""

    @classmethod
    def of(cls, name: str) -> "_Name":
        words = [name.lower()] if name.lower() in _SPLIT_OF_WORD else list(filter(None, re.split(r"[-._ 0-9]+", name)))
        splits = [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]
        shard = re.sub(r"-\d+-of-\d+.*", "", name)
        topic = [word for word in re.split(r"[-._ 0-9]+", shard.lower()) if word not in (*_SPLIT_OF_WORD, *_FILLERS)]
        is_suffix = name.rpartition(".")[2] in _SPLIT_OF_WORD
        is_doubtful = " " not in name and bool({*words[:1], *words[-1:]} & _MOSTLY_SPLITS)
        return cls(
            "train" if "train" in splits else next(iter(splits), None),
            tuple(topic),
            " " in name,
            is_doubtful,
            is_suffix,
        )


def _is_code(root: Path, paths: Sequence[Path], rules: Rules) -> bool:
    """Returns whether a folder is source code. A data set may come with scripts, and a program with some data."""
    if not (code := sum(path.stat().st_size for path in paths if is_source_code(path))):
        return False
    data = [path for path in paths if file_format(path, rules)]
    near = [path for path in data if file_format(path) not in PLAIN_TEXT and len(path.relative_to(root).parts) <= 2]
    if any("train" in path.relative_to(root).as_posix().lower() for path in near):
        return False
    rows = sum(path.stat().st_size for path in near if _holds_rows(path)) if rules.checks_folder_names else 0
    return rows < _LEAST_SHARE_OF_ROWS * code and code >= _LEAST_SHARE_OF_CODE * (
        code + sum(path.stat().st_size for path in data)
    )


def _holds_rows(path: Path) -> bool:
    """Returns whether a data file holds rows. A program's JSON files, such as its lock file, are objects instead."""
    if bare_name(path).suffix != ".json":
        return True
    with DataFile(path).open() as file:
        return file.read(64).lstrip(codecs.BOM_UTF8 + b" \r\n\t").startswith(b"[")


def _matches(root: Path, pattern: str, value: str, rules: Rules) -> list[Path]:
    found: set[Path] = set()
    for path in (root / name for name in glob.glob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207 - hidden files
        if not any(part.startswith(_NEVER_DATA) for part in path.relative_to(root).parts):
            found.update([p for p in _walk(path, set(), TODAY) if file_format(p, rules)] if path.is_dir() else [path])
    if not found:
        raise InputError(f"{value}: no file matches. Check the pattern; ** stands for any depth of folders.")
    return sorted(found)


def visible_files(folder: Path) -> list[Path]:
    return list(_walk(folder, set(), TODAY))


def _walk(folder: Path, ancestors: set[Path], rules: Rules) -> Iterator[Path]:
    """Yields files in name order, following links. It skips hidden files, installed packages and archivers' litter."""
    if folder.resolve() in ancestors:
        raise InputError(f"{folder} links to a folder that contains it. Remove the link.")
    try:
        entries = sorted(folder.iterdir(), key=lambda path: path.name)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}.") from error
    for path in (path for path in entries if not path.name.startswith(_NEVER_DATA)):
        if not path.is_dir():
            yield path
        elif not rules.knows_folders or not (
            path.name in ("node_modules", "__pycache__") or (path / "pyvenv.cfg").exists()
        ):
            yield from _walk(path, ancestors | {folder.resolve()}, rules)
