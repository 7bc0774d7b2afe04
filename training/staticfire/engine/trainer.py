"""The state of training, and the one step that advances it."""

import contextlib
import dataclasses
import gc
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from staticfire.config.console import warn
from staticfire.config.errors import DivergedError
from staticfire.engine import xla
from staticfire.engine.distributed import ProcessGroup, own_part
from staticfire.engine.flags import RecipeFlags
from staticfire.engine.graphs import CaptureError
from staticfire.engine.hardware import Hardware, fits, insisting, is_out_of_memory
from staticfire.engine.optimizer import LossScale, MuonAdamW
from staticfire.engine.placement import Placement, shard
from staticfire.engine.step_graphs import StepGraphs
from staticfire.engine.task import Capturable, Feed, HasBuffers, HasFastPaths, OnPolicy, Share, Task, Tuned, map_tensors
from staticfire.engine.workload import Layout

T = TypeVar("T")


class GroupOutOfMemory(Exception):
    """One of several processes ran out. The others are inside a collective, so all must start again."""


class _Root(nn.Module):
    """DDP and FSDP2 must see all use of the weights, the loss's included, inside one forward call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Trainer:
    def __init__(
        self, task: Task, flags: RecipeFlags, hardware: Hardware, layout: Layout, group: ProcessGroup | None = None
    ) -> None:
        self.task = task
        self.flags = flags
        self.hardware = hardware
        self.layout = layout
        self.group = group or ProcessGroup()
        self._root = self._parallel = self._place(_Root(task.model))
        if self.group.world_size > 1 and not layout.sharded:
            self._parallel = nn.parallel.DistributedDataParallel(self._root, gradient_as_bucket_view=True)
        self.optimizer = MuonAdamW(
            task.model,
            task.hidden_matrices() if flags.optimizer == "muon" else (),
            flags.weight_decay,
            torch.bfloat16 if hardware.precision == "bf16" else torch.float32,
            flags.low_memory,
            flags.momentum,
            task.tuning() if isinstance(task, Tuned) else None,
        )
        self.loss_scale = LossScale(hardware.device)
        self.step = 0
        self.target = 1
        """The run's steps, for a task that asks how far it is."""
        self.can_compile = True
        """False once the compiler has failed on this machine."""
        # These stay on the device between logs, because reading them makes the host wait for it.
        self.loss_totals = torch.zeros(len(task.loss_names), 2, device=hardware.device)
        self._step_totals = torch.zeros_like(self.loss_totals)
        self._grad_norm = torch.zeros((), device=hardware.device)
        self.feed = Feed(task, hardware.device)
        self.buffers: Callable[[], dict[str, Tensor]] = task.buffers if isinstance(task, HasBuffers) else dict
        this = weakref.proxy(self)  # so that the device's memory is free as soon as the trainer is dropped
        self.graphs = StepGraphs(
            hardware.device, self.optimizer, lambda batch: this._backward(batch), lambda: this._update(*this._clip())
        )
        self.use_layout(layout)

    @classmethod
    def build(
        cls,
        build_task: Callable[[], Task],
        flags: RecipeFlags,
        hardware: Hardware,
        layout: Layout,
        group: ProcessGroup | None = None,
    ) -> "Trainer":
        """Builds a trainer whose model is loaded straight to where it trains, and is never whole in fp32 on the way."""
        gc.collect()  # an earlier trainer's model may still hold the device's memory
        with Placement.on(hardware, group, layout.sharded).active():
            return cls(build_task(), flags, hardware, layout, group)

    def advance(self, lr: float, check: Callable[[], None] = lambda: None) -> None:
        """Takes one step. If `check` raises between two micro-batches, the step leaves no trace."""
        self.optimizer.prepare(lr, hash((self.flags.seed, self.step, self.group.rank * self.layout.sharded)))
        if not (self.layout.graphed and self._replayed(check)):
            with self.graphs.warming_up() if self.layout.graphed else contextlib.nullcontext():
                self._update(*self._fitting(lambda: self._clipped_gradients(check)))
            if self.layout.graphed:
                self.graphs.mark_warm(self._on_host())
        self.hardware.run_pending()
        self.step += 1

    def rehearse(self) -> tuple[Tensor, Tensor | None]:
        """Runs the next step's first forward and backward pass, which leaves no trace and has no fallback.

        Returns its loss totals and, unless it was a graph's replay, the norm of its gradients.
        """
        batch = self._on_host()[0]
        norm = None
        self._step_totals.zero_()
        self._seed(0)
        with self._keeping_buffers(always=True):
            if self.layout.graphed and self.graphs.can_replay([batch]):
                self.graphs.rehearse(batch)
            else:
                with self.graphs.warming_up() if self.layout.graphed else contextlib.nullcontext():
                    self.optimizer.zero_grad()
                    self._backward(map_tensors(batch, self.feed.moved))
                    norm = torch.nn.utils.get_total_norm(self.optimizer.gradients())
                    self.optimizer.zero_grad()
                self.graphs.mark_warm([batch])
        return self._step_totals.clone(), norm

    def use_layout(self, layout: Layout) -> None:
        """Switches layout between steps, with the same processes. It leaves out what the task or device cannot do."""
        task = self.task
        graphable = (
            self.hardware.device.type == "cuda" and self.group.world_size == 1 and not isinstance(task, OnPolicy)
        )
        with self.hardware.autocast():
            graphed = layout.graphed and graphable and isinstance(task, Capturable) and task.can_capture()
        paths = tuple(name for name in self.fast_paths() if layout.compiled and name in layout.fast_paths)
        self.layout = dataclasses.replace(layout, graphed=graphed, fast_paths=paths)
        self.graphs.forget()
        task.configure(compiled=layout.compiled, grad_ckpt=layout.grad_ckpt)
        if isinstance(task, HasFastPaths):
            task.use_fast_paths(paths)

    def fast_paths(self) -> tuple[str, ...]:
        return tuple(self.task.fast_paths()) if isinstance(self.task, HasFastPaths) else ()

    def take_losses(self) -> dict[str, float]:
        """Returns the mean losses since the last call. An objective that had no row is left out."""
        totals = zip(self.task.loss_names, self._sound_totals(), strict=True)
        values = {name: total / count for name, (total, count) in totals if count}
        self.loss_totals.zero_()
        if math.isfinite(grad_norm := self._grad_norm.item()):  # under loss scaling, an overflow only skips the step
            values["grad_norm"] = grad_norm
        if self.hardware.precision == "fp16":
            values["skipped_steps"] = int(self.loss_scale.skipped_steps.item())
        return values

    def evaluate(self, most_tokens: int, check: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Returns held-out metrics. Every process scores the whole set, which costs a few steps and no bookkeeping."""
        metrics = self._fitting(
            lambda: self.infer(lambda: self.task.evaluate(self.layout.micro_batch, most_tokens, check))
        )
        if self.group.follow(lambda: not all(map(math.isfinite, metrics.values()))):
            raise self._not_finite("held-out loss")
        return metrics

    def last_samples(self, check: Callable[[], None]) -> dict[str, str]:
        """Returns the final samples. XLA would recompile for every token, so its model moves to the CPU for good."""
        if self.hardware.static:
            xla.move(self._root, torch.device("cpu"))
        return self.insisting(lambda: self.infer(lambda: self.task.samples(check)))

    def infer(self, work: Callable[[], T]) -> T:
        try:
            with torch.no_grad(), self.hardware.autocast():
                return self._root.eval()(work)
        finally:
            self._root.train()
            if self.layout.sharded:
                self._root.reshard()

    def require_sound(self) -> None:
        """Refuses a state that is not worth saving. The last update has not been through a loss yet."""
        self._sound_totals()
        try:
            self.insisting(self._require_finite_state)
        except (RuntimeError, MemoryError) as error:
            if self.group.world_size > 1 or not is_out_of_memory(error):
                raise
            warn(f"There was no memory to check the state of step {self.step}. Saving it unchecked.")

    def insisting(self, work: Callable[[], T]) -> T:
        """Runs `work`, with a second try if it runs out of memory, unless other processes are waiting inside it."""
        return insisting(work, self.graphs.release) if self.group.world_size == 1 else work()

    @property
    def _scale(self) -> Tensor | float:
        return self.loss_scale.value if self.hardware.precision == "fp16" else 1.0

    def _place(self, root: nn.Module) -> Any:
        if self.hardware.static:
            xla.move(root, self.hardware.device)
        elif self.layout.sharded:
            shard(root, self.task.blocks(), self.hardware, self.group)
        else:
            Placement.on(self.hardware).move(root)
        return root.train()

    @property
    def _share(self) -> Share:
        group = self.group
        layout = self.layout
        if self.hardware.static:
            return Share.on_cores(layout.micro_batch, self.hardware.cores)
        padded = layout.compiled or group.world_size > 1
        return Share(
            layout.micro_batch, group.rank, group.world_size, padded, tokens=layout.tokens, few_shapes=layout.graphed
        )

    def _on_host(self) -> list[Any]:
        return self.feed.micro_batches(self.step, self._share)

    def _replayed(self, check: Callable[[], None]) -> bool:
        """Takes the step as a CUDA graph. Returns False, having changed nothing, if it must run eagerly."""
        batches = self._on_host()
        if not self.graphs.can_replay(batches):
            return False

        def before_each(index: int) -> None:
            check()
            self._seed(index)

        def replay() -> None:
            self._step_totals.zero_()
            with self._keeping_buffers():
                self.graphs.take_step(batches, before_each)

        try:
            if fits(replay):
                return True
            cause = "it ran out of memory"
        except CaptureError as error:
            cause = f"{error!s:.2000}"
        warn(f"The step cannot be a CUDA graph. Going on without, which is as exact but slower. The cause: {cause}")
        self.use_layout(dataclasses.replace(self.layout, graphed=False))
        return False

    @contextlib.contextmanager
    def _keeping_buffers(self, always: bool = False) -> Iterator[None]:
        """Undoes what forward passes have done to the model's buffers, if the work inside raises or `always`."""
        before = {name: buffer.clone() for name, buffer in self.buffers().items()}
        undo = True
        try:
            yield
            undo = always
        finally:
            for name, buffer in self.buffers().items() if undo else ():
                buffer.copy_(before[name])

    def _clipped_gradients(self, check: Callable[[], None]) -> tuple[Tensor, Tensor, Tensor | None]:
        self.optimizer.zero_grad()
        self._step_totals.zero_()
        self.hardware.run_pending()  # what a resume or a log has left, which would make this step's graph a new one
        with self._keeping_buffers():
            batches = self._micro_batches(check)
            for index, batch in enumerate(batches):
                check()
                self._seed(index)
                syncs = index == len(batches) - 1 or self._parallel is self._root
                with contextlib.nullcontext() if syncs else self._parallel.no_sync():
                    self._backward(map_tensors(batch, self.feed.moved))
                self.hardware.run_pending()
            return self._clip()

    def _micro_batches(self, check: Callable[[], None]) -> Sequence[Any]:
        if isinstance(task := self.task, OnPolicy):
            return self.infer(lambda: task.roll_out(self.step, self.target, self._share, check))
        return self._on_host()

    def _seed(self, micro_batch: int) -> None:
        """Seeds torch's generator for this micro-batch's dropout."""
        # torch.manual_seed records a traceback for each kind of device that is not in use, which takes milliseconds.
        seed = torch.default_generator.manual_seed if self.hardware.device.type == "cpu" else torch.manual_seed
        seed(hash((self.flags.seed, self.step, self.group.rank, micro_batch)))

    def _backward(self, micro_batch: Any) -> None:
        with self.hardware.autocast():
            loss, totals = self._parallel(lambda: self.task.loss(micro_batch))
        # The loss is a part of the whole batch's mean already, and the processes average theirs.
        (loss * (self._scale * self.group.world_size)).backward()
        self._step_totals += totals.detach()

    @torch.no_grad()
    def _clip(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the step's loss totals, the gradients' norm, and under fp16 whether they overflowed."""
        totals = self.group.sum(self._step_totals)
        gradients = self.optimizer.gradients()
        norm = torch.nn.utils.get_total_norm(gradients)
        norm = (self.group.sum(norm.square()).sqrt() if self.layout.sharded else norm) / self._scale
        clipping = ((self.flags.clip or torch.inf) / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, clipping / self._scale)
        return totals, norm, ~norm.isfinite() if self.hardware.precision == "fp16" else None

    def _update(self, totals: Tensor, grad_norm: Tensor, overflowed: Tensor | None) -> None:
        self.optimizer.update(overflowed)
        self.optimizer.zero_grad()
        if overflowed is not None:
            insisting(lambda: self.loss_scale.update(overflowed))
        self.loss_totals += totals
        self._grad_norm.copy_(grad_norm)

    def _fitting(self, work: Callable[[], T]) -> T:
        """Runs `work`, and repeats it in a leaner layout for as long as it runs out of memory."""
        results: list[T] = []
        spare_tries = 1  # for when no layout is leaner
        while not fits(lambda: results.append(self._compiled_if_possible(work))):
            if self.group.world_size > 1:
                raise GroupOutOfMemory
            self.optimizer.zero_grad()
            if self.graphs.release():  # eager work cannot use the memory that graphs hold
                continue
            if self.layout.micro_batch == 1 and self.layout.grad_ckpt and spare_tries:
                spare_tries -= 1
            else:
                self.use_layout(self.layout.leaner())
        return results[0]

    def _compiled_if_possible(self, work: Callable[[], T]) -> T:
        if not self.layout.compiled or self.group.world_size > 1:
            return work()
        try:
            return work()
        except torch._dynamo.exc.TorchDynamoException as error:
            if is_out_of_memory(error):
                raise
            warn(f"Compiling failed. Going on without it, which is as exact but slower. The cause: {error!r:.2000}")
        self.can_compile = False
        self.use_layout(dataclasses.replace(self.layout, compiled=False))
        return work()

    def _sound_totals(self) -> list[list[float]]:
        """Returns the loss totals, which all processes share, checked on the host to spare device memory."""
        totals = self.loss_totals.tolist()
        if not all(math.isfinite(number) for pair in totals for number in pair):
            raise self._not_finite("loss")
        if self.hardware.precision == "fp16":
            self.loss_scale.require_progress(self.step)
        return totals

    def _require_finite_state(self) -> None:
        # By their norms, which also overflow for weights that are finite but beyond recovery.
        state = (*self.optimizer.parameters.values(), *self.optimizer.state.values())
        self._require_finite("state", torch.stack([own_part(tensor.detach()).norm().float() for tensor in state]))
        if isinstance(self.task, OnPolicy):  # its loss would call the reward, whose failure may be why it is saving
            return
        share = Share.on_cores(1, self.hardware.cores) if self.hardware.static else Share(1)
        row = map_tensors(next(iter(self.task.micro_batches(self.step, share))), self.feed.moved)
        self._require_finite("loss", self.infer(lambda: self.task.loss(row)[0]))

    def _require_finite(self, what: str, values: Tensor) -> None:
        if self.group.sum((~values.isfinite()).sum()):
            raise self._not_finite(what)

    def _not_finite(self, what: str) -> DivergedError:
        cure = ""
        if self.hardware.precision == "fp16":
            cure = " Some models overflow fp16 at any rate: give those --precision fp32, or a GPU that has bf16."
        return DivergedError(
            f"The {what} is not finite by step {self.step}, so the run has stopped. Its checkpoints are from before "
            f"that.{cure}"
        )
