"""Everything that the loop writes, done in order on one background thread.

The device keeps working through a checkpoint. And because commits happen on that thread too, no file is
ever open during one, which a Modal volume would refuse.
"""

import shutil
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from staticfire.config.errors import RunError
from staticfire.config.results import Metric
from staticfire.config.storage import Json, seal
from staticfire.engine.compiling import CompileHeartbeat
from staticfire.engine.stopping import Supervisor
from staticfire.runs.folder import RunFolder
from staticfire.train.snapshot import Snapshot


class Recorder:
    """Only the `active` one of a team's recorders does anything."""

    def __init__(self, run: RunFolder, supervisor: Supervisor, keep_checkpoints: int, active: bool) -> None:
        self._run, self._supervisor, self._keep, self._active = run, supervisor, keep_checkpoints, active
        self.best_by: Metric | None = None
        """The checkpoint that is best by this is never pruned."""
        self.write_log: Callable[[], None] = run.write_log
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._pending: deque[Future[None]] = deque()
        self._alive_at = time.monotonic()
        self._heartbeat = CompileHeartbeat(lambda: self.submit(supervisor.keep_alive))

    def submit(self, write: Callable[[], None]) -> None:
        if self._active:
            self._pending.append(self._thread.submit(write))

    def poll(self) -> None:
        """Raise the error of a finished write, and show the supervisor that the loop is alive."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        if time.monotonic() - self._alive_at >= 1:
            self._alive_at = time.monotonic()
            self.submit(self.write_log)
            self.submit(self._supervisor.keep_alive)

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        self._heartbeat.close()
        self.submit(self.write_log)
        self._thread.shutdown()
        self.wait()

    def rewind(self, step: int) -> None:
        self.submit(lambda: self._run.amend_log(step, {}))

    def log(self, row: Json) -> None:
        self.submit(lambda: self._run.log(self._supervisor.logged(row)))

    def amend(self, row: Json) -> None:
        self.submit(lambda: self._run.amend_log(row["step"], self._supervisor.logged(row)))

    def checkpoint(self, snapshot: Snapshot) -> None:
        def write() -> None:
            step = snapshot.state["step"]
            try:
                with self._run.checkpoints.writing(step) as folder:
                    snapshot.write(folder)
            except OSError as error:
                raise RunError(
                    f"Could not write the checkpoint of step {step}: {error}. Earlier checkpoints are intact. "
                    "Free some disk space, and repeat the command."
                ) from error
            self._supervisor.saved(folder)
            best = self._run.best_checkpoint(self.best_by)
            self._run.checkpoints.prune(self._keep, best["step"] if best else None)

        self.submit(write)

    def model(self, step: int, describe: Callable[[Path], None]) -> None:
        """Write model/ from the checkpoint of this step."""

        def write() -> None:
            folder = self._run.model
            if folder.exists():  # from before the target was raised
                shutil.rmtree(folder)
            folder.mkdir()
            shutil.copyfile(self._run.checkpoints.path(step) / "model.safetensors", folder / "model.safetensors")
            describe(folder)
            seal(folder)

        self.submit(write)
