"""A running script: starting it under its guard, showing its output, and stopping it."""

import codecs
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

CODE, FILES, OUTPUT = "code", "files", "output.log"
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
