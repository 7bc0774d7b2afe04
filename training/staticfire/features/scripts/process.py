"""A running script: starting it under its guard, showing its output, stopping it, and mirroring its folder."""

import codecs
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

CODE = "code"
FILES = "files"
OUTPUT = "output.log"
"""In a script's folder: its working directory, its $STATICFIRE_RUN_DIR, and all that it has printed."""


class ScriptProcess:
    def __init__(self, command: list[str], folder: Path, environment: Mapping[str, str]) -> None:
        (folder / FILES).mkdir(exist_ok=True)
        own = {"STATICFIRE_RUN_DIR": str(folder / FILES), "PYTHONUNBUFFERED": "1"}
        own["PATH"] = os.pathsep.join([str(Path(command[0]).parent), os.environ.get("PATH", "")])
        with (folder / OUTPUT).open("ab") as log:
            self._output = (folder / OUTPUT).open("rb")
            self._output.seek(0, os.SEEK_END)
            self._guard = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("guard.py")), *command],
                cwd=folder / CODE,
                env={**os.environ, **own, **environment},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # Ctrl-C reaches the supervisor alone, which passes it on as SIGTERM
            )
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.tail = ""
        """The end of what it has printed in this attempt."""

    def wait(self, seconds: float) -> int | None:
        """Passes its output on for that long. Returns its exit status once it has ended."""
        deadline = time.monotonic() + seconds
        while True:
            status = self._guard.poll()
            text = self._decoder.decode(self._output.read(-1 if status is not None else 1 << 20))
            print(text, end="", file=sys.stderr, flush=True)
            self.tail = (self.tail + text)[-2000:]
            if status is not None or time.monotonic() >= deadline:
                return status
            time.sleep(0.05)

    def terminate(self, seconds: float) -> int | None:
        """Sends SIGTERM. Returns None if the script had to be killed after that long."""
        assert self._guard.stdin
        try:
            self._guard.stdin.write(b"\n")
        except BrokenPipeError:  # it has ended by itself
            return self.wait(seconds)
        status = self.wait(seconds)
        self._guard.communicate()
        self.wait(0)
        return status

    def close(self) -> None:
        if self._guard.poll() is None:
            self._guard.communicate()
        elif self._guard.stdin:
            self._guard.stdin.close()
        self._output.close()


Stamps = dict[Path, tuple[int, int]]
"""Each file's time of change and its size, by its path from the folder."""


class Mirror:
    """Keeps a stored copy of a working folder up to date. If both are the same folder, it only lists the files."""

    def __init__(self, working: Path, stored: Path, after_each_file: Callable[[], None]) -> None:
        self._working = working
        self._stored = stored
        self._after_each_file = after_each_file
        working.mkdir(parents=True, exist_ok=True)
        if working != stored:
            self._copy(stored, working, stamps(stored))
        self._copied = stamps(working)

    @property
    def bytes(self) -> int:
        """The bytes that a last `store` might have to copy."""
        return 0 if self._working == self._stored else sum(size for _, size in self._copied.values())

    def store(self) -> None:
        """Copies changes in the order they were written, and deletes last, so an interruption looks like a crash."""
        if self._working == self._stored:
            return
        now = stamps(self._working)
        if not self._copy(self._working, self._stored, dict(now.items() - self._copied.items())):
            self._copied = dict.fromkeys(now, (0, 0)) | self._copied  # so that the next round clears what arrived
            return
        for name in self._copied.keys() - now.keys():
            (self._stored / name).unlink(missing_ok=True)
            for parent in (self._stored / parent for parent in name.parents[:-1]):
                if parent.is_dir() and not any(parent.iterdir()):
                    parent.rmdir()
        self._copied = now

    def _copy(self, source: Path, target: Path, files: Stamps) -> bool:
        """Copies the files, oldest first. Returns False if the script removed one meanwhile."""
        for name in sorted(files, key=files.__getitem__):
            (partial := target / name.with_name(f".{name.name}.partial")).parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
            try:
                shutil.copy2(source / name, partial, follow_symlinks=False)
            except FileNotFoundError:
                partial.unlink(missing_ok=True)
                return False
            partial.replace(target / name)
            self._after_each_file()
        return True


def stamps(folder: Path) -> Stamps:
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        paths = [Path(parent, name) for name in (*files, *folders)]
        for path in (path for path in paths if path.is_symlink() or path.is_file()):
            try:
                stat = path.lstat()
            except FileNotFoundError:  # the script has just removed it
                continue
            found[path.relative_to(folder)] = stat.st_mtime_ns, stat.st_size
    return found
