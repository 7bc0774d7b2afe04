"""The output projection and its divergence from a teacher's distribution, a chunk of rows at a time.

It runs on the chunked loop of cross_entropy.py, so neither model's logits exist for more than one chunk.

Shapes: N rows, D width, V vocabulary, C rows in a chunk.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from staticfire_kernels.cross_entropy import ChunkedLoss, default_chunk_rows


def linear_divergence(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    teacher: Callable[[Tensor], Tensor],
    beta: float,
    chunk_rows: int | None = None,
) -> Tensor:
    """Return the summed divergence of `softmax(hidden @ weight.T)` from a teacher, in float32 or better.

    Args:
        hidden_ND: Under autocast the products run in the autocast type.
        weight_VD: The student's head.
        teacher: Gives the teacher's finite logits, (C, V), for the rows with these indices.
        beta: 0 is KL(teacher, student), 1 is KL(student, teacher), and in between it is the generalised
            Jensen-Shannon divergence (Agarwal et al., 2024), whose mixture has this share of the teacher.
        chunk_rows: Rows whose logits exist at once.
    """
    device = hidden_ND.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_ND.dtype
    rows_N = torch.arange(len(hidden_ND), device=hidden_ND.device)
    ones_N = torch.ones_like(rows_N, dtype=torch.promote_types(dtype, torch.float32))
    if not torch.is_grad_enabled():
        hidden_ND = hidden_ND.detach()
        weight_VD = weight_VD.detach()

    def of_chunk(logits_CV: Tensor, rows_C: Tensor, _: int | None, with_gradient: bool) -> Tensor:
        return _divergences(logits_CV, teacher(rows_C), beta, with_gradient)

    chunk_rows = chunk_rows or default_chunk_rows(4 * len(weight_VD), device)  # it holds several such tensors
    with torch.autocast(device, enabled=False):
        return ChunkedLoss.apply(hidden_ND, weight_VD, rows_N, ones_N, dtype, of_chunk, None, chunk_rows)[0]


def divergence(logits_NV: Tensor, teacher_NV: Tensor, beta: float) -> Tensor:
    """Return what `linear_divergence` does, for a model whose logits are no plain product."""
    slopes_NV = logits_NV.detach().clone()
    total = _divergences(slopes_NV, teacher_NV, beta, True).sum()
    return total + (slopes_NV * (logits_NV - logits_NV.detach())).sum()


def _divergences(logits_CV: Tensor, teacher_CV: Tensor, beta: float, with_gradient: bool) -> Tensor:
    """Return each row's divergence. With `with_gradient`, leave its gradient in place of the logits."""
    wide = torch.promote_types(logits_CV.dtype, torch.float32)
    log_p_CV = logits_CV.log_softmax(1, wide)
    log_q_CV = teacher_CV.log_softmax(1, wide)
    if beta == 0:
        q_CV = log_q_CV.exp()
        losses_C = log_q_CV.sub_(log_p_CV).mul_(q_CV).sum(1)
        if with_gradient:
            logits_CV.copy_(log_p_CV.exp_().sub_(q_CV))
        return losses_C

    if beta == 1:
        log_mix_CV = log_q_CV
    else:
        log_mix_CV = torch.logaddexp(log_p_CV + math.log1p(-beta), log_q_CV + math.log(beta))
    p_CV = log_p_CV.exp()
    terms_CV = log_p_CV.sub_(log_mix_CV).mul_(p_CV)
    losses_C = terms_CV.sum(1)
    share = 1 - beta or 1
    if with_gradient:
        logits_CV.copy_(terms_CV.addcmul_(p_CV, losses_C[:, None], value=-1).mul_(share))
    if beta == 1:
        return losses_C
    return share * losses_C + beta * (log_q_CV.exp() * (log_q_CV - log_mix_CV)).sum(1)
