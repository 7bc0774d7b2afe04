"""A hybrid model's diffusion decoders yield the new tokens after each pass, with None for a masked one.

Shapes: C texts, N tokens in a pass, D width, V vocabulary.

A decoder goes on for `count` tokens. Its caller stops it at an end token.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from staticfire.models.decoding.kv_cache import Span, StaticCache
from staticfire.models.decoding.sampler import Sampler
from staticfire.models.hybrid.transformer import HybridTransformer


class NoisyBlock(NamedTuple):
    anchor: int
    """The position of the block's first input. The block sees the clean tokens before that."""
    inputs: Sequence[int]
    ratio: float


class CachedTransformer:
    """Reads clean tokens into the static cache, and noisy blocks beside them. Its texts all have one length."""

    def __init__(self, model: HybridTransformer) -> None:
        self._model = model
        self._cache = StaticCache()
        self.length = 0
        """The number of cached tokens. Lowering it forgets the tokens after it."""

    def read(self, clean: Sequence[int], blocks: Sequence[NoisyBlock] = ()) -> Tensor:
        """Runs one pass over one text, and returns the hidden states, (N, D), of `clean` and then of `blocks`."""
        return self.read_each([clean], [blocks])[0]

    def read_each(self, clean: Sequence[Sequence[int]], blocks: Sequence[Sequence[NoisyBlock]]) -> Tensor:
        """Does what `read` does for C texts whose blocks are at the same positions, and returns (C, N, D)."""
        device = self._model.head_VD.device
        start = self.length
        end = start + len(clean[0])
        places = [(at, at, -1) for at in range(start, end)]
        for number, (anchor, inputs, _) in enumerate(blocks[0]):
            places += [(at, anchor - 1, number) for at in range(anchor, anchor + len(inputs))]
        positions_N, horizons_N, blocks_N = torch.tensor(places, device=device).T
        mask = torch.arange(start + len(places), device=device) <= horizons_N[:, None]
        mask[:, end:] |= blocks_N[:, None] == blocks_N[end - start :]
        ids = [
            [*own, *(id_ for block in noisy for id_ in block.inputs)] for own, noisy in zip(clean, blocks, strict=True)
        ]
        ratios = [[0.0] * (end - start) + [block.ratio for block in noisy for _ in block.inputs] for noisy in blocks]

        self._cache.reserve(len(ids), start + len(places))
        slots_C1 = torch.arange(len(ids), device=device)[:, None]
        stored_N = torch.arange(start, start + len(places), device=device)
        attentions = [
            functools.partial(self._attend, layer, mask, slots_C1, stored_N) for layer in range(len(self._model.blocks))
        ]
        ids_CN = torch.tensor(ids, device=device)
        hidden = self._model.under(attentions, ids_CN, positions_N[None], torch.tensor(ratios, device=device))
        self.length = end  # the blocks' keys stand behind that, and the next pass overwrites them
        return hidden

    def branch(self, count: int) -> None:
        """Copies the first text's cache, so that there are `count` equal texts."""
        self._cache.reserve(count, self.length)
        for slot in range(1, count):
            self._cache.copy(0, slot, self.length)

    def logits(self, hidden_ND: Tensor) -> Tensor:
        return F.linear(hidden_ND, self._model.head_VD)

    def _attend(
        self, layer: int, mask: Tensor, slots_C1: Tensor, stored_N: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        span = Span(0, len(q), q.shape[1], mask.shape[1])
        keys = span.of(self._cache.write((layer, "keys"), slots_C1, stored_N, k))
        values = span.of(self._cache.write((layer, "values"), slots_C1, stored_N, v))
        if q.is_cuda and (repeats := q.shape[2] // k.shape[2]) > 1:
            # With a mask, no fused kernel shares keys between heads, and a long prompt's scores would all be held.
            keys = keys.repeat_interleave(repeats, 1)
            values = values.repeat_interleave(repeats, 1)
        return F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, mask, enable_gqa=True).transpose(1, 2)


Canvas = Sequence[int | None]


def speculative(
    model: HybridTransformer, mask_id: int, sampler: Sampler, context: Sequence[int], count: int
) -> Iterator[Canvas]:
    """Decodes speculatively. Each pass both verifies the last pass's drafts and drafts again.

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
    """Decodes block by block. A finished block is cached during the next block's first pass, at no extra pass."""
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
    """Decodes by full-sequence diffusion. Every token sees every other, so nothing can be cached."""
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
    """Fills some of the masked positions. Sampling in steps picks them at random, as the likelihood bound assumes."""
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
