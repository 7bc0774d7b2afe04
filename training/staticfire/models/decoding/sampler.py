"""Samples tokens from logits in float64, because float32 loses the tail, which acts as a lower temperature.

Shapes: N positions, V vocabulary.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from staticfire.config.errors import RunError
from staticfire.models.decoding.flags import DecodingFlags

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
        temperature, top_k, top_p = torch.tensor(settings_of(flags), dtype=torch.float64)
        return _odds(logits_NV, temperature, top_k, top_p, Sampling.of([flags], logits_NV.shape[-1]).sorted_tokens)

    def draw(self, odds_V: Tensor) -> int:
        """Samples one token. The odds need not sum to 1."""
        sums_V = odds_V.cumsum(0)
        return int(torch.searchsorted(sums_V, (1 - self.uniform()) * sums_V[-1]))

    def uniform(self) -> float:
        return torch.rand((), dtype=torch.float64, generator=self.generator).item()


class Sampling(NamedTuple):
    """Samples a batch on the device, with settings for each row. The fields say how much work the batch needs."""

    random: bool
    sorted_tokens: int
    """How many of the likeliest tokens must be sorted for top-k and top-p, or 0 if no row uses either."""

    @classmethod
    def of(cls, flags: Iterable[DecodingFlags], vocab_size: int) -> "Sampling":
        warm = [each for each in flags if each.temperature]
        most = max((each.top_k or vocab_size for each in warm if each.top_k or each.top_p), default=0)
        return cls(bool(warm), most and min(1 << (most - 1).bit_length(), vocab_size))

    def draw(self, logits_NV: Tensor, banned: Tensor, settings_N4: Tensor) -> Tensor:
        """Returns a token for each row, or -1 if its logits are not finite.

        A row of `settings_N4` has the three values of `settings_of`, and a uniform random number.
        """
        finite_N = logits_NV.amax(-1).isfinite()
        logits_NV = logits_NV.index_fill(-1, banned, -torch.inf)
        tokens_N = logits_NV.argmax(-1)
        if self.random:
            temperature_N1, top_k_N1, top_p_N1, uniform_N1 = settings_N4.T[..., None]
            logits_NV = logits_NV.to(settings_N4.device).double()
            sums_NV = _odds(logits_NV, temperature_N1, top_k_N1, top_p_N1, self.sorted_tokens).cumsum(-1)
            drawn_N = torch.searchsorted(sums_NV, (1 - uniform_N1) * sums_NV[:, -1:])[:, 0]
            warm_N = temperature_N1[:, 0] > 0
            tokens_N = torch.where(warm_N.to(tokens_N.device), drawn_N.to(tokens_N.device), tokens_N)
        return torch.where(finite_N, tokens_N, -1)


def settings_of(flags: DecodingFlags) -> tuple[float, float, float]:
    return flags.temperature, min(flags.top_k, 2**53) if flags.top_k else torch.inf, flags.top_p or torch.inf


def _odds(logits_NV: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, sorted_tokens: int) -> Tensor:
    below_NV = logits_NV - logits_NV.amax(-1, keepdim=True)
    odds_NV = (below_NV / torch.where(temperature > 0, temperature, 1.0)).softmax(-1)
    if not sorted_tokens:
        return odds_NV
    likeliest, tokens = odds_NV.topk(sorted_tokens)
    likeliest = likeliest * (torch.arange(sorted_tokens, device=tokens.device) < top_k)
    before = likeliest.cumsum(-1) - likeliest
    likeliest = likeliest * ((before == 0) | (before < top_p * likeliest.sum(-1, keepdim=True)))
    cut_NV = torch.zeros_like(odds_NV).scatter_(-1, tokens, likeliest / likeliest.sum(-1, keepdim=True))
    return torch.where(top_k.isfinite() | top_p.isfinite(), cut_NV, odds_NV)
