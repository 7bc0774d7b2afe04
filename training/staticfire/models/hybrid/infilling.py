"""Filling a gap with a block model, whose blocks see nothing after them.

The diffusion mode draws many candidates for the gap. The causal mode says how likely the suffix is behind each,
and one is chosen by that (importance resampling). Then the latter half of the chosen one is drawn again, and half
of that, down to the last token: the nearer a token is to the suffix, the more it has to suit it.

Shapes: C candidates, N tokens in a pass, S tokens of the suffix, D width, V vocabulary.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from staticfire.models.decoding.decoders import CachedTransformer, Canvas, NoisyBlock, unmask
from staticfire.models.decoding.sampler import Sampler
from staticfire.models.hybrid.transformer import HybridTransformer

CANDIDATES = 32
_SCORED_SUFFIX_TOKENS = 32  # later ones hardly depend on the gap, and each costs as much


def infill(
    model: HybridTransformer, mask_id: int, sampler: Sampler, context: Sequence[int], count: int, suffix: Sequence[int]
) -> Iterator[Canvas]:
    """Yields the gap as it is filled.

    At temperature 0 the candidates are drawn at 1, from a fixed seed, and the likeliest whole text is chosen.
    """
    greedy = not sampler.flags.temperature
    branches = CachedTransformer(model)
    exploring = sampler
    if greedy:
        banned = sampler.allowed(torch.zeros(len(model.head_VD))).isinf().nonzero()[:, 0].tolist()
        exploring = Sampler(sampler.flags.model_copy(update={"temperature": 1.0, "seed": 0}), banned)
    samplers = [sampler, *[exploring] * (CANDIDATES - 1)]
    settled: list[int] = []
    chosen: list[int] = []
    while left := count - len(settled):
        text = [*context, *settled]
        if unread := text[branches.length : -1]:
            branches.read(unread)
        branches.branch(CANDIDATES + 1)
        tails: list[list[int]] = [[] for _ in samplers]
        for _ in _draw(model, branches, mask_id, samplers, text[-1], left, tails):
            yield [*settled, *[None] * left]
        if chosen:
            tails.append(chosen)
        branches.length = len(text) - 1
        scores_C = _scores(model, branches, sampler, text[-1], tails, suffix[:_SCORED_SUFFIX_TOKENS], greedy)
        branches.length = len(text) - 1
        chosen = tails[int(scores_C.argmax()) if greedy else sampler.draw(scores_C.softmax(0))]
        settled = [*settled, *chosen[: left - left // 2]]
        chosen = chosen[left - left // 2 :]
        yield [*settled, *[None] * len(chosen)]


def _draw(
    model: HybridTransformer,
    branches: CachedTransformer,
    mask_id: int,
    samplers: Sequence[Sampler],
    anchor: int,
    count: int,
    tails: list[list[int]],
) -> Iterator[None]:
    """Extends each of `tails` to `count` tokens by block diffusion, and yields after each pass."""
    size = model.shape.block_size or 0
    start = branches.length
    while (done := len(tails[0])) < count:
        blocks: list[list[int | None]] = [[None] * min(size, count - done) for _ in tails]
        steps = samplers[0].flags.diffusion_steps or size
        while any(None in block for block in blocks):
            shown = [[mask_id if id_ is None else id_ for id_ in b] + [mask_id] * (size - len(b)) for b in blocks]
            texts = [[anchor, *tail] for tail in tails]
            noisy = [
                [NoisyBlock(start + done, [text[-1], *ids[:-1]], ids.count(mask_id) / size)]
                for text, ids in zip(texts, shown, strict=True)
            ]
            hidden_CND = branches.read_each([text[branches.length - start : -1] for text in texts], noisy)[:, -size:]
            for block, hidden_ND, sampler in zip(blocks, hidden_CND, samplers, strict=True):
                if None in block:
                    unmask(block, hidden_ND, model.head_VD, sampler, steps)
            steps -= 1
            yield None
        for tail, block in zip(tails, blocks, strict=True):
            tail += [id_ for id_ in block if id_ is not None]


def _scores(
    model: HybridTransformer,
    branches: CachedTransformer,
    sampler: Sampler,
    anchor: int,
    tails: Sequence[list[int]],
    suffix: Sequence[int],
    with_tails: bool,
) -> Tensor:
    """Returns the causal log-probability of the suffix after each tail, or of both together if `with_tails`."""
    rows = [[anchor, *tail, *suffix] for tail in tails]
    first = 0 if with_tails else len(tails[0])
    scores = []
    for row, hidden_ND in zip(rows, branches.read_each([row[:-1] for row in rows], [()] * len(rows)), strict=True):
        # A token that may not be written can still stand in the suffix, so the targets' logits are the raw ones.
        logits_NV = F.linear(hidden_ND[first:], model.head_VD).cpu()
        targets_N1 = torch.tensor(row[1 + first :])[:, None]
        scores.append(logits_NV.gather(1, targets_N1).double().sum() - sampler.allowed(logits_NV).logsumexp(1).sum())
    return torch.stack(scores)
