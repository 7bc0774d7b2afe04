"""The layers that stand in for peft's and transformers' own, and the filling of micro-batches by tokens."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from staticfire.engine.task import Share
from staticfire.models.causal.fusing import fuse_norms
from staticfire.models.causal.loading import blocks_of
from staticfire.models.layers import LoweringRMSNorm
from staticfire_kernels import lora_linear
from tests.bases import random_model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("bias", "dropout"), list(itertools.product([False, True], repeat=2)))
def test_fused_lora_has_the_value_and_gradients_of_its_formula(device, bias, dropout):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 5, 6), (7, 6), (7,), (3, 6), (7, 3), (2, 5, 6)]
    x, weight, offset, down, up, kept = (
        torch.randn(shape, generator=generator).double().to(device) for shape in shapes
    )
    trained, offset = [tensor.requires_grad_() for tensor in (x, down, up)], offset if bias else None

    def with_gradients(y):
        return y, torch.autograd.grad(y.sin().sum(), trained)

    ours = lora_linear(x, weight, offset, down, up, 0.7, x * (kept > 0) if dropout else None)
    plain = F.linear(x, weight, offset) + 0.7 * (x * (kept > 0) if dropout else x) @ down.T @ up.T
    torch.testing.assert_close(with_gradients(ours), with_gradients(plain))


@pytest.mark.parametrize(("family", "fused"), [("llama", 4), ("qwen3", 8), ("gemma", 0), ("gpt2", 0)])
def test_only_a_plain_rms_norm_is_replaced_and_nothing_changes(family, fused):
    model, ids = random_model(family), torch.arange(3, 12)[None]
    names, logits = list(model.state_dict()), model(ids).logits
    fuse_norms(blocks_of(model))
    assert sum(isinstance(module, LoweringRMSNorm) for module in model.modules()) == fused
    assert list(model.state_dict()) == names
    torch.testing.assert_close(model(ids).logits, logits)


@pytest.mark.parametrize("packed", [False, True])
def test_filling_by_tokens_takes_each_row_once_within_the_limit_in_equal_turns(packed):
    generator = np.random.default_rng(0)
    for _ in range(200):
        lengths, processes = generator.integers(1, 100, generator.integers(1, 30)), int(generator.integers(1, 4))
        tokens, order = int(generator.integers(100, 600)), np.argsort(lengths)
        shares = [Share(1, rank, processes, tokens=tokens) for rank in range(processes)]
        turns = [list(share.filled(order, lengths, packed)) for share in shares]
        parts = [part for turn in turns for part in turn if part[0] >= 0]
        assert len(set(map(len, turns))) == 1
        assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
        assert all((lengths[p].sum() if packed else lengths[p].max() * len(p)) <= tokens for p in parts)


def test_short_rows_share_a_micro_batch_that_one_long_row_would_fill():
    lengths = np.array([1000, *[60] * 15])
    assert [len(part) for part in Share(1, tokens=1024).filled(np.arange(16), lengths, True)] == [1, 15]
