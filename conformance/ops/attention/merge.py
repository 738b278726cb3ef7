"""The merge of two results of attention by their log-sum-exps: its calls and its reference.

Each part has the share `w = exp(l - L)`, whose logarithm is off by `e = (6 + 8 |log w| + 4 |L|) ε`: that covers exp, a
change of base, and measuring from a rounded L. With `d = w (exp(e) - 1)`, and sums over the two parts:

    SHOULD   Σ (d + (u + 4ε) w) |o_part|  +  (Σ d + u) |o|  +  3t          lse   (16 + 8 |L|) ε
    MUST     the same with e + c |log w|, and 6c w + 2t for (u + 4ε) w     lse   the same plus 4c

MUST rounds everything after the subtraction of the maximum, but not the log-sum-exps, which arrive in float32.

docs/bounds.md defines u, c, t and ε.
"""

import math

import torch
from torch import Tensor

from conformance.ops.declaration import Call
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP16, FP32
from conformance.oracle.rounding import (
    FLUSH,
    U32,
    Expected,
    Part,
    chunks,
    coarse_roundoff,
    exp_error,
    roundoff,
    underflow,
)

#: The range of the first log-sum-exp, and the spread of the second around it.
LOG_SUMS = {
    "ordinary": (-10.0, 70.0, 1.5),
    "near-zero": (-1.0, 1.0, 1.0),
    "apart": (-100.0, 100.0, 60.0),
    "high": (9e4, 9.9e4, 1.5),
    "low": (-9.9e4, -9e4, 1.5),
    "wide": (-5e4, 5e4, 1e4),
}


def reference(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Expected, Expected]:
    u, c, tiny = roundoff(out_a.dtype), coarse_roundoff(out_a.dtype), underflow(out_a.dtype)
    rows, head = lse_a.numel(), out_a.shape[2]
    both = torch.stack([lse_a, lse_b]).double().view(2, rows, 1)
    is_empty = both == -math.inf
    lse = both.logsumexp(0)
    log_share = (both - lse).masked_fill(is_empty, -math.inf)
    share = log_share.exp()
    # An empty part has no share to be wrong about.
    gap = log_share.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0).abs()
    size = lse.abs().nan_to_num(nan=0.0, posinf=0.0)
    # A change of base rounds each log-sum-exp, and so does a kernel that measures from the merged one.
    error = exp_error(gap) + 4 * U32 * (size + gap)

    def part(where: slice) -> Part:
        outs = torch.stack([out.reshape(rows, head)[where] for out in (out_a, out_b)]).double()
        outs.masked_fill_(is_empty[:, where], 0.0)
        shares, sizes = share[:, where], outs.abs()
        want = (shares * outs).sum(0)

        def total(error: Tensor, of_term: float, of_tiny: float) -> Tensor:
            effect = (log_share[:, where] + error).exp() - shares
            of_want = effect.sum(0) + u
            return ((effect + of_term * shares + of_tiny) * sizes).sum(0) + of_want * want.abs() + 3 * tiny

        bound = total(error[:, where], u + 4 * U32, FLUSH)
        # MUST rounds the gap before exp; and exp, the sum, its reciprocal, the share and the product.
        return Part((where,), want, bound, lambda: total((error + c * gap)[:, where], 6 * c, 2 * tiny) - bound)

    # MUST rounds the gap, exp, the sum and its logarithm, but neither log-sum-exp.
    log_sum = Part((slice(0, rows),), lse, (8 * size + 16) * U32, lambda: torch.full_like(lse, 4 * c))
    out = Expected(tuple(out_a.shape), out_a.dtype, (rows, head), map(part, chunks(rows, 2 * head)))
    return out, Expected(tuple(lse_a.shape), FP32, (rows, 1), [log_sum])


def typical(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "ordinary",
    tokens: int = 5,
    heads: int = 4,
    head: int = 128,
    size: float = 2.0,
) -> Call:
    """The two outputs have the same signs, so that their terms do not cancel, and magnitudes up to `size`."""
    low, high, spread = LOG_SUMS[recipe]
    shape = tokens, heads, head
    out_a = draw.signed(shape, dtype, size / 16, size)
    out_b = draw.uniform(shape, dtype, size / 16, size).copysign(out_a)
    lse_a = draw.uniform(shape[:2], FP32, low, high)
    lse_b = lse_a + draw.normal(shape[:2], FP32, spread)
    return Call("merge_attention", {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b})


def extreme(draw: Draw, dtype: torch.dtype) -> Call:
    return typical(draw, dtype, size=6e4 if dtype == FP16 else 1e30)


def with_empty_parts(call: Call, garbage: float) -> Call:
    """By turns, the first part, the second, both or neither has no key and holds garbage."""
    tokens, heads = call["lse_a"].shape
    turn = torch.arange(tokens)[:, None] + torch.arange(heads) // 2
    for part, is_empty in {"a": turn % 2 == 0, "b": turn % 4 < 2}.items():
        call[f"lse_{part}"][is_empty] = -math.inf
        call[f"out_{part}"][is_empty] = garbage
    return call
