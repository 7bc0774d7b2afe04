"""What a stage plugs into the loop, and the thread that builds its next batch while the device works on this one."""

import bisect
import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from staticfire.engine import xla


class Share(NamedTuple):
    """A process's part of each batch."""

    rows: int
    """In a micro-batch."""
    rank: int = 0
    processes: int = 1
    padded: bool = False
    """Add empty rows, so that every process has as many micro-batches and all have one shape."""
    static: bool = False
    """For XLA: nothing but the values of tensors may differ between two micro-batches."""
    tokens: int | None = None
    """Where rows differ in length, a micro-batch takes as many as hold this many tokens, and not `rows`."""
    few_shapes: bool = False
    """For CUDA graphs: pad to one of a few sizes, and put each number that changes from step to step in a tensor."""

    @classmethod
    def on_cores(cls, rows: int, cores: int) -> "Share":
        return cls(-(-rows // cores) * cores, padded=True, static=True)

    def parts(self, order: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
        """This process's micro-batches of the rows in `order`. Processes take turns, and -1 is an empty row."""
        empty_rows = -len(order) % (self.rows * self.processes) if self.padded else 0
        own = np.pad(order, (0, empty_rows), constant_values=-1)[self.rank :: self.processes]
        return (own[start : start + self.rows] for start in range(0, len(own), self.rows))

    def filled(self, order: NDArray[np.intp], lengths: NDArray[np.int64], packed: bool) -> Iterable[NDArray[np.intp]]:
        """The same by `tokens`: the fewest micro-batches, as even as can be. Unless `packed`, padding counts."""
        if not self.tokens:
            return self.parts(order)
        sizes = lengths[order].tolist()
        count = -(-(len(_cuts(sizes, self.tokens, packed)) + 1) // self.processes) * self.processes
        tokens = bisect.bisect_left(range(self.tokens), True, key=lambda most: len(_cuts(sizes, most, packed)) < count)
        parts = np.split(order, _cuts(sizes, tokens, packed))
        return [*parts, *[np.array([-1])] * (count - len(parts))][self.rank :: self.processes]


def padded_size(size: int, sizes_per_doubling: int = 4) -> int:
    """The least of a few sizes that holds this one. By default those are 16, 32, ... 128, 160, 192, 224, 256, 320..."""
    return round_up(size, max(2 ** max(size - 1, 1).bit_length() // (2 * sizes_per_doubling), 16))


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def repeated(values: Tensor, size: int) -> Tensor:
    """The values over and over, up to this size. As padding, they are sure to be valid ids and indices."""
    return torch.from_numpy(np.resize(values.numpy(), size))


def _cuts(lengths: list[int], most_tokens: int, packed: bool) -> list[int]:
    """Where each micro-batch but the first begins. A row that is too long by itself gets one of its own."""
    cuts: list[int] = []
    start = total = longest = 0
    for at, length in enumerate(lengths):
        total = total + length
        longest = max(longest, length)
        if at > start and (total if packed else longest * (at + 1 - start)) > most_tokens:
            cuts.append(start := at)
            total = longest = length
    return cuts


class Task(Protocol):
    """A model, its data and its objective. The engine moves the model and sets the precision."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def tokens_per_step(self) -> int: ...

    @property
    def loss_names(self) -> tuple[str, ...]:
        """All are logged, and the first two are shown."""

    def hidden_matrices(self) -> Collection[str]:
        """The parameters that Muon may take."""

    def blocks(self) -> Iterable[nn.Module]:
        """The parts that FSDP2 gathers one at a time."""

    def configure(self, *, compiled: bool, grad_ckpt: bool) -> None: ...

    def micro_batches(self, step: int, share: Share) -> Iterable[Any]:
        """Dataclasses of tensors, built on the CPU from the seed and the step alone."""

    def loss(self, micro_batch: Any) -> tuple[Tensor, Tensor]:
        """This part of the whole batch's mean loss, and a [sum, count] for each of `loss_names`."""

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        """Held-out metrics. `check` is called between batches, and may raise."""

    def samples(self, check: Callable[[], None]) -> dict[str, str]: ...

    def describe_model(self, folder: Path) -> None:
        """Make a folder that has the checkpoint's model.safetensors usable without the run."""


@runtime_checkable
class OnPolicy(Protocol):
    """A task that trains on the model's own output, so that a step's batches cannot be built ahead of it."""

    def roll_out(self, step: int, steps: int, share: Share, check: Callable[[], None]) -> list[Any]:
        """The micro-batches of this step of so many. The model is in evaluation mode, with no gradients."""


@runtime_checkable
class Capturable(Protocol):
    """A task that heeds `Share.few_shapes`, so that its step can be a CUDA graph."""

    def can_capture(self) -> bool:
        """Whether the loss of this model never reads the device."""


@runtime_checkable
class HasFastPaths(Protocol):
    """A task whose compiled step has other ways to compute the same thing, which are faster on some devices."""

    def fast_paths(self) -> Sequence[str]:
        """The names of those that this model and its device allow."""

    def use_fast_paths(self, names: Collection[str]) -> None: ...


CacheAccess = Callable[[bool], AbstractContextManager[Path]]
"""Gives the workspace's cache folder, for files that are closed before it is left. True makes what is written last."""


@runtime_checkable
class UsesCache(Protocol):
    """A task that computes what later attempts, and other runs, should not have to compute again."""

    def use_cache(self, cache: CacheAccess) -> None: ...


class Tuning(NamedTuple):
    """How a task wants its weights updated, beyond the flags that every stage has."""

    rates: Mapping[str, float] = {}
    """Multiples of the learning rate, by parameter. They leave weight decay as it is."""
    normuon: bool = False
    """Orthogonalise by Polar Express, and even out the rows of each update (NorMuon)."""
    beta1: float = 0.9
    """AdamW's momentum."""


@runtime_checkable
class Tuned(Protocol):
    def tuning(self) -> Tuning: ...


@runtime_checkable
class Finishes(Protocol):
    """A task that fits something to the finished weights."""

    def finish(self, check: Callable[[], None]) -> None:
        """After the last step, and before the last evaluation."""


@runtime_checkable
class KeepsSamples(Protocol):
    """A task whose evaluation writes text, of which some is logged."""

    latest_samples: str


@runtime_checkable
class HasBuffers(Protocol):
    """A task whose forward pass changes the model, as a batch norm does."""

    def buffers(self) -> dict[str, Tensor]:
        """The tensors that checkpoints keep beside the trained weights."""


def map_tensors(micro_batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    tensors = {name: change(value) for name, value in vars(micro_batch).items() if isinstance(value, Tensor)}
    return dataclasses.replace(micro_batch, **tensors)


class Feed:
    def __init__(self, task: Task, device: torch.device) -> None:
        self._task = task
        self._device = device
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
