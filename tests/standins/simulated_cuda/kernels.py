"""The kernels that only CUDA has, with the conditions under which it accepts them and the memory that they take.

They follow PyTorch's source and documentation. Shapes: N tokens, H heads, K width of a head.
"""

import functools
import importlib.util
import itertools
import math
import os
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")
_CAUSAL_FROM_BOTTOM_RIGHT = 2


def register(card):
    def on_host(work, *arguments, **options):
        """Only the results are card memory."""
        with card.inside_kernel():
            arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), arguments)
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.to("cuda", non_blocking=True), work(card, *arguments, **options)
        )

    for name, work in {
        "_flash_attention_forward": _flash,
        "_flash_attention_backward": _flash_backward,
        "_efficient_attention_forward": _efficient,
        "_efficient_attention_backward": _efficient_backward,
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward": _rms_norm_backward,
    }.items():
        _LIBRARY.impl(name, functools.partial(on_host, work), "CUDA")
    for key in ("CUDA", "AutogradCUDA"):
        _LIBRARY.impl("scaled_dot_product_attention", functools.partial(_attention, card), key)
    _fuse_flex_attention(card)
    if importlib.util.find_spec("triton"):
        _run_triton(card)
    if importlib.util.find_spec("bitsandbytes"):
        _run_bitsandbytes(on_host)


def _run_bitsandbytes(on_host):
    """Its CPU kernels stand in for those of CUDA, whose library it must not try to load."""
    from staticfire.models.four_bit import import_bitsandbytes

    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        import_bitsandbytes()
    for name in ("quantize_4bit", "dequantize_4bit"):
        work = functools.partial(_without_card, getattr(torch.ops.bitsandbytes, name).default)
        torch.library.register_kernel(f"bitsandbytes::{name}", "cuda", functools.partial(on_host, work))


def _without_card(operator, card, *arguments):
    return operator(*arguments)


