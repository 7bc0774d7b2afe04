"""A user's task as the loop sees it, and measuring what a step of it takes."""

import dataclasses
import functools
import random
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from staticfire.config.errors import InputError
from staticfire.config.storage import Json, verify, write_json
from staticfire.data.corpus.order import shuffled
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.engine.distributed import is_sharded
from staticfire.engine.task import Share
from staticfire.engine.workload import Workload
from staticfire.features.custom.task import CUSTOM_KIND, TaskFile
from staticfire.models.base import ABOUT_FILE, MODEL_VERSION, read_about
from staticfire.models.tracing import count_pass
from staticfire.runs.results import NOT_METRICS

_FEWEST_ROWS = 2  # which a batch norm needs


@dataclass(frozen=True)
class Rows:
    positions: tuple[int, ...]
    """The rows' positions in the run's endless sequence of shuffled rows."""
    counted: int
    """How many rows count towards the loss: zero for the stand-in rows of a process that has none left."""
    among_processes: bool = False


class CustomTask:
    loss_names = ("loss",)

    def __init__(self, file: TaskFile, flags: Json, data: Path | None, seed: int, batch: int) -> None:
        self._file = file
        self._flags = flags
        self._seed = seed
        self.tokens_per_step = batch
        self._task = file.task(flags)
        self.model = self._forward = build_model(file, self._task.model, seed)
        with file.blamed():
            _seed(seed)
            self.train_rows, self.held_out_rows = self._task.datasets(data)
            sizes = {"training": len(self.train_rows), "held-out": len(self.held_out_rows)}
        if empty := [name for name, size in sizes.items() if not size]:
            raise InputError(f"datasets() in {file.path.name} returned no {empty[0]} rows.")
        self._saved_buffers = dict(self.model.named_buffers()).keys() & self.model.state_dict().keys()

    def buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self.model.named_buffers() if name in self._saved_buffers}

    def hidden_matrices(self) -> Collection[str]:
        """Returns the names of the linear layers' weights, without the first and the last layer."""
        return [f"{name}.weight" for name, part in self.model.named_modules() if isinstance(part, nn.Linear)][1:-1]

    def blocks(self) -> Iterable[nn.Module]:
        with self._file.blamed():
            return list(self._task.blocks(self.model))

    def configure(self, *, compiled: bool, grad_ckpt: bool) -> None:
        self._forward = torch.compile(self.model) if compiled else self.model  # type: ignore[assignment]
        for block in self.blocks():
            vars(block).pop("forward", None)
            if grad_ckpt:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def micro_batches(self, step: int, share: Share) -> Iterator[Rows]:
        """Yields only positions. `loss` fetches the rows, since a data set may use the global random generators."""
        for part in share.parts(np.arange(self.tokens_per_step)):
            positions = tuple((step * self.tokens_per_step + part[part >= 0]).tolist())
            yield Rows(positions or tuple(range(_FEWEST_ROWS)), len(positions), share.processes > 1)

    def loss(self, micro_batch: Rows) -> tuple[Tensor, Tensor]:
        rows = {at: shuffled(at, len(self.train_rows), self._seed) for at in micro_batch.positions}
        mean = self._mean_loss(self._batch(self.train_rows, rows))
        loss = mean * (micro_batch.counted / self.tokens_per_step)
        if micro_batch.among_processes:  # DDP waits for a gradient of every weight, also of one that was not used
            loss = loss + 0 * sum(each.sum() for each in self.model.parameters() if not is_sharded(each))
        return loss, torch.stack([mean.detach(), torch.ones_like(mean)])[None] * micro_batch.counted

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        chosen = evenly_spaced(len(self.held_out_rows), most_tokens)
        totals = dict[str, float]()
        for start in range(0, len(chosen), rows):
            check()
            batch = self._batch(self.held_out_rows, part := {-1 - row: row for row in chosen[start : start + rows]})
            with self._file.blamed():
                own = {name: float(value) for name, value in self._task.evaluate(self._forward, batch).items()}
            if taken := own.keys() & {*NOT_METRICS, "loss", "val_loss"}:
                raise InputError(f"evaluate() returns {min(taken)}, which Staticfire logs itself. Use another name.")
            if missing := {metric.name for metric in self._task.metrics} - own.keys():
                raise InputError(f"{self._file.path.name} declares {min(missing)}, and evaluate() does not return it.")
            for name, value in {"val_loss": self._mean_loss(batch).item(), **own}.items():
                totals[name] = totals.get(name, 0) + value * len(part)
        return {name: total / len(chosen) for name, total in totals.items()}

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        return {}

    def describe_model(self, folder: Path) -> None:
        for name, file in zip(self._file.hashes, self._file.files, strict=True):
            (copy := folder / "code" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        about = {"examples": CUSTOM_KIND, "task": self._file.path.name, "flags": self._flags, "seed": self._seed}
        write_json(folder / ABOUT_FILE, {"format_version": MODEL_VERSION} | about)

    def measure(self) -> Workload:
        """Measures the workload on two rows in fp32. It assumes as much memory for 16 bits, which errs high."""
        saved_bytes, flops = count_pass(self, Rows(tuple(range(_FEWEST_ROWS)), _FEWEST_ROWS), torch.float32)
        sizes = {name: weight.numel() for name, weight in self.model.named_parameters()}
        return Workload(
            parameters=sum(sizes.values()),
            frozen_parameters=sum(each.numel() for each in self.model.parameters() if not each.requires_grad),
            hidden_parameters=sum(sizes.get(name, 0) for name in self.hidden_matrices()),
            largest_matrix=max(sizes.values()),
            flops_per_token=max(flops / _FEWEST_ROWS, 1),
            saved_bytes_per_token=dict.fromkeys((2, 4), saved_bytes / _FEWEST_ROWS),
            **dict.fromkeys(("vocab_size", "width", "layers", "batch", "seq_len"), 1),  # type: ignore[arg-type]
            optimizer="adamw",
            low_memory=False,
        )

    def _batch(self, data: Any, rows: Mapping[int, int]) -> Any:
        """Fetches a batch. Each row is seeded by its position, so augmentation is the same after a resume."""
        device = next(self.model.parameters()).device
        fetched = []
        with self._file.blamed(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            for position, row in rows.items():
                _seed(hash((self._seed, position)))
                fetched.append(data[row])
            return _moved(self._task.collate(fetched), device)

    def _mean_loss(self, batch: Any) -> Tensor:
        with self._file.blamed():
            loss = self._task.loss(self._forward, batch)
        if not isinstance(loss, Tensor) or loss.ndim:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"loss() in {self._file.path.name} returned {found}. Return the mean, as a scalar tensor.")
        return loss.float()


def build_model(file: TaskFile, build: Callable[[], nn.Module], seed: int) -> nn.Module:
    with file.blamed():
        _seed(seed)
        model = build()
    if not isinstance(model, nn.Module) or not any(weight.requires_grad for weight in model.parameters()):
        raise InputError(f"model() in {file.path.name} must return a torch.nn.Module that has weights to train.")
    return model


def load_model(folder: Path) -> nn.Module:
    """Loads a model by running the task file in its folder. Frozen weights are not stored: model() rebuilds them."""
    verify(folder)
    about = read_about(folder)
    file = TaskFile.find(folder / "code" / about["task"])
    model = build_model(file, file.task(about["flags"]).model, about["seed"])
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    return model.eval()


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else value.to(device)
    if isinstance(value, Mapping):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(_moved(each, device) for each in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_moved(vars(value), device))
    return value
