"""Implements a static key-value cache with a slot for each sequence, and attention over it.

A pass carries its tokens end to end, so that the linear layers see no padding. Attention takes them span by span.

Shapes: N tokens in a pass, B rows of a span, W tokens of a row, L positions, H heads, G heads of keys,
K width of a head.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ROOM_STEP = 256


class StaticCache:
    """Holds named tensors of (slots, heads, positions, width). They move only when more room is reserved."""

    def __init__(self, slots: int = 0, room: int = 0) -> None:
        self.tensors: dict[Hashable, Tensor] = {}
        self.slots = slots
        self.room = room

    def reserve(self, slots: int, room: int) -> bool:
        """Grows the cache to at least this size, and returns whether that moved the tensors."""
        if slots <= self.slots and room <= self.room:
            return False
        slots, room = self._grown(slots, room)
        for name, old in self.tensors.items():
            self.tensors[name] = F.pad(old, (0, 0, 0, room - old.shape[2], 0, 0, 0, slots - len(old)))
        self.slots = slots
        self.room = room
        return True

    def bytes_for(self, slots: int, room: int) -> int:
        """Returns the bytes that the cache would take after this `reserve`. Before the first pass that is 0."""
        slots, room = self._grown(slots, room)
        return slots * room * sum(stored[0, :, 0].nbytes for stored in self.tensors.values())

    def _grown(self, slots: int, room: int) -> tuple[int, int]:
        if room > self.room:
            room = -(-max(room, self.room * 3 // 2) // _ROOM_STEP) * _ROOM_STEP
        return max(self.slots, 1 << (slots - 1).bit_length()), max(self.room, room)

    def write(self, name: Hashable, slots_N: Tensor, positions_N: Tensor, values_NGK: Tensor) -> Tensor:
        if (stored := self.tensors.get(name)) is None:
            heads, width = values_NGK.shape[-2:]
            stored = self.tensors[name] = values_NGK.new_zeros(self.slots, heads, self.room, width)
        stored[slots_N, :, positions_N] = values_NGK
        return stored

    def copy(self, source: int, destination: int, length: int) -> None:
        if length and source != destination:
            for stored in self.tensors.values():
                stored[destination, :, :length] = stored[source, :, :length]

    def clear(self) -> None:
        """Zeroes the non-finite values. Attention weighs masked positions by 0, but 0 times NaN is still NaN."""
        for stored in self.tensors.values():
            stored.nan_to_num_(0, 0, 0)


class Span(NamedTuple):
    """A span is a group of rows in adjacent slots, which all have the same number of new tokens."""

    slot: int
    rows: int
    width: int
    seen: int
    """No token of the span attends beyond this many positions."""

    def of(self, stored: Tensor) -> Tensor:
        return stored[self.slot : self.slot + self.rows, :, : self.seen]


class Pass:
    """Records where the tokens of one forward pass go in the cache, and computes their attention."""

    def __init__(self, cache: StaticCache, spans: Sequence[Span], slots_N: Tensor, positions_N: Tensor) -> None:
        self.cache = cache
        self.spans = spans
        self.slots_N = slots_N
        self.positions_N = positions_N
        self.adapters_N: Tensor | None = None
        """The adapter of each token, for a network that has several."""
        self.windows: list[int | None] = []
        """The sliding window of each layer that has attended so far."""
        self._masks: dict[Hashable, list[Tensor]] = {}

    def write(self, name: Hashable, values_NGK: Tensor) -> Tensor:
        return self.cache.write(name, self.slots_N, self.positions_N, values_NGK)

    def attend(
        self, q_NHK: Tensor, k_NGK: Tensor, v_NGK: Tensor, scale: float | None = None, window: int | None = None
    ) -> Tensor:
        """Caches the next layer's keys and values, and returns its causal attention, (N, H, K)."""
        layer = len(self.windows)
        groups = k_NGK.shape[1]
        self.windows.append(window)
        keys = self.write((layer, "keys"), k_NGK)
        values = self.write((layer, "values"), v_NGK)
        kind = q_NHK.shape[1] // groups, window, q_NHK.dtype
        if kind not in self._masks:
            self._masks[kind] = [_mask(span, at_BW, *kind) for span, at_BW in self._by_span(self.positions_N)]
        parts = []
        for (span, q_BWHK), mask in zip(self._by_span(q_NHK), self._masks[kind], strict=True):
            # Heads that share keys go in as further queries: with a mask, no fused kernel could share them.
            q = q_BWHK.unflatten(2, (groups, -1)).transpose(1, 2).flatten(2, 3)
            attended = F.scaled_dot_product_attention(q, span.of(keys), span.of(values), mask, scale=scale)
            parts.append(attended.unflatten(2, (span.width, -1)).transpose(1, 2).flatten(0, 1).flatten(1, 2))
        return torch.cat(parts) if parts[1:] else parts[0]

    def _by_span(self, x_N: Tensor) -> Iterator[tuple[Span, Tensor]]:
        start = 0
        for span in self.spans:
            yield span, x_N[start : start + span.rows * span.width].unflatten(0, (span.rows, span.width))
            start += span.rows * span.width


def _mask(span: Span, positions_BW: Tensor, repeats: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """Returns the additive attention mask of a span. It is built once for all layers."""
    behind_BWL = positions_BW[..., None] - torch.arange(span.seen, device=positions_BW.device)
    hidden_BWL = (behind_BWL < 0) | (behind_BWL >= window) if window else behind_BWL < 0
    mask_BWL = torch.zeros_like(hidden_BWL, dtype=dtype).masked_fill_(hidden_BWL, -torch.inf)
    return mask_BWL[:, None, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3)
