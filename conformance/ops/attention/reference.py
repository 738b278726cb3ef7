"""The references of dense, packed and paged attention, which bring their calls to one core."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from conformance.ops.attention.softmax import PLAIN, Extras, attend
from conformance.oracle.rounding import CHUNK, Expected, Part, chunks
from conformance.oracle.tensors import Sparse, bits

#: With fewer rows of q at a time, passes over long keys would outweigh the products.
LEAST_ROWS = 128


def sequences(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    mask: Tensor | None,
    extras: Extras = PLAIN,
) -> Iterator[Part]:
    """Parts over q `[N,G,Sq,D]`, for k and v `[N,Sk,D]` and a mask `[N,G,Sq,Sk]`."""
    count, group, queries, head = q.shape
    length = k.shape[1]
    row_size = max(length, head)
    for batch in chunks(count, max(group * queries * row_size, length * head)):
        of_batch = extras
        if extras.sinks is not None:
            by_kv_head = extras.sinks.reshape(-1, group, 1, 1)
            kv_heads = torch.arange(count)[batch] % len(by_kv_head)
            of_batch = replace(extras, sinks=by_kv_head[kv_heads])
        for rows in chunks(queries, min(row_size, CHUNK // LEAST_ROWS) * group):
            # The queries are the last of their sequence. Only the keys that some of these may see take part.
            first_position = rows.start + length - queries
            end_position = rows.stop + length - queries
            low = max(0, first_position - window + 1) if window else 0
            high = max(0, end_position) if causal else length
            visible = None if mask is None else mask[batch, :, rows, low:high]
            if causal and rows.stop - rows.start > 1:
                if visible is None:
                    visible = torch.ones(rows.stop - rows.start, high - low, dtype=torch.bool)
                own_diagonal = first_position - low
                visible = visible.tril(own_diagonal)
                if window:
                    visible.triu_(own_diagonal - window + 1)
            part = attend(q[batch, :, rows], k[batch, low:high], v[batch, low:high], visible, scale, of_batch)
            yield replace(part, where=(batch, slice(0, group), rows))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Expected:
    batch, heads, queries, head = q.shape
    _, kv_heads, keys, value_size = v.shape
    # Each KV head of each sequence counts as a sequence.
    grouped = batch * kv_heads, heads // kv_heads, queries
    if mask is not None:
        mask = mask.expand(batch, heads, queries, keys).reshape(*grouped, keys)
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    parts = sequences(q.reshape(*grouped, head), k, v, scale, causal, window, mask, Extras(softcap, sinks))
    return Expected((batch, heads, queries, value_size), q.dtype, (*grouped, value_size), parts)


def by_length(*lengths: Tensor) -> Iterator[tuple[list[int], Tensor]]:
    """Each combination of lengths, with the sequences that have it, which are then judged as one batch.

    The kernels under test group them too, with code that a reference must not share.
    """
    members = defaultdict(list)
    for number, key in enumerate(zip(*(t.tolist() for t in lengths), strict=True)):
        members[key].append(number)
    return ((list(key), torch.tensor(numbers)) for key, numbers in members.items())


def packed(
    q: Tensor,
    tokens: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    extras: Extras = PLAIN,
) -> Iterator[Part]:
    """Parts over the output `[T*H,D]`, for sequences with the queries `q[tokens]` and k and v `[N,Sk,Hkv,D]`."""
    heads = torch.arange(q.shape[1]).view(k.shape[2], -1, 1)
    # `[N*Hkv,G,Sq]`: each KV head of each sequence counts as a sequence.
    rows = (tokens[:, None, None] * q.shape[1] + heads).flatten(0, 1)
    k, v = (t.transpose(1, 2).flatten(0, 1) for t in (k, v))
    for part in sequences(take(q.flatten(0, 1), rows), k, v, scale, causal, window, None, extras):
        yield replace(part, where=(rows[part.where],))


def take(t: Tensor, rows: Tensor) -> Tensor:
    """`t[rows]`, by the kernel that copies whole rows."""
    return t.index_select(0, rows.flatten()).view(*rows.shape, *t.shape[1:])


def token_major_output(q: Tensor, parts: Iterator[Part], value_size: int) -> Expected:
    tokens, heads, _ = q.shape
    return Expected((tokens, heads, value_size), q.dtype, (tokens * heads, value_size), parts)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    lse: bool = False,
) -> Expected | tuple[Expected, Expected]:
    def parts(extras: Extras) -> Iterator[Part]:
        for (queries, keys), members in by_length(cu_seqlens_q.diff(), cu_seqlens_k.diff()):
            tokens = cu_seqlens_q[members, None] + torch.arange(queries)
            seen = cu_seqlens_k[members, None] + torch.arange(keys)
            yield from packed(q, tokens, take(k, seen), take(v, seen), scale, causal, window, extras)

    out = token_major_output(q, parts(Extras(softcap, sinks)), v.shape[2])
    if not lse:
        return out
    log_sums = parts(Extras(softcap, sinks, lse=True))
    return out, Expected(tuple(q.shape[:2]), torch.float32, (len(q) * q.shape[1], 1), log_sums)


def gather(cache: Tensor | Sparse, blocks: Tensor) -> Tensor:
    return cache[blocks] if isinstance(cache, Sparse) else take(bits(cache), blocks).view(cache.dtype)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Expected:
    totals = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    size = k_cache.shape[1]
    extras = Extras(softcap, sinks, dequantized=k_scale is not None)

    def parts() -> Iterator[Part]:
        for (queries, length), members in by_length(totals.diff(), seq_lens):
            if not queries:
                continue
            # The blocks behind a window may have been freed.
            first = max(0, length - queries + 1 - window) if window else 0
            skipped = first // size
            blocks = block_table[members, skipped : math.ceil(length / size)].long()
            seen = slice(first - skipped * size, length - skipped * size)
            k, v = (gather(cache, blocks).flatten(1, 2)[:, seen] for cache in (k_cache, v_cache))
            if k_scale is not None and v_scale is not None:
                k, v = k.double().mul_(k_scale), v.double().mul_(v_scale)
            tokens = totals[members, None] + torch.arange(queries)
            yield from packed(q, tokens, k, v, scale, True, window, extras)

    return token_major_output(q, parts(), q.shape[2])
