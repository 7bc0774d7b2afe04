"""train_diffusion's recipe: its defaults, its cheap blocks, and figures only for what was trained."""

import json
import math

import numpy as np
import pytest
import torch

from staticfire.data.corpus.rows import TokenRows
from staticfire.engine.optimizer import POLAR_EXPRESS, MuonAdamW, orthogonalize
from staticfire.engine.schedule import Schedule
from staticfire.engine.task import Share, Tuning
from staticfire.migrations.runs import upgrade_record
from staticfire.models.hybrid.model import hybrid_nats
from staticfire.models.hybrid.objective import held_out_rows, hybrid_loss, plain_rows
from staticfire.stages.train_diffusion import Config
from tests.bases import refusal, stage
from tests.models.test_block_diffusion import answers, drawn
from tests.models.test_objective import SPECIAL, random_model
from tests.running import QUICK, SMALL_MODEL, call, summary, task_builder, train


def decided(**flags):
    return task_builder(Config(data="text", tokens=1_024_000, **flags)).filled(1024, 128)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (4, 0.8, 0.375, 0.5)),
        ({"block_size": 8, "ar_fraction": 0.5}, (8, 0.5, 0.375, 0.5)),
        ({"ar_fraction": 1}, (None, 1, 1, 0)),
        ({"ar_fraction": 0}, (4, 0, 1, 0)),
        ({"full_sequence": True}, (None, 0.5, 1, 0)),
        ({"recipe_version": 1}, (None, 0.5, 1, 0)),
        ({"recipe_version": 1, "block_size": 4}, (4, 0.5, 1, 0)),
    ],
)
def test_the_objective_that_flags_ask_for_is_priced_as_it_is_trained(flags, expected):
    config = (job := decided(**flags)).config
    assert (config.block_size, config.ar_fraction, config.noisy_share, config.min_mask_ratio) == expected
    assert task_builder(Config(data="text", batch=config.batch, **flags)).workload() == job.task.workload()


def test_a_default_hybrid_takes_three_eighths_more_arithmetic_than_a_causal_run():
    hybrid, causal = decided().task.workload(), decided(ar_fraction=1).task.workload()
    assert hybrid.parameters == causal.parameters == 1_066_368
    assert hybrid.flops_per_token / causal.flops_per_token == pytest.approx(1.37, abs=0.01)


@pytest.mark.parametrize("block_size", [None, 4])
def test_a_recipe_that_was_stored_without_a_version_is_the_first(block_size):
    first = decided(recipe_version=1, block_size=block_size).config
    added = ["recipe_version", "full_sequence", "noisy_share", "min_mask_ratio", "qk_norm", "rope_theta", "tie_head"]
    stored = {name: value for name, value in first.recipe().items() if name not in added and "_lr_" not in name}
    resumed = Config(**upgrade_record({"stage": "train_diffusion", "config": stored})["config"])
    assert resumed.recipe() == first.recipe()
    shape = task_builder(resumed).shape()
    assert (shape.tied, shape.qk_norm, shape.rope_theta, shape.block_size) == (True, False, 10_000, block_size)
    assert (resumed.lr, resumed.batch, resumed.decay) == (0.01, 16, "linear")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"full_sequence": True, "block_size": 4}, "without blocks"),
        ({"full_sequence": True, "noisy_share": 0.5}, "are for block diffusion"),
        ({"tie_head": True, "head_lr_scale": 3}, "no rate of its own"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(text_file, flags, cause):
    assert cause in refusal("train_diffusion", data=text_file, steps=1, **SMALL_MODEL | flags)


@torch.no_grad()
def test_a_share_of_the_blocks_has_the_mean_loss_of_all_and_one_shape():
    model, rows = random_model(), answers()[np.tile(np.arange(3), 1000)]
    blocks = drawn(rows, 2, staggered=True)
    thinned = blocks.thinned(0.3, np.random.default_rng(1))
    assert np.array_equal(np.bincount(thinned.rows_N), np.ceil(0.3 * np.bincount(blocks.rows_N)))
    full, thin = (
        hybrid_loss(model, next(each.micro_batches(Share(3000), SPECIAL)), SPECIAL.mask)[1]
        for each in (blocks, thinned)
    )
    torch.testing.assert_close(thin, full, rtol=0.02, atol=0)
    assert {batch.inputs_BL.shape for batch in thinned.micro_batches(Share(700, padded=True), SPECIAL)} == {(700, 12)}


def test_heavy_masks_cover_half_of_a_block_or_more_and_each_block_keeps_its_weight():
    generator, rows = np.random.default_rng(0), plain_rows(np.full((30, 8), 5), SPECIAL)
    blocks = drawn(rows, 4).thinned(0.5, generator).heavily_masked(0.5, generator)
    assert np.bincount(blocks.masked_NK.sum(1)).tolist() == [0, 0, 10, 10, 10]
    assert blocks.weights_N * blocks.masked_NK.sum(1) == pytest.approx(8)


def test_polar_express_brings_small_singular_values_close_to_one():
    values = torch.logspace(-2.5, 0, 24)
    result = orthogonalize(torch.diag(values)[None], POLAR_EXPRESS)[0].diag()
    assert result.min() > 0.8 and result.max() < 1.2


@pytest.mark.parametrize("rank", [1, 5, 32])
@pytest.mark.parametrize("shape", [(32, 96), (8192, 32)])
def test_an_oblong_matrix_gets_the_update_of_the_plain_iteration(shape, rank):
    torch.manual_seed(0)
    matrices = torch.randn(2, shape[0], rank) * torch.logspace(0, -4, rank) @ torch.randn(2, rank, shape[1])
    expected = orthogonalize(matrices.double(), POLAR_EXPRESS)
    assert (orthogonalize(matrices, POLAR_EXPRESS) - expected).norm() < 0.05 * expected.norm()


def test_rates_scale_updates_but_not_decay_and_a_skipped_step_changes_no_state():
    def changes(rate, skip=None):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 12, bias=False), torch.nn.Linear(4, 12, bias=False))
        before = [weight.detach().clone() for weight in model.parameters()]
        tuning = Tuning({"0.weight": rate, "1.weight": rate}, normuon=True)
        optimizer = MuonAdamW(model, {"0.weight"}, 0.5, tuning=tuning)
        for weight in model.parameters():
            weight.grad = torch.randn(12, 4) * torch.logspace(-2, 0, 12)[:, None]
        optimizer.step(0.1, 0, skip)
        decay = 1 if skip else 1 - 0.1 * 0.5
        return torch.stack([new.detach() - decay * old for new, old in zip(model.parameters(), before)]), optimizer  # noqa: B905

    once = changes(1.0)[0]
    torch.testing.assert_close(changes(3.0)[0], 3 * once)
    torch.testing.assert_close(once[0].norm(dim=1), once[0].norm(dim=1).mean().expand(12))
    skipped, optimizer = changes(3.0, torch.tensor(True))
    assert not skipped.any() and not any(state.any() for state in optimizer.state.values())


