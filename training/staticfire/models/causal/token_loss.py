"""Each token's loss with its gradient, for objectives that weigh tokens by what the model makes of them.

Shapes: S scored tokens, D width, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from staticfire.models.causal.packing import CausalBatch
from staticfire.models.causal.scorer import Scorer
from staticfire.models.lora_tokens import AdaptedHead
from staticfire_kernels.cross_entropy import token_cross_entropies


def token_nats(scorer: Scorer, batch: CausalBatch, temperature: float = 1.0) -> Tensor:
    """Minus the log-probability of each scored token."""
    if not scorer.fused:
        return F.cross_entropy(scorer.logits(batch).float() / temperature, batch.targets_S, reduction="none")
    hidden_SD, head = scorer.hidden(batch) / temperature, scorer.model.get_output_embeddings()
    if not (isinstance(head, AdaptedHead) and torch.is_grad_enabled()):
        return token_cross_entropies(hidden_SD, head.weight, batch.targets_S)
    nats_S = token_cross_entropies(hidden_SD, head_VD := head.weight.detach(), batch.targets_S)
    return nats_S + head.gradient_term(hidden_SD, head_VD, batch.targets_S, nats_S.detach())
