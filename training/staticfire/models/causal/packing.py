"""Packs rows without padding. The linear layers see one sequence, and attention sees each row by itself.

Rows with a common prefix, such as a chat template's system prompt, share those tokens.

Shapes: B rows, T positions, N packed tokens, P tokens laid out in buckets, M tokens of all rows,
S scored tokens, H heads, K width of a head.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from staticfire.data.corpus.rows import TokenRows
from staticfire.engine.task import Share, padded_size, repeated, round_up
from staticfire_kernels import Sequences, varlen_kernel
from staticfire_kernels.fused_attention import fused_attention

_SHORTEST_IN_A_BUCKET = 0.75


@dataclass(frozen=True)
class CausalBatch:
    """Holds a micro-batch. Every index is computed on the CPU, so that the host never waits for the device."""

    ids_BT: Tensor
    """The input ids. A packed batch has one row of N tokens."""
    positions_BT: Tensor
    scored_S: Tensor
    targets_S: Tensor
    rows_S: Tensor
    """Each token's row in the whole batch."""
    all_tokens: int | Tensor
    """The number of scored tokens in the whole batch."""
    buckets: tuple[tuple[int, int], ...] = ()
    """Rows of similar length share an attention call. Each bucket is their number and their greatest length."""
    spread_P: Tensor | None = None
    """These indices map the packed tokens to the buckets, and back. They are None if both orders are the same."""
    collect_N: Tensor | None = None
    ends: Tensor | None = None
    """The cumulative query and key lengths of the rows, for a variable-length kernel, which needs no buckets."""
    keys_M: Tensor | None = None
    """The indices of each row's packed tokens, row after row. None if the rows share no tokens."""
    real_S: Tensor | None = None
    """This mask is 1 for a real token, and 0 for one that only pads the batch. None if there is no such padding."""

    @property
    def positions(self) -> int:
        return self.ids_BT.numel()

    def sum_of(self, values_S: Tensor) -> Tensor:
        """Sums the values of the scored tokens, leaving out padding."""
        return values_S.sum() if self.real_S is None else (values_S * self.real_S).sum()


@dataclass(frozen=True, kw_only=True)
class RowwiseBatch(CausalBatch):
    """This batch serves a loss that is a mean over each row's tokens, scored or not."""

    places_BT: Tensor
    shares_BT: Tensor
    """Each token's weight, which is one over its row's length, and 0 for padding."""
    all_rows: int
    """The number of rows in the whole batch."""


def causal_batches(rows: TokenRows, share: Share, packed: bool, rowwise: bool = False) -> Iterator[CausalBatch]:
    inputs_BT = rows.inputs_BT
    lengths_B = rows.lengths_B
    # Padding costs least among rows of a like length.
    order = np.arange(len(rows)) if packed else np.argsort(lengths_B, kind="stable")
    for chosen in share.filled(order, lengths_B, packed):
        # A process that has no row left must still take part in the step.
        chosen, counts = (chosen[chosen >= 0], True) if (chosen >= 0).any() else (np.zeros(1, np.intp), False)
        inputs = inputs_BT[chosen]
        lengths = np.maximum(lengths_B[chosen] * counts, 1)
        layout, places_BT = (_packed if packed else _padded)(inputs, lengths)
        row_S, position_S = np.nonzero(rows.scored_BT[chosen] & counts)
        if rowwise:
            real_BT = (np.arange(lengths.max()) < lengths[:, None]) & counts
            layout["places_BT"] = torch.from_numpy(places_BT[:, : lengths.max()].copy())
            layout["all_rows"] = len(rows)
            layout["shares_BT"] = torch.from_numpy(real_BT / lengths[:, None]).float()
        batch = (RowwiseBatch if rowwise else CausalBatch)(
            scored_S=torch.from_numpy(places_BT[row_S, position_S]),
            targets_S=torch.from_numpy(rows.tokens_BT[chosen[row_S], position_S]),
            rows_S=torch.from_numpy(chosen[row_S]),
            all_tokens=max(int(rows.scored_BT.sum()), 1),
            **layout,
        )
        yield in_few_shapes(batch, inputs_BT.shape[1], share.tokens) if share.few_shapes else batch


