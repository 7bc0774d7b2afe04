"""Builds fixed-shape micro-batches for XLA. Every position is scored, and most have a weight of zero.

The first dimension of every tensor is the row, so that it can be sharded across cores.
Shapes: B rows, L positions, M objectives, V vocabulary.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from staticfire.data.corpus.rows import TokenRows
from staticfire.engine import xla
from staticfire.engine.task import Share, map_tensors


@dataclass(frozen=True)
class DenseBatch:
    inputs_BL: Tensor
    targets_BL: Tensor
    weights_BLM: Tensor
    """The weight of each position in each objective's loss."""
    parts_BM: Tensor
    """What a nat of each objective adds to the whole batch's mean loss."""
    tokens_BM: Tensor
    rows_B: Tensor
    """Each row's index in the whole batch."""

    def nats(self, logits_BLV: Tensor) -> Tensor:
        """Returns each row's summed loss for each objective, as (B, M)."""
        losses_BL = -F.log_softmax(logits_BLV.float(), -1).gather(-1, self.targets_BL[..., None])[..., 0]
        return (losses_BL[..., None] * self.weights_BLM).sum(1)

    def loss(self, logits_BLV: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss, and a [sum, count] for each objective, as a task's `loss` does."""
        nats_BM = self.nats(logits_BLV)
        return (nats_BM * self.parts_BM).sum(), torch.stack([nats_BM.detach().sum(0), self.tokens_BM.sum(0)], dim=1)


D = TypeVar("D", bound=DenseBatch)


def dense_causal_batches(rows: TokenRows, share: Share) -> Iterator[DenseBatch]:
    """Yields micro-batches of full-length rows. Under causal attention, padding at the end needs no mask."""
    inputs_BL = rows.inputs_BT * (np.arange(rows.tokens_BT.shape[1]) < rows.lengths_B[:, None])
    for chosen in share.parts(np.arange(len(rows))):
        scored_BL = rows.scored_BT[chosen] & (chosen >= 0)[:, None]
        weights_BLM = torch.from_numpy(scored_BL[..., None]).float()
        parts_BM = torch.full((len(chosen), 1), 1 / max(int(rows.scored_BT.sum()), 1))
        ids = map(torch.from_numpy, (inputs_BL[chosen], rows.tokens_BT[chosen] * scored_BL))
        yield DenseBatch(next(ids), next(ids), weights_BLM, parts_BM, weights_BLM.sum(1), torch.from_numpy(chosen))


def static_share(rows: int) -> Share:
    return Share.on_cores(rows, xla.open_xla()[2])


def summed_nats(
    batches: Iterable[D], logits: Callable[[D], Tensor], shape: tuple[int, int], check: Callable[[], None]
) -> NDArray[np.float64]:
    """Returns the summed losses, as (M, rows). Indices past the last row are copies, and add to their original."""
    nats = np.zeros(shape)
    for batch in batches:
        check()
        moved = map_tensors(batch, xla.spread)
        np.add.at(nats.T, batch.rows_B.numpy() % shape[1], xla.gathered(moved.nats(logits(moved))).numpy())
    return nats
