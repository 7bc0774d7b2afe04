"""Building the next step's batch while the device works on this one."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from staticfire.engine import xla
from staticfire.engine.task import Share, Task


def map_tensors(micro_batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    tensors = {name: change(value) for name, value in vars(micro_batch).items() if isinstance(value, Tensor)}
    return dataclasses.replace(micro_batch, **tensors)


class Feed:
    def __init__(self, task: Task, device: torch.device) -> None:
        self._task, self._device = task, device
        self._thread = ThreadPoolExecutor(1, "feed")
        self._ahead: dict[tuple[int, Share], Future[list[Any]]] = {}

    def micro_batches(self, step: int, share: Share) -> list[Any]:
        """The step's, on the host. For CUDA they are in pinned memory."""
        wanted = (step, share), (step + 1, share)
        self._ahead = {key: self._ahead.get(key) or self._thread.submit(self._build, *key) for key in wanted}
        return self._ahead[step, share].result()

    def rest(self) -> None:
        """Ends the thread, which Modal would report as keeping its container alive. The next batch starts another."""
        self._thread.shutdown()
        self._thread = ThreadPoolExecutor(1, "feed")

    def moved(self, tensor: Tensor) -> Tensor:
        if self._device.type == "xla":
            return xla.spread(tensor)
        # Only pinned memory can be copied without waiting, and safely.
        return tensor.to(self._device, non_blocking=self._device.type == "cuda" and tensor.is_pinned())

    def _build(self, step: int, share: Share) -> list[Any]:
        batches = list(self._task.micro_batches(step, share))
        if self._device.type != "cuda":
            return batches
        with torch.cuda.device(self._device):
            return [map_tensors(batch, Tensor.pin_memory) for batch in batches]