def in_few_shapes(batch: CausalBatch, longest: int, planned_tokens: int | None = None) -> CausalBatch:
    """Pads a packed batch to one of a few sizes, for a variable-length kernel. No row may exceed `longest`.

    That kernel leaves undefined whatever belongs to no row. So the padding forms rows of its own, which nothing scores.
    """
    assert batch.ends is not None
    ends = batch.ends.numpy()
    tokens = batch.positions
    scored = len(batch.scored_S)
    batch = replace(batch, all_tokens=torch.tensor(batch.all_tokens))
    if batch.spread_P is None and batch.buckets == ((scored / longest, longest),):  # full rows of text have one shape
        return batch
    rows = ends.shape[1] - 1
    keys = int(ends[1, -1])

    all_rows = 1 << (rows + keys // longest).bit_length()
    fillers = all_rows - rows
    all_tokens = padded_size(tokens + fillers)
    if planned_tokens and tokens <= planned_tokens:
        all_tokens = min(all_tokens, planned_tokens + all_rows)
    all_keys = round_up(keys + all_tokens - tokens, -(-all_tokens // 2))
    all_scored = min(round_up(scored, -(-all_tokens // 4)), max(all_tokens, scored))

    # Each filler has a query at the least, and no fewer keys than queries.
    spare = np.array([[all_tokens - tokens], [all_keys - keys]])
    sizes = spare // fillers + (np.arange(fillers) < spare % fillers)
    filled_ends = np.concatenate([ends, ends[:, -1:] + sizes.cumsum(1)], axis=1).astype(np.int32)
    keys_M = torch.arange(keys) if batch.keys_M is None else batch.keys_M
    return replace(
        batch,
        ids_BT=repeated(batch.ids_BT[0], all_tokens)[None],
        positions_BT=repeated(batch.positions_BT[0], all_tokens)[None],
        scored_S=repeated(batch.scored_S, all_scored),
        targets_S=repeated(batch.targets_S, all_scored),
        rows_S=repeated(batch.rows_S, all_scored),
        real_S=(torch.arange(all_scored) < scored).float(),
        buckets=((all_rows, round_up(max(int(sizes.max()), 1), longest)),),
        spread_P=None,
        collect_N=None,
        ends=torch.from_numpy(filled_ends),
        keys_M=repeated(keys_M, all_keys),
    )


def _padded(inputs_BT: NDArray[np.int64], lengths_B: NDArray[np.int64]) -> tuple[dict[str, Any], NDArray[np.int64]]:
    """Lays the rows out with padding at the end, which needs no mask under causal attention."""
    positions_T = np.arange(lengths_B.max())
    ids_BT = inputs_BT[:, : len(positions_T)] * (positions_T < lengths_B[:, None])
    layout = {"ids_BT": torch.from_numpy(ids_BT), "positions_BT": torch.from_numpy(positions_T[None])}
    return layout, np.arange(ids_BT.size).reshape(ids_BT.shape)


def _packed(inputs_BT: NDArray[np.int64], lengths_B: NDArray[np.int64]) -> tuple[dict[str, Any], NDArray[np.int64]]:
    """Returns the packed layout of the rows, and each token's index among the packed tokens."""
    rows = [inputs[:length] for inputs, length in zip(inputs_BT, lengths_B, strict=True)]
    # Full rows of text have next to nothing in common, and lie ready for attention as they are.
    sharing = lengths_B.min() < inputs_BT.shape[1]
    order = sorted(range(len(rows)), key=lambda row: rows[row].tobytes()) if sharing else list(range(len(rows)))
    places_BT = np.zeros_like(inputs_BT)
    ids = []
    positions = []
    count = 0
    for before, row in itertools.pairwise([order[0], *order]):
        common = min(lengths_B[before], lengths_B[row]) * (sharing and before != row)
        length = lengths_B[row]
        shared = int(np.cumprod(rows[before][:common] == rows[row][:common]).sum())
        places_BT[row, :shared] = places_BT[before, :shared]
        places_BT[row, shared:length] = count + np.arange(length - shared)
        ids.append(rows[row][shared:])
        positions.append(np.arange(shared, length))
        count += length - shared

    buckets = []
    spread = []
    collect_N = np.empty(count, np.int64)
    laid = 0
    waiting = np.argsort(-lengths_B, kind="stable")
    while len(waiting):
        longest = int(lengths_B[waiting[0]])
        bucket, waiting = np.split(waiting, [(lengths_B[waiting] >= _SHORTEST_IN_A_BUCKET * longest).sum()])
        places = places_BT[bucket, :longest].ravel()
        real = np.flatnonzero(np.arange(longest) < lengths_B[bucket, None])
        collect_N[places[real]] = laid + real
        buckets.append((len(bucket), longest))
        spread.append(places)
        laid += len(places)
    # A row that repeats another has no token of its own, and so no queries.
    asking = [(len(own), places_BT[row, : lengths_B[row]]) for row, own in zip(order, ids, strict=True) if len(own)]
    ends = np.cumsum([(0, 0), *((queries, len(keys)) for queries, keys in asking)], axis=0, dtype=np.int32)
    layout: dict[str, Any] = {"buckets": tuple(buckets), "ends": torch.from_numpy(ends.T.copy())}
    if ends[-1, 1] > count:
        layout["keys_M"] = torch.from_numpy(np.concatenate([keys for _, keys in asking]))
    layout["ids_BT"], layout["positions_BT"] = (
        torch.from_numpy(np.concatenate(part)[None]) for part in (ids, positions)
    )
    if not np.array_equal(spread_P := np.concatenate(spread), np.arange(count)):
        layout |= {"spread_P": torch.from_numpy(spread_P), "collect_N": torch.from_numpy(collect_N)}
    return layout, places_BT


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the layout differs in every batch
def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    packing: CausalBatch | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attends within each packed row, for transformers' attention interface: (1, H, N, K) in, and (1, N, H, K) out."""
    if packing is None or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention is not the usual one")
    q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    kernel = None if dropout or q.shape[-1] != v.shape[-1] else varlen_kernel(q.device, q.dtype, q.shape[-1])
    if kernel is None or packing.ends is None:
        if packing.real_S is not None:
            raise NotImplementedError("only a variable-length kernel can attend a batch that has been filled up")
        return _in_buckets(q, k, v, packing, dropout, scaling)[None], None
    if packing.keys_M is not None:
        k = k.index_select(0, packing.keys_M)
        v = v.index_select(0, packing.keys_M)
    longest = packing.buckets[0][1]
    return kernel(q, k, v, Sequences(packing.ends[0], packing.ends[1], longest, longest), scaling)[None], None


def _in_buckets(
    query: Tensor, key: Tensor, value: Tensor, packing: CausalBatch, dropout: float, scaling: float | None
) -> Tensor:
    """Computes attention with one call for each bucket. The inputs and the result are (N, H, K)."""
    sizes = [rows * length for rows, length in packing.buckets]
    repeats = query.shape[1] // key.shape[1]

    def in_buckets(x_NHK: Tensor, repeats: int) -> list[Tensor]:
        x_PHK = x_NHK if packing.spread_P is None else x_NHK.index_select(0, packing.spread_P)
        if repeats > 1:  # not every fused kernel can share keys between heads
            x_PHK = x_PHK[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)
        parts = zip(x_PHK.split(sizes), packing.buckets, strict=True)
        return [part.unflatten(0, bucket).transpose(1, 2) for part, bucket in parts]

    attended = [
        fused_attention(q, k, v, causal=True, dropout=dropout, scale=scaling).transpose(1, 2).flatten(0, 1)
        for q, k, v in zip(in_buckets(query, 1), in_buckets(key, repeats), in_buckets(value, repeats), strict=True)
    ]
    attended_PHK = torch.cat(attended) if len(attended) > 1 else attended[0]
    return attended_PHK if packing.collect_N is None else attended_PHK.index_select(0, packing.collect_N)