def test_the_step_for_xla_is_the_same_step():
    states = []
    for plainly in (False, True):
        model = random_model(tied=False)
        tuning = Tuning({"embedding.weight": 8, "head.weight": 2}, normuon=True, beta1=0.8)
        optimizer = MuonAdamW(model, {"head.weight", "blocks.0.up.weight"}, 0.1, tuning=tuning)
        torch.manual_seed(0)
        for _ in range(3):
            for weight in model.parameters():
                weight.grad = torch.randn_like(weight)
            with torch.no_grad():
                optimizer._step_plainly(torch.tensor(0.01)) if plainly else optimizer.step(0.01, 0)
        states.append(optimizer.parameters | optimizer.state)
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


def test_a_trapezoid_holds_its_rate_and_still_ends_at_zero_when_it_is_cut_short():
    schedule = Schedule("trapezoid", 3, 10, [[0, 110]])
    assert [schedule.factor(step) for step in (4, 10, 40, 75)] == pytest.approx([0.5, 1, 1, 0.5])
    assert [schedule.corrected(30, 38).factor(step) for step in (30, 31, 37)] == pytest.approx([1, 1, 1 / 7])


@pytest.mark.parametrize("block_size", [None, 4])
def test_a_model_that_guesses_has_the_same_perplexity_on_short_answers_in_both_modes(block_size):
    model = random_model(block_size=block_size)
    model.norm.weight.data.zero_()
    tokens, scored = np.zeros((2, 64), np.int64), np.zeros((2, 64), bool)
    tokens[:, :5], scored[0, 3:5], scored[1, :5] = [4, 5, 6, 4, SPECIAL.eos], True, True
    rows = TokenRows(tokens, np.ones(2, np.int64), scored, SPECIAL.eos)
    for nats in hybrid_nats(model, SPECIAL, rows, 8, draws=4):
        assert np.exp(nats / [2, 5]) == pytest.approx(len(model.head_VD) - 1, rel=1e-4)
    (batch,) = held_out_rows(tokens, 4, SPECIAL.pad, rows).micro_batches(Share(10), SPECIAL)
    assert (batch.inputs_BT[2:, 6:] == SPECIAL.mask).all()  # nothing shows where an answer ends


@pytest.mark.parametrize(
    ("flags", "trained", "other"),
    [
        ({"ar_fraction": 1}, "ar", "diffusion"),
        ({"ar_fraction": 1, "block_size": 4}, "ar", "diffusion"),
        ({"ar_fraction": 0}, "diffusion", "ar"),
        ({"ar_fraction": 0, "full_sequence": True}, "diffusion", "ar"),
    ],
)
def test_no_figure_is_given_for_a_mode_that_was_not_trained(text_file, workspace, tmp_path, flags, trained, other):
    ran = train(text_file, run="r", steps=2, eval_every=1, **flags)
    evaluated = stage("evaluate", run="r", **QUICK).result
    logged = [json.loads(line) for line in (workspace.runs / "r" / "metrics.jsonl").read_text().splitlines()]
    for figures in (ran.result["metrics"], evaluated["metrics"], *logged):
        assert math.isfinite(figures[f"{trained}_bits_per_byte"])
        assert not [name for name in figures if name.startswith(f"{other}_")]
    assert list(ran.result["samples"]) == [trained]
    assert other not in {point["mode"] for point in evaluated["curve"]}
    word = {"ar": "autoregressive", "diffusion": "diffusion"}[other]
    assert word not in summary(ran.result, "train_diffusion").split("Model:")[0].lower()
    assert call("report", "--out", tmp_path / "report.html").status == 0
    assert f"r, {word}" not in (tmp_path / "report.html").read_text()
