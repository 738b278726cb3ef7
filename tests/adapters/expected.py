"""The contract's three forms of attention in float64, sharing no code with the adapters."""

from itertools import pairwise

import torch


def dense(q, k, v, scale, causal=False, window=None, mask=None):
    k, v = (t.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    offset = k.shape[2] - q.shape[2]
    visible = visible.tril(offset) if causal else visible
    visible = visible.triu(offset - window + 1) if window else visible
    visible = visible if mask is None else visible & mask
    return (q.double() @ k.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num() @ v


def packed(q, k, v, totals, key_totals, scale, causal=False, window=None):
    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    bounds = zip(pairwise(totals.tolist()), pairwise(key_totals.tolist()), strict=True)
    outs = [dense(q[:, :, a:b], k[:, :, c:d], v[:, :, c:d], scale, causal, window) for (a, b), (c, d) in bounds]
    return torch.cat(outs, 2)[0].transpose(0, 1)


def paged(q, k_cache, v_cache, table, lengths, scale, window=None):
    k, v = (
        torch.cat([cache[blocks].flatten(0, 1)[:length] for blocks, length in zip(table, lengths, strict=True)])
        for cache in (k_cache, v_cache)
    )
    totals = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return packed(q, k, v, torch.arange(len(q) + 1), totals, scale, True, window)
