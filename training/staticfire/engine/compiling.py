"""Whether torch.compile pays, staying alive while it works, and keeping what it built for the next attempt."""

import math
import threading
from collections.abc import Callable
from pathlib import Path

from staticfire.config.console import warn
from staticfire.config.storage import write_atomically
from staticfire.engine.workload import Workload

# Assumptions: a cold compilation of a block, one from the stored cache, and the share of a step that it saves.
COMPILE_SECONDS = 60.0
CACHED_COMPILE_SECONDS = 20.0
SHARE_SAVED = 0.3
LONGEST_COMPILE_SECONDS = 1800
# Measured on two server CPUs: a cold compilation, and the activations whose passes one core is spared in a second.
CPU_COMPILE_SECONDS = 30.0
_CPU_BYTES_PER_SECOND_SAVED = 3e9
_CPU_SHARE_SAVED = 0.15


def repays_compiling(device_type: str, seconds: float, cached: bool = False) -> bool:
    """Returns whether compiling pays on a GPU. `seconds` is how long the run will train within its limits."""
    return device_type == "cuda" and seconds * SHARE_SAVED > (CACHED_COMPILE_SECONDS if cached else COMPILE_SECONDS)


def repays_on_cpu(workload: Workload, steps: float, threads: int, seconds_allowed: float) -> bool:
    """Returns whether compiling pays on a CPU.

    Compiling fuses the passes over the activations, so what it saves follows their size and not the products'.
    Examples have shown no gain: compiled shapes pad them, or must allow for any length.
    """
    if workload.row_tokens:
        return False
    activations = steps * workload.tokens_per_step * workload.saved_bytes_per_token[4]
    saved = activations / _CPU_BYTES_PER_SECOND_SAVED / math.sqrt(threads)
    return min(saved, seconds_allowed * _CPU_SHARE_SAVED) > CPU_COMPILE_SECONDS


class CompileHeartbeat:
    """Calls `beat` every second while PyTorch compiles, which a watchdog would otherwise take for a hang.

    A compilation that goes on for LONGEST_COMPILE_SECONDS is a hang, and gets no more beats.
    """

    def __init__(self, beat: Callable[[], None]) -> None:
        import torch._dynamo

        self._beat = beat
        self._compiler = torch._dynamo.callback_handler
        self._ended = threading.Event()
        self._thread = threading.Thread()
        self._compiler.register_start_callback(self._start)
        self._compiler.register_end_callback(self._end)

    def close(self) -> None:
        if self._start in self._compiler.start_callbacks:  # resetting the compiler removes them too
            self._compiler.remove_start_callback(self._start)
            self._compiler.remove_end_callback(self._end)

    def _start(self, *_: object) -> None:
        self._ended.clear()
        self._thread = threading.Thread(target=self._keep_beating, name="compile heartbeat", daemon=True)
        self._thread.start()

    def _end(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _keep_beating(self) -> None:
        for _ in range(LONGEST_COMPILE_SECONDS):
            self._beat()
            if self._ended.wait(1):
                return


def load_compile_cache(content: bytes) -> None:
    import torch

    if torch.compiler.load_cache_artifacts(content) is None:
        warn("The stored compile cache is damaged. Compiling afresh.")


def store_compile_cache(path: Path) -> None:
    """Saves the compile cache as one file. The compiler's own folder is memory-mapped, so cannot be on a volume."""
    import torch

    if artifacts := torch.compiler.save_cache_artifacts():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, artifacts[0])
