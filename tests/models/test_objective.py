"""The transformer and its two objectives."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch

from staticfire.data.tokenizer import SpecialIds
from staticfire.engine.task import Share
from staticfire.models.hybrid.objective import LOWEST_RATIO, Rows, held_out_rows, hybrid_loss, training_rows
from staticfire.models.hybrid.shape import SIZES, ModelShape
from staticfire.models.hybrid.transformer import HybridTransformer

SPECIAL = SpecialIds(pad=0, bos=1, eos=2, mask=3)
SHAPE = ModelShape(vocab_size=7, d_model=16, n_layers=2, n_heads=2, d_ff=24, seq_len=8)


def random_model(**changes):
    """Not `initialized`, whose blocks begin as the identity and so would hide any leak."""
    torch.manual_seed(0)
    model = HybridTransformer(dataclasses.replace(SHAPE, **changes))
    model.embedding.weight.data /= 2
    return model


def log_probabilities(model, inputs, causal):
    hidden = model(torch.tensor([[SPECIAL.bos, *inputs[:-1]]]), int(causal), torch.zeros(1))[0]
    return (hidden @ model.embedding.weight.T).index_fill(1, torch.tensor([SPECIAL.mask]), -torch.inf).log_softmax(1)


def mean_losses(model, rows, micro_batch=4096):
    totals = sum(
        hybrid_loss(model, batch, SPECIAL.mask)[1] for batch in rows.micro_batches(Share(micro_batch), SPECIAL)
    )
    return (totals[:, 0] / totals[:, 1]).tolist()


@torch.no_grad()
def test_the_diffusion_estimate_matches_the_bound_by_enumeration():
    model, tokens = random_model(), [4, 6, 5, 4]
    ratios = np.linspace(LOWEST_RATIO, 1, 20_001)
    exact = unweighted = 0.0
    for masked in itertools.product([False, True], repeat=4):
        noisy = [SPECIAL.mask if hide else token for hide, token in zip(masked, tokens, strict=True)]
        nats = -log_probabilities(model, noisy, causal=False)[range(4), tokens][list(masked)].sum().item()
        chance = ratios ** sum(masked) * (1 - ratios) ** (4 - sum(masked))
        exact += (chance / ratios).mean() * nats / 4
        unweighted += chance.mean() * nats / 4

    causal, evaluated = mean_losses(model, held_out_rows(np.array([tokens]), noise_draws=20_000, pad_id=SPECIAL.pad))
    _, trained = mean_losses(model, training_rows(np.tile(tokens, (100_000, 1)), seed=1, step=5, ar_fraction=0))
    assert evaluated == pytest.approx(exact, rel=0.005)
    assert trained == pytest.approx(exact, rel=0.015)
    assert unweighted < 0.6 * exact, "the test must be able to tell a wrong weighting"
    assert causal == pytest.approx(-log_probabilities(model, tokens, causal=True)[range(4), tokens].mean().item())


@torch.no_grad()
@pytest.mark.parametrize("mode_embedding", [False, True])
def test_a_causal_output_never_depends_on_a_later_token_and_a_diffusion_output_does(mode_embedding):
    model, ratios = random_model(mode_embedding=mode_embedding), torch.tensor([0, 0, 0.5])
    ids = torch.randint(7, (3, 8))
    before = model(ids, 2, ratios)
    for position in range(1, 8):
        changed = ids.clone()
        changed[:, position] = (changed[:, position] + 1) % 7
        after = model(changed, 2, ratios)
        assert torch.equal(after[:2, :position], before[:2, :position])
        assert not torch.equal(after[:2, position], before[:2, position])
        assert not torch.equal(after[2, 0], before[2, 0])


@torch.no_grad()
def test_the_mode_embedding_reaches_diffusion_rows_alone():
    model, ids = random_model(mode_embedding=True), torch.randint(7, (2, 8))
    low, high = (model(ids, 1, torch.tensor([0, ratio])) for ratio in (0.1, 0.9))
    model.mode = None
    assert not torch.allclose(low[1], high[1])
    assert torch.equal(low[0], model(ids, 1, torch.zeros(2))[0])


@torch.no_grad()
def test_rope_scale_changes_what_positions_mean():
    ids = torch.randint(7, (1, 8))
    plain, scaled = (random_model(rope_scale=scale)(ids, 1, torch.zeros(1))[0] for scale in (1, 4))
    assert torch.equal(plain[0], scaled[0])
    assert not torch.allclose(plain[1:], scaled[1:])


def test_inputs_are_shifted_and_padding_is_neither_masked_nor_scored():
    tokens = np.array([[4, 5, 6, 0], [4, 5, 6, 0]])
    (batch,) = Rows(tokens, np.array([0.5, 0]), np.array([[0.1, 0.9, 0.1, 0.1]] * 2)).micro_batches(Share(2), SPECIAL)
    assert batch.inputs_BT.tolist() == [[1, 4, 5, 6], [1, 3, 5, 3]]
    assert batch.scored_S.tolist() == [0, 1, 2, 4, 6]
    assert batch.targets_S.tolist() == [4, 5, 6, 4, 6]
    assert batch.weights_S.tolist() == [1, 1, 1, 2, 2]
    assert batch.all_tokens == 6


@pytest.mark.parametrize("fraction", [0, 0.1, 1 / 3, 0.5, 0.9, 1])
@pytest.mark.parametrize("batch", [1, 3, 16])
def test_the_causal_share_holds_over_steps(fraction, batch):
    causal = 0
    for step in range(60):
        causal += (training_rows(np.ones((batch, 2), int), 0, step, fraction).ratios_B == 0).sum()
        assert abs(causal - fraction * batch * (step + 1)) < 1


def test_evaluation_masks_every_count_equally_often_and_never_padding():
    rows = held_out_rows(np.array([[4, 5, 6, 0]]), noise_draws=6, pad_id=SPECIAL.pad)
    (batch,) = rows.micro_batches(Share(7), SPECIAL)
    assert sorted(np.bincount(batch.scored_S // 4)[1:]) == [1, 1, 2, 2, 3, 3]
    assert batch.weights_S.sum() == pytest.approx(7 * 3)
    assert SPECIAL.pad not in batch.targets_S


def test_mask_ratios_are_stratified_over_the_batch():
    ratios = np.sort(training_rows(np.ones((20, 2), int), 3, 7, 0.5).ratios_B)[10:]
    assert [math.floor((ratio - LOWEST_RATIO) / (1 - LOWEST_RATIO) * 10) for ratio in ratios] == list(range(10))


def test_the_micro_batch_does_not_change_the_gradient():
    rows = training_rows(np.random.default_rng(0).choice([0, 4, 5, 6], (7, 8)), 0, 0, 0.5)
    gradients = []
    for micro_batch in (1, 3, 7):
        model = random_model(mode_embedding=True)
        for batch in rows.micro_batches(Share(micro_batch), SPECIAL):
            hybrid_loss(model, batch, SPECIAL.mask)[0].backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(gradients[0], gradients[2])
    torch.testing.assert_close(gradients[1], gradients[2])


@pytest.mark.parametrize("name", SIZES)
def test_every_size_has_the_parameters_that_its_formula_gives(name):
    dimensions = {key: value for key, value in SIZES[name]._asdict().items() if key != "batch"}
    shape = ModelShape(**dimensions, mode_embedding=name == "mini")
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in HybridTransformer(shape).parameters()) == shape.parameters
