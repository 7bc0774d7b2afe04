"""A training step as a CUDA graph: forward, backward, clipping and the optimiser, launched in one call.

A step of several micro-batches replays one graph for each of them, and then one for the update. So a cap or a signal
can still stop it in between.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from staticfire.engine.graphs import Graphs
from staticfire.engine.optimizer import MuonAdamW

MOST_GRAPHS = 64
"""The most graphs to capture. Steps of any further shape run eagerly."""
_REPLAYS_AHEAD = 2
"""How far the host may run ahead of the GPU. Further ahead, it would see a cap or a signal and wait long to save."""


class StepGraphs:
    def __init__(
        self, device: torch.device, optimizer: MuonAdamW, backward: Callable[[Any], None], update: Callable[[], None]
    ) -> None:
        """`backward` adds a micro-batch's gradients to the weights' own, and `update` applies them."""
        self._graphs = Graphs(device, optimizer.generators)
        self._optimizer = optimizer
        self._backward = backward
        self._update = update
        self._warm: set[Hashable] = set()
        self._sums: list[Tensor] = []
        """The gradients of a step that has several micro-batches. They outlive each graph's own memory."""
        self._queued: deque[torch.Event] = deque()

    def __len__(self) -> int:
        return len(self._graphs)

    def can_replay(self, batches: Sequence[Any]) -> bool:
        """Returns whether each of these micro-batches has a graph, or can get one because its shape has run eagerly."""
        shapes = set(map(_shape_of, batches))
        new = [shape for shape in shapes if (shape, len(batches) == 1) not in self._graphs]
        return shapes <= self._warm and len(self._graphs) + len(new) <= MOST_GRAPHS

    def warming_up(self) -> AbstractContextManager[None]:
        return self._graphs.warming_up()

    def mark_warm(self, batches: Sequence[Any]) -> None:
        self._warm.update(map(_shape_of, batches))

    def take_step(self, batches: Sequence[Any], before_each: Callable[[int], None]) -> None:
        """Takes a step on pinned micro-batches. If anything raises, the weights and the optimiser are unchanged."""
        if len(batches) == 1:
            before_each(0)
            self._replay((_shape_of(batches[0]), True), self._whole_step, batches[0])
            return
        if not self._sums:
            self._sums = [torch.empty_like(weight) for weight in self._optimizer.parameters.values()]
        torch._foreach_zero_(self._sums)
        for index, batch in enumerate(batches):
            before_each(index)
            self._replay((_shape_of(batch), False), self._accumulate, batch)
        self._replay("update", self._apply_sums)

    def rehearse(self, batch: Any) -> None:
        """Replays a forward and a backward pass whose gradients are thrown away."""
        self._replay((_shape_of(batch), None), self._backward, batch)

    def release(self) -> bool:
        """Gives the graphs' memory back, and returns whether there was any. They are captured again when needed."""
        held = bool(len(self._graphs) or self._sums)
        while self._queued:
            self._queued.popleft().synchronize()
        self._graphs.forget()
        self._sums = []
        return held

    def forget(self) -> None:
        """Drops all graphs and warmed-up shapes. Call it when the step has become another computation."""
        self.release()
        self._warm.clear()

    def _whole_step(self, batch: Any) -> None:
        self._backward(batch)
        self._update()

    def _accumulate(self, batch: Any) -> None:
        self._use_sums()
        self._backward(batch)

    def _apply_sums(self) -> None:
        self._use_sums()
        self._update()

    def _use_sums(self) -> None:
        for weight, gradient in zip(self._optimizer.parameters.values(), self._sums, strict=True):
            weight.grad = gradient

    def _replay(self, key: Hashable, work: Callable[..., None], *batch: Any) -> None:
        while len(self._queued) >= _REPLAYS_AHEAD:
            self._queued.popleft().synchronize()
        tensors = [tensor for each in batch for tensor in _tensors_of(each).values()]
        self._graphs.replay(key, functools.partial(self._captured, work, batch), *tensors)
        self._queued.append(torch.cuda.current_stream(self._graphs.device).record_event())

    def _captured(self, work: Callable[..., None], batch: Sequence[Any], *on_device: Tensor) -> None:
        moved = [dataclasses.replace(each, **dict(zip(_tensors_of(each), on_device, strict=True))) for each in batch]
        self._optimizer.zero_grad()
        try:
            work(*moved)
        finally:
            self._optimizer.zero_grad()


def _tensors_of(batch: Any) -> dict[str, Tensor]:
    return {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}


def _shape_of(batch: Any) -> Hashable:
    """Returns all that a graph fixes: the sizes of a micro-batch's tensors, and the values of its other fields."""
    return tuple((value.shape, value.dtype) if isinstance(value, Tensor) else value for value in vars(batch).values())
