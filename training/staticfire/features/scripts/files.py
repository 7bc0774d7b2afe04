"""Which files of a script's folder, and of its data, may leave this machine."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from staticfire.config.console import say
from staticfire.config.workspace import files_in


def travelling(
    root: Path, include: str | None, *, heed_git: bool, apart: Sequence[Path] = (), announce: bool = False
) -> list[Path]:
    """Returns a folder's files without those that may be private, unless a pattern of `include` names them.

    Those are the hidden files, the targets of links outside the folder, and with `heed_git` what git ignores.
    """
    if root.is_file():
        return [root]
    elsewhere = [path.resolve() for path in apart]
    files = [path for path in files_in(root) if not any(map(path.resolve().is_relative_to, elsewhere))]
    is_included = _matcher(root, map(str.strip, (include or "").split(",")))
    ignored = _ignored_by_git(root, files) if heed_git else set()
    inside = root.resolve()

    def stays(path: Path) -> bool:
        target = path.resolve()
        if not target.is_relative_to(inside):
            return True
        names = [path.relative_to(root), target.relative_to(inside)]
        return any(part.startswith(".") for name in names for part in name.parts) or any(
            root / name in ignored for name in names
        )

    staying = {path for path in files if stays(path) and not is_included(path)}
    if announce and (tops := sorted({path.relative_to(root).parts[0] for path in staying} - {".gitignore"})):
        more = f" and {len(tops) - 5:,} more" if len(tops) > 5 else ""
        say(
            f"Hidden, git-ignored and linked files of {root} stay here: {', '.join(tops[:5])}{more}. "
            "--include names those that must go along."
        )
    return [path for path in files if path not in staying]


def _matcher(folder: Path, patterns: Iterable[str]) -> Callable[[Path], bool | None]:
    """Returns a test by .gitignore patterns. It gives False for a file that they take back, and None for others."""
    from pathspec import GitIgnoreSpec

    spec = GitIgnoreSpec.from_lines(patterns)
    return lambda path: spec.check_file(path.relative_to(folder).as_posix()).include


def _ignored_by_git(root: Path, files: Sequence[Path]) -> set[Path]:
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    lists = [(top, top / ".git" / "info" / "exclude"), *((folder, folder / ".gitignore") for folder in above)]
    lists += sorted((path.parent, path) for path in files if path.name == ".gitignore")
    verdicts: dict[Path, bool] = {}
    for folder, file in (each for each in lists if each[1].is_file()):  # the nearest list decides
        is_ignored = _matcher(folder, file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines())
        if folder in above and is_ignored(root / "_"):  # the user has named this folder, whatever git thinks of it
            continue
        found = ((path, is_ignored(path)) for path in files if path.is_relative_to(folder))
        verdicts |= {path: verdict for path, verdict in found if verdict is not None}
    return {path for path, verdict in verdicts.items() if verdict}
