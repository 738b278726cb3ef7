"""Dense, packed and paged attention, all through one core that also gives the bound."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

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

#: A hidden key's weight may be a fast exp's smallest result instead of zero.
FLOOR = 2.0**-100


def score_effect(log_p: Tensor, p: Tensor, error: Tensor) -> Tensor:
    """Weights w such that scores off by at most `error` move the output by at most `w @ |v| + sum(w) * |o|`."""
    if not error.max() > 0.25:
        # Up to there, exp(e) - 1 over a denominator of at least exp(-max e) is below e * (1 + 2 max e).
        return (error * p).mul_(1 + 2 * error.max())
    # Softmax ignores a common shift. Measuring from the top key keeps the bound small where that key dominates.
    top = log_p.argmax(-1, keepdim=True)
    anchor = error.gather(-1, top)
    error = torch.where(anchor > 0.25, (error + anchor).scatter_(-1, top, 0.0), error)
    weights = (log_p + error).clamp_(max=300).exp_().sub_(p).clamp_(min=0)
    return weights / (log_p - error).exp_().sum(-1, keepdim=True)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, dtype: torch.dtype) -> Part:
    """q `[N,G,Sq,D]` over k and v `[N,Sk,D]`, in float64. `visible` broadcasts to `[N,G,Sq,Sk]`."""
    if not k.shape[1]:
        zeros = torch.zeros_like(q)
        return Part((), zeros, zeros, lambda: zeros, torch.ones_like(q, dtype=torch.bool))
    u, tiny = roundoff(dtype), underflow(dtype)

    def times(left: Tensor, right: Tensor) -> Tensor:
        return (left.flatten(1, 2) @ right).unflatten(1, q.shape[1:3])

    scores, terms = times(q * scale, k.mT), times(q.abs() * abs(scale), k.abs().mT)
    keyless: Tensor | None = None
    seen: Tensor | float = 1.0
    count: Tensor | float = k.shape[1]
    if visible is not None:
        seen, count = visible.double(), visible.sum(-1, keepdim=True).double()
        if not count.all():
            keyless = count == 0
            visible = visible | keyless
        scores.masked_fill_(~visible, -math.inf)
    log_p = scores.log_softmax(-1)
    p = log_p.exp()
    want, v_size = times(p, v), v.abs()
    size = want.abs()
    gap = (scores - scores.amax(-1, keepdim=True)).clamp_(min=-1e3)
    # Adding zero is exact, so only a query's other channels count.
    error = exp_error(gap).addcmul_(terms, (q.count_nonzero(-1)[..., None] + 8.0) * U32).mul_(seen).nan_to_num_(0.0)
    summing = (count + 32) * U32

    def total(error: Tensor, of_p: float, of_want: float, of_tiny: float) -> Tensor:
        effect = score_effect(log_p, p, error)
        rounding = times((of_p + summing) * p + of_tiny * seen, v_size)
        rounding += (of_want + summing + count * of_tiny) * size + (tiny + FLOOR)
        moved = times(effect, v_size).addcmul_(effect.sum(-1, keepdim=True), size)
        if error.max() > 1e-3:
            # However wrong the weights are, the output stays between the values.
            low, high = (end[:, None, None] for end in v.aminmax(dim=1))
            moved = torch.minimum(moved, torch.maximum(high - want, want - low)).mul_(1 + of_p + of_want)
        return rounding.add_(moved)

    # Each probability is rounded once, in the weighted sum and perhaps in the denominator; then the output is.
    bound = total(error, u * (1 + 2 * u), 2 * u, tiny)

    def coarse() -> Tensor:
        c = coarse_roundoff(dtype)
        # Both factors and their product; the score before and after scaling, and the scale; its gap to the maximum.
        rounded = (3 * terms + 3 * scores.nan_to_num(neginf=0.0).abs() + 2 * gap.abs()) * seen * c
        return (total(error + rounded, 6 * c, 4 * c, 2 * tiny) + count * tiny - bound).clamp_(min=0)

    if keyless is not None:
        want, bound = want.masked_fill(keyless, 0.0), bound.masked_fill(keyless, 0.0)
    return Part((), want, bound, coarse, None if keyless is None else keyless.expand_as(want))


def sequences(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
) -> Iterator[Part]:
    """Parts over q `[N,G,Sq,D]`, for k and v `[N,Sk,D]` and a mask `[N,G,Sq,Sk]`."""
    (count, group, queries, head), keys = q.shape, k.shape[1]
    for batch in chunks(count, max(group * queries * max(keys, head), keys * head)):
        k64, v64 = k[batch].double(), v[batch].double()
        # At least 64 rows at a time, or passes over long keys would outweigh the products.
        for rows in chunks(queries, min(max(keys, head), 2048) * group):
            first, last = rows.start + keys - queries, rows.stop + keys - queries
            span = slice(max(0, first - window + 1) if window else 0, max(0, last) if causal else keys)
            visible = None if mask is None else mask[batch, :, rows, span]
            if causal:
                behind = torch.arange(first, last)[:, None] - torch.arange(span.start, span.stop)
                band = (behind >= 0) & (behind < (window or keys))
                visible = band if visible is None else band & visible
            part = attend(q[batch, :, rows].double(), k64[:, span], v64[:, span], visible, scale, q.dtype)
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
