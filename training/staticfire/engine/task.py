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
    """The number of rows in a micro-batch."""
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
        """Returns this process's micro-batches of the rows in `order`. Processes take turns; -1 is an empty row."""
        empty_rows = -len(order) % (self.rows * self.processes) if self.padded else 0
        own = np.pad(order, (0, empty_rows), constant_values=-1)[self.rank :: self.processes]
        return (own[start : start + self.rows] for start in range(0, len(own), self.rows))

    def filled(self, order: NDArray[np.intp], lengths: NDArray[np.int64], packed: bool) -> Iterable[NDArray[np.intp]]:
        """Splits as `parts` does, but by `tokens`, into the fewest, most even parts. Padding counts unless `packed`."""
        if not self.tokens:
            return self.parts(order)
        sizes = lengths[order].tolist()
        count = -(-(len(_cuts(sizes, self.tokens, packed)) + 1) // self.processes) * self.processes
        tokens = bisect.bisect_left(range(self.tokens), True, key=lambda most: len(_cuts(sizes, most, packed)) < count)
        parts = np.split(order, _cuts(sizes, tokens, packed))
        return [*parts, *[np.array([-1])] * (count - len(parts))][self.rank :: self.processes]


def padded_size(size: int, sizes_per_doubling: int = 4) -> int:
    """Rounds a size up to one of a few: by default 16, 32, ... 128, 160, 192, 224, 256, 320 and so on."""
    return round_up(size, max(2 ** max(size - 1, 1).bit_length() // (2 * sizes_per_doubling), 16))


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def repeated(values: Tensor, size: int) -> Tensor:
    """Repeats the values up to this size. As padding, they are sure to be valid ids and indices."""
    return torch.from_numpy(np.resize(values.numpy(), size))


def _cuts(lengths: list[int], most_tokens: int, packed: bool) -> list[int]:
    """Returns where each micro-batch but the first begins. A row that is too long by itself gets one of its own."""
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
        """Returns the names of the losses. All are logged, and the first two are shown."""

    def hidden_matrices(self) -> Collection[str]:
        """Returns the names of the parameters that Muon may take."""

    def blocks(self) -> Iterable[nn.Module]:
        """Returns the modules that FSDP2 gathers one at a time."""

    def configure(self, *, compiled: bool, grad_ckpt: bool) -> None: ...

    def micro_batches(self, step: int, share: Share) -> Iterable[Any]:
        """Returns a step's micro-batches: dataclasses of tensors, built on the CPU from the seed and step alone."""

    def loss(self, micro_batch: Any) -> tuple[Tensor, Tensor]:
        """Returns this micro-batch's part of the batch's mean loss, and a [sum, count] for each of `loss_names`."""

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        """Returns the held-out metrics. `check` is called between batches, and may raise."""

    def samples(self, check: Callable[[], None]) -> dict[str, str]: ...

    def describe_model(self, folder: Path) -> None:
        """Writes the files that make a folder with the checkpoint's model.safetensors usable without the run."""


@runtime_checkable
class OnPolicy(Protocol):
    """A task that trains on the model's own output, so that a step's batches cannot be built ahead of it."""

    def roll_out(self, step: int, steps: int, share: Share, check: Callable[[], None]) -> list[Any]:
        """Returns the micro-batches of `step` out of `steps`. The model is in evaluation mode, with no gradients."""


@runtime_checkable
class Capturable(Protocol):
    """A task that heeds `Share.few_shapes`, so that its step can be a CUDA graph."""

    def can_capture(self) -> bool:
        """Returns whether the loss of this model never reads the device."""


@runtime_checkable
class HasFastPaths(Protocol):
    """A task whose compiled step has other ways to compute the same thing, which are faster on some devices."""

    def fast_paths(self) -> Sequence[str]:
        """Returns the names of the fast paths that this model and its device allow."""

    def use_fast_paths(self, names: Collection[str]) -> None: ...


CacheAccess = Callable[[bool], AbstractContextManager[Path]]
"""Yields the workspace's cache folder. Close files before leaving it. Pass True to make what is written durable."""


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
        """Does the fitting, after the last step and before the last evaluation."""


@runtime_checkable
class Concludes(Protocol):
    """A task that has figures which are worth measuring only once, for the model that the run ends with."""

    def last_figures(self, check: Callable[[], None]) -> dict[str, float]: ...


@runtime_checkable
class KeepsSamples(Protocol):
    """A task whose evaluation writes text, of which some is logged."""

    latest_samples: str


@runtime_checkable
class HasBuffers(Protocol):
    """A task whose forward pass changes the model, as a batch norm does."""

    def buffers(self) -> dict[str, Tensor]:
        """Returns the tensors that checkpoints keep beside the trained weights."""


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
        """Returns the step's micro-batches on the host, pinned for CUDA, and starts building the next step's."""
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
