"""Trains a few tokens' rows of a frozen embedding and head, and finds the tokens that need it.

A base that never saw its chat template has the same row for all of the template's tokens. Whatever an adapter does to
the blocks, such a head cannot prefer the end of a turn to the others. Names are those of peft's
`trainable_token_indices`.

Shapes: K trained tokens, S scored tokens, V vocabulary, D width.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from staticfire.data.vocabulary import Vocabulary
from staticfire.models.base import Base, stored_weights

# A run's checkpoints hold the rows that these choose, so other values would keep it from resuming.
_TWIN_DISTANCE = 0.1
_SMALL_NORM = 0.25
_ROWS_AT_ONCE = 4096


def untrained_tokens(base: Base, vocabulary: Vocabulary) -> tuple[int, ...]:
    """Returns the end-of-answer and chat template tokens that the base never learnt.

    The weights are read from the files, so that the run's precision cannot change the result.
    """
    template = (vocabulary.chat or {}).get("template", "")
    added = vocabulary.tokenizer.get_added_tokens_decoder()
    ids = sorted({vocabulary.end_of_answer, *(id_ for id_, token in added.items() if token.content in template)})
    found = set[int]()
    size = (vocabulary.size, base.text_config.get("hidden_size") or base.text_config.get("n_embd"))
    for stored in stored_weights(base).values():
        if stored.shape == size and not any(part.isdecimal() for part in stored.key.split(".")):
            with safe_open(stored.file, "pt") as file:
                found.update(_untrained(file.get_tensor(stored.key), ids))
    return tuple(sorted(found))


def _untrained(matrix_VD: Tensor, ids: list[int]) -> list[int]:
    """Returns the ids whose rows are close to zero, to another row or to the mean, relative to a typical row."""
    rows_KD = matrix_VD[ids].float()
    parts = matrix_VD.split(_ROWS_AT_ONCE)
    mean_D = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(matrix_VD)
    points = torch.cat([rows_KD - mean_D, -mean_D[None], 0 * mean_D[None]])
    distances = torch.cat([torch.cdist(points, part.float() - mean_D) for part in parts], dim=1)
    distances_KV = distances[:-2]
    norm = distances[-2].median()
    spread = distances[-1].median()
    distances_KV[range(len(ids)), ids] = points[:-2].norm(dim=1)
    untrained_K = (distances_KV.amin(1) < _TWIN_DISTANCE * spread) | (rows_KD.norm(dim=1) < _SMALL_NORM * norm)
    return [id_ for id_, untrained in zip(ids, untrained_K.tolist(), strict=True) if untrained]


class TrainedRows(nn.Module):
    ids_K: Tensor

    def __init__(self, matrix_VD: Tensor, ids: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("ids_K", torch.tensor(ids, device=matrix_VD.device), persistent=False)
        self.trainable_tokens_delta = nn.Parameter(matrix_VD.detach()[self.ids_K].float())  # the rows themselves
        self._disable_adapters = False


class AdaptedHead(nn.Module):
    def __init__(self, base_layer: nn.Linear, rows: TrainedRows) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.token_adapter = rows

    @property
    def weight(self) -> Tensor:
        frozen_VD = self.base_layer.weight
        rows = self.token_adapter
        if rows._disable_adapters:
            return frozen_VD
        return frozen_VD.index_copy(0, rows.ids_K, rows.trainable_tokens_delta.to(frozen_VD.dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.base_layer(hidden)
        rows = self.token_adapter
        bias = self.base_layer.bias
        if rows._disable_adapters:
            return logits
        own = F.linear(hidden, rows.trainable_tokens_delta, None if bias is None else bias[rows.ids_K])
        return logits.index_copy(-1, rows.ids_K, own.to(logits.dtype))

    def gradient_term(self, hidden_SD: Tensor, head_VD: Tensor, targets_S: Tensor, losses_S: Tensor) -> Tensor:
        """Returns a zero for each token, which carries the gradient of that token's loss for the trained rows.

        The loss can then treat the head as frozen, and needs no gradient of the head's full size.
        """
        if (rows := self.token_adapter)._disable_adapters:
            return torch.zeros_like(losses_S)
        logits_SK = F.linear(hidden_SD.detach(), rows.trainable_tokens_delta).float()
        with torch.no_grad():
            log_totals_S1 = (hidden_SD[:, None] @ head_VD[targets_S, :, None])[:, 0].float() + losses_S[:, None]
            odds_SK = (logits_SK - log_totals_S1).exp()
            slopes_SK = torch.where(targets_S[:, None] == rows.ids_K, (-losses_S[:, None]).expm1(), odds_SK)
        return (slopes_SK * (logits_SK - logits_SK.detach())).sum(1)


def train_rows(model: Any, ids: Sequence[int]) -> dict[str, list[int]]:
    """Makes these tokens' embedding and head rows trainable, and returns peft's `trainable_token_indices`."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    tied = head.weight is embedding.weight
    embedding.token_adapter = TrainedRows(embedding.weight, ids)
    embedding.register_forward_hook(_with_trained_rows)
    model.set_submodule(
        names[head], AdaptedHead(head, embedding.token_adapter if tied else TrainedRows(head.weight, ids))
    )
    return {names[module]: list(ids) for module in ([embedding] if tied else [embedding, head])}


def _with_trained_rows(embedding: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if (rows := embedding.token_adapter)._disable_adapters:
        return output
    trained, places = (inputs[0][..., None] == rows.ids_K).max(-1)
    own = F.embedding(places, rows.trainable_tokens_delta) * getattr(embedding, "embed_scale", 1)
    return torch.where(trained[..., None], own, output)
