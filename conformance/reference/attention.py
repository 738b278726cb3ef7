"""Dense, packed and paged attention, all through one core that also gives the bound."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from conformance.reference.rounding import (
    U32,
    Expected,
    Part,
    chunks,
    coarse_roundoff,
    exp_error,
    roundoff,
    underflow,
)

#: The bound gives every key, hidden ones too, at least this weight: a fast exp's smallest result need not be zero.
LIGHTEST = 1e-20
#: Up to this error in a score, the softmax is close enough to linear.
LINEAR = 0.25


class Keys(NamedTuple):
    """k and v `[N,Sk,D]` in float64, and their magnitudes. Those serve only the bound, for which float32 will do."""

    k: Tensor
    v: Tensor
    k_size: Tensor
    v_size: Tensor


def times(left: Tensor, right: Tensor) -> Tensor:
    return (left.flatten(1, 2) @ right).unflatten(1, left.shape[1:3])


def large_score_effect(scores: Tensor, error: Tensor, keys: Keys, want: Tensor) -> Tensor:
    """How far the output can move when each score is off by at most `error`, however large."""
    log_p = scores.log_softmax(-1)
    # Softmax ignores a common shift. Measuring from the top key keeps the bound small where that key dominates.
    top = log_p.argmax(-1, keepdim=True)
    anchor = error.gather(-1, top)
    error = torch.where(anchor > LINEAR, (error + anchor).scatter_(-1, top, 0.0), error)
    weights = (log_p + error).clamp_(max=300).exp_().sub_(log_p.exp()).clamp_(min=0)
    weights /= (log_p - error).exp_().sum(-1, keepdim=True)
    moved = times(weights, keys.v.abs()) + weights.sum(-1, keepdim=True) * want.abs()
    # However wrong the weights are, the output stays between the values.
    low, high = (end[:, None, None] for end in keys.v.aminmax(dim=1))
    return torch.minimum(moved, torch.maximum(high - want, want - low))


def attend(q: Tensor, keys: Keys, visible: Tensor | None, scale: float) -> Part:
    """q `[N,G,Sq,D]` over these keys. `visible` broadcasts to `[N,G,Sq,Sk]`."""
    if not keys.k.shape[1]:
        zeros = torch.zeros_like(q, dtype=torch.float64)
        return Part((), zeros, zeros, lambda: zeros, zeros == 0)
    u, tiny = roundoff(q.dtype), underflow(q.dtype)
    scores = times(q.double() * scale, keys.k.mT)
    keyless: Tensor | None = None
    count: Tensor | int = keys.k.shape[1]
    if visible is not None:
        count = visible.sum(-1, keepdim=True)
        if not count.all():
            keyless = count == 0
            visible = visible | keyless
        scores.masked_fill_(~visible, -math.inf)
    p = scores.softmax(-1)
    want, weight = times(p, keys.v), p.float().clamp_(min=LIGHTEST)
    size, summing = want.abs(), (count + 32) * U32
    lost = keys.v_size.sum(1)[:, None, None].double() + 1
    terms = times(q.float().abs() * abs(scale), keys.k_size.mT)
    # -log p is at least the gap to the maximum. Adding zero is exact, so only a query's other channels count.
    log_weight = weight.log()
    error = exp_error(log_weight).addcmul_(terms, (q.count_nonzero(-1)[..., None] + 8.0) * U32).nan_to_num_(0.0)

    def total(error: Tensor, of_p: float, of_want: float, of_tiny: float) -> Tensor:
        bound = (of_want + summing + count * of_tiny) * size + of_tiny * lost
        if (worst := float(error.max())) > LINEAR:
            bound += large_score_effect(scores, error.double(), keys, want) * (1 + of_p + of_want)
            return bound.add_(times(weight * (of_p + summing), keys.v_size))
        # exp(e) - 1, over a denominator of at least exp(-worst), is below e * (1 + 2 worst).
        effect = (error * weight).mul_(1 + 2 * worst)
        bound.addcmul_(effect.sum(-1, keepdim=True), size)
        return bound.add_(times(effect.add_(weight * (of_p + summing)), keys.v_size))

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
    (count, group, queries, head), length = q.shape, k.shape[1]
    # Keys that no query sees need no converting.
    start = max(0, length - queries - window + 1) if window else 0
    for batch in chunks(count, max(group * queries * max(length, head), length * head)):
        seen = k[batch, start:], v[batch, start:]
        keys = Keys(seen[0].double(), seen[1].double(), seen[0].abs().float(), seen[1].abs().float())
        # At least 64 rows at a time, or passes over long keys would outweigh the products.
        for rows in chunks(queries, min(max(length, head), 2048) * group):
            first, last = rows.start + length - queries, rows.stop + length - queries
            low, high = max(0, first - window + 1) if window else 0, max(0, last) if causal else length
            visible = None if mask is None else mask[batch, :, rows, low:high]
            if causal and last - first > 1:
                visible = torch.ones(last - first, high - low, dtype=torch.bool) if visible is None else visible
                visible = visible.tril(first - low).triu_(first - low + 1 - (window or length + 1))
            part = attend(q[batch, :, rows], Keys(*(t[:, low - start : high - start] for t in keys)), visible, scale)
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


def packed(
    q: Tensor, start: int, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None
) -> Iterator[Part]:
    """Parts for one sequence in token-major layout, whose first query is row `start` of the output `[T,Hkv,G,D]`."""
    grouped = q.unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)
    for part in sequences(grouped, k.transpose(0, 1), v.transpose(0, 1), scale, causal, window, None):
        yield token_major(part, start)


def token_major(part: Part, start: int) -> Part:
    heads, group, rows = part.where
    order = 2, 0, 1, 3
    return Part(
        (slice(start + rows.start, start + rows.stop), heads, group),
        part.want.permute(order),
        part.bound.permute(order),
        lambda: part.coarse().permute(order),
        None if part.keyless is None else part.keyless.permute(order),
    )


def token_major_output(q: Tensor, kv_heads: int, parts: Iterator[Part]) -> Expected:
    return Expected(tuple(q.shape), q.dtype, (len(q), kv_heads, q.shape[1] // kv_heads, q.shape[2]), parts)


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
        for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
            yield from packed(q[a:b], a, k[c:d], v[c:d], scale, causal, window)

    return token_major_output(q, k.shape[1], parts())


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
        for row, length in enumerate(seq_lens.tolist()):
            blocks = block_table[row, : math.ceil(length / k_cache.shape[1])].long()
            seen = slice(max(0, length - window) if window else 0, length)
            k, v = k_cache[blocks].flatten(0, 1)[seen], v_cache[blocks].flatten(0, 1)[seen]
            yield from packed(q[row : row + 1], row, k, v, scale, False, None)

    return token_major_output(q, k_cache.shape[2], parts())
