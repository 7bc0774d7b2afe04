"""Both of the hybrid model's layouts as dense micro-batches. A mask, and not a count of rows, says what is causal.

Shapes: B rows, L positions, S scored tokens, V vocabulary.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from staticfire.models.dense import DenseBatch
from staticfire.models.hybrid.block_objective import BlockBatch
from staticfire.models.hybrid.objective import MicroBatch, Scoring
from staticfire.models.hybrid.transformer import HybridTransformer, by_head
from staticfire_kernels import block_attention


@dataclass(frozen=True)
class DenseHybridBatch(DenseBatch):
    positions_BL: Tensor
    horizons_BL: Tensor
    blocks_BL: Tensor
    ratios_BL: Tensor

    @classmethod
    def of(cls, batch: Scoring) -> "DenseHybridBatch":
        """Converts a padded micro-batch of either layout."""
        if isinstance(batch, MicroBatch):
            inputs_BL = batch.inputs_BT
            ratios_BL = batch.ratios_B[:, None].expand_as(batch.inputs_BT).clone()
            positions_BL = torch.arange(inputs_BL.shape[1]).repeat(len(inputs_BL), 1)
            layout = (
                positions_BL,
                positions_BL.clone(),
                torch.where(ratios_BL > 0, 0, -1),
                ratios_BL,
            )  # noisy: one block
        else:
            assert isinstance(batch, BlockBatch)
            inputs_BL = batch.inputs_BL
            layout = (batch.positions_BL, batch.horizons_BL, batch.blocks_BL, batch.ratios_BL)
        (rows, length) = inputs_BL.shape
        at_S = batch.scored_S
        targets_BL = torch.zeros_like(inputs_BL)
        weights_BLM = torch.zeros(rows, length, 2)
        tokens_BM = torch.zeros(rows, 2)
        rows_B = torch.zeros(rows, dtype=torch.int64)
        targets_BL.view(-1)[at_S] = batch.targets_S
        rows_B[at_S // length] = batch.rows_S
        tokens_BM[0] = batch.tokens_by_mode
        weights_BLM.view(-1, 2)[at_S, batch.noisy_S.long()] = batch.weights_S
        parts_BM = (torch.tensor(batch.mode_weights() or (1.0, 1.0)) / batch.all_tokens).repeat(rows, 1)
        return cls(inputs_BL, targets_BL, weights_BLM, parts_BM, tokens_BM, rows_B, *layout)

    def logits(self, model: HybridTransformer, mask_id: int) -> Tensor:
        masked = block_attention(self.horizons_BL, self.blocks_BL, "dense")

        def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return masked(*by_head(q, k, v)).transpose(1, 2)

        hidden = model.under([attention] * len(model.blocks), self.inputs_BL, self.positions_BL, self.ratios_BL)
        banned_V = torch.arange(len(model.head_VD), device=hidden.device) == mask_id
        return F.linear(hidden, model.head_VD).masked_fill(banned_V, -1e30)  # finite, for the weights of zero
