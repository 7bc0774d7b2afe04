"""Rows that cannot be read: refused, or with --skip-bad-rows left out and listed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from staticfire.config.console import printable
from staticfire.config.errors import InputError

SKIPPED_FILE = "skipped_rows.txt"


@dataclass
class BadRows:
    most: int | None = None
    """None where the command has no --skip-bad-rows."""
    found: list[str] = field(default_factory=list)
    """For each, its file, its line and what is wrong with it."""

    def add(self, error: InputError | str, *, alone: bool = True) -> None:
        """Raises once there are more than `most`. Without `alone`, every row may be wrong in this way."""
        self.found.append(str(error))
        if len(self.found) <= (self.most or 0):
            return
        if self.most:
            raise InputError(
                f"More rows are bad than the {self.most:,} that --skip-bad-rows allows. "
                f"The first: {self.found[0]} The last: {error}"
            )
        advice = " To leave out up to N such rows, give --skip-bad-rows N." * (alone and self.most is not None)
        raise InputError(f"{error}{advice}")


def write_skipped(path: Path, found: Sequence[str]) -> None:
    if found:
        lines = (printable(" ".join(row.splitlines())) + "\n" for row in found)
        path.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")


def skipped_rows(folder: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines() if (path := folder / SKIPPED_FILE).is_file() else []
