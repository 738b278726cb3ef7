"""Gated activations."""

import math
from functools import partial

import torch
from torch import Tensor

from conformance.ops.activation import inputs
from conformance.ops.declaration import Op, Values, has_model_width
from conformance.oracle.rounding import (
    FLUSH,
    SERVING_RANGE,
    U32,
    Expected,
    Part,
    chunks,
    coarse_roundoff,
    exp_error,
    roundoff,
    underflow,
)


def swiglu(x: Tensor) -> Expected:
    count, width = math.prod(x.shape[:-1]), x.shape[-1] // 2
    rows = x.reshape(count, 2 * width)
    u, tiny = roundoff(x.dtype), underflow(x.dtype)

    def part(where: slice) -> Part:
        gate, up = rows[where, :width].double(), rows[where, width:].double()
        sigmoid = torch.sigmoid(gate)
        want = gate * sigmoid * up
        size, gate_size, up_size = want.abs(), gate.abs(), up.abs()
        # silu and the product are each rounded once; exp's error counts as far as 1 + exp(-gate) depends on it.
        bound = exp_error(gate).mul_(1 - sigmoid).add_(u * (2 + u) + 6 * U32).mul_(size)
        bound.add_(up_size.add(1), alpha=tiny).add_(up_size.add(1).mul_(gate_size), alpha=2 * FLUSH)

        def coarse() -> Tensor:
            # exp, its sum with 1 and the reciprocal are rounded too, and a sigmoid built on tanh cancels.
            rounding = (5 * coarse_roundoff(x.dtype) - 2 * u) * 1.01 * size + tiny * (1 + up_size)
            return rounding + (tiny + 2 * U32) * gate_size * up_size

        def in_range() -> Tensor:
            return torch.maximum(gate_size, up_size) <= SERVING_RANGE

        return Part((where,), want, bound, coarse, in_range=in_range)

    return Expected((*x.shape[:-1], width), x.dtype, (count, width), map(part, chunks(count, 2 * width)))


SWIGLU = Op(
    "swiglu",
    area="swiglu",
    arguments={"x": Values("... 2*W")},
    reference=swiglu,
    sample=inputs.typical,
    bias_sample=partial(inputs.typical, tokens=256, width=256, std=1.0),
    is_served=has_model_width,
    revision=1,
)
