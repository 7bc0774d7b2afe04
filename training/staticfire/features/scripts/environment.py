"""A script's --requirements, installed into a virtual environment that falls back on Staticfire's own packages.

The same commands build it on this machine and in the image. Whatever a script pins, its supervisor keeps its own.
"""

import base64
import re
import shutil
import subprocess
import sys
from pathlib import Path

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.storage import json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.folders import existing_path

IN_IMAGE = "/srv/script"
_INCLUDE = re.compile(r"\s*(?:-r|--requirement)[\s=]*(\S.*?)\s*(?:\s#.*)?")
_LOCAL = re.compile(r"\s*(?:-c|--constraint|(?:(?:-e|--editable)[\s=]*)?[./~]|.*\bfile:)")
_PREPARE = (
    "import base64, pathlib, sys, sysconfig; folder = sys.argv[1]; "
    "own = sysconfig.get_path('purelib', 'venv', {'base': folder}); "
    "pathlib.Path(own, 'behind.pth').write_text(sysconfig.get_path('purelib')); "
    "pathlib.Path(folder, 'requirements.txt').write_bytes(base64.b64decode(sys.argv[2]))"
)


def read_requirements(value: str, including: tuple[Path, ...] = ()) -> str:
    """Returns the file's text, with the files that it includes in their places."""
    if (path := existing_path(value).resolve()) in including or not path.is_file():
        raise InputError(f"{value} {'includes itself' if path.is_file() else 'is a folder'}. Give a requirements.txt.")
    lines = []
    for number, line in enumerate((file := DataFile(path)).lines(), 1):
        if included := _INCLUDE.fullmatch(line):
            lines.append(read_requirements(str(path.parent / included[1]), (*including, path)))
        elif _LOCAL.match(line.partition("#")[0]):
            raise file.refuse(number, "the image has no such file. Name a package, or put the code beside the script.")
        elif line.strip():
            lines.append(line.strip())
    return "\n".join(lines)


def build_commands(python: str, folder: str, requirements: str) -> list[list[str]]:
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r", f"{folder}/requirements.txt"]
    return [
        [python, "-m", "venv", folder],
        [python, "-c", _PREPARE, folder, base64.b64encode(requirements.encode()).decode()],
        [python_in(folder), *install],
    ]


def python_in(folder: str) -> str:
    return f"{folder}/{'Scripts' if sys.platform == 'win32' else 'bin'}/python"


def python_for(requirements: str, workspace: Workspace) -> str:
    """Returns the interpreter that has these requirements. On this machine it is built once, in the cache."""
    if not requirements:
        return sys.executable
    if workspace.rented:
        if not (text := Path(IN_IMAGE, "requirements.txt")).is_file() or text.read_bytes() != requirements.encode():
            raise InputError("This image lacks the script's requirements. `modal run` builds one that has them.")
        return python_in(IN_IMAGE)
    built = workspace.cache / "environments" / (key := json_sha256([requirements, sys.executable])[:12])
    with workspace.claim(f"cache/environment-{key}", wait=True):
        if not (built / "ready").exists():
            say("Installing the script's requirements.")
            _build(built, requirements)
    return python_in(str(built))


def _build(folder: Path, requirements: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for command in build_commands(sys.executable, str(folder), requirements):
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        if done.returncode:
            shutil.rmtree(folder, ignore_errors=True)
            raise InputError(f"The requirements cannot be installed:\n{done.stdout.strip()[-3000:]}")
    (folder / "ready").touch()
