"""torchrun starts this program with the arguments HOST PORT CORPUS. See processes.py."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from staticfire.config.console import hushed
from staticfire.config.errors import StaticfireError
from staticfire.config.storage import Json
from staticfire.engine.stopping import Stop, deferred_signals
from staticfire.train.processes import KEY_VARIABLE


class _Remote:
    """Forwards calls to the attempt's process. Each thread has its own connection, so a long commit delays no check."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._connect = lambda: Client(address, authkey=os.environ[KEY_VARIABLE].encode())
        self._lines = threading.local()
        threading.Thread(target=self._end_with_it, args=[self._connect()], daemon=True).start()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object) -> Any:
            if not hasattr(self._lines, "line"):
                self._lines.line = self._connect()
            self._lines.line.send((name, arguments))
            if isinstance(answer := self._lines.line.recv(), Exception):
                raise answer
            return answer

        return call

    @staticmethod
    def _end_with_it(line: Any) -> None:
        """Exits when the attempt's process ends, because nothing may be written without its claim on the run."""
        with contextlib.suppress(EOFError, OSError):
            line.recv()
        os._exit(1)


def main(host: str, port: str, corpus: str) -> None:
    attempt: Any = _Remote((host, int(port)))
    spec = attempt.spec()
    leads = os.environ["RANK"] == "0"

    from staticfire.engine.distributed import ProcessGroup
    from staticfire.engine.hardware import choose_hardware
    from staticfire.engine.trainer import GroupOutOfMemory
    from staticfire.train.training import train

    outcome: Json | Exception
    config = spec.config
    try:
        hardware = choose_hardware(config.device, config.precision, config.processes, int(os.environ["LOCAL_RANK"]))
        with contextlib.nullcontext() if leads else hushed():
            outcome = train(spec, Path(corpus), attempt, hardware, ProcessGroup.join(hardware.device))
    except (Stop, StaticfireError) as error:
        outcome = error
    except GroupOutOfMemory:
        attempt.report_out_of_memory()
        os._exit(1)
    if leads:
        attempt.report(outcome)


if __name__ == "__main__":
    with deferred_signals():  # stopping is the attempt's decision
        main(*sys.argv[1:])
    # Everything is written. A normal exit would wait on collectives that a Stop left half done.
    sys.stderr.flush()
    os._exit(0)
