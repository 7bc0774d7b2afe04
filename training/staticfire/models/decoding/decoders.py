"""The decoders. Each yields once for every forward pass: the new tokens so far, with None for a masked one.

Shapes: N tokens in a pass, D width, G heads of keys, K width of a head.

A decoder goes on for `count` tokens. Its caller stops it at an end token.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from staticfire.models.decoding.sampler import Sampler
from staticfire.models.hybrid.transformer import HybridTransformer


class NoisyBlock(NamedTuple):
    anchor: int
    """The position of its first input. It sees the clean tokens before that."""
    inputs: Sequence[int]
    ratio: float


class CachedTransformer:
    def __init__(self, model: HybridTransformer) -> None:
        self._model = model
        self._stored: dict[int, Tensor] = {}
        self.length = 0
        """Lowering it forgets the tokens after it."""

    def read(self, clean: Sequence[int], blocks: Sequence[NoisyBlock] = ()) -> Tensor:
        """One pass: the hidden states, (N, D), of these next clean tokens and then of the blocks."""
        device = self._model.head_VD.device
        start = self.length
        end = self.length + len(clean)
        rows = [(id_, at, at, -1) for at, id_ in enumerate(clean, start)]
        for number, (anchor, inputs, _) in enumerate(blocks):
            rows += [(id_, at, anchor - 1, number) for at, id_ in enumerate(inputs, anchor)]
        ids_N, positions_N, horizons_N, blocks_N = torch.tensor(rows, device=device).T
        ratios_N = torch.tensor([0.0] * len(clean) + [b.ratio for b in blocks for _ in b.inputs], device=device)
        mask = None
        if len(rows) > 1 or blocks:
            mask = torch.arange(start + len(rows), device=device) <= horizons_N[:, None]
            mask[:, end:] |= blocks_N[:, None] == blocks_N[len(clean) :]
        attentions = [functools.partial(self._attend, layer, mask) for layer in range(len(self._model.blocks))]
        hidden = self._model.under(attentions, ids_N[None], positions_N[None], ratios_N[None])[0]
        self.length = end  # the blocks' keys stand behind that, and the next pass overwrites them
        return hidden

    def next_logits(self, ids: Sequence[int]) -> Tensor:
        return self.logits(self.read(ids)[-1])

    def logits(self, hidden_ND: Tensor) -> Tensor:
        return F.linear(hidden_ND, self._model.head_VD)

    def _attend(self, layer: int, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        start = self.length
        end = self.length + q.shape[1]
        stored = self._stored.get(layer)  # keys and values, (2, 1, G, room, K)
        if stored is None or stored.shape[3] < end:
            grown = k.new_empty(2, 1, k.shape[2], 2 * end + 128, k.shape[3])
            if stored is not None:
                grown[:, :, :, :start] = stored[:, :, :, :start]
            self._stored[layer] = stored = grown
        stored[0, :, :, start:end], stored[1, :, :, start:end] = k.transpose(1, 2), v.transpose(1, 2)
        keys, values = stored[:, :, :, :end]
        if q.is_cuda and (repeats := q.shape[2] // k.shape[2]) > 1 and q.shape[1] > 1:
            # With a mask, no fused kernel shares keys between heads, and a long prompt's scores would all be held.
            keys = keys.repeat_interleave(repeats, 1)
            values = values.repeat_interleave(repeats, 1)
        return F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, mask, enable_gqa=True).transpose(1, 2)


Canvas = Sequence[int | None]


class CausalReader(Protocol):
    def next_logits(self, ids: Sequence[int]) -> Tensor:
        """Read these tokens, after those of the earlier calls."""


def autoregressive(reader: CausalReader, sampler: Sampler, context: Sequence[int], count: int) -> Iterator[Canvas]:
    new: list[int] = []
    while len(new) < count:
        new.append(sampler.draw(sampler.distribution(reader.next_logits(new[-1:] or context))))
        yield new


def speculative(
    model: HybridTransformer, mask_id: int, sampler: Sampler, context: Sequence[int], count: int
) -> Iterator[Canvas]:
    """Verify the last pass's drafts, and draft again, in one pass.

    How many drafts will stand is unknown until the pass is over, so it carries a masked block for every
    outcome. A block's first prediction is for the token that the causal mode gives anyway, and the others
    are the next drafts. Drafts are accepted by rejection sampling (Leviathan et al., 2023), which leaves
    the causal distribution as it is whatever they are.
    """
    cache = CachedTransformer(model)
    size = model.shape.block_size or 0
    new: list[int] = []
    drafts: list[int] = []
    draft_odds = torch.empty(0)
    while len(new) < count:
        drafts = drafts[: count - len(new) - 1]
        clean = [*(new[-1:] or context), *drafts]
        first = len(clean) - len(drafts) - 1
        start = cache.length
        masks = [mask_id] * (size - 1)
        blocks = [NoisyBlock(start + at, [clean[at], *masks], 1.0) for at in range(first, len(clean))]
        hidden = cache.read(clean, blocks)
        odds = sampler.distribution(cache.logits(hidden[first : len(clean)]))

        accepted = 0
        for draft in drafts:
            if sampler.uniform() * draft_odds[accepted, draft] >= odds[accepted, draft]:
                odds[accepted] = (odds[accepted] - draft_odds[accepted]).clamp(min=0)
                break
            accepted += 1
        new += [*drafts[:accepted], sampler.draw(odds[accepted])]
        cache.length -= len(drafts) - accepted
        yield new

        draft_odds = sampler.distribution(cache.logits(hidden[len(clean) :].unflatten(0, (-1, size))[accepted, 1:]))
        drafts = [sampler.draw(row) for row in draft_odds]


def block_diffusion(
    model: HybridTransformer, mask_id: int, sampler: Sampler, context: Sequence[int], count: int
) -> Iterator[Canvas]:
    """A finished block enters the cache during the next block's first pass, and so costs none of its own."""
    cache = CachedTransformer(model)
    size = model.shape.block_size or 0
    text = list(context)
    while (left := len(context) + count - len(text)) > 0:
        block: list[int | None] = [None] * min(size, left)
        steps = sampler.flags.diffusion_steps or size
        while None in block:
            shown = [mask_id if id_ is None else id_ for id_ in block] + [mask_id] * (size - len(block))
            noisy = NoisyBlock(len(text) - 1, [text[-1], *shown[:-1]], shown.count(mask_id) / size)
            hidden = cache.read(text[cache.length : -1], [noisy])[-size:]
            unmask(block, hidden, model.head_VD, sampler, steps)
            steps -= 1
            yield [*text[len(context) :], *block]
        text += [id_ for id_ in block if id_ is not None]


