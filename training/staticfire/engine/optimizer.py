"""Muon and AdamW as one optimiser, and loss scaling for fp16. Neither ever makes the host wait for the device."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from staticfire.config.console import warn
from staticfire.config.errors import DivergedError
from staticfire.engine.distributed import is_sharded, own_part, own_part_of, whole
from staticfire.engine.hardware import fits, insisting
from staticfire.engine.task import Tuning
from staticfire.engine.workload import STACK_ELEMENTS

BETAS = (0.9, 0.95)
_EPSILON = 1e-10
# A quintic whose repetition drives every singular value to about 1 (Jordan et al., 2024).
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# A quintic for each step, which comes closer in as many (Amsel et al., 2025). They leave a margin for bf16.
POLAR_EXPRESS = [
    (7.99662, -21.18650, 14.38189),
    (4.04293, -2.80892, 0.50002),
    (3.89167, -2.77248, 0.50606),
    (3.28575, -2.36813, 0.46449),
    (2.34654, -1.70978, 0.42324),
]


def orthogonalize(matrices_NRC: Tensor, quintics: Sequence[tuple[float, float, float]] = _NEWTON_SCHULZ) -> Tensor:
    """Returns each matrix with its singular values brought close to 1."""
    tall = matrices_NRC.shape[1] > matrices_NRC.shape[2]
    x = matrices_NRC.mT if tall else matrices_NRC
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    # The first recipe keeps its rounding, and no type below fp32 bears the short cut.
    if quintics is POLAR_EXPRESS and x.is_cpu and x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        factor = _whitening(x @ x.mT, quintics)
        return x.mT @ factor.mT if tall else factor @ x
    for a, b, c in quintics:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def _whitening(gram: Tensor, quintics: Sequence[tuple[float, float, float]]) -> Tensor:
    """Returns the matrix that orthogonalises a wide one, using products only as large as its short side."""
    factors: list[Tensor] = []
    for a, b, c in quintics:
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return functools.reduce(lambda product, factor: factor @ product, factors)


def _muon_scale(weight: Tensor) -> float:
    """Returns the factor that brings an orthogonal update's RMS, 1 / sqrt(longer side), to AdamW's, about 0.2."""
    return 0.2 * math.sqrt(max(weight.shape))


def _rounding_noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(1 << 16, like.shape, dtype=torch.int32, device=like.device, generator=generator)


def _rounded_into(noise: Tensor, values: Tensor) -> Tensor:
    """Rounds to bf16's precision, up or down with the odds that keep the mean. Nearest rounding drops small changes.

    The result is still fp32, and lies in the noise's own memory.
    """
    return noise.add_(values.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)


class MuonAdamW:
    """Muon for the parameters named in `muon_names`, and AdamW for the others.

    `muon_dtype` is that of the Newton-Schulz products: torch.optim.Muon always uses bf16, which is very
    slow where it is emulated. With `low_memory` the moving averages are stored in bf16.
    """

    def __init__(
        self,
        model: nn.Module,
        muon_names: Collection[str],
        weight_decay: float,
        muon_dtype: torch.dtype = torch.float32,
        low_memory: bool = False,
        momentum: float = 0.95,
        tuning: Tuning | None = None,
    ) -> None:
        self.parameters: dict[str, Any] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._weight_decay = weight_decay
        self._muon_dtype = muon_dtype
        self._momentum = momentum
        self._has_warned = False
        self._tuning = tuning or Tuning()
        self._sharded = any(map(is_sharded, self.parameters.values()))
        self._device = next(iter(self.parameters.values())).device
        self._generator = torch.Generator("cpu" if self._device.type == "xla" else self._device)
        self.generators = [self._generator] if low_memory else []
        """The random generators that an update draws from."""
        self._lr: Tensor | float = torch.zeros((), device=self._device) if self._device.type == "cuda" else 0.0
        self.state: dict[str, Tensor] = {}
        alike: dict[tuple[bool, torch.Size, float], list[str]] = {}
        for name, p in self.parameters.items():
            alike.setdefault((name in muon_names, p.shape, self._rate(name)), []).append(name)
            for average in ("momentum",) if name in muon_names else ("momentum", "variance"):
                self.state[f"{name}.{average}"] = torch.zeros_like(p, dtype=torch.bfloat16 if low_memory else None)
            if name not in muon_names:
                self.state[f"{name}.step"] = torch.zeros((), device=p.device)
            elif self._tuning.normuon:  # whole in every process, as the update is that it comes from
                self.state[f"{name}.row_variance"] = torch.zeros(len(p), device=p.device)
        # Tensors of one shape are updated together, few enough that their copies add little to peak memory.
        self._stacks = [
            (muon, names[start : start + count])
            for (muon, shape, _), names in alike.items()
            for count in [max(STACK_ELEMENTS // shape.numel(), 1)]
            for start in range(0, len(names), count)
        ]

    def gradients(self) -> list[Tensor]:
        """Returns this process's shards of the gradients. An unused weight, such as an expert's, gets zeros."""
        for p in self.parameters.values():
            if p.grad is None:
                p.grad = torch.zeros_like(p)
        return [own_part(p.grad) for p in self.parameters.values()]

    def zero_grad(self) -> None:
        for p in self.parameters.values():
            p.grad = None

    def step(self, lr: float, rounding_seed: int, skip: Tensor | None = None) -> None:
        self.prepare(lr, rounding_seed)
        self.update(skip)

    def prepare(self, lr: float, rounding_seed: int) -> None:
        """Sets what differs from step to step. A CUDA graph of `update` reads it from where this puts it."""
        self._generator.manual_seed(rounding_seed)
        if isinstance(self._lr, Tensor):
            self._lr.fill_(lr)
        else:
            self._lr = lr

    @torch.no_grad()
    def update(self, skip: Tensor | None = None) -> None:
        """Updates the weights, and uses up the gradients. If `skip`, a device boolean, is true, nothing changes."""
        if self._device.type == "xla":
            self._step_plainly(torch.tensor(self._lr).to(self._device))
            return
        for muon, names in self._stacks:
            for update in (self._muon_momentum, self._muon_weights) if muon else (self._adamw,):
                self._apply(update, names, skip)

    def _rate(self, name: str) -> float:
        return self._tuning.rates.get(name, 1.0)

    def _apply(self, update: Callable[..., None], names: list[str], skip: Tensor | None) -> None:
        """Runs an update, again if memory runs out. That is safe because it allocates before it changes anything."""
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if self._sharded or capturing:  # the other processes would not repeat it, and a capture is given up whole
            update(names, skip)
        elif not fits(functools.partial(update, names, skip)):
            if not self._has_warned:
                warn("Out of memory in the optimiser's step. Updating one tensor at a time; the recipe is unchanged.")
            self._has_warned = True
            for name in names:
                insisting(functools.partial(update, [name], skip))

    def _step_plainly(self, lr: Tensor) -> None:
        """Takes the step for XLA, which fuses by itself. `lr` is a tensor, because a number would be compiled in."""
        for muon, names in self._stacks:
            weights = [self.parameters[n] for n in names]
            momenta = [self.state[f"{n}.momentum"] for n in names]
            for weight, momentum in zip(weights, momenta, strict=True):
                momentum.lerp_(weight.grad, 1 - (self._momentum if muon else self._tuning.beta1))
            if muon:
                ahead = [w.grad.lerp(momentum, self._momentum) for w, momentum in zip(weights, momenta, strict=True)]
                directions_NRC, variances = self._directions(names, ahead, None)
                updates = list(directions_NRC.float() * _muon_scale(weights[0]))
                for name, variance in variances.items():
                    self.state[name].copy_(variance)
            else:
                updates = list(map(self._adamw_update, names))
            for weight, update in zip(weights, updates, strict=True):
                weight.sub_(lr * (update * self._rate(names[0]) + weight * self._weight_decay * (weight.ndim > 1)))

    def _adamw_update(self, name: str) -> Tensor:
        momentum, variance, step = (self.state[f"{name}.{part}"] for part in ("momentum", "variance", "step"))
        variance.lerp_(self.parameters[name].grad.square(), 1 - BETAS[1])
        first, second = (1 - beta ** step.add(1) for beta in (self._tuning.beta1, BETAS[1]))
        step.add_(1)
        return momentum / first / ((variance / second).sqrt() + _EPSILON)

    def _muon_momentum(self, names: list[str], skip: Tensor | None) -> None:
        """Updates the momenta, and leaves Nesterov's look-ahead in place of each gradient."""
        gradients = [own_part(self.parameters[name].grad) for name in names]
        momenta = self._averages(names, "momentum")
        if skip is not None:
            for gradient, momentum in zip(gradients, momenta.values, strict=True):
                torch.where(skip, momentum, gradient, out=gradient)
        torch._foreach_lerp_(momenta.values, gradients, 1 - self._momentum)
        torch._foreach_lerp_(gradients, momenta.values, self._momentum)
        momenta.store()

    def _directions(
        self, names: list[str], ahead: list[Tensor], skip: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns muon's updates before their scale, and the state that is to be stored once they are applied."""
        if not self._tuning.normuon:
            return orthogonalize(torch.stack(ahead).to(self._muon_dtype)).contiguous(), {}
        updates_NRC = orthogonalize(torch.stack(ahead).to(self._muon_dtype), POLAR_EXPRESS).contiguous()
        keys = [f"{name}.row_variance" for name in names]
        before_NR = torch.stack([self.state[key] for key in keys])
        norms_NR = torch.linalg.vector_norm(updates_NRC, dim=2, dtype=torch.float32)
        variances_NR = before_NR.lerp(norms_NR.square(), 1 - BETAS[1])
        factors_NR = 1 / (variances_NR.sqrt() + _EPSILON)
        # Each update keeps its norm, so the average needs no correction for starting at zero.
        kept_N1 = norms_NR.norm(dim=1, keepdim=True) / ((norms_NR * factors_NR).norm(dim=1, keepdim=True) + _EPSILON)
        stored_NR = variances_NR if skip is None else torch.where(skip, before_NR, variances_NR)
        return updates_NRC.mul_((factors_NR * kept_N1)[..., None]), dict(zip(keys, stored_NR, strict=True))

    def _muon_weights(self, names: list[str], skip: Tensor | None) -> None:
        parameters = [self.parameters[name] for name in names]
        gradients = [own_part(p.grad) for p in parameters]
        weights = [own_part(p) for p in parameters]
        ahead = [whole(p.grad.to(self._muon_dtype)) if self._sharded else p.grad for p in parameters]
        updates, variances = self._directions(names, ahead, skip)
        scale = _muon_scale(parameters[0]) * self._rate(names[0])
        size = -scale * self._lr if skip is None else -scale * self._lr * ~skip
        torch._foreach_copy_(gradients, [own_part_of(u, p) for u, p in zip(updates, parameters, strict=True)])
        torch._foreach_add_(gradients, weights, alpha=self._weight_decay / scale)
        if isinstance(size, Tensor):
            torch._foreach_mul_(gradients, size)
            torch._foreach_add_(weights, gradients)
        else:
            torch._foreach_add_(weights, gradients, alpha=size)
        if variances:
            torch._foreach_copy_([self.state[name] for name in variances], list(variances.values()))

    def _adamw(self, names: list[str], skip: Tensor | None) -> None:
        parameters = [self.parameters[name] for name in names]
        rate = self._rate(names[0])
        variances = self._averages(names, "variance")
        momenta = self._averages(names, "momentum")
        adamw(
            [own_part(p) for p in parameters],
            [own_part(p.grad) for p in parameters],
            momenta.values,
            variances.values,
            [],
            [self.state[f"{name}.step"] for name in names],
            fused=True,
            found_inf=None if skip is None else skip.float(),
            amsgrad=False,
            beta1=self._tuning.beta1,
            beta2=BETAS[1],
            lr=self._lr * rate,
            weight_decay=self._weight_decay / rate if parameters[0].ndim > 1 else 0.0,
            eps=_EPSILON,
            maximize=False,
        )
        variances.store()
        momenta.store()

    def _averages(self, names: list[str], kind: str) -> "_Averages":
        return _Averages([own_part(self.state[f"{name}.{kind}"]) for name in names], self._generator)


class _Averages:
    """Moving averages as fp32 `values`, to be changed in place. Storing them takes no further memory."""

    def __init__(self, stored: list[Tensor], generator: torch.Generator) -> None:
        self._stored = stored
        self.values = [tensor.float() for tensor in stored]
        self._noise = [_rounding_noise(tensor, generator) for tensor in stored if tensor.dtype == torch.bfloat16]

    def store(self) -> None:
        if self._noise:
            torch._foreach_copy_(self._stored, list(map(_rounded_into, self._noise, self.values)))


_GROWTH_INTERVAL = 2000
_LOWEST = 2.0**-10
_FIRST = 2.0**16
_HIGHEST = 2.0**24
_MOST_SKIPPED_SHARE = 0.75


class LossScale:
    """The loss scale for fp16.

    It halves after an overflow, which skips the step, and doubles after a long stretch without one.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), _FIRST, device=device)
        self.good_steps = torch.zeros((), device=device)
        self.skipped_steps = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        """Updates the scale in place, as a CUDA graph needs. If it runs out of memory, it has changed nothing."""
        good_steps = (self.good_steps + 1) * ~overflowed
        grows = good_steps >= _GROWTH_INTERVAL
        value = (self.value * (1 + grows - 0.5 * overflowed)).clamp(_LOWEST, _HIGHEST)
        updated = [value, good_steps * ~grows, self.skipped_steps + overflowed]
        torch._foreach_copy_([self.value, self.good_steps, self.skipped_steps], updated)

    def require_progress(self, step: int, last: bool = False) -> None:
        """Fails a run that overflows even at the lowest scale, or that has skipped most steps by its `last` one."""
        skipped = int(self.skipped_steps.item())
        if skipped > _MOST_SKIPPED_SHARE * step if last else self.value.item() <= _LOWEST:
            raise DivergedError(
                f"The gradients overflowed fp16 in {skipped:,} of {step:,} steps, which were skipped, so the run has "
                f"stopped. Repeat it{' with --fresh, and' if last else ''} with --precision fp32 or on a GPU that "
                "has bf16, such as an L4."
            )
