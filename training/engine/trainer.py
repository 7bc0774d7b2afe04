"""The state of training, and the one step that advances it."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from training.console import warn
from training.engine import xla
from training.engine.distributed import ProcessGroup, own_part
from training.engine.feed import Feed, map_tensors
from training.engine.flags import RecipeFlags
from training.engine.hardware import Hardware, fits, insisting, is_out_of_memory
from training.engine.loss_scale import LossScale
from training.engine.optimizer import MuonAdamW
from training.engine.placement import Placement, shard
from training.engine.task import HasBuffers, OnPolicy, Share, Task, Tuned
from training.engine.workload import Layout
from training.errors import DivergedError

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
        self, task: Task, flags: RecipeFlags, hardware: Hardware, layout: Layout, team: ProcessGroup | None = None
    ) -> None:
        self.task, self.flags, self.hardware, self.layout, self.team = (
            task,
            flags,
            hardware,
            layout,
            team or ProcessGroup(),
        )
        task.configure(compiled=layout.compiled, grad_ckpt=layout.grad_ckpt)
        self._root = self._parallel = self._place(_Root(task.model))
        if self.team.size > 1 and not layout.sharded:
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
        self._grad_norm = torch.zeros(())
        self.feed = Feed(task, hardware.device)
        self.buffers: Callable[[], dict[str, Tensor]] = task.buffers if isinstance(task, HasBuffers) else dict

    @classmethod
    def build(
        cls,
        build_task: Callable[[], Task],
        flags: RecipeFlags,
        hardware: Hardware,
        layout: Layout,
        team: ProcessGroup | None = None,
    ) -> "Trainer":
        """With the task's model loaded straight to where it trains, and never whole in fp32 on the way."""
        gc.collect()  # an earlier trainer's model may still hold the device's memory
        with Placement.on(hardware, team, layout.sharded).active():
            return cls(build_task(), flags, hardware, layout, team)

    def advance(self, lr: float, check: Callable[[], None] = lambda: None) -> None:
        """Take one step. If `check` raises between two micro-batches, the step leaves no trace."""
        totals, grad_norm, overflowed = self._fitting(lambda: self._undone_on_error(check))
        self.optimizer.step(lr, hash((self.flags.seed, self.step, self.team.rank * self.layout.sharded)), overflowed)
        self.optimizer.zero_grad()
        if overflowed is not None:
            insisting(lambda: self.loss_scale.update(overflowed))
        self.loss_totals += totals
        self._grad_norm = grad_norm
        self.hardware.run_pending()
        self.step += 1

    def use_layout(self, layout: Layout) -> None:
        """Between two steps, with the same processes."""
        self.layout = layout
        self.task.configure(compiled=layout.compiled, grad_ckpt=layout.grad_ckpt)

    def take_losses(self) -> dict[str, float]:
        """The mean losses since the last call. An objective that had no row is left out."""
        totals = zip(self.task.loss_names, self._sound_totals(), strict=True)
        values = {name: total / count for name, (total, count) in totals if count}
        self.loss_totals.zero_()
        if math.isfinite(grad_norm := self._grad_norm.item()):  # under loss scaling, an overflow only skips the step
            values["grad_norm"] = grad_norm
        if self.hardware.precision == "fp16":
            values["skipped_steps"] = int(self.loss_scale.skipped_steps.item())
        return values

    def evaluate(self, most_tokens: int, check: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Every process scores the whole set, which costs a few steps' time and needs no bookkeeping."""
        metrics = self._fitting(
            lambda: self.infer(lambda: self.task.evaluate(self.layout.micro_batch, most_tokens, check))
        )
        if self.team.follow(lambda: not all(map(math.isfinite, metrics.values()))):
            raise self._not_finite("held-out loss")
        return metrics

    def last_samples(self, check: Callable[[], None]) -> dict[str, str]:
        """After the last step. XLA would compile again for every token, so its model moves to the CPU for good."""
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
        """Refuse a state that is not worth saving. The last update has not been through a loss yet."""
        self._sound_totals()
        try:
            self.insisting(self._require_finite_state)
        except (RuntimeError, MemoryError) as error:
            if self.team.size > 1 or not is_out_of_memory(error):
                raise
            warn(f"There was no memory to check the state of step {self.step}. Saving it unchecked.")

    def insisting(self, work: Callable[[], T]) -> T:
        """A second try if `work` runs out of memory, unless other processes are waiting inside it."""
        return insisting(work) if self.team.size == 1 else work()

    @property
    def _scale(self) -> Tensor | float:
        return self.loss_scale.value if self.hardware.precision == "fp16" else 1.0

    def _place(self, root: nn.Module) -> Any:
        if self.hardware.static:
            xla.move(root, self.hardware.device)
        elif self.layout.sharded:
            shard(root, self.task.blocks(), self.hardware, self.team)
        else:
            Placement.on(self.hardware).move(root)
        return root.train()

    def _undone_on_error(self, check: Callable[[], None]) -> tuple[Tensor, Tensor, Tensor | None]:
        before = {name: buffer.clone() for name, buffer in self.buffers().items()}
        try:
            return self._clipped_gradients(check)
        except BaseException:
            for name, buffer in self.buffers().items():
                buffer.copy_(before[name])
            raise

    def _clipped_gradients(self, check: Callable[[], None]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the step's loss totals, the gradients' norm, and under fp16 whether they overflowed."""
        totals = self.team.sum(self._accumulate(check))
        with torch.no_grad():
            gradients = self.optimizer.gradients()
            norm = torch.nn.utils.get_total_norm(gradients)
            norm = (self.team.sum(norm.square()).sqrt() if self.layout.sharded else norm) / self._scale
            clipping = ((self.flags.clip or torch.inf) / (norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_(gradients, clipping / self._scale)
        return totals, norm, ~norm.isfinite() if self.hardware.precision == "fp16" else None

    def _accumulate(self, check: Callable[[], None]) -> Tensor:
        team, layout = self.team, self.layout
        self.optimizer.zero_grad()
        totals = torch.zeros_like(self.loss_totals)
        share = Share(layout.micro_batch, team.rank, team.size, layout.compiled or team.size > 1, tokens=layout.tokens)
        if self.hardware.static:
            share = Share.on_cores(layout.micro_batch, self.hardware.cores)
        self.hardware.run_pending()  # what a resume or a log has left, which would make this step's graph a new one
        for index, (micro_batch, last) in enumerate(self._micro_batches(share, check)):
            check()
            torch.manual_seed(hash((self.flags.seed, self.step, team.rank, index)))  # for dropout
            with contextlib.nullcontext() if last or self._parallel is self._root else self._parallel.no_sync():
                with self.hardware.autocast():
                    loss, part = self._parallel(lambda: self.task.loss(micro_batch))  # noqa: B023
                # The loss is a part of the whole batch's mean already, and the processes average theirs.
                (loss * (self._scale * team.size)).backward()
            totals += part.detach()
            self.hardware.run_pending()
        return totals

    def _micro_batches(self, share: Share, check: Callable[[], None]) -> Iterable[tuple[Any, bool]]:
        if not isinstance(task := self.task, OnPolicy):
            return self.feed.micro_batches(self.step, share)
        drawn = self.infer(lambda: task.roll_out(self.step, self.target, share, check))
        return ((map_tensors(batch, self.feed.moved), batch is drawn[-1]) for batch in drawn)

    def _fitting(self, work: Callable[[], T]) -> T:
        """Repeat `work` in a leaner layout for as long as it runs out of memory."""
        results: list[T] = []
        spare_tries = 1  # for when no layout is leaner
        while not fits(lambda: results.append(self._compiled_if_possible(work))):
            if self.team.size > 1:
                raise GroupOutOfMemory
            self.optimizer.zero_grad()
            if self.layout.micro_batch == 1 and self.layout.grad_ckpt and spare_tries:
                spare_tries -= 1
            else:
                self.use_layout(self.layout.leaner())
        return results[0]

    def _compiled_if_possible(self, work: Callable[[], T]) -> T:
        if not self.layout.compiled or self.team.size > 1:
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
        """Read on the host, which takes no memory of the device. Every process has the same."""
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
        if self.team.sum((~values.isfinite()).sum()):
            raise self._not_finite(what)

    def _not_finite(self, what: str) -> DivergedError:
        cure = ""
        if self.hardware.precision == "fp16":
            cure = " Some models overflow fp16 at any rate: give those --precision fp32, or a GPU that has bf16."
        return DivergedError(
            f"The {what} is not finite by step {self.step}, so the run has stopped. Its checkpoints are from before "
            f"that.{cure}"
        )
