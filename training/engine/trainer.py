"""The state of training, and the one step that advances it."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from training.engine import xla
from training.engine.feed import Feed, map_tensors
from training.engine.flags import RecipeFlags
from training.engine.hardware import Hardware, is_out_of_memory
from training.engine.loss_scale import LossScale
from training.engine.optimizer import MuonAdamW
from training.engine.task import Share, Task
from training.engine.team import Team, own_part
from training.engine.workload import Layout
from training.errors import DivergedError

T = TypeVar("T")


class TeamOutOfMemory(Exception):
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
        self, task: Task, flags: RecipeFlags, hardware: Hardware, layout: Layout, team: Team | None = None
    ) -> None:
        self.task, self.flags, self.hardware, self.layout, self.team = task, flags, hardware, layout, team or Team()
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
        )
        self.loss_scale = LossScale(hardware.device)
        self.step = 0
        # These stay on the device between logs, because reading them makes the host wait for it.
        self.loss_totals = torch.zeros(len(task.loss_names), 2, device=hardware.device)
        self._grad_norm = torch.zeros(())
        self._feed = Feed(task, hardware.device)

    def advance(self, lr: float, check: Callable[[], None] = lambda: None) -> None:
        """Take one step. If `check` raises between two micro-batches, the step leaves no trace."""
        self.loss_totals += self.team.sum(self._fitting(lambda: self._accumulate(check)))
        with torch.no_grad():
            gradients = self.optimizer.gradients()
            norm = torch.nn.utils.get_total_norm(gradients)
            self._grad_norm = (self.team.sum(norm.square()).sqrt() if self.layout.sharded else norm) / self._scale
            clipping = ((self.flags.clip or torch.inf) / (self._grad_norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_(gradients, clipping / self._scale)
        overflowed = ~self._grad_norm.isfinite() if self.hardware.precision == "fp16" else None
        self.optimizer.step(lr, hash((self.flags.seed, self.step, self.team.rank * self.layout.sharded)), overflowed)
        if overflowed is not None:
            self.loss_scale.update(overflowed)
        self.optimizer.zero_grad()
        self.hardware.run_pending()
        self.step += 1

    def take_losses(self) -> dict[str, float]:
        """The mean losses since the last call. An objective that had no row is left out."""
        self._require_finite("loss", [self.loss_totals])
        totals = zip(self.task.loss_names, self.loss_totals.tolist(), strict=True)
        values = {name: total / count for name, (total, count) in totals if count}
        self.loss_totals.zero_()
        if self._grad_norm.isfinite():  # under loss scaling, an overflow only skips the step
            values["grad_norm"] = self._grad_norm.item()
        return values

    def evaluate(self, most_tokens: int, check: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Every process scores the whole set, which costs a few steps' time and needs no bookkeeping."""
        metrics = self._fitting(
            lambda: self.infer(lambda: self.task.evaluate(self.layout.micro_batch, most_tokens, check))
        )
        self._require_finite("held-out loss", [torch.tensor(list(metrics.values()), device=self.hardware.device)])
        return metrics

    def last_samples(self, check: Callable[[], None]) -> dict[str, str]:
        """After the last step. XLA would compile again for every token, so its model moves to the CPU for good."""
        if self.hardware.static:
            xla.move(self._root, torch.device("cpu"))
        return self.infer(lambda: self.task.samples(check))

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
        self._require_finite("loss", [self.loss_totals])
        # By their norms, which also overflow for weights that are finite but beyond recovery.
        state = (*self.optimizer.parameters.values(), *self.optimizer.state.values())
        self._require_finite("state", [own_part(tensor.detach()).norm() for tensor in state])
        share = Share.on_cores(1, self.hardware.cores) if self.hardware.static else Share(1)
        row = map_tensors(next(iter(self.task.micro_batches(self.step, share))), self._feed.moved)
        self._require_finite("loss", [self.infer(lambda: self.task.loss(row)[0])])

    @property
    def _scale(self) -> Tensor | float:
        return self.loss_scale.value if self.hardware.precision == "fp16" else 1.0

    def _place(self, root: nn.Module) -> Any:
        root.train()
        if not self.layout.sharded:
            for weight in (weight for block in self.task.blocks() for weight in block.parameters()):
                # Autocast would make this copy in every pass.
                if weight.ndim == 2 and not (weight.requires_grad or self.hardware.static):
                    weight.data = weight.data.to(self.hardware.dtype)
            if self.hardware.static:
                xla.move(root, self.hardware.device)
                return root
            return root.to(self.hardware.device)
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.hardware.device.type, (self.team.size,))
        for module in (*self.task.blocks(), root):
            fully_shard(module, mesh=mesh)
        return root

    def _accumulate(self, check: Callable[[], None]) -> Tensor:
        team, layout = self.team, self.layout
        self.optimizer.zero_grad()
        totals = torch.zeros_like(self.loss_totals)
        share = Share(layout.micro_batch, team.rank, team.size, layout.compiled or team.size > 1)
        if self.hardware.static:
            share = Share.on_cores(layout.micro_batch, self.hardware.cores)
        self.hardware.run_pending()  # what a resume or a log has left, which would make this step's graph a new one
        for index, (micro_batch, last) in enumerate(self._feed.micro_batches(self.step, share)):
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

    def _fitting(self, work: Callable[[], T]) -> T:
        """Repeat `work` in a leaner layout for as long as it runs out of memory."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.team.size > 1:
                    raise TeamOutOfMemory from error
            self.layout = self.layout.leaner()
            self.task.configure(compiled=self.layout.compiled, grad_ckpt=self.layout.grad_ckpt)
            self.optimizer.zero_grad()
            torch.cuda.empty_cache()

    def _require_finite(self, what: str, tensors: list[Tensor]) -> None:
        if self.team.sum(torch.stack([(~tensor.isfinite()).sum() for tensor in tensors]).sum()):
            raise DivergedError(
                f"The {what} is not finite by step {self.step}, so the run has stopped. Its checkpoints "
                "are from before that. Start a new run with a lower --lr."
            )