def full_diffusion(
    model: HybridTransformer, mask_id: int, sampler: Sampler, context: Sequence[int], count: int, suffix: Sequence[int]
) -> Iterator[Canvas]:
    """Every token sees every other, so nothing can be cached."""
    gap: list[int | None] = [None] * count
    steps = sampler.flags.diffusion_steps or count
    device = model.head_VD.device
    while None in gap:
        row = [*context, *(mask_id if id_ is None else id_ for id_ in gap), *suffix]
        inputs = row[: min(len(row) - (not suffix), model.shape.seq_len)]
        ratio = torch.tensor([gap.count(None) / (len(row) - 1)], device=device)
        hidden = model(torch.tensor([inputs], device=device), 0, ratio)[0, len(context) - 1 :]
        unmask(gap, hidden, model.head_VD, sampler, steps)
        steps -= 1
        yield gap


def unmask(canvas: list[int | None], hidden: Tensor, head_VD: Tensor, sampler: Sampler, steps_left: int) -> None:
    """Fill some of the masked places. Sampling in steps takes them at random, as the bound assumes."""
    flags = sampler.flags
    masked = [at for at, id_ in enumerate(canvas) if id_ is None]
    count = -(-len(masked) // steps_left) if not flags.threshold else 0
    if flags.temperature and not flags.threshold:
        masked = [masked[index] for index in torch.randperm(len(masked), generator=sampler.generator)[:count]]
        logits = F.linear(hidden[masked], head_VD)
    else:
        logits = F.linear(hidden[masked], head_VD)
        sure, order = sampler.allowed(logits).softmax(-1).amax(-1).sort(descending=True, stable=True)
        order = order[: max(int((sure >= flags.threshold).sum()), 1) if flags.threshold else count].tolist()  # type: ignore[assignment]
        masked = [masked[index] for index in order]
        logits = logits[order]
    for at, odds in zip(masked, sampler.distribution(logits), strict=True):
        canvas[at] = sampler.draw(odds)
