"""Runs a drafter during decoding, and keeps its state in the batcher's cache."""

from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from staticfire.config.errors import InputError
from staticfire.models.decoding.kv_cache import Pass, Span, StaticCache
from staticfire.models.decoding.network import Network
from staticfire.models.drafter.network import Drafter

_MEMORIES = "drafter's memories"
_TOKENS = "drafter's tokens"


class CachedDrafter:
    def __init__(self, path: Path, network: Network) -> None:
        try:
            self._drafter = drafter = Drafter.load(path, network.device)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The drafter in {path} does not load: {error}.") from error
        if (drafter.shape.vocab_size, drafter.shape.base_width) != network.head_VD.shape:
            raise InputError(f"The drafter in {path} was trained for a model of another size. Train one for this.")
        self.block_size = drafter.shape.block_size
        self._tables = drafter.tables(network.embedding_VD.detach(), network.head_VD.detach())

    def observe(self, this: Pass, states_ND: Tensor, next_N: Tensor) -> None:
        this.write(_MEMORIES, self._drafter.memories(self._tables, states_ND, next_N, this.positions_N)[:, None])
        this.write(_TOKENS, next_N[:, None, None])

    def draft(self, cache: StaticCache, span: Span, last_B: Tensor, least_chance: float) -> Tensor:
        memories_BLM = span.of(cache.tensors[_MEMORIES])[:, 0]
        tokens_BL = span.of(cache.tensors[_TOKENS])[:, 0, :, 0]
        return self._drafter.draft(self._tables, memories_BLM, tokens_BL, last_B, span.width, least_chance)
