"""Which attention kernel each card gets, and that it computes what the plain one does."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from staticfire.engine.trainer import Trainer
from staticfire_kernels import Sequences, attention, linear_cross_entropy, varlen, varlen_kernel
from tests.bases import stage
from tests.running import train

pytestmark = pytest.mark.gpu


def backends(card):
    return {name for name, _ in card.attention_calls}


@pytest.mark.parametrize(("model", "backend"), [("T4", "efficient"), ("L4", "flash"), ("H100", "flash")])
def test_shapes_that_change_get_a_fused_kernel_and_never_cudnn(simulate, text_file, model, backend):
    card = simulate(model)
    assert train(text_file, steps=2, full_sequence=True, device="cuda").status == 0
    assert backend in backends(card) <= {backend, "efficient"}


def test_only_the_steady_shapes_of_a_compiled_step_get_cudnn_on_an_h100(simulate, text_file):
    card = simulate("H100")
    assert "Compiling failed" not in train(text_file, steps=2, device="cuda", compile=True, ar_fraction=1).stderr
    assert {shape for name, shape in card.attention_calls if name == "cudnn"} == {(4, 2, 16, 16)}


@pytest.mark.parametrize(("model", "flex"), [("T4", False), ("L4", True)])
def test_block_diffusion_takes_flexattention_only_where_it_has_tensor_cores(
    simulate, text_file, monkeypatch, model, flex
):
    card, built, build = simulate(model), [], attention._flex
    monkeypatch.setattr(attention, "_flex", lambda *layout: built.append(layout) or build(*layout))
    monkeypatch.setattr("staticfire.train.compilation.LEAST_TIMED_STEPS", 1)
    assert train(text_file, steps=2, block_size=4, device="cuda", compile=True).status == 0
    assert (bool(built), "math" in backends(card)) == (flex, False)


@pytest.mark.parametrize(("model", "backend"), [("T4", "efficient"), ("L4", "flash"), ("H100", "flash")])
def test_packed_rows_are_attended_in_one_variable_length_call_for_each_layer(
    simulate, pairs_file, bases, monkeypatch, model, backend
):
    card, advance, steps = simulate(model), Trainer.advance, []

    def watched(trainer, *rest):
        card.attention_calls.clear()
        advance(trainer, *rest)
        steps.append([name for name, _ in card.attention_calls])

    monkeypatch.setattr(Trainer, "advance", watched)
    stage("train_sft", data=pairs_file, base=bases(), steps=2, device="cuda", no_cuda_graphs=True)
    assert steps[-1] == [f"{backend}, variable length"] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_variable_length_attention_is_attention_row_by_row(each_card, dtype):
    generator, device = np.random.default_rng(0), torch.device("cuda", 0)
    for _ in range(5):
        queries = generator.integers(1, 40, generator.integers(1, 6))
        keys = queries + generator.integers(0, 9, len(queries))
        ends = torch.tensor(np.cumsum([[0, *queries], [0, *keys]], axis=1), dtype=torch.int32, device=device)
        sequences = Sequences(*ends, int(queries.max()), int(keys.max()))
        shapes = [(queries.sum(), 6, 16), (keys.sum(), 2, 16), (keys.sum(), 2, 16)]
        inputs = [torch.tensor(generator.normal(size=shape)).to(device, dtype).requires_grad_() for shape in shapes]
        results = [attend(*inputs, sequences, 0.3) for attend in (varlen_kernel(device, dtype, 16), varlen._one_by_one)]
        ours, plain = ((result, *torch.autograd.grad(result.sin().sum(), inputs)) for result in results)
        tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        torch.testing.assert_close(ours, plain, atol=tolerance, rtol=tolerance)


def test_a_wrong_variable_length_kernel_is_found_on_first_use(simulate, monkeypatch):
    simulate("L4")
    monkeypatch.setattr(varlen, "_flash", lambda q, k, v, **layout: varlen._one_by_one(q, k.flip(0), v, **layout))
    with pytest.warns(RuntimeWarning, match="VARIABLE-LENGTH ATTENTION DOES NOT WORK"):
        assert varlen_kernel(torch.device("cuda", 0), torch.bfloat16, 16) is None


def test_no_first_use_check_disturbs_activation_checkpointing(each_card):
    attention.checked_on_first_use.cache_clear()
    varlen_kernel.cache_clear()
    x, index = torch.randn(1, 2, 32, 16, device="cuda", requires_grad=True), torch.arange(32, device="cuda")
    sequences = Sequences(*torch.tensor([[0, 32]] * 2, dtype=torch.int32, device="cuda"), 32, 32)

    def first_uses(x):
        y = attention.block_attention(index[None], index[None] // 4)(x, x, x)[0].transpose(0, 1)
        y = varlen_kernel(x.device, x.dtype, 16)(y, y, y, sequences, None)
        return linear_cross_entropy(y[:, 0], y[:, 1], index)

    recomputed = torch.autograd.grad(checkpoint(first_uses, x, use_reentrant=False), x)
    torch.testing.assert_close(recomputed, torch.autograd.grad(first_uses(x), x), atol=1e-3, rtol=1e-3)