def _attention(card, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Chooses a back end as CUDA does. Only `math` holds the square of scores."""
    settings, capability, mask = torch.backends.cuda, card.model.capability, attn_mask
    fusable = q.ndim == 4 and q.numel() and len(q) == len(k) and all(x.stride(-1) == 1 for x in (q, k, v))
    fusable = fusable and q.shape[-1] == v.shape[-1] and not (mask is not None and mask.requires_grad)
    on_ampere = fusable and capability >= (8, 0) and q.dtype.itemsize == 2 and q.shape[-1] <= 256
    aligned = q.shape[-1] % (16 // q.dtype.itemsize) == 0
    usable = {
        "cudnn": settings.cudnn_sdp_enabled() and on_ampere and aligned and capability >= (9, 0),
        "flash": settings.flash_sdp_enabled() and on_ampere and mask is None,
        "efficient": settings.mem_efficient_sdp_enabled() and fusable and aligned and q.shape[1] == k.shape[1],
        "math": True,
    }
    backend = next(name for name, can in usable.items() if can)
    card.attention_calls.append((backend, tuple(q.shape)))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -math.inf)
    if backend == "math" or dropout_p:  # the CPU's fused kernel has no dropout
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]
    if mask is not None:
        if backend == "efficient" and any(stride % 8 for stride in mask.stride()[:-1]):  # it takes an aligned copy
            mask = torch.nn.functional.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]
        mask = mask[(None,) * (4 - mask.ndim)]
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)[0]


def _sequences(q_NHK, k_NHK, v_NHK, query_ends, key_ends, most_queries, most_keys, scale, grad_NHK=None):
    """Causal attention within each sequence, whose last query is at its last key. With `grad_NHK`, its gradients."""
    if not (query_ends.dtype == key_ends.dtype == torch.int32 and q_NHK.dtype == k_NHK.dtype == v_NHK.dtype):
        raise RuntimeError("The sequences' ends must be int32, and queries, keys and values must have one dtype")
    if q_NHK.shape[-1] % (16 // q_NHK.dtype.itemsize) or any(x.stride(-1) != 1 for x in (q_NHK, k_NHK, v_NHK)):
        raise RuntimeError("The last dimension must be contiguous and aligned")
    assert (query_ends[-1], key_ends[-1]) == (len(q_NHK), len(k_NHK)), "a card would leave the rest uninitialised"
    assert query_ends.diff().max() <= most_queries and key_ends.diff().max() <= most_keys, "a card would cut it short"
    scale, repeats, parts = scale or q_NHK.shape[-1] ** -0.5, q_NHK.shape[1] // k_NHK.shape[1], []
    for queries, keys in zip(*(itertools.pairwise(ends.tolist()) for ends in (query_ends, key_ends)), strict=True):
        q = q_NHK[slice(*queries)].float().transpose(0, 1)
        k, v = (x[slice(*keys)].float().repeat_interleave(repeats, 1).transpose(0, 1) for x in (k_NHK, v_NHK))
        ahead = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
        odds = (q @ k.mT * scale).masked_fill(ahead, -math.inf).softmax(-1)
        if grad_NHK is None:
            parts.append([odds @ v])
            continue
        grad = grad_NHK[slice(*queries)].float().transpose(0, 1)
        by_odds = grad @ v.mT
        by_scores = odds * (by_odds - (by_odds * odds).sum(-1, keepdim=True)) * scale
        shared = (x.unflatten(0, (-1, repeats)).sum(1) for x in (by_scores.mT @ q, odds.mT @ grad))
        parts.append([by_scores @ k, *shared])
    return [torch.cat([x.transpose(0, 1) for x in part]).to(q_NHK.dtype) for part in zip(*parts, strict=True)]


def _flash(card, q, k, v, query_ends, key_ends, most_queries, most_keys, dropout, causal, _, *, scale=None):
    if card.model.capability < (8, 0) or q.dtype.itemsize != 2 or q.shape[-1] > 256:
        raise RuntimeError("FlashAttention needs Ampere or newer, fp16 or bf16, and heads of 256 at most")
    assert causal and not dropout, "this is not simulated"
    card.attention_calls.append(("flash, variable length", tuple(q.shape)))
    (attended,) = _sequences(q, k, v, query_ends, key_ends, most_queries, most_keys, scale)
    return attended, torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(card, grad, q, k, v, out, sums, query_ends, key_ends, most_queries, most_keys, *_, scale=None):
    return tuple(_sequences(q, k, v, query_ends, key_ends, most_queries, most_keys, scale, grad))


def _efficient(
    card, q, k, v, bias, query_ends, key_ends, most_queries, most_keys, dropout, mask, keeps_sums=False, *, scale=None
):
    if len(q) != 1 or q.shape[2] != k.shape[2] or (q.dtype == torch.bfloat16 and card.model.capability < (8, 0)):
        raise RuntimeError("This kernel needs a batch of one, a key head for each query head, and a type of this card")
    assert mask == _CAUSAL_FROM_BOTTOM_RIGHT and bias is None and not dropout, "this is not simulated"
    card.attention_calls.append(("efficient, variable length", tuple(q.shape)))
    (attended,) = _sequences(q[0], k[0], v[0], query_ends, key_ends, most_queries, most_keys, scale)
    sums = torch.zeros(len(query_ends) - 1, q.shape[2], -(-most_queries // 32) * 32 * keeps_sums)
    return attended[None], sums, torch.zeros(()), torch.zeros(()), most_queries, most_keys


def _efficient_backward(card, grad, q, k, v, bias, out, query_ends, key_ends, most, most_keys, sums, *_, scale=None):
    if not sums.numel():
        raise RuntimeError("The backward pass needs compute_log_sumexp in the forward pass")
    gradients = _sequences(q[0], k[0], v[0], query_ends, key_ends, most, most_keys, scale, grad[0])
    return *(gradient[None] for gradient in gradients), None


def _rms_norm(card, x, shape, weight, eps):
    assert len(shape) == 1, "this is not simulated"
    inverse = (x.float().square().mean(-1, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x * inverse * (1 if weight is None else weight)).to(x.dtype), inverse


def _rms_norm_backward(card, grad, x, shape, inverse, weight, wanted):
    unit, scaled = x * inverse, grad.float() * (1 if weight is None else weight)
    by_input = inverse * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    by_weight = (grad * unit).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] else None
    return by_input.to(x.dtype) if wanted[0] else None, by_weight


def _fuse_flex_attention(card):
    """PyTorch's reference does the arithmetic. The real kernel holds no scores, and copies nothing from the host."""
    flex = importlib.import_module("torch._higher_order_ops.flex_attention")

    def as_one_kernel(reference, *arguments):
        with card.inside_kernel():
            results = reference(*arguments)
        return tree_map_only(torch.Tensor, torch.clone, results)

    for operator, reference in [
        (flex.flex_attention, flex.sdpa_dense),
        (flex.flex_attention_backward, flex.sdpa_dense_backward),
    ]:
        operator.py_impl(torch._C.DispatchKey.CUDA)(functools.partial(as_one_kernel, reference))


def _run_triton(card):
    """Under TRITON_INTERPRET=1 the loss kernel is interpreted, slowly. Otherwise its PyTorch twin stands in for it."""
    from staticfire_kernels import cross_entropy, softmax_loss_triton

    work = (
        softmax_loss_triton.softmax_loss if os.environ.get("TRITON_INTERPRET") == "1" else cross_entropy._softmax_loss
    )

    # An operator, so that whoever counts operations sees one.
    @torch.library.custom_op("simulated_cuda::softmax_loss", mutates_args=["logits"])
    def launch(logits: torch.Tensor, targets: torch.Tensor, banned_id: int | None, gradient: bool) -> torch.Tensor:
        losses = torch.empty_like(targets, dtype=torch.float32)
        with card.inside_kernel():
            return losses.copy_(work(logits if gradient else logits.clone(), targets, banned_id, gradient))

    interpreted_on_the_host = softmax_loss_triton.softmax_loss
    softmax_loss_triton.softmax_loss = lambda logits, *rest: (launch if logits.is_cuda else interpreted_on_the_host)(
        logits, *rest
    )
