"""The reference of the causal convolution.

The bound of the output, with W taps, z the sum before silu, and T the sum of the sizes of its terms and the bias:

    SHOULD   1.1 (u + (W + 2) ε) T  +  8ε T  +  (u + 6ε) |y|  +  1.1 (W + 2) t
    MUST     the same with (W + 2) c and 5c for the two u, plus (t + 2ε) |z|

1.1 is silu's steepest slope and 8ε T covers exp; without silu they are 1 and 0. SHOULD rounds each product or their
sum. MUST rounds the weights, the products, each partial sum and the steps of the sigmoid. The state is a copy, and must
be exact. So must every slot that no sequence has, in all three recurrent methods.

docs/bounds.md defines u, c, t and ε.
"""

import torch
from torch import Tensor

from conformance.ops.recurrent.sequences import Sequences, exactly
from conformance.oracle.rounding import FLUSH, U32, Expected, Part, coarse_roundoff, roundoff, underflow
from conformance.oracle.tensors import Sparse

#: The steepest slope of silu.
SLOPE = 1.1
#: exp's error of (6 + 4|z|) roundoffs counts by 1 - sigmoid(z), which leaves at most this many of |z|.
EXP_ROUNDOFFS = 8


def causal_conv(
    x: Tensor,
    weight: Tensor,
    states: Tensor | Sparse,
    slots: Tensor,
    cu_seqlens: Tensor,
    has_state: Tensor,
    *,
    bias: Tensor | None = None,
    silu: bool = True,
) -> tuple[Expected, Expected]:
    taps = weight.double().T.contiguous()
    offset = torch.zeros_like(taps[0]) if bias is None else bias.double()
    u, c, tiny = roundoff(x.dtype), coarse_roundoff(x.dtype), underflow(x.dtype)
    slope = SLOPE if silu else 1.0

    def layer(rows: Tensor, state: Tensor) -> tuple[Part, Part]:
        length = rows.shape[1]
        history = torch.cat([state, x[rows].double()], 1)
        total = offset.repeat(*rows.shape, 1)
        terms = total.abs()
        for age, tap in enumerate(taps):
            term = history[:, age : age + length] * tap
            total += term
            terms += term.abs_()
        want = total * total.sigmoid() if silu else total
        # Each term is rounded once, or else their sum; then the result.
        share = slope * (u * (1 + u) + (len(taps) + 2) * U32) + (EXP_ROUNDOFFS * U32 + FLUSH) * silu
        bound = (terms * share).add_(want.abs(), alpha=u + 6 * U32).add_(slope * (len(taps) + 2) * tiny)

        def coarse() -> Tensor:
            # So are the weights, the products and every partial sum, and the steps of the sigmoid, as in SwiGLU.
            summing = (slope * (len(taps) + 2) * c * 1.02 - slope * u) * terms
            return summing + (5 * c * 1.01 - u) * want.abs() + (tiny + 2 * U32) * total.abs()

        last = exactly(history[:, length:])
        # What a sequence of NaN leaves in its slot is of no use to anyone.
        is_nan_sequence = history[:, -length:].isnan().flatten(1).all(1)
        last.unjudged = is_nan_sequence[:, None, None] & ~last.want.isnan()
        return Part((), want, bound, coarse), last

    return Sequences(states, slots, cu_seqlens, has_state).expected(layer, x)
