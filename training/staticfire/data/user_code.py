"""A user's Python file, with the modules beside it that it imports. Finding those runs none of them."""

import modulefinder
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from staticfire.config.errors import InputError
from staticfire.data.readers.folders import existing_path
from staticfire.data.readers.sources import content_sha256


@dataclass(frozen=True)
class PythonFile:
    defines: ClassVar[str] = "the function"

    path: Path
    hashes: Mapping[str, str]
    """The hashes of this file and of the modules beside it that it imports, by their paths from its folder."""

    @classmethod
    def find(cls, value: str | Path) -> Self:
        if not (path := existing_path(str(value)).absolute()).is_file():
            raise InputError(f"{value} is a folder. Give the Python file that defines {cls.defines}.")
        finder = modulefinder.ModuleFinder([str(path.parent)], excludes=["staticfire"])
        try:
            with path.open("rb") as file:
                finder.load_module("__main__", file, str(path), ("", "rb", 1))  # type: ignore[arg-type]
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path} is not valid Python: {error}") from error
        files = sorted(Path(name) for module in finder.modules.values() if (name := vars(module)["__file__"]))
        return cls(path, {file.relative_to(path.parent).as_posix(): content_sha256(file) for file in files})

    @property
    def files(self) -> list[Path]:
        return [self.path.parent / name for name in self.hashes]
