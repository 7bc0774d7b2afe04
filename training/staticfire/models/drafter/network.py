"""The drafter is a small block-diffusion model that guesses a frozen base's next tokens from its hidden states.

Each position of the text has a *memory*: the base's last hidden state there, with the token that followed. One pass
over a wholly masked block, which attends to the memories and to itself, gives a state for each draft. A small recurrent
head then lets each draft see the ones before it. It chooses among the *candidates*: the base's most frequent tokens,
and every position of the text so far, which it may copy. A position scores higher if what precedes it matches.

Exports carry this file, so it imports nothing but torch and safetensors.

Shapes: B rows, L positions, A anchors of a row, K drafts of a block, D the base's width, W the drafter's,
M that of a memory, V vocabulary, F frequent tokens, C = F + L candidates.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

FORMAT_VERSION = 1
HEAD_WIDTH = 32
LONGEST_MATCH = 8
_DISTANCES = 16
"""Distances fall into this many buckets, by their logarithm."""


@dataclass(frozen=True)
class DrafterShape:
    vocab_size: int
    base_width: int
    width: int
    layers: int
    block_size: int
    frequent_tokens: int


class Tables(NamedTuple):
    """Holds the tensors that the drafter derives from the base's embedding and head."""

    embedding_VD: Tensor
    frequent_F: Tensor
    keys_FW: Tensor
    biases_F: Tensor


