"""What this CPU has to offer a run: free cores, fast bf16 products and a C++ compiler."""

import math
import os
import shutil
import sys
import time

import psutil
import torch

_SAMPLES = 3
_SAMPLE_SECONDS = 0.06


def usable_cores() -> int:
    """Counts the cores that this process may run on, within its container's quota."""
    import loky

    return loky.cpu_count()


def free_cores() -> int:
    """Counts the cores that other programs leave idle, at least one. A short burst of other work does not count."""
    usable = usable_cores()
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    for_us = 1
    for _ in range(_SAMPLES):
        if for_us >= usable:
            break
        busy = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)
        others = sum(percent for core, percent in enumerate(busy) if core in allowed) / 100
        for_us = max(for_us, round(len(allowed) - others))
    return min(for_us, usable)


def bf16_speedup() -> float:
    """Returns how many times as fast a matrix product is in bf16 as in fp32: below 1 without bf16 instructions."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return 0.0
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _product_seconds(torch.float32) / _product_seconds(torch.bfloat16)
    finally:
        torch.set_num_threads(threads)


def _product_seconds(dtype: torch.dtype) -> float:
    rows = torch.ones(512, 256, dtype=dtype)
    weight = torch.ones(512, 256, dtype=dtype)
    best = math.inf
    for _ in range(8):
        started = time.thread_time()  # which other programs do not add to
        torch.nn.functional.linear(rows, weight)
        best = min(best, time.thread_time() - started)
    return max(best, 1e-9)


def has_compiler() -> bool:
    """Returns whether torch.compile will find the C++ compiler that it builds a CPU's kernels with."""
    return bool(shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")))
