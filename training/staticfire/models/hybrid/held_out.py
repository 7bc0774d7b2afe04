"""A hybrid model's nats on held-out rows, a figure for each row."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from staticfire.data.corpus.rows import TokenRows
from staticfire.data.tokenizer import SpecialIds
from staticfire.engine.feed import map_tensors
from staticfire.engine.task import Share
from staticfire.models.dense import static_share, summed_nats
from staticfire.models.hybrid.block_objective import BlockRows
from staticfire.models.hybrid.dense import DenseHybridBatch
from staticfire.models.hybrid.objective import Scoring, held_out_rows, hybrid_loss
from staticfire.models.hybrid.transformer import HybridTransformer

# The bound is an estimate, so a small held-out set is masked several times over.
MOST_NOISE_DRAWS = 4


def noise_draws(rows: TokenRows, most_tokens: int) -> int:
    return min(max(most_tokens // rows.tokens_BT.size, 1), MOST_NOISE_DRAWS)


@torch.no_grad()
def hybrid_nats(
    model: HybridTransformer,
    special: SpecialIds,
    rows: TokenRows,
    micro_batch: int,
    draws: int,
    per_pass: int = 1,
    check: Callable[[], None] = lambda: None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each row's causal loss, and its diffusion bound when `per_pass` tokens are revealed at a time."""
    if model.head_VD.device.type == "xla":
        batches = map(DenseHybridBatch.of, _noised(model, special, rows, static_share(micro_batch), draws, per_pass))
        nats = summed_nats(batches, lambda batch: batch.logits(model, special.mask), (2, len(rows)), check)
    else:
        nats = np.zeros((2, len(rows)))
        for batch in _noised(model, special, rows, Share(micro_batch), draws, per_pass):
            check()
            on_device = map_tensors(batch, lambda tensor: tensor.to(model.head_VD.device))
            hybrid_loss(model, on_device, special.mask, nats_S := torch.empty_like(on_device.weights_S))
            np.add.at(nats, (batch.noisy_S.long().numpy(), batch.rows_S.numpy() % len(rows)), nats_S.cpu().numpy())
    return nats[0] / (max(draws, 1) if model.shape.block_size else 1), nats[1] / max(draws, 1)


def _noised(
    model: HybridTransformer, special: SpecialIds, rows: TokenRows, share: Share, draws: int, per_pass: int
) -> Iterator[Scoring]:
    if (size := model.shape.block_size) and draws:
        copies, generator = rows[np.tile(np.arange(len(rows)), draws)], np.random.Generator(np.random.PCG64(0))
        blocks = BlockRows.draw(copies, size, generator, per_pass=per_pass, scores_filler=False)
        return blocks.micro_batches(share, special)
    return held_out_rows(rows.tokens_BT, draws, special.pad, rows, per_pass).micro_batches(share, special)
