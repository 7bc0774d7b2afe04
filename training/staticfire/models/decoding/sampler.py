"""Samples tokens from logits in float64, because float32 loses the tail, which acts as a lower temperature.

Shapes: N positions, V vocabulary, K tokens of a position.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from staticfire.config.errors import RunError
from staticfire.engine.task import padded_size
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.steering import Changes

NOT_FINITE = "The model's logits are not finite. If --precision is fp16, use fp32."


class Sampler:
    """Samples the tokens of one sequence, on the CPU."""

    def __init__(self, flags: DecodingFlags, banned: Sequence[int]) -> None:
        self.flags = flags
        self._banned = torch.tensor(banned, dtype=torch.int64)
        self.generator = torch.Generator().manual_seed(flags.seed)

    def allowed(self, logits_NV: Tensor) -> Tensor:
        logits_NV = logits_NV.cpu().double()
        if not logits_NV.max().isfinite():
            raise RunError(NOT_FINITE)
        return logits_NV.index_fill(-1, self._banned, -torch.inf)

    def distribution(self, logits_NV: Tensor) -> Tensor:
        """Returns the probabilities to sample from. Greedy decoding puts all of the probability on one token."""
        flags = self.flags
        logits_NV = self.allowed(logits_NV)
        if not flags.temperature:
            return torch.zeros_like(logits_NV).scatter_(-1, logits_NV.argmax(-1, keepdim=True), 1.0)
        settings = torch.tensor(_settings_of(flags), dtype=torch.float64)
        return Sampling.of([flags], logits_NV.shape[-1]).odds(logits_NV, *settings)

    def draw(self, odds_V: Tensor) -> int:
        """Samples one token. The odds need not sum to 1."""
        sums_V = odds_V.cumsum(0)
        return int(torch.searchsorted(sums_V, (1 - self.uniform()) * sums_V[-1]))

    def uniform(self) -> float:
        return torch.rand((), dtype=torch.float64, generator=self.generator).item()


class Token(NamedTuple):
    id: int
    logprobs: list[tuple[int, float]]


class Drawn(NamedTuple):
    tokens_N: Tensor
    """A token is -1 if its logits are not finite."""
    ids_NK: Tensor | None = None
    """If log-probabilities were asked for, these are the drawn token and then the likeliest ones."""
    logprobs_NK: Tensor | None = None

    def on_host(self) -> Iterator[Token]:
        if self.ids_NK is None or self.logprobs_NK is None:
            return (Token(id_, []) for id_ in self.tokens_N.tolist())
        columns = zip(self.tokens_N.tolist(), self.ids_NK.tolist(), self.logprobs_NK.tolist(), strict=True)
        return (Token(id_, list(zip(ids, logprobs, strict=True))) for id_, ids, logprobs in columns)


class Sampling(NamedTuple):
    """Samples a batch on the device, with settings for each row. The fields say how much work the batch needs."""

    random: bool
    sorted_tokens: int
    """How many of the likeliest tokens must be sorted for top-k and top-p, or 0 if no row uses either."""
    has_min_p: bool
    top_logprobs: int | None
    """How many of the likeliest tokens are reported, or None if no row asks for log-probabilities."""
    masked: bool = False
    changed_tokens: int = 0
    """The most tokens of a position whose logits have a bias or a penalty, rounded up."""

    @classmethod
    def of(cls, flags: Sequence[DecodingFlags], vocab_size: int) -> "Sampling":
        warm = [each for each in flags if each.temperature]
        most = max((each.top_k or vocab_size for each in warm if each.top_k or each.top_p), default=0)
        top_logprobs = max((each.top_logprobs for each in flags if each.wants_logprobs), default=None)
        sorted_tokens = most and min(1 << (most - 1).bit_length(), vocab_size)
        return cls(bool(warm), sorted_tokens, any(each.min_p for each in warm), top_logprobs)

    def draw(self, logits_NV: Tensor, banned: Tensor, untrained: int, settings_N5: Tensor, *more: Tensor) -> Drawn:
        """Draws a token for each position. The last arguments are `Draws.tensors`.

        `untrained` is the mask token, whose logit means nothing, if the head has it.
        """
        finite_N = logits_NV.amax(-1).isfinite()
        if self.masked:
            bits_8 = 1 << torch.arange(8, dtype=torch.uint8, device=logits_NV.device)
            hidden_NV = (more[0][..., None] & bits_8).flatten(1)[:, : logits_NV.shape[1]] == 0
            logits_NV = logits_NV.masked_fill(hidden_NV, -torch.inf)
        reported_NV = logits_NV
        logits_NV = logits_NV.index_fill(-1, banned, -torch.inf)
        if self.changed_tokens:
            logits_NV = logits_NV.to(settings_N5.device).float()
            ids_NK, shifts_NK, penalties_NK = more[-1].unbind(-1)
            old_NK = logits_NV.gather(1, ids_NK.long())
            new_NK = torch.where(old_NK > 0, old_NK / penalties_NK, old_NK * penalties_NK) + shifts_NK
            logits_NV = logits_NV.scatter(1, ids_NK.long(), new_NK.float())
        tokens_N = logits_NV.argmax(-1).to(finite_N.device)
        if self.random:
            *settings, uniform_N1 = settings_N5.T[..., None]
            sums_NV = self.odds(logits_NV.to(settings_N5.device).double(), *settings).cumsum(-1)
            drawn_N = torch.searchsorted(sums_NV, (1 - uniform_N1) * sums_NV[:, -1:])[:, 0]
            warm_N = settings_N5[:, 0] > 0
            tokens_N = torch.where(warm_N.to(tokens_N.device), drawn_N.to(tokens_N.device), tokens_N)
        tokens_N = torch.where(finite_N, tokens_N, -1)
        if self.top_logprobs is None:
            return Drawn(tokens_N)
        reported_NV = reported_NV.to(torch.float32, copy=True)
        reported_NV[:, untrained : untrained + 1] = -torch.inf
        drawn_N1 = tokens_N.clamp(0, reported_NV.shape[1] - 1)[:, None]
        ids_NK = torch.cat([drawn_N1, reported_NV.topk(self.top_logprobs).indices], 1)
        return Drawn(tokens_N, ids_NK, reported_NV.log_softmax(-1).gather(1, ids_NK))

    def odds(self, logits_NV: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
        below_NV = logits_NV - logits_NV.amax(-1, keepdim=True)
        odds_NV = (below_NV / torch.where(temperature > 0, temperature, 1.0)).softmax(-1)
        if self.sorted_tokens:
            likeliest, tokens = odds_NV.topk(self.sorted_tokens)
            likeliest = likeliest * (torch.arange(self.sorted_tokens, device=tokens.device) < top_k)
            before = likeliest.cumsum(-1) - likeliest
            likeliest = likeliest * ((before == 0) | (before < top_p * likeliest.sum(-1, keepdim=True)))
            cut_NV = torch.zeros_like(odds_NV).scatter_(-1, tokens, likeliest / likeliest.sum(-1, keepdim=True))
            odds_NV = torch.where(top_k.isfinite() | top_p.isfinite(), cut_NV, odds_NV)
        if self.has_min_p:
            odds_NV = odds_NV * (odds_NV >= min_p * odds_NV.amax(-1, keepdim=True))
            odds_NV = odds_NV / odds_NV.sum(-1, keepdim=True)
        return odds_NV


def _settings_of(flags: DecodingFlags) -> tuple[float, float, float, float]:
    top_k = min(flags.top_k, 2**53) if flags.top_k else torch.inf
    return flags.temperature, top_k, flags.top_p or torch.inf, flags.min_p


class Draws:
    """Collects on the host what sampling needs for each scored position of a pass."""

    def __init__(self) -> None:
        self._settings: list[tuple[float, ...]] = []
        self._masks: list[bytes | None] = []
        self._changes: list[Changes] = []

    def add(self, flags: DecodingFlags, uniform: float, mask: bytes | None, changes: Changes) -> None:
        self._settings.append((*_settings_of(flags), uniform))
        self._masks.append(mask)
        self._changes.append(changes)

    def add_unused(self, count: int) -> None:
        self._settings += [(0, 1, 1, 0, 0)] * count
        self._masks += [None] * count
        self._changes += [{}] * count

    def sampling(self, flags: Sequence[DecodingFlags], vocab_size: int) -> Sampling:
        most = max(map(len, self._changes))
        return Sampling.of(flags, vocab_size)._replace(
            masked=any(self._masks), changed_tokens=most and padded_size(most, 1)
        )

    def tensors(self, sampling: Sampling) -> list[Tensor]:
        tensors = [torch.tensor(self._settings, dtype=torch.float64)]
        if sampling.masked:
            everything = b"\xff" * len(next(filter(None, self._masks)))
            masks = bytearray().join(mask or everything for mask in self._masks)
            tensors.append(torch.frombuffer(masks, dtype=torch.uint8).view(len(self._masks), -1))
        if size := sampling.changed_tokens:
            # A position's entries repeat to fill its row, and so write the same value again.
            entries = ([(id_, *change) for id_, change in each.items()] or [(0, 0, 1)] for each in self._changes)
            tensors.append(
                torch.from_numpy(np.stack([np.resize(np.array(each, float), (size, 3)) for each in entries]))
            )
        return tensors
