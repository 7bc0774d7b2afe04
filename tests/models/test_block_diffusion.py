"""The block objective: what each position may see, and that its loss is the bound."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from staticfire.config.workspace import Workspace
from staticfire.data.corpus.rows import TokenRows
from staticfire.engine.task import Share
from staticfire.models.decoding.decoders import CachedTransformer, NoisyBlock
from staticfire.models.hybrid.block_objective import BlockRows
from staticfire.models.hybrid.model import hybrid_nats
from staticfire.models.hybrid.objective import held_out_rows, hybrid_loss, plain_rows
from staticfire_kernels import attention, block_attention
from tests.models.test_objective import SPECIAL, log_probabilities, random_model
from tests.running import train, weights


def drawn(rows, size, seed=0, **options):
    return BlockRows.draw(rows, size, np.random.default_rng(seed), **options)


def answers():
    """Prompts and answers of several lengths, one of them in two turns and one cut short."""
    tokens = np.array([[4, 5, 6, 4, 5, 2, 0, 0], [4, 6, 2, 5, 5, 6, 4, 2], [5, 5, 5, 4, 6, 4, 6, 4]])
    scored = np.array([[0, 0, 1, 1, 1, 1, 0, 0], [0, 1, 1, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1, 1]], bool)
    return TokenRows(tokens, np.ones(3, np.int64), scored, SPECIAL.eos)


@torch.no_grad()
@pytest.mark.parametrize("size", [2, 3, 4, 8])
@pytest.mark.parametrize("examples", [False, True])
def test_no_position_can_see_its_own_answer(size, examples):
    model, changed_something = random_model(mode_embedding=True), False
    rows = answers() if examples else plain_rows(np.random.default_rng(0).integers(4, 7, (3, 8)), SPECIAL)

    def outputs(rows, seed):
        (batch,) = drawn(rows, size, seed, staggered=examples).micro_batches(Share(3), SPECIAL)
        predicted = batch.positions_BL.flatten()[batch.scored_S]
        return (
            batch.hidden(model).flatten(0, 1)[batch.scored_S],
            predicted,
            torch.arange(len(predicted)) < batch.causal_tokens,
        )

    for seed, position in itertools.product(range(4), range(8)):
        tokens = rows.tokens_BT.copy()
        tokens[:, position] = np.where(tokens[:, position] >= 4, 4 + (tokens[:, position] - 3) % 3, tokens[:, position])
        (before, predicted, causal), (after, _, _) = (
            outputs(r, seed) for r in (rows, dataclasses.replace(rows, tokens_BT=tokens))
        )
        blind = (predicted == position) | (predicted <= position - size) | (causal & (predicted < position))
        assert torch.equal(before[blind], after[blind])
        changed_something |= not torch.equal(before[~causal], after[~causal])
    assert changed_something


@torch.no_grad()
def test_the_clean_copy_is_the_causal_model_and_has_no_ratio_embedding():
    model, tokens = random_model(mode_embedding=True), [4, 6, 5, 4, 5, 5, 6]
    (batch,) = drawn(plain_rows(np.array([tokens]), SPECIAL), 3).micro_batches(Share(1), SPECIAL)
    with_embedding = batch.hidden(model)[0]
    model.mode = None
    assert torch.equal(with_embedding[:7], batch.hidden(model)[0, :7])
    assert not torch.allclose(with_embedding[7:], batch.hidden(model)[0, 7:])
    expected = -log_probabilities(model, tokens, causal=True)[range(7), tokens].sum()
    torch.testing.assert_close(hybrid_loss(model, batch, SPECIAL.mask)[1][0, 0], expected)


@torch.no_grad()
@pytest.mark.parametrize("per_pass", [1, 2, 4])
def test_the_loss_is_the_mean_over_every_order_of_unmasking_by_the_cached_decoder(per_pass):
    model, tokens = random_model(mode_embedding=True, block_size=4), [4, 6, 5, 4, 5, 5, 6]
    text, exact = [SPECIAL.bos, *tokens], 0.0
    for anchor in (0, 4):
        block = tokens[anchor : anchor + 4]
        for order in (orders := list(itertools.permutations(range(len(block))))):
            for done in range(0, len(block), per_pass):
                shown = [block[at] if at in order[:done] else SPECIAL.mask for at in range(3)]
                cache = CachedTransformer(model)
                logits = cache.logits(
                    cache.read(text[:anchor], [NoisyBlock(anchor, [text[anchor], *shown], 1 - done / 4)])
                )[-4:]
                logits[:, SPECIAL.mask] = -torch.inf
                exact -= sum(logits.log_softmax(1)[at, block[at]] for at in order[done : done + per_pass]) / len(orders)
    rows = plain_rows(np.array([tokens]), SPECIAL)
    _, (estimate,) = hybrid_nats(model, SPECIAL, rows, 3000, draws=3000, per_pass=per_pass)
    assert estimate == pytest.approx(float(exact), rel=0.015)


@pytest.mark.parametrize("block_size", [None, 3])
def test_a_prompt_is_neither_masked_nor_scored_and_no_padding_shows_an_answers_length(block_size):
    rows = answers()
    if block_size:
        (batch,) = drawn(rows, 3, per_pass=3).micro_batches(Share(3), SPECIAL)
        positions = batch.positions_BL.flatten()[batch.scored_S]
    else:
        (batch,) = held_out_rows(rows.tokens_BT, 1, SPECIAL.pad, rows, per_pass=8).micro_batches(Share(6), SPECIAL)
        positions = batch.scored_S % 8
        assert batch.inputs_BT[3:].tolist() == [
            [1, 4, 5, 3, 3, 3, 3, 3],
            [1, 4, 3, 3, 5, 5, 3, 3],
            [1, 5, 5, 5, 3, 3, 3, 3],
        ]
    noisy = slice(batch.causal_tokens, None)
    first_row = batch.rows_S[noisy] % 3 == 0
    scored = 6 if block_size else 4  # training scores the end tokens that fill a block, and evaluation no filler
    assert positions[noisy][first_row].tolist() == [2, 3, 4, 5, 6, 7][:scored]
    assert batch.targets_S[noisy][first_row].tolist() == [6, 4, 5, 2, 2, 2][:scored]
    assert batch.tokens_by_mode.tolist() == [rows.scored_BT.sum()] * 2


@pytest.mark.parametrize("fraction", [0, 0.25, 1])
def test_the_gradient_is_that_of_the_weighted_losses_at_any_micro_batch(fraction):
    blocks, gradients = drawn(answers(), 3, ar_fraction=fraction, staggered=True), []
    for shares in ([Share(3)], [Share(1)], [Share(2, rank, 2, padded=True) for rank in (0, 1)]):
        model = random_model(mode_embedding=True)
        parts = [hybrid_loss(model, b, SPECIAL.mask) for share in shares for b in blocks.micro_batches(share, SPECIAL)]
        loss, totals = map(sum, zip(*parts, strict=True))
        ar, diffusion = totals[:, 0] / totals[:, 1].max()
        torch.testing.assert_close(loss, fraction * ar + (1 - fraction) * diffusion)
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(gradients[1:], [gradients[0]] * 2)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_flex_attention_agrees_with_the_dense_mask(device):
    rows = plain_rows(np.random.default_rng(0).integers(4, 7, (2, 100)), SPECIAL)
    rows.scored_BT[1, :37] = rows.scored_BT[1, 90:] = False
    (batch,) = drawn(rows, 8).micro_batches(Share(2), SPECIAL)
    layout = batch.horizons_BL.to(device), batch.blocks_BL.to(device)
    # FlexAttention has no backward pass on a CPU.
    values = torch.randn(3, 2, 2, batch.inputs_BL.shape[1], 16, device=device, requires_grad=device == "cuda")
    results = [block_attention(*layout, backend)(*values) for backend in ("flex", "dense")]
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)
    if device == "cuda":
        torch.testing.assert_close(
            *(torch.autograd.grad(r.square().sum(), values) for r in results), atol=1e-2, rtol=1e-2
        )


def test_a_wrong_fast_attention_is_found_on_first_use():
    def leaky(horizons, blocks):
        return attention._dense(horizons + 1, blocks)

    def right(horizons, blocks):
        return attention._dense(horizons, blocks)

    assert attention.checked_on_first_use(right, torch.device("cpu"), torch.float32, 16) is right
    with pytest.warns(RuntimeWarning, match="FLEXATTENTION DOES NOT WORK"):
        assert attention.checked_on_first_use(leaky, torch.device("cpu"), torch.float32, 16) is attention._dense


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_block_run_learns_both_objectives_and_resumes_to_the_same_weights(text_file, workspace, monkeypatch, device):
    flags = {"steps": 60, "block_size": 4, "mode_embedding": True, "device": device}
    whole = train(text_file, run="whole", eval_every=1000, **flags).result
    assert whole["metrics"]["ar_val_loss"] < whole["metrics"]["diffusion_val_loss"] < 0.8 * np.log(300)
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "deadline", 1.0)
        assert train(text_file, run="parts", **flags).result["status"] == "paused"
    assert train(text_file, run="parts", **flags).result["metrics"] == pytest.approx(whole["metrics"], rel=0.05)
    assert device == "cuda" or weights(workspace.runs / "parts") == weights(workspace.runs / "whole")
