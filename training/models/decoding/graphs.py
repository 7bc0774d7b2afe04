"""Runs a pass as a CUDA graph, which the host launches in one call, and not kernel by kernel."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from training.console import say
from training.engine.hardware import is_out_of_memory

_EAGER_RUNS = 2
"""Before a capture. They build what is built on first use, and spare a shape that never comes again."""


class Graphs:
    """One for each key. Whatever a function reads beside its inputs must stay at its address until `forget`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.enabled = device, device.type == "cuda"
        self._runs: dict[Hashable, int] = {}
        self._captured: dict[Hashable, tuple[Any, list[Tensor], Tensor]] = {}

    def run(self, key: Hashable | None, function: Callable[..., Tensor], *on_host: Tensor) -> Tensor:
        """The result is valid until the next call. Without a key, the function runs eagerly."""
        if self.device.type == "cuda":
            on_host = tuple(each.pin_memory() for each in on_host)
        if key not in self._captured:
            # A device without float64 samples on the host.
            stay = [self.device.type == "mps" and each.is_floating_point() for each in on_host]
            inputs = [
                x if stays else x.to(self.device, non_blocking=self.enabled)
                for x, stays in zip(on_host, stay, strict=True)
            ]
            if key is None or not self.enabled:
                return function(*inputs)
            self._runs[key] = self._runs.get(key, 0) + 1
            if self._runs[key] <= _EAGER_RUNS or not self._capture(key, function, inputs):
                return function(*inputs)
        graph, inputs, output = self._captured[key]
        for static, new in zip(inputs, on_host, strict=True):
            static.copy_(new, non_blocking=True)
        graph.replay()
        return output

    def forget(self) -> None:
        self._runs.clear()
        self._captured.clear()

    def _capture(self, key: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> bool:
        """The function writes the same values whenever it runs, so a trial does no harm."""
        mode, graph = torch.cuda.get_sync_debug_mode(), torch.cuda.CUDAGraph()
        # One runs at a time, and its result is read before the next, so they can share their memory.
        pool = next((earlier.pool() for earlier, _, _ in self._captured.values()), None)
        try:
            torch.cuda.synchronize(self.device)
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                # This sets the libraries up for the stream, and finds a wait more gently than a capture would.
                torch.cuda.set_sync_debug_mode("error")
                function(*inputs)
                torch.cuda.set_sync_debug_mode(mode)
                with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                    output = function(*inputs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            say(f"Decoding without CUDA graphs, because this model's pass cannot be captured: {error}")
            self.enabled = False
            return False
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize(self.device)
        self._captured[key] = graph, list(inputs), output
        return True

    @functools.cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self.device)
