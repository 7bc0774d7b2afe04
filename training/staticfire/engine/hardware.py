"""Choosing the device and the precision that it does natively, and trying again when its memory runs out."""

import gc
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from staticfire.config.console import counted, say
from staticfire.config.errors import InputError, RunError
from staticfire.engine import xla
from staticfire.engine.flags import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MEMORY_WAIT_SECONDS = 300


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    name: str
    cores: int = 1
    """The number of cores that one process drives under XLA."""

    @property
    def static(self) -> bool:
        """Returns whether each new shape costs a compilation."""
        return self.device.type == "xla"

    def run_pending(self) -> None:
        if self.static:
            xla.run_pending()

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        return autocast(self.device, self.dtype)

    @contextmanager
    def needing_memory(self, advice: str) -> Iterator[None]:
        """Turns running out of memory into an error with this advice. It is for work that has no leaner way."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"Out of memory on {self}. {advice}") from error

    def memory_bytes(self) -> int:
        """Returns the memory that a job may use in all."""
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        if self.name.startswith("TPU"):
            return xla.TPU_BYTES
        # The other half is for what the C allocator keeps, a checkpoint's snapshot and the system.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2

    def product_flops(self) -> float:
        """Returns the device's FLOPs a second, from a quick timing of large matrix products."""
        side = 1024 if self.device.type == "cpu" else 4096
        matrix = torch.ones(side, side, dtype=self.dtype, device=self.device)
        best = math.inf
        for _ in range(4):
            started = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = min(best, time.perf_counter() - started)
        return 2 * side**3 / best

    def wait_for_memory(self, fits: Callable[[int], bool], meanwhile: Callable[[], None]) -> None:
        """Waits a while for memory, if the job would fit this GPU but another program holds too much of it."""
        total = torch.cuda.mem_get_info(self.device)[1]
        if fits(self.memory_bytes()) or not fits(total - 2**29):  # our own context takes the rest
            return
        held = f"Another program holds {(total - self.memory_bytes()) / 2**30:.1f} of the {total / 2**30:.1f} GiB"
        say(f"{held} of {self.device}. Waiting for it, for {MEMORY_WAIT_SECONDS} seconds at most.")
        for _ in range(MEMORY_WAIT_SECONDS):
            meanwhile()
            time.sleep(1)
            if fits(self.memory_bytes()):
                return
        raise RunError(f"{held} of {self.device}, and did not let go. End it or choose another --device, and repeat.")

    def __str__(self) -> str:
        scaling = " with loss scaling" if self.precision == "fp16" else ""
        return f"{self.device} ({self.name}), {self.precision}{scaling}"


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    # Each weight is used once in a pass, so a cache of cast weights would only hold memory.
    low = dtype.itemsize == 2
    return torch.autocast(device.type, dtype if low else None, enabled=low, cache_enabled=False)


def choose_hardware(device_flag: str, precision: Precision, processes: int = 1, local_rank: int = 0) -> Hardware:
    if device_flag == "xla":
        device, kind, cores = xla.open_xla()
        native = "bf16" if kind == "TPU" else "fp32"
        return Hardware(device, native if precision == "auto" else precision, f"{kind}, {cores} core(s)", cores)
    device = _choose_device(device_flag)
    if processes > 1 and device.type != "cpu":
        if device.type != "cuda" or device.index is not None or processes > torch.cuda.device_count():
            raise InputError(
                f"--processes {processes} needs that many CUDA devices, and this machine has "
                f"{torch.cuda.device_count()}. Lower it, give no device number, or use --device cpu."
            )
        device = torch.device("cuda", local_rank)
    if device.type == "cuda":
        _set_up_cuda()
        name = torch.cuda.get_device_name(device)
        # Not is_bf16_supported(), which counts emulation and so says yes on a T4.
        major = torch.cuda.get_device_capability(device)[0]
        native = "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
        if precision == "bf16" and native != "bf16":
            raise InputError(f"A {name} has no bf16 arithmetic. Drop --precision, or give {native}.")
    else:
        # Whether bf16 pays on a CPU depends on the job too, so a run decides that for itself.
        name = "Apple GPU" if device.type == "mps" else counted(torch.get_num_threads(), "thread")
        native = "fp32"
    return Hardware(device, native if precision == "auto" else precision, name)


def _set_up_cuda() -> None:
    # On an H100 PyTorch prefers cuDNN's attention, which plans again for each new shape. Those who know that their
    # shapes are steady turn it back on. This is for the process, so that a recomputed pass chooses as the first did.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Rows of changing length leave holes in segments of a fixed size. The user's own settings win.
    if not any(os.environ.get(name) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        configure = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
        configure("expandable_segments:True")


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Makes PyTorch use no kernel whose sums depend on the order in which threads arrive."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise InputError(
            f"This job needs {kernel}, which PyTorch cannot run deterministically here. Give --no-deterministic, or "
            "train on a CPU."
        ) from error
    finally:
        torch.use_deterministic_algorithms(before)


def is_out_of_memory(error: Exception) -> bool:
    messages = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "RESOURCE_EXHAUSTED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(m in str(error) for m in messages)


def _choose_device(flag: str) -> torch.device:
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if flag == "auto":
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, _, index = flag.partition(":")
    if int(index or 0) >= present[kind]:
        raise InputError(
            f"--device {flag}: this machine has {present[kind] or 'no'} {kind.upper()} device(s), as torch "
            f"{torch.__version__} sees it. Give --device cpu, or run on Modal."
        )
    return torch.device(flag)


T = TypeVar("T")


def fits(work: Callable[[], object]) -> bool:
    """Runs `work` and returns True. If it runs out of memory, this frees what it held and returns False."""
    try:
        work()
        return True
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # only now, because the error's traceback held the tensors
    torch.cuda.empty_cache()
    return False


def insisting(work: Callable[[], T], make_room: Callable[[], object] = lambda: None) -> T:
    """Runs repeatable `work` that has no leaner form. If memory runs out, it frees all it can and tries once more."""
    results: list[T] = []
    if fits(lambda: results.append(work())):
        return results[0]
    make_room()
    return work()
