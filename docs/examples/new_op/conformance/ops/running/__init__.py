"""An imaginary op with two results and a state that it changes in place."""

from functools import partial

import torch
from torch import Tensor

from conformance.ops.declaration import Call, Op, Values, has_model_width
from conformance.oracle.draw import Draw
from conformance.oracle.rounding import U32, Expected, Part, coarse_roundoff, roundoff, underflow


def rounded_once(want: Tensor, dtype: torch.dtype) -> Expected:
    bound = want.abs() * (roundoff(dtype) + 2 * U32) + underflow(dtype)
    part = Part((), want, bound, lambda: want.abs() * 2 * coarse_roundoff(dtype))
    return Expected(tuple(want.shape), dtype, tuple(want.shape), [part])


def reference(x: Tensor, last: Tensor) -> tuple[Expected, Expected, Tensor]:
    wide, before = x.double(), last.double()
    return rounded_once(wide + before, x.dtype), rounded_once(wide * before, x.dtype), x


def sample(draw: Draw, dtype: torch.dtype, tokens: int = 4, width: int = 64, size: float = 1.0) -> Call:
    x = draw.signed((tokens, width), dtype, size, 2 * size)
    return Call("step", {"x": x, "last": draw.signed((tokens, width), dtype, 0.01, 0.25)})


STEP = Op(
    "step",
    area="norm",
    arguments={"x": Values("T W"), "last": Values("T W")},
    outputs=["total", "product", "last"],
    reference=reference,
    sample=sample,
    bias_sample=partial(sample, tokens=256),
    is_served=has_model_width,
    revision=1,
)
