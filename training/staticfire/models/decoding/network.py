"""The batcher runs a model and its drafter through these interfaces.

Shapes: N tokens in a pass, S of them that are scored, B rows, K drafts of a row, D width, V vocabulary.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

import psutil
import torch
from torch import Tensor, nn

from staticfire.config.console import say
from staticfire.models.decoding.kv_cache import Pass, Span, StaticCache
from staticfire.models.decoding.packing import packed, weights_state
from staticfire.models.hybrid.transformer import HybridTransformer


class Network(ABC):
    embedding_VD: Tensor
    head_VD: Tensor

    def __init__(self, source: nn.Module, in_training: bool) -> None:
        """A model that is `in_training` runs as it is. Any other is copied, and on a CPU its matrices are packed."""
        self.in_training = in_training
        self._source = source
        self._state = weights_state(source)

    @property
    def is_current(self) -> bool:
        return self.in_training or weights_state(self._source) == self._state

    @property
    def device(self) -> torch.device:
        return self.head_VD.device

    @abstractmethod
    def __call__(self, ids_N: Tensor, scored_S: Tensor, this: Pass) -> tuple[Tensor, Tensor]:
        """Returns the last hidden states, (N, D), and the logits after the scored tokens, (S, V)."""

    def last_logits(self, texts: Sequence[Sequence[int]], counts: Sequence[int]) -> Tensor:
        """Returns the logits after the last `counts` tokens of each text, from one forward pass."""
        cache = StaticCache(len(texts), max(map(len, texts)))
        tokens = [(id_, slot, at) for slot, text in enumerate(texts) for at, id_ in enumerate(text)]
        ends = itertools.accumulate(map(len, texts))
        scored = [at for end, count in zip(ends, counts, strict=True) for at in range(end - count, end)]
        ids_N, slots_N, positions_N = torch.tensor(tokens, device=self.device).T
        spans = [Span(slot, 1, len(text), len(text)) for slot, text in enumerate(texts)]
        return self(ids_N, torch.tensor(scored, device=self.device), Pass(cache, spans, slots_N, positions_N))[1]


class OwnCache(Protocol):
    """Holds texts that began together in the model's own cache, for a model that the static cache cannot hold."""

    def next_logits(self, texts: Mapping[int, Sequence[int]]) -> Tensor:
        """Returns the logits after each text. Later calls bring some of the same keys, with one token more."""


class Drafts(Protocol):
    block_size: int

    def observe(self, this: Pass, states_ND: Tensor, next_N: Tensor) -> None:
        """Caches what the drafter needs of each position: its hidden state, and the token that follows."""

    def draft(self, cache: StaticCache, span: Span, last_B: Tensor, least_chance: float) -> Tensor:
        """Returns (2, B, K): draft tokens, and for each the probability that it and all before it are right.

        It drafts `span.width` tokens, which follow the token after each `last_B` position. On a CPU it stops once no
        row has `least_chance`.
        """


class HybridNetwork(Network):
    """Runs a hybrid model in its causal mode."""

    def __init__(self, transformer: HybridTransformer, in_training: bool) -> None:
        super().__init__(transformer, in_training)
        self.embedding_VD = transformer.embedding.weight
        self.head_VD = transformer.head_VD
        head = nn.Linear(self.head_VD.shape[1], len(self.head_VD), bias=False, device="meta")
        head.weight = (transformer.head or transformer.embedding).weight
        both = nn.ModuleList([transformer, head])
        self._transformer, self._head = both if in_training else packed(both, has_room)

    def __call__(self, ids_N: Tensor, scored_S: Tensor, this: Pass) -> tuple[Tensor, Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return this.attend(q[0], k[0], v[0])[None]

        model = self._transformer
        clean_1N = torch.zeros(1, len(ids_N), device=ids_N.device)
        assert isinstance(model, HybridTransformer)
        states_ND = model.under([attend] * len(model.blocks), ids_N[None], this.positions_N[None], clean_1N)[0]
        return states_ND, self._head(states_ND[scored_S])


def has_room(size: int) -> bool:
    """Returns whether there is enough free RAM for a packed copy of the weights."""
    if size > psutil.virtual_memory().available / 2:
        say(f"Decoding with plain weights, because a packed copy would take {size / 2**30:.1f} GiB more memory.")
        return False
    return True
