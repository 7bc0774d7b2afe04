"""Timing contenders in turn, and their peak memory."""

import importlib.util
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from staticfire.config.storage import Json
from staticfire.costs.plan import gpu_of_device
from staticfire.costs.prices import Prices
from staticfire.engine.hardware import Hardware


def time_in_turn(contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, Json]:
    """Seconds a call. Taking turns spreads a machine's moods over all of them. Warm up before."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            synchronize(device)
            started = time.perf_counter()
            call()
            synchronize(device)
            seconds[name].append(time.perf_counter() - started)
    return {name: {"median": statistics.median(s), "least": min(s), "most": max(s)} for name, s in seconds.items()}


def clock(hardware: Hardware) -> float:
    """On a CPU, the time that this process has had, so that its neighbours do not count."""
    return time.process_time() if hardware.device.type == "cpu" else time.perf_counter()


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that the call holds at once, beyond what existed before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def peak_flops(hardware: Hardware) -> float | None:
    """A card's, by its data sheet, and None for an unknown card. A CPU's is measured."""
    if hardware.device.type != "cuda":
        return _product_flops(hardware)
    gpu = gpu_of_device(hardware.name)
    return Prices().gpus[gpu].tflops * 1e12 if gpu and hardware.precision != "fp32" else None


def _product_flops(hardware: Hardware) -> float:
    """The best rate that one large square product reaches here, in any library that PyTorch has."""
    size = 2048
    matrix = torch.randn(size, size, device=hardware.device, dtype=hardware.dtype)
    products = {"default": lambda: matrix @ matrix}
    if hardware.device.type == "cpu" and torch.backends.mkldnn.is_available() and hardware.precision == "fp32":
        products["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], "")
    return 2 * size**3 / min(seconds["least"] for seconds in time_in_turn(products, hardware.device, 8).values())


def machine(hardware: Hardware) -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    cpu = names[0].split(": ")[1] if names else platform.processor()
    return f"{hardware} on {cpu}, torch {torch.__version__}"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def not_installed(*modules: str) -> str | None:
    """Why a peer that needs these is skipped, if it is."""
    absent = [name for name in modules if not importlib.util.find_spec(name)]
    return f"{' and '.join(absent)} not installed" if absent else None