class Drafter(nn.Module):
    counts_V: Tensor
    """How often each token occurred in the answers that the drafter has seen."""
    centres_3D: Tensor
    """The means and deviations of the base's hidden states, embeddings and head rows, which share large offsets."""
    scales_3D: Tensor

    def __init__(self, shape: DrafterShape) -> None:
        super().__init__()
        self.shape = shape
        width = shape.width
        self.from_state, self.from_token, self.from_head = (nn.Linear(shape.base_width, width, False) for _ in range(3))
        self.remember = _FeedForward(width)
        self.memory_keys = nn.Linear(width, (1 + 2 * shape.layers) * width, False)
        self.masks_KW = nn.Parameter(torch.randn(shape.block_size, width) / 2)
        self.layers = nn.ModuleList(_Layer(width) for _ in range(shape.layers))
        self.carry = nn.Linear(2 * width + LONGEST_MATCH + 1, width, False)
        self.follow = _FeedForward(width)
        self.ask = nn.Linear(width, 2 * width + LONGEST_MATCH + 1 + _DISTANCES + 1)
        self.biases_V = nn.Parameter(torch.zeros(shape.vocab_size))
        self.register_buffer("counts_V", torch.zeros(shape.vocab_size, dtype=torch.int64))
        self.register_buffer("centres_3D", torch.zeros(3, shape.base_width))
        self.register_buffer("scales_3D", torch.ones(3, shape.base_width))

    @classmethod
    def load(cls, path: Path | str, device: torch.device) -> "Drafter":
        with safe_open(path, "pt") as stored:
            about = json.loads((stored.metadata() or {})["drafter"])
            names = stored.keys()
            weights = {name: stored.get_tensor(name).to(device, copy=True) for name in names}
        if (version := about.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this release reads up to {FORMAT_VERSION}")
        with torch.device("meta"):
            drafter = cls(DrafterShape(**about))
        drafter.load_state_dict(weights, assign=True)
        return drafter.requires_grad_(False).eval()

    @staticmethod
    def save(shape: DrafterShape, weights: dict[str, Tensor], path: Path) -> None:
        save_file(weights, path, {"drafter": json.dumps({"format_version": FORMAT_VERSION} | asdict(shape))})

    def tables(self, embedding_VD: Tensor, head_VD: Tensor) -> Tables:
        size = self.shape.vocab_size
        ids_V = torch.arange(self.shape.vocab_size, device=head_VD.device)
        frequent_F = (self.counts_V * size - ids_V).topk(self.shape.frequent_tokens).indices  # a tie takes the lower id
        keys_FW = self.from_head(self._standard(head_VD[frequent_F], 2))
        prior_F = self.counts_V[frequent_F].log1p() / 2
        return Tables(embedding_VD, frequent_F, keys_FW, self.biases_V[frequent_F] + prior_F - prior_F.mean())

    def memories(self, tables: Tables, states_D: Tensor, next_ids: Tensor, positions: Tensor) -> Tensor:
        """Returns (..., M): each position's memory, its key for copying, and each layer's attention key and value."""
        x = self.remember(self.from_state(self._standard(states_D, 0)) + self._embedded(tables, next_ids))
        copying, *attended = self.memory_keys(_norm(x)).split(self.shape.width, -1)
        turn = _rotation(positions)
        keys = [part if at % 2 else _rotated(part, turn) for at, part in enumerate(attended)]
        return torch.cat([x.to(copying.dtype), copying, *keys], -1)

    def odds(
        self, tables: Tables, memories_BLM: Tensor, tokens_BL: Tensor, anchors_BA: Tensor, truth_BAK: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields, for each draft after each anchor, the candidates' probabilities, (B, A, C), and the likeliest token.

        `tokens_BL` has the token after each position. A draft follows the `truth`, or else the drafts before it.
        A token's probability stands at its first candidate, and what is left of 1 is for all other tokens.
        """
        own_BLW, copying_BLW, *attended = memories_BLM.split(self.shape.width, -1)
        device = tokens_BL.device
        rows_B1 = torch.arange(len(tokens_BL), device=tokens_BL.device)[:, None]
        behind_BAL = anchors_BA[..., None] - torch.arange(tokens_BL.shape[1], device=device)
        state_BAW = own_BLW[rows_B1, anchors_BA].float()
        block_BAKW = self._denoised(state_BAW, anchors_BA, behind_BAL >= 0, attended)

        candidates_BC = candidates(tables, tokens_BL)
        firsts_BAC = first_places(candidates_BC, self.shape.vocab_size)[:, None].expand(-1, anchors_BA.shape[1], -1)
        distances_BAL = behind_BAL.clamp(min=0).log1p().mul(2).long().clamp(max=_DISTANCES - 1)
        unseen_BAL = torch.where(behind_BAL >= 0, 0.0, -torch.inf)
        before_BLN = F.pad(tokens_BL, (LONGEST_MATCH, 0), value=-1).unfold(1, LONGEST_MATCH, 1).flip(-1)
        recent_BAN = before_BLN[rows_B1, anchors_BA + 1]
        matches_BAL = (before_BLN[:, None, :-1] == recent_BAN[:, :, None]).cumprod(-1).sum(-1)
        last_BA = recent_BAN[..., 0]
        for k in range(self.shape.block_size):
            longest_BA = (matches_BAL * (behind_BAL >= 0)).amax(-1, keepdim=True)
            found = longest_BA >= torch.arange(LONGEST_MATCH + 1, device=device)
            carried = torch.cat([_norm(state_BAW), self._embedded(tables, last_BA), found], -1)
            state_BAW = self.follow(block_BAKW[:, :, k] + self.carry(carried))
            sizes = [self.shape.width] * 2 + [LONGEST_MATCH + 1, _DISTANCES, 1]
            writing, copying, by_match, by_distance, other = self.ask(_norm(state_BAW)).split(sizes, -1)
            # Before any training, a longer match is a likelier source.
            biases_BAL = 4 * (by_match.gather(-1, matches_BAL) + by_distance.gather(-1, distances_BAL)) + matches_BAL
            copied_BAL = copying @ copying_BLW.mT / math.sqrt(self.shape.width) + biases_BAL + unseen_BAL
            written_BAF = writing @ tables.keys_FW.T / math.sqrt(self.shape.width) + tables.biases_F
            each_BAC = torch.cat([written_BAF, copied_BAL, 4 * other], -1).float().softmax(-1)[..., :-1]
            odds_BAC = torch.zeros_like(each_BAC).scatter_add(-1, firsts_BAC, each_BAC)
            yield odds_BAC, (likeliest_BA := candidates_BC.gather(1, odds_BAC.argmax(-1)))

            last_BA = likeliest_BA if truth_BAK is None else truth_BAK[..., k]
            longer_BAL = (matches_BAL + 1).clamp(max=LONGEST_MATCH) * (tokens_BL[:, None] == last_BA[..., None])
            matches_BAL = F.pad(longer_BAL[..., :-1], (1, 0))

    def draft(
        self, tables: Tables, memories_BLM: Tensor, tokens_BL: Tensor, last_B: Tensor, most: int, least_chance: float
    ) -> Tensor:
        """Returns (2, B, K): the draft tokens, and for each the probability that it and all before it are right.

        On a CPU it stops when no row has `least_chance` left. A device would have to wait for the host to see that.
        """
        found = []
        chance_B = torch.ones(len(last_B), device=last_B.device)
        for odds_B1C, tokens_B1 in self.odds(tables, memories_BLM, tokens_BL, last_B[:, None], None):
            chance_B = chance_B * odds_B1C[:, 0].amax(-1).nan_to_num(0)
            found.append(torch.stack([tokens_B1[:, 0].float(), chance_B]))
            if len(found) == most or (chance_B.is_cpu and chance_B.max() < least_chance):
                break
        return torch.stack(found, -1)

    def _denoised(self, anchor_BAW: Tensor, anchors_BA: Tensor, seen_BAL: Tensor, attended: list[Tensor]) -> Tensor:
        x_BAKW = anchor_BAW[:, :, None] + self.masks_KW
        turn = _rotation(anchors_BA[..., None] + 1 + torch.arange(self.shape.block_size, device=anchors_BA.device))
        for layer, keys_BLW, values_BLW in zip(self.layers, attended[::2], attended[1::2], strict=True):
            x_BAKW = layer(x_BAKW, turn, keys_BLW, values_BLW, seen_BAL)
        return x_BAKW

    def _embedded(self, tables: Tables, ids: Tensor) -> Tensor:
        return self.from_token(self._standard(tables.embedding_VD[ids], 1))

    def _standard(self, x_D: Tensor, kind: int) -> Tensor:
        return (x_D - self.centres_3D[kind]) / self.scales_3D[kind]


def candidates(tables: Tables, tokens_BL: Tensor) -> Tensor:
    return torch.cat([tables.frequent_F.expand(len(tokens_BL), -1), tokens_BL], 1)


def first_places(candidates_BC: Tensor, vocab_size: int) -> Tensor:
    """Returns, for each candidate, the index of the first candidate that is the same token."""
    places_BC = torch.arange(candidates_BC.shape[1], device=candidates_BC.device).expand_as(candidates_BC)
    table_BV = candidates_BC.new_full((len(candidates_BC), vocab_size), candidates_BC.shape[1])
    return table_BV.scatter_reduce_(1, candidates_BC, places_BC, "amin").gather(1, candidates_BC)


class _FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width, False)
        self.down = nn.Linear(2 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(_norm(x)).chunk(2, -1)
        return x.float() + self.down(F.silu(gate) * up)


class _Layer(nn.Module):
    """In this layer a block attends to the memories up to its anchor, and to all of itself."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width, False)
        self.out = nn.Linear(width, width, False)
        self.feed_forward = _FeedForward(width)

    def forward(self, x_BAKW: Tensor, turn: Tensor, keys_BLW: Tensor, values_BLW: Tensor, seen_BAL: Tensor) -> Tensor:
        q, k, v = self.project(_norm(x_BAKW)).chunk(3, -1)
        parts = _rotated(q, turn), _rotated(k, turn), v, keys_BLW, values_BLW
        q, k, v, keys, values = (x.unflatten(-1, (-1, HEAD_WIDTH)).movedim(-2, 1) for x in parts)
        anchors, size = x_BAKW.shape[1:3]
        to_text = (q.flatten(2, 3) @ keys.mT).unflatten(2, (anchors, size))
        scores = torch.cat([to_text.masked_fill(~seen_BAL[:, None, :, None], -torch.inf), q @ k.mT], -1)
        to_text, to_block = (scores / math.sqrt(HEAD_WIDTH)).softmax(-1).split([keys.shape[2], size], -1)
        attended = (to_text.flatten(2, 3) @ values).unflatten(2, (anchors, size)) + to_block @ v
        return self.feed_forward(x_BAKW + self.out(attended.movedim(1, -2).flatten(-2)))


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:])


def _rotation(positions: Tensor) -> Tensor:
    """Returns RoPE's cosines and sines, as (2, ..., 1, HEAD_WIDTH / 2)."""
    frequencies = 10_000 ** -(torch.arange(HEAD_WIDTH // 2, device=positions.device) / (HEAD_WIDTH // 2))
    angles = positions[..., None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def _rotated(x_W: Tensor, turn: Tensor) -> Tensor:
    first, second = x_W.unflatten(-1, (-1, HEAD_WIDTH)).chunk(2, -1)
    cos, sin = turn
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2).to(x_W.dtype)
