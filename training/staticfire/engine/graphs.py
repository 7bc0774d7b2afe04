"""CUDA graphs, which the host launches in one call and not kernel by kernel. Training and decoding both use them."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from staticfire.config.console import say
from staticfire.engine.hardware import is_out_of_memory

T = TypeVar("T")
_EAGER_RUNS = 2
"""The eager runs before a capture. They do the lazy set-up, and avoid capturing a shape that never comes again."""


class CaptureError(Exception):
    """The work does something that a graph cannot hold, such as reading the device. It has had no effect."""


class _Captured(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    output: Any


class Graphs:
    """One graph for each key. Whatever a function reads beside its inputs must stay at its address until `forget`."""

    def __init__(self, device: torch.device, generators: Sequence[torch.Generator] = ()) -> None:
        """`generators` are those that the functions draw from, other than the device's own."""
        self.device = device
        self.enabled = device.type == "cuda"
        self._generators = generators
        self._runs: dict[Hashable, int] = {}
        self._captured: dict[Hashable, _Captured] = {}

    def __len__(self) -> int:
        return len(self._captured)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._captured

    def run(self, key: Hashable | None, function: Callable[..., T], *on_host: Tensor) -> T:
        """Runs a decoding pass, eagerly if it has no key or its key is new. The result is valid until the next call."""
        if self.device.type == "cuda":
            on_host = tuple(each.pin_memory() for each in on_host)
        if key is None or not self.enabled:
            return function(*map(self.moved, on_host))
        if self._runs.get(key, 0) < _EAGER_RUNS:
            self._runs[key] = self._runs.get(key, 0) + 1
            with self.warming_up():
                return function(*map(self.moved, on_host))
        try:
            return self.replay(key, function, *on_host)
        except CaptureError as error:
            say(f"Decoding without CUDA graphs, because this model's pass cannot be captured: {error}")
            self.enabled = False
            return function(*map(self.moved, on_host))

    def replay(self, key: Hashable, function: Callable[..., Any], *pinned: Tensor) -> Any:
        """Replays the key's graph on new inputs. It captures `function` first if there is none, which runs nothing."""
        if key not in self._captured:
            self._captured[key] = self._capture(function, [self.moved(each) for each in pinned])
        graph, inputs, output = self._captured[key]
        for static, new in zip(inputs, pinned, strict=True):
            static.copy_(new, non_blocking=True)
        with torch.cuda.device(self.device):
            graph.replay()
        return output

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Runs eager work on the capture stream, so that the libraries are set up for that stream."""
        usual = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def forget(self) -> None:
        self._runs.clear()
        self._captured.clear()

    def moved(self, tensor: Tensor) -> Tensor:
        if self.device.type == "mps" and tensor.is_floating_point():  # a device without float64 samples on the host
            return tensor
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def _capture(self, function: Callable[..., Any], inputs: list[Tensor]) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            graph.register_generator_state(generator)
        # One graph runs at a time, and leaves nothing in its memory for the next. So all can share theirs.
        pool = next((earlier.graph.pool() for earlier in self._captured.values()), None)
        try:
            with (
                torch.cuda.device(self.device),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
                _refusing_waits(),
            ):
                output = function(*inputs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise CaptureError(str(error)) from error
        return _Captured(graph, inputs, output)

    @functools.cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self.device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Makes PyTorch raise on a host synchronisation before CUDA sees it, as it would spoil the stream under capture."""
    mode = torch.cuda.get_sync_debug_mode()
    torch._C._cuda_set_sync_debug_mode(2)  # the public call warns that the feature is new
    try:
        yield
    finally:
        torch._C._cuda_set_sync_debug_mode(mode)
