"""The load-balancing loss of a mixture of experts.

transformers takes it over whichever rows share a pass. Here it is taken for each row alone and then averaged, so that
neither the micro-batch nor padding nor packing changes it.

Shapes: N tokens of a pass, B rows, T positions, E experts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from staticfire.models.causal.packing import RowwiseBatch


def balance_losses(router_logits: Sequence[Tensor], active: int, batch: RowwiseBatch) -> Tensor:
    """For each row: E times the sum, over the experts, of their share of its tokens times their mean probability."""
    probabilities = [logits.flatten(0, -2).float().softmax(1) for logits in router_logits]
    chosen = [torch.zeros_like(each).scatter_(1, each.topk(active).indices, 1.0) for each in probabilities]

    def mean_of_each_row(layers: list[Tensor]) -> Tensor:
        values_NE = sum(layers[1:], layers[0]) / len(layers)
        return (values_NE[batch.places_BT] * batch.shares_BT[..., None]).sum(1)

    return (mean_of_each_row(chosen) * mean_of_each_row(probabilities)).sum(1) * probabilities[0].shape[1]
