"""Spreading piece jobs over the cores of this machine."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, wait

from staticfire.config.errors import RunError
from staticfire.config.storage import Json
from staticfire.data.pieces.worker import PieceJob, write_pieces


def on_this_machine(jobs: Sequence[Json], workers: int | None) -> Iterator[None]:
    """Yields about every second. The tokenizer has threads for all cores, so processes are for the reading."""
    if len(jobs) == 1 and not workers:
        yield from (None for _ in write_pieces(PieceJob.model_validate(jobs[0])))
        return
    import loky

    processes = min(workers or loky.cpu_count(), len(jobs))
    threads = math.ceil(workers / processes) if workers else loky.cpu_count()
    environment = {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": str(threads > 1).lower()}
    pool = loky.ProcessPoolExecutor(processes, initializer=_end_with, initargs=(os.getpid(),), env=environment)
    try:
        running = {pool.submit(do_job, job) for job in jobs}
        while running:
            done, running = wait(running, 1, FIRST_EXCEPTION)
            for future in done:
                future.result()
            yield
    except BrokenExecutor as error:
        raise RunError(
            "A process that was tokenising was killed, perhaps for want of memory. Repeat the command, which keeps "
            "the finished pieces, with fewer --workers."
        ) from error
    finally:
        pool.shutdown(kill_workers=True)


def do_job(job: Json) -> None:
    for _ in write_pieces(PieceJob.model_validate(job)):
        pass


def _end_with(parent: int) -> None:
    import psutil

    def watch() -> None:
        while psutil.Process().ppid() == parent and psutil.pid_exists(parent):
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this process
    threading.Thread(target=watch, daemon=True).start()
