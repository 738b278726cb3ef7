"""Latent and sparse attention, and its indexer."""

import math

import torch
from torch import Tensor

from backends.kernels import paging
from backends.kernels.batching import alike
from backends.kernels.common import HUGE, Kernels, gathered


def attend_latent(q: Tensor, keys: Tensor, visible: Tensor | None, scale: float, value_size: int) -> Tensor:
    """q `[N,Q,H,D]` over keys `[N,K,D]`. `visible` broadcasts to `[N,Q,H,K]`."""
    keys = keys.float()
    scores = ((q.flatten(1, 2).float() * scale) @ keys.mT).unflatten(1, q.shape[1:3])
    if visible is None:
        weights = scores.softmax(-1)
    else:
        # The second mask gives zeros to a query that sees no key.
        weights = scores.masked_fill(~visible, -math.inf).softmax(-1).masked_fill(~visible, 0.0)
    return (weights.flatten(1, 2) @ keys[..., :value_size]).unflatten(1, q.shape[1:3]).to(q.dtype)


def keys_of(cache: Tensor, block_table: Tensor, length: int) -> Tensor:
    """The first `length` keys of each sequence, `[N,length,D]`."""
    blocks = block_table[:, : math.ceil(length / cache.shape[1])]
    return cache.index_select(0, blocks.flatten()).reshape(len(blocks), -1, cache.shape[2])[:, :length]


def attend_all(q: Tensor, cache: Tensor, block_table: Tensor, length: int, scale: float, value_size: int) -> Tensor:
    """The queries `[N,Q,H,D]` of sequences of one length."""
    queries, visible = q.shape[1], None
    if queries > 1:
        position = torch.arange(length - queries, length, device=q.device)
        visible = torch.arange(length, device=q.device) <= position[:, None, None]
    return attend_latent(q, keys_of(cache, block_table, length), visible, scale, value_size)


def attend_chosen(
    q: Tensor, cache: Tensor, block_table: Tensor, position: Tensor, indices: Tensor, scale: float, value_size: int
) -> Tensor:
    """The same, where each query sees only its `indices` `[N,Q,n]`, up to its `position` `[N,Q]` or `[Q]`."""
    visible = (indices >= 0) & (indices <= position[..., None])
    # A hidden entry reads the first key, which is live, and so no NaN comes in from an unused slot.
    chosen = indices.masked_fill(~visible, 0).long().flatten(1)
    size, count = cache.shape[1], indices.shape[2]
    # From here on there is a row for each query.
    blocks = gathered(block_table, chosen // size).long().reshape(-1, count)
    offsets = (chosen % size).reshape(-1, count)
    queries, visible = q.flatten(0, 1), visible.reshape(-1, count)
    step = max(1, paging.GATHERED // (count * cache.shape[2]))
    pieces = zip(queries.split(step), blocks.split(step), offsets.split(step), visible.split(step), strict=True)
    results = [
        attend_latent(rows[:, None], cache[block, offset], seen[:, None, None], scale, value_size)
        for rows, block, offset, seen in pieces
    ]
    return torch.cat(results)


def attend_masked(
    q: Tensor, cache: Tensor, block_table: Tensor, ends: Tensor, indices: Tensor | None, scale: float, value_size: int
) -> Tensor:
    """One query `[N,H,D]` for each sequence, with no length read on the host."""
    if indices is None:
        visible = paging.visible_slots(cache, block_table, ends)
        keys = paging.read_tables(cache, block_table, visible, None, cache.dtype)
        return attend_latent(q[:, None], keys, visible[:, None, None], scale, value_size)[:, 0]
    result = attend_chosen(q[:, None], cache, block_table, ends[:, None] - 1, indices[:, None], scale, value_size)
    return result[:, 0].masked_fill(ends[:, None, None] <= 0, 0.0)


def weighted_scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    scores = (q.float() @ keys.float().mT).relu()
    return (weights[:, None] @ scores)[:, 0]


class LatentKernels(Kernels):
    def latent_attention(
        self,
        q: Tensor,
        cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        scale: float,
        value_size: int,
        cu_seqlens_q: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> Tensor:
        out = torch.zeros((*q.shape[:2], value_size), dtype=q.dtype, device=q.device)
        if self.static:
            self.ran("gather, matmul and softmax, with a mask", fused=False)
            tables, ends = paging.per_query(len(q), block_table, seq_lens, cu_seqlens_q)
            keys = block_table.shape[1] * cache.shape[1] if indices is None else indices.shape[1]
            for part in paging.few_at_a_time(len(q), keys * cache.shape[2]):
                own = None if indices is None else indices[part]
                out[part] = attend_masked(q[part], cache, tables[part], ends[part], own, scale, value_size)
            return out
        self.ran("gather, matmul and softmax, one call per length", fused=False)
        totals = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q.cpu()
        counts = list(zip(totals.diff().tolist(), seq_lens.tolist(), strict=True))
        for (queries, length), members in alike(counts).items():
            if not (queries and length):
                continue
            tokens = (totals[members, None] + torch.arange(queries)).flatten().to(q.device)
            table = block_table.index_select(0, torch.tensor(members).to(q.device))
            rows = q.index_select(0, tokens).unflatten(0, (-1, queries))
            if indices is None:
                result = attend_all(rows, cache, table, length, scale, value_size)
            else:
                chosen = indices.index_select(0, tokens).unflatten(0, (-1, queries))
                position = torch.arange(length - queries, length, device=q.device)
                result = attend_chosen(rows, cache, table, position, chosen, scale, value_size)
            out.index_copy_(0, tokens, result.flatten(0, 1))
        return out

    def index_scores(self, q: Tensor, weights: Tensor, cache: Tensor, block_table: Tensor, seq_lens: Tensor) -> Tensor:
        out = torch.empty((len(q), block_table.shape[1] * cache.shape[1]), dtype=torch.float32, device=q.device)
        if self.static:
            self.ran("gather of whole tables, and matmul", fused=False)
            for part in paging.few_at_a_time(len(q), out.shape[1] * cache.shape[2]):
                visible = paging.visible_slots(cache, block_table[part], seq_lens[part])
                keys = paging.read_tables(cache, block_table[part], visible, None, cache.dtype)
                out[part] = weighted_scores(q[part], weights[part], keys)
            return out
        self.ran("gather and matmul, one call per length", fused=False)
        if out.numel() < HUGE:  # Rows without a key may hold anything, and clearing gigabytes of them is slow.
            out.zero_()
        for length, members in alike(seq_lens.tolist()).items():
            if length:
                rows = torch.tensor(members).to(q.device)
                keys = keys_of(cache, block_table.index_select(0, rows), length)
                summed = weighted_scores(q.index_select(0, rows), weights.index_select(0, rows), keys)
                out.index_copy_(0, rows, torch.nn.functional.pad(summed, (0, out.shape[1] - length)))
        return out
