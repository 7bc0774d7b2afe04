"""The output projection and its cross-entropy, a chunk of rows at a time.

Each chunk's logits are overwritten by their own gradient, which is multiplied out at once. So the
logits are computed once, and never more than one chunk of them exists. The matrix products belong to
the vendors' libraries on both paths; what Triton replaces is the passes over the logits between them.

Shapes: N rows, D width, V vocabulary, C rows in a chunk.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from staticfire_kernels.first_use import works

IGNORE_INDEX = -100
_ON_X86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()

Backend = Literal["auto", "torch", "triton"]
# (logits_CV, targets_C, banned_id, with_gradient) -> losses_C
SoftmaxLoss = Callable[[Tensor, Tensor, int | None, bool], Tensor]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_weights: Tensor | None = None,
    *,
    banned_id: int | None = None,
    all_scored: bool = False,
    losses_out: Tensor | None = None,
    backend: Backend = "auto",
    chunk_rows: int | None = None,
) -> Tensor:
    """Return the weighted sum of the cross-entropies of `hidden @ weight.T`, in float32 or better.

    Args:
        hidden: (..., D). Under autocast the products run in the autocast type.
        weight: (V, D).
        targets: (...). Rows whose target is -100 are dropped before any product.
        token_weights: (...), constants. None weighs every row 1.
        banned_id: A token that gets probability zero.
        all_scored: Promises that every target is in the vocabulary. Looking for -100 and for targets
            out of range makes the host wait for a GPU; this skips both.
        losses_out: Contiguous, (...). Receives each row's unweighted loss, and 0 for a dropped row.
        backend: "auto" is Triton on CUDA and PyTorch elsewhere.
        chunk_rows: Rows whose logits exist at once. None takes `default_chunk_rows`.
    """
    _check_shapes(hidden, weight, targets, token_weights)
    hidden_ND = hidden.reshape(-1, hidden.shape[-1])
    targets_N = targets.reshape(-1).long()
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    wide = torch.promote_types(dtype, torch.float32)
    if token_weights is None:
        weights_N = torch.ones_like(targets_N, dtype=wide)
    else:
        weights_N = token_weights.reshape(-1).to(wide)

    rows: Tensor | slice = slice(None)
    if not all_scored:
        rows = (targets_N != IGNORE_INDEX).nonzero().squeeze(1)
        hidden_ND = hidden_ND[rows]
        targets_N = targets_N[rows]
        weights_N = weights_N[rows]
        if bool(((targets_N < 0) | (targets_N >= len(weight))).any()):
            raise ValueError(f"every target must be {IGNORE_INDEX} or an id from 0 to {len(weight) - 1}")

    if not torch.is_grad_enabled():
        hidden_ND = hidden_ND.detach()
        weight = weight.detach()
    softmax_loss = _choose_softmax_loss(backend, hidden.device, dtype, len(weight))
    chunk_rows = chunk_rows or default_chunk_rows(len(weight), device)
    with torch.autocast(device, enabled=False):
        total, losses_N = ChunkedLoss.apply(
            hidden_ND, weight, targets_N, weights_N, dtype, softmax_loss, banned_id, chunk_rows
        )
    if losses_out is not None:
        losses_out.zero_().view(-1)[rows] = losses_N.to(losses_out.dtype)
    return total


def token_cross_entropies(hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor) -> Tensor:
    """Return each row's cross-entropy, with a gradient: for a loss in which the rows' weights depend on their losses.

    Every target must be in the vocabulary. With a frozen `weight_VD` this costs what `linear_cross_entropy` does. A
    trained one has its logits computed again in the backward pass, when the rows' weights are known.
    """
    _check_shapes(hidden_ND, weight_VD, targets_N, None)
    device = hidden_ND.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden_ND.dtype
    if not torch.is_grad_enabled():
        hidden_ND = hidden_ND.detach()
        weight_VD = weight_VD.detach()
    in_chunks = functools.partial(
        _in_chunks,
        dtype=dtype,
        softmax_loss=_choose_softmax_loss("auto", device, dtype, len(weight_VD)),
        banned_id=None,
        chunk_rows=default_chunk_rows(len(weight_VD), device.type),
    )
    with torch.autocast(device.type, enabled=False):
        return _TokenLosses.apply(hidden_ND, weight_VD, targets_N, torch.promote_types(dtype, torch.float32), in_chunks)


def default_chunk_rows(vocab_size: int, device_type: str) -> int:
    """Enough rows to repay a chunk's pass over the weight gradient, within a fixed count of logits."""
    logits = 2**27 if device_type == "cuda" else 2**23
    return min(max(logits // vocab_size // 64 * 64, 128), 4096)


def _check_shapes(hidden: Tensor, weight: Tensor, targets: Tensor, token_weights: Tensor | None) -> None:
    if weight.ndim != 2 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(f"hidden {tuple(hidden.shape)} does not fit weight {tuple(weight.shape)}")
    for name, tensor in (("targets", targets), ("token_weights", token_weights)):
        if tensor is not None and tensor.shape != hidden.shape[:-1]:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(hidden.shape[:-1])}")
    if token_weights is not None and token_weights.requires_grad:
        raise ValueError("token_weights get no gradient: detach them")


def _choose_softmax_loss(backend: Backend, device: torch.device, dtype: torch.dtype, vocab_size: int) -> SoftmaxLoss:
    if backend == "triton":
        return _triton_softmax_loss
    if backend == "auto" and device.type == "cuda" and dtype != torch.float64:
        return checked_on_first_use(_triton_softmax_loss, device, dtype, vocab_size)
    return _softmax_loss


@functools.cache
def checked_on_first_use(fast: SoftmaxLoss, device: torch.device, dtype: torch.dtype, vocab_size: int) -> SoftmaxLoss:
    """`fast`, if it builds here and agrees with the PyTorch path. Otherwise that path, with a warning."""

    def compare() -> None:
        logits = (3 * torch.randn(5, vocab_size, generator=torch.Generator().manual_seed(0))).to(device, dtype)
        targets = torch.full((5,), vocab_size - 1, device=device)
        for with_gradient in (False, True):
            ours = logits.clone()
            plain = logits.clone()
            banned_id = 0 if vocab_size > 1 else None
            losses = fast(ours, targets, banned_id, with_gradient)
            expected = _softmax_loss(plain, targets, banned_id, with_gradient)
            torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(ours, plain, rtol=2e-2, atol=1e-6)

    complaint = (
        f"THE TRITON LOSS KERNEL DOES NOT WORK ON {device} WITH {dtype}. Using the PyTorch path, which is as exact "
        "but slower."
    )
    return fast if works(compare, device, complaint) else _softmax_loss


def _triton_softmax_loss(logits_CV: Tensor, targets_C: Tensor, banned_id: int | None, with_gradient: bool) -> Tensor:
    from staticfire_kernels.softmax_loss_triton import softmax_loss

    return softmax_loss(logits_CV, targets_C, banned_id, with_gradient)


def _softmax_loss(logits_CV: Tensor, targets_C: Tensor, banned_id: int | None, with_gradient: bool) -> Tensor:
    """Return each row's loss. With `with_gradient`, leave `softmax - onehot` in place of the logits."""
    work_CV = logits_CV.to(torch.promote_types(logits_CV.dtype, torch.float32))
    if banned_id is not None:
        work_CV[:, banned_id] = -torch.inf
    targets_C1 = targets_C[:, None]
    work_CV.sub_(work_CV.amax(1, keepdim=True))
    picked_C1 = work_CV.gather(1, targets_C1)
    sums_C1 = work_CV.exp_().sum(1, keepdim=True)
    if with_gradient:
        work_CV.div_(sums_C1).scatter_add_(1, targets_C1, torch.full_like(picked_C1, -1))
        if work_CV is not logits_CV:
            logits_CV.copy_(work_CV)
    return (sums_C1.log() - picked_C1).squeeze(1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """PyTorch gives fp32 products on x86 to MKL, which runs at half of oneDNN's rate on AMD's CPUs."""
    large = left.numel() * right.shape[1] >= 2**26  # oneDNN prepares a kernel for each new shape
    if large and left.is_cpu and left.dtype == torch.float32 and _ON_X86 and torch.backends.mkldnn.enabled:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def _in_chunks(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    targets_N: Tensor,
    weights_N: Tensor,
    wanted: Sequence[bool],
    dtype: torch.dtype,
    softmax_loss: SoftmaxLoss,
    banned_id: int | None,
    chunk_rows: int,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """Return the rows' losses, the `wanted` gradients of their weighted sum, and the unit that those are in."""
    wide = weights_N.dtype
    hidden_grad = torch.empty_like(hidden_ND, dtype=wide) if wanted[0] else None
    weight_grad = torch.zeros_like(weight_VD, dtype=wide) if wanted[1] else None
    head_VD = weight_VD.to(dtype)
    losses_N = torch.empty_like(weights_N)
    # Weights such as 1 / (tokens in the batch) would underflow float16, and a loss scale comes too
    # late to help. So the products see weights relative to the largest, which `backward` restores.
    unit = weights_N.abs().max().clamp_min(1e-30) if len(weights_N) else weights_N.new_ones(())
    relative_N1 = (weights_N / unit)[:, None]

    for start in range(0, len(hidden_ND), chunk_rows):
        rows = slice(start, start + chunk_rows)
        hidden_CD = hidden_ND[rows].to(dtype)
        logits_CV = _product(hidden_CD, head_VD.T)
        losses_N[rows] = softmax_loss(logits_CV, targets_N[rows], banned_id, any(wanted))
        if hidden_grad is not None:
            torch.mul(_product(logits_CV, head_VD), relative_N1[rows], out=hidden_grad[rows])
        if weight_grad is not None:
            weighted_CD = (hidden_CD * relative_N1[rows]).to(dtype)
            if dtype == wide:
                weight_grad.addmm_(logits_CV.T, weighted_CD)
            else:
                weight_grad.add_(logits_CV.T @ weighted_CD)
        del logits_CV  # before the next chunk's exist
    return losses_N, hidden_grad, weight_grad, unit


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_ND: Tensor,
        weight_VD: Tensor,
        targets_N: Tensor,
        weights_N: Tensor,
        dtype: torch.dtype,
        softmax_loss: SoftmaxLoss,
        banned_id: int | None,
        chunk_rows: int,
    ) -> tuple[Tensor, Tensor]:
        losses_N, hidden_grad, weight_grad, unit = _in_chunks(
            hidden_ND, weight_VD, targets_N, weights_N, ctx.needs_input_grad, dtype, softmax_loss, banned_id, chunk_rows
        )
        ctx.save_for_backward(hidden_grad, weight_grad, unit)
        ctx.mark_non_differentiable(losses_N)
        return (losses_N * weights_N).sum(), losses_N

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, total_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, unit = ctx.saved_tensors
        scale = total_grad * unit
        return *(None if gradient is None else gradient * scale for gradient in gradients), *[None] * 6


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden_ND: Tensor, weight_VD: Tensor, targets_N: Tensor, wide: torch.dtype, in_chunks: Any
    ) -> Tensor:
        # A row's gradient can be weighted afterwards. The head's is a sum over the rows, and cannot.
        ctx.in_chunks, at_once = in_chunks, ctx.needs_input_grad[0] and not ctx.needs_input_grad[1]
        ones_N = torch.ones_like(targets_N, dtype=wide)
        losses_N, hidden_grad, _, _ = in_chunks(hidden_ND, weight_VD, targets_N, ones_N, (at_once, False))
        ctx.save_for_backward(*((hidden_grad,) if at_once else (hidden_ND, weight_VD, targets_N)))
        return losses_N

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights_N: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[1]:
            return ctx.saved_tensors[0] * weights_N[:, None], *[None] * 4
        _, *gradients, unit = ctx.in_chunks(*ctx.saved_tensors, weights_N, ctx.needs_input_grad)
        return *(None if gradient is None else gradient.mul_(unit) for gradient in gradients), *[None] * 3
