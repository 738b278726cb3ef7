"""Dense, packed and paged attention, all through one core that also gives the bound."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from conformance.oracle.rounding import U32, Expected, Part, chunks, coarse_roundoff, exp_error, roundoff, underflow

#: The bound gives every key, hidden ones too, at least this weight: a fast exp's smallest result need not be zero.
LIGHTEST = 1e-20
#: Up to this error in a score, the softmax is close enough to linear.
LINEAR = 0.25


def widened(t: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """k or v `[N,Sk,D]`, a few keys at a time so that they stay in cache. In float32, for the bound: their sizes."""
    for keys in chunks(t.shape[1], len(t) * t.shape[2]):
        yield keys, t[:, keys].double() if dtype == torch.float64 else t[:, keys].abs().float()


def against(q: Tensor, k: Tensor) -> Tensor:
    """`[N,G,Sq,D]` times the transposed keys."""
    products = [q.flatten(1, 2) @ part.mT for _, part in widened(k, q.dtype)]
    return (torch.cat(products, -1) if len(products) > 1 else products[0]).unflatten(1, q.shape[1:3])


def weighted(p: Tensor, v: Tensor) -> Tensor:
    """`[N,G,Sq,Sk]` times the values."""
    products = (p.flatten(1, 2)[..., keys] @ part for keys, part in widened(v, p.dtype))
    return reduce(Tensor.add_, products).unflatten(1, p.shape[1:3])


def large_score_effect(scores: Tensor, error: Tensor, v: Tensor, want: Tensor) -> Tensor:
    """How far the output can move when each score is off by at most `error`, however large."""
    log_p = scores.log_softmax(-1)
    # Softmax ignores a common shift. Measuring from the top key keeps the bound small where that key dominates.
    top = log_p.argmax(-1, keepdim=True)
    anchor = error.gather(-1, top)
    error = torch.where(anchor > LINEAR, (error + anchor).scatter_(-1, top, 0.0), error)
    weights = (log_p + error).clamp_(max=300).exp_().sub_(log_p.exp()).clamp_(min=0)
    weights /= (log_p - error).exp_().sum(-1, keepdim=True)
    moved = weighted(weights, v.abs()) + weights.sum(-1, keepdim=True) * want.abs()
    # However wrong the weights are, the output stays between the values.
    low, high = (end[:, None, None] for end in v.aminmax(dim=1))
    return torch.minimum(moved, torch.maximum(high - want, want - low))


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float) -> Part:
    """q `[N,G,Sq,D]` over k and v `[N,Sk,D]`. `visible` broadcasts to `[N,G,Sq,Sk]`."""
    if not k.shape[1]:
        zeros = torch.zeros_like(q, dtype=torch.float64)
        return Part((), zeros, zeros, lambda: zeros, zeros == 0)
    u, tiny = roundoff(q.dtype), underflow(q.dtype)
    scores = against(q.double() * scale, k)
    keyless: Tensor | None = None
    count: Tensor | int = k.shape[1]
    if visible is not None:
        count = visible.sum(-1, keepdim=True)
        if not count.all():
            keyless = count == 0
            visible = visible | keyless
        scores.masked_fill_(~visible, -math.inf)
    p = scores.softmax(-1)
    want, weight = weighted(p, v), p.float().clamp_(min=LIGHTEST)
    size, summing = want.abs(), (count + 32) * U32
    q_size = q.float().abs()
    terms, channels = against(q_size * abs(scale), k), q_size.sign().sum(-1, keepdim=True)
    # -log p is at least the gap to the maximum. Adding zero is exact, so only a query's other channels count.
    error = exp_error(weight.log()).addcmul_(terms, (channels + 8) * U32).nan_to_num_(0.0)

    def total(error: Tensor, of_p: float, of_want: float, of_tiny: float) -> Tensor:
        relative = of_want + summing + count * of_tiny
        if (worst := float(error.max())) > LINEAR:
            moved = large_score_effect(scores, error.double(), v, want) * (1 + of_p + of_want)
            return moved + relative * size + weighted(weight * (of_p + summing) + of_tiny, v) + of_tiny
        # exp(e) - 1, over a denominator of at least exp(-worst), is below e * (1 + 2 worst).
        effect = (error * weight).mul_(1 + 2 * worst)
        relative = effect.sum(-1, keepdim=True).double() + relative
        effect.addcmul_(weight, torch.as_tensor(of_p + summing)).add_(of_tiny)
        return weighted(effect, v).add_(of_tiny).double().addcmul_(relative, size)

    # Each probability is rounded once, in the weighted sum and perhaps in the denominator; then the output is.
    bound = total(error, u * (1 + 2 * u), 2 * u, tiny)

    def coarse() -> Tensor:
        c = coarse_roundoff(q.dtype)
        # Both factors and their product; the score before and after scaling, and the scale; its gap to the maximum.
        rounded = 3 * terms + 3 * scores.abs() + 2 * (scores.amax(-1, keepdim=True) - scores)
        rounded = (c * rounded).nan_to_num_(0.0, 0.0).float()
        return (total(error + rounded, 6 * c, 4 * c, 2 * tiny) + count * tiny - bound).clamp_(min=0)

    if keyless is not None:
        want, bound = want.masked_fill(keyless, 0.0), bound.masked_fill(keyless, 0.0)
    return Part((), want, bound, coarse, None if keyless is None else keyless.expand_as(want))


def sequences(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
) -> Iterator[Part]:
    """Parts over q `[N,G,Sq,D]`, for k and v `[N,Sk,D]` and a mask `[N,G,Sq,Sk]`."""
    count, group, queries, head = q.shape
    length = k.shape[1]
    for batch in chunks(count, max(group * queries * max(length, head), length * head)):
        # At least 128 rows at a time, or passes over long keys would outweigh the products.
        for rows in chunks(queries, min(max(length, head), 1024) * group):
            first, last = rows.start + length - queries, rows.stop + length - queries
            low = max(0, first - window + 1) if window else 0
            high = max(0, last) if causal else length
            visible = None if mask is None else mask[batch, :, rows, low:high]
            if causal and last - first > 1:
                visible = torch.ones(last - first, high - low, dtype=torch.bool) if visible is None else visible
                visible = visible.tril(first - low).triu_(first - low + 1 - (window or length + 1))
            part = attend(q[batch, :, rows], k[batch, low:high], v[batch, low:high], visible, scale)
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
) -> Expected:
    batch, heads, queries, head = q.shape
    grouped = batch * k.shape[1], heads // k.shape[1], queries
    if mask is not None:
        mask = mask.expand(batch, heads, queries, k.shape[2]).reshape(*grouped, k.shape[2])
    parts = sequences(q.reshape(*grouped, head), k.flatten(0, 1), v.flatten(0, 1), scale, causal, window, mask)
    return Expected(tuple(q.shape), q.dtype, (*grouped, head), parts)


def by_length(*lengths: Tensor) -> Iterator[tuple[list[int], Tensor]]:
    """Each combination of lengths, with the sequences that have it, which are then judged as one batch.

    The kernels under test group them too, with code that a reference must not share.
    """
    members = defaultdict(list)
    for number, key in enumerate(zip(*(t.tolist() for t in lengths), strict=True)):
        members[key].append(number)
    return ((list(key), torch.tensor(numbers)) for key, numbers in members.items())


def packed(
    q: Tensor, tokens: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None
) -> Iterator[Part]:
    """Parts over the output `[T*H,D]`, for sequences with the queries `q[tokens]` and k and v `[N,Sk,Hkv,D]`."""
    heads = torch.arange(q.shape[1]).view(k.shape[2], -1, 1)
    rows = (tokens[:, None, None] * q.shape[1] + heads).flatten(0, 1)
    k, v = (t.transpose(1, 2).flatten(0, 1) for t in (k, v))
    for part in sequences(take(q.flatten(0, 1), rows), k, v, scale, causal, window, None):
        yield replace(part, where=(rows[part.where],))


def take(t: Tensor, rows: Tensor) -> Tensor:
    """`t[rows]`, by the kernel that copies whole rows."""
    return t.index_select(0, rows.flatten()).view(*rows.shape, *t.shape[1:])


def token_major_output(q: Tensor, parts: Iterator[Part]) -> Expected:
    return Expected(tuple(q.shape), q.dtype, (len(q) * q.shape[1], q.shape[2]), parts)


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
) -> Expected:
    def parts() -> Iterator[Part]:
        for (queries, keys), members in by_length(cu_seqlens_q.diff(), cu_seqlens_k.diff()):
            tokens = cu_seqlens_q[members, None] + torch.arange(queries)
            seen = cu_seqlens_k[members, None] + torch.arange(keys)
            yield from packed(q, tokens, take(k, seen), take(v, seen), scale, causal, window)

    return token_major_output(q, parts())


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    scale: float,
    window: int | None = None,
) -> Expected:
    def parts() -> Iterator[Part]:
        for (length,), members in by_length(seq_lens):
            blocks = block_table[members, : math.ceil(length / k_cache.shape[1])].long()
            seen = slice(max(0, length - window) if window else 0, length)
            k, v = (cache[blocks].flatten(1, 2)[:, seen] for cache in (k_cache, v_cache))
            yield from packed(q, members[:, None], k, v, scale, False, None)

    return token_major_output(q, parts())
