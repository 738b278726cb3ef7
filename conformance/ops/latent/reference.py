"""Latent attention through attention's own core and bound, and the indexer's scores.

Latent attention has attention's bound, for the keys that a query sees. Its inputs are attention's recipes folded into
one row: 64 channels, spread over the latent and the rotated part, steer the scores, and the rest hold the values.

For the indexer, with s a head's dot product over D channels, `A = |q| @ |K|ᵀ`, and sums over the H heads:

    SHOULD   Σ |w| (relu(s + e) - relu(s) + (u + (H + 8) ε) relu(s))  +  (H + 1) t       e = (D + 8) ε A
    MUST     the same with e + 3c A for e and 4c for u, plus t Σ (D |w| + relu(s))

u, c and t are those of q's dtype. MUST rounds both factors and their product; then s, the weight, their product and the
result. In the `terms` recipe a key has three channels and meets a few heads, so that every head and channel counts.

docs/bounds.md defines u, c, t and ε.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from conformance.ops.attention.reference import by_length, gather, packed, take, token_major_output
from conformance.ops.attention.softmax import attend, output_of_no_key
from conformance.oracle.rounding import FLUSH, U32, Expected, Part, chunks, coarse_roundoff, roundoff, underflow


def live_keys(cache: Tensor, block_table: Tensor, length: int) -> Tensor:
    """`[N,length,D]`, for the sequences of these rows of the table."""
    blocks = block_table[:, : math.ceil(length / cache.shape[1])].long()
    return gather(cache, blocks).flatten(1, 2)[:, :length]


def without_keys(q: Tensor, tokens: Tensor, value_size: int) -> Part:
    heads = q.shape[1]
    rows = tokens[:, None] * heads + torch.arange(heads)
    return replace(output_of_no_key(len(tokens), heads, value_size), where=(rows,))


def over_chosen(
    q: Tensor, tokens: Tensor, cache: Tensor, tables: Tensor, length: int, indices: Tensor, scale: float, size: int
) -> Iterator[Part]:
    """Parts for the queries `tokens` `[N,Q]` of sequences of one length, whose values have `size` channels."""
    count, queries = tokens.shape
    heads, block = q.shape[1], cache.shape[1]
    owners = torch.arange(count).repeat_interleave(queries)
    positions = torch.arange(length - queries, length).repeat(count)
    for rows in chunks(count * queries, max(heads, indices.shape[1]) * q.shape[2]):
        own = tokens.flatten()[rows]
        wanted = indices[own].long()
        visible = (wanted >= 0) & (wanted <= positions[rows, None])
        wanted = wanted.clamp(0, length - 1)
        # Each block is read once, since the cache may be too large to hold.
        block_of_each = tables[owners[rows, None], wanted // block].long()
        blocks, place = block_of_each.unique(return_inverse=True)
        keys = take(gather(cache, blocks).flatten(0, 1), place * block + wanted % block)
        part = attend(q[own, :, None], keys, keys[..., :size], visible[:, None, None], scale)
        output_rows = own[:, None, None] * heads + torch.arange(heads)[:, None]
        yield replace(part, where=(output_rows,))


def latent_attention(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    value_size: int,
    cu_seqlens_q: Tensor | None = None,
    indices: Tensor | None = None,
) -> Expected:
    totals = torch.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q.long()

    def parts() -> Iterator[Part]:
        for (queries, length), members in by_length(totals.diff(), seq_lens):
            tokens = totals[members, None] + torch.arange(queries)
            # Padding has more queries than keys.
            early = max(0, queries - length)
            if early:
                yield without_keys(q, tokens[:, :early].flatten(), value_size)
            if early == queries:
                continue
            tokens, tables = tokens[:, early:], block_table[members]
            if indices is None:
                keys = live_keys(cache, tables, length)[:, :, None]
                yield from packed(q, tokens, keys, keys[..., :value_size], scale, True, None)
            else:
                yield from over_chosen(q, tokens, cache, tables, length, indices, scale, value_size)

    return token_major_output(q, parts(), value_size)


def scored(q: Tensor, weights: Tensor, keys: Tensor) -> Part:
    """q `[N,H,D]` and weights `[N,H]` over keys `[N,K,D]`."""
    u, c, tiny = roundoff(q.dtype), coarse_roundoff(q.dtype), underflow(q.dtype)
    heads, head = q.shape[1:]
    products = q.double() @ keys.double().mT
    terms = (q.float().abs() @ keys.float().abs().mT).double()
    active = products.relu()
    sizes = weights.double().abs()[:, None]

    def total(of_terms: float, of_sum: float, of_tiny: float) -> Tensor:
        # This is the larger side of what an error in the product does to its relu.
        moved = torch.add(products, terms, alpha=of_terms).relu_().sub_(active)
        moved.add_(active, alpha=of_sum).add_(head * of_tiny)
        return ((sizes @ moved)[:, 0] + (heads + 1) * tiny) * (1 + of_sum)

    dot, summing = (head + 8) * U32, (heads + 8) * U32
    bound = total(dot, u + summing, FLUSH)

    def coarse() -> Tensor:
        # Both factors and their product; then the dot product, the weight, their product and the result.
        return total(dot + 3 * c, 4 * c + summing, tiny) + tiny * active.sum(1) - bound

    want = (weights.double()[:, None] @ active)[:, 0]
    return Part((), want, bound, coarse)


def index_scores(q: Tensor, weights: Tensor, cache: Tensor, block_table: Tensor, seq_lens: Tensor) -> Expected:
    shape = len(q), block_table.shape[1] * cache.shape[1]

    def parts() -> Iterator[Part]:
        per_key = max(q.shape[1:])
        for (length,), members in by_length(seq_lens):
            for batch in chunks(len(members), length * per_key):
                rows = members[batch]
                keys = live_keys(cache, block_table[rows], length)
                for span in chunks(length, per_key):
                    yield replace(scored(q[rows], weights[rows], keys[:, span]), where=(rows, span))
            if length < shape[1]:
                yield past_the_length(members, length, shape[1])

    return Expected(shape, torch.float32, shape, parts())


def past_the_length(rows: Tensor, length: int, width: int) -> Part:
    zeros = torch.zeros(len(rows), width - length, dtype=torch.float64)
    return Part((rows, slice(length, width)), zeros, zeros + 1, lambda: zeros, unjudged=zeros == 0)
