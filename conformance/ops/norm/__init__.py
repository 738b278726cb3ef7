"""Normalization."""

import math
from functools import partial

from torch import Tensor

from conformance.ops.declaration import Op, Values, has_model_width
from conformance.ops.norm import inputs
from conformance.oracle.rounding import FLUSH, U32, Expected, Part, chunks, coarse_roundoff, roundoff, underflow


def rms_norm(x: Tensor, weight: Tensor, *, eps: float) -> Expected:
    count, width = math.prod(x.shape[:-1]), x.shape[-1]
    rows, gain = x.reshape(count, width), weight.double()
    u, tiny = roundoff(x.dtype), underflow(x.dtype)

    def part(where: slice) -> Part:
        row = rows[where].double()
        square = row.square().mean(-1, keepdim=True) + eps
        scale = square.rsqrt()
        want = row * scale * gain
        # The normalized row and the product are each rounded once; the root halves the error of the sum.
        bound = want.abs() * (u * (2 + u) + (width / 2 + 12) * U32 + FLUSH / square)
        bound += (gain.abs() + 1) * (tiny + FLUSH * scale)

        def coarse() -> Tensor:
            # Squares, mean and the sum with eps, each halved; the root and its reciprocal; x * weight may underflow.
            return want.abs() * ((5.5 * coarse_roundoff(x.dtype) - 2 * u) * 1.02 + 2 * tiny / square) + tiny * scale

        return Part((where,), want, bound, coarse)

    return Expected(tuple(x.shape), x.dtype, (count, width), map(part, chunks(count, width)))


RMS_NORM = Op(
    "rms_norm",
    area="norm",
    # Some models normalize each head after moving the heads to the front.
    arguments={"x": Values("... W", served_as=["permuted"]), "weight": Values("W")},
    reference=rms_norm,
    sample=inputs.typical,
    other_sample=partial(inputs.typical, eps=0.25),
    bias_sample=partial(inputs.typical, tokens=512, width=256),
    is_served=has_model_width,
    revision=1,
)
