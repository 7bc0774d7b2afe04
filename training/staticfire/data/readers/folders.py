"""Which files a path or a glob means, and which split each belongs to by the Hub's conventions."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import did_you_mean
from staticfire.data.readers.formats import FORMATS, PLAIN_TEXT, bare_name, file_format, is_source_code

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|markdown|rst|txt))?"
    r"|(config|dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f_of]+\.arrow"
)
_NEVER_DATA = (".", "~$", "__MACOSX")
_LEAST_SHARE_OF_CODE = 0.25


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
    """The file or folder that a value names, and the pattern within it. A name that exists is never a pattern."""
    parts = Path(expanded := os.path.expanduser(value)).parts  # noqa: PTH111 - as above
    if os.path.lexists(expanded) or not re.search(r"[*?[]", value):
        return existing_path(value), None
    fixed = next(count for count in range(len(parts)) if not os.path.lexists(Path(*parts[: count + 1])))
    return Path(*parts[:fixed]), "/".join(parts[fixed:])


@dataclass(frozen=True)
class Listing:
    root: Path
    files: list[Path]
    """Those that can be read, of every split, in name order."""
    about: Sequence[Path] = ()
    """A README, and what else describes the data."""
    foreign: Sequence[Path] = ()
    has_splits: bool = False
    is_code: bool = False

    @classmethod
    def of(cls, value: str, first_rules: bool = False) -> "Listing":
        root, pattern = split_glob(value)
        if root.is_file() and not pattern:
            return cls(root, [root])
        visible = _matches(root, pattern, value) if pattern else list(_walk(root, set(), first_rules))
        if first_rules:
            return cls(root, [path for path in visible if file_format(path, True)])._not_empty()
        about = {path for path in visible if _ABOUT_THE_DATA.fullmatch(path.name.lower())}
        about = set() if pattern and len(about) == len(visible) else about  # which are then what is asked for
        rest = [path for path in visible if path not in about]
        if code := _is_code(root, rest):
            about = {path for path in about if path.parent == root}
            files = [p for p in visible if p not in about and (is_source_code(p) or file_format(p) in PLAIN_TEXT)]
        else:
            files = [path for path in rest if file_format(path)]
        files = [path for path in visible if path not in about] if pattern else files
        foreign = sorted(set(visible) - about - set(files))
        return cls(root, files, sorted(about), foreign, not code, code)._not_empty()

    def choose(self, split: str | None, held_out: bool = False) -> tuple[list[Path], list[Path]]:
        """The files to read, and the validation files that go with them. `held_out` prefers the latter."""
        if split == "all":
            return self.files, []
        if split and not self.has_splits:
            raise InputError(
                f"--subset and --split are for hf: data sets and folders of data, not {self.root}. Drop them."
            )
        if split:
            named = [path for path in self.files if self._is_of(path, split)]
            if not named:
                raise InputError(f"{self.root} has no file or folder that is named for the split {split!r}.")
            return named, self._of_split("validation") if _SPLIT_OF_WORD.get(split) == "train" else []
        training, validation, test = map(self._of_split, _SPLIT_WORDS)
        if held_out:
            return validation or training or test, []
        if not training and validation and test:
            raise InputError(f"{self.root} has a validation and a test split, and no other. Choose one with --split.")
        return (training, validation) if training else (validation or test, [])

    def explain(self, chosen: Sequence[Path], validation: Sequence[Path]) -> None:
        """Says what was taken as what."""
        other = sorted({*self.files} - {*chosen, *validation})
        if validation or other or self.about or self.is_code:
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
        """The files from which another machine makes the same choice, by today's rules or by the first release's."""
        return sorted([*self.files, *filter(file_format, [*self.about, *self.foreign])])

    def _of_split(self, split: str) -> list[Path]:
        return [p for p in self.files if (_split_of(p.relative_to(self.root)) if self.has_splits else "train") == split]

    def _is_of(self, path: Path, split: str) -> bool:
        if split in _SPLIT_OF_WORD:
            return _split_of(path.relative_to(self.root)) == _SPLIT_OF_WORD[split]
        return bool(re.search(rf"(^|[-._ /]){re.escape(split)}[-._ /0-9]", path.relative_to(self.root).as_posix()))

    def _few(self, paths: Sequence[Path]) -> str:
        names = ", ".join(str(path.relative_to(self.root)) for path in paths[:3])
        return names + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")

    def _not_empty(self) -> "Listing":
        if not self.files:
            raise InputError(f"{self.root} holds no data. A folder may hold source code, or: {' '.join(FORMATS)}")
        return self


def _split_of(path: Path) -> str:
    """By the outermost name that has a split's word. As on the Hub, a word within a name must be in lower case."""
    for part in [*path.parts[:-1], path.name[: len(bare_name(path).stem)]]:
        words = [part.lower()] if part.lower() in _SPLIT_OF_WORD else re.split(r"[-._ 0-9]+", part)
        if splits := [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]:
            return "train" if "train" in splits else splits[0]
    return "train"


def _is_code(root: Path, paths: Sequence[Path]) -> bool:
    """A data set may come with the scripts that made it, and a program with a few data files."""
    if not (code := sum(path.stat().st_size for path in paths if is_source_code(path))):
        return False
    data = [path for path in paths if file_format(path)]
    near = (path.relative_to(root) for path in data if file_format(path) not in PLAIN_TEXT)
    if any(len(path.parts) <= 2 and "train" in path.as_posix().lower() for path in near):
        return False
    return code >= _LEAST_SHARE_OF_CODE * (code + sum(path.stat().st_size for path in data))


def _matches(root: Path, pattern: str, value: str) -> list[Path]:
    found: set[Path] = set()
    for path in (root / name for name in glob.glob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207 - hidden files
        if not any(part.startswith(_NEVER_DATA) for part in path.relative_to(root).parts):
            found.update(filter(file_format, _walk(path, set(), False)) if path.is_dir() else [path])
    if not found:
        raise InputError(f"{value}: no file matches. Check the pattern; ** stands for any depth of folders.")
    return sorted(found)


def visible_files(folder: Path) -> list[Path]:
    return list(_walk(folder, set(), False))


def _walk(folder: Path, ancestors: set[Path], first_rules: bool) -> Iterator[Path]:
    """Files in name order, through links, without hidden files, installed packages, and what archivers leave."""
    if folder.resolve() in ancestors:
        raise InputError(f"{folder} links to a folder that contains it. Remove the link.")
    try:
        entries = sorted(folder.iterdir(), key=lambda path: path.name)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}.") from error
    for path in (path for path in entries if not path.name.startswith(_NEVER_DATA)):
        if not path.is_dir():
            yield path
        elif first_rules or not (path.name in ("node_modules", "__pycache__") or (path / "pyvenv.cfg").exists()):
            yield from _walk(path, ancestors | {folder.resolve()}, first_rules)
