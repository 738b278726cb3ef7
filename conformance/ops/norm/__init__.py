"""Normalization: alone, after a sum, and with a gate.

The bound of `rms_norm`, for width n, with `r = 1 / sqrt(mean(x²) + eps)`:

    SHOULD   |y| (2u + (n/2 + 12) ε)  +  t (1 + |w|)
    MUST     the same with 5.5c for 2u, plus 2t r² |y| + t r

The root halves the error of everything under it. SHOULD rounds the normalized row and the product. MUST also rounds the
squares, their mean and the sum with eps (half each), the root and its reciprocal, and lets the squares underflow.

With an offset, `|offset| + |w|` stands for |w|, in |y| too, and the sum is one more rounding. MUST lets a float32
weight be rounded to x's dtype.

The fused norms compose these bounds. If the row h has errors e, the result moves by at most

    |w| r (e + |h| q) / (1 - q)        q = r sqrt(mean(e²))

- `add_rms_norm`: The sum is within `u abs(h)`, and under MUST may be either neighbour. That is also e.
- `gated_rms_norm`, gate first: e is SwiGLU's bound: float32's under SHOULD, and the storage type's under MUST.
- `gated_rms_norm`, gate last: SwiGLU's bound with the norm for v, plus the norm's bound times silu.

docs/bounds.md defines u, c, t and ε.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.ops.activation import silu_product
from conformance.ops.declaration import Op, Values, has_model_width
from conformance.ops.norm import inputs
from conformance.oracle.rounding import FLUSH, U32, Expected, Part, chunks, coarse_roundoff, roundoff, underflow

#: An error that is carried through later steps grows by their roundings, of which there are at most ten.
CARRIED = 1.04


class Norm:
    """RMSNorm of float64 rows over their last axis, for a kernel that stores `dtype`."""

    def __init__(self, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> None:
        self.eps, self.dtype = eps, dtype
        self.gain = weight.double() + offset
        self.gain_size = weight.double().abs() + abs(offset)
        # The normalized row, the product and any sum with the offset are each rounded once.
        self.roundings = 3 if offset else 2
        # MUST adds squares, mean and the sum with eps, each halved; the root and its reciprocal; and a wider weight.
        self.coarse_roundings = self.roundings + 3.5 + (weight.dtype != dtype)

    def mean_square(self, row: Tensor) -> Tensor:
        return row.square().mean(-1, keepdim=True) + self.eps

    def of_exact(self, where: slice, row: Tensor) -> Part:
        u, c, tiny = roundoff(self.dtype), coarse_roundoff(self.dtype), underflow(self.dtype)
        square = self.mean_square(row)
        scale = square.rsqrt()
        unit = row * scale
        size = unit.abs().mul_(self.gain_size)
        # The root halves the error of the sum.
        summing = (row.shape[-1] / 2 + 12) * U32
        bound = size * ((1 + u) ** self.roundings - 1 + summing + FLUSH / square)
        bound += (self.gain_size + 1) * (tiny + FLUSH * scale)

        def coarse() -> Tensor:
            # 1.02 leaves room for the products of these errors.
            more_rounding = (self.coarse_roundings * c - self.roundings * u) * 1.02
            # The squares and x * weight may underflow.
            return size * (more_rounding + 2 * tiny / square) + tiny * scale

        return Part((where,), unit.mul_(self.gain), bound, coarse)

    def moved(self, row: Tensor, error: Tensor) -> Tensor:
        """How far errors in the row move the result: each by itself, and all of them through the mean."""
        scale = self.mean_square(row).rsqrt()
        drift = scale * error.square().mean(-1, keepdim=True).sqrt()
        return (row.abs() * drift + error) * (CARRIED * scale / (1 - drift).clamp(min=0)) * self.gain_size

    def of_inexact(self, where: slice, row: Part) -> Part:
        """Of rows that the kernel computes first, within their own bounds."""
        norm = self.of_exact(where, row.want)
        moved = self.moved(row.want, row.bound)

        def coarse() -> Tensor:
            return norm.coarse() + self.moved(row.want, row.bound + row.coarse()) - moved

        return Part(norm.where, norm.want, norm.bound + moved, coarse)


def rms_norm(x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Expected:
    count, width = math.prod(x.shape[:-1]), x.shape[-1]
    rows = x.reshape(count, width)
    norm = Norm(weight, eps, offset, x.dtype)
    parts = (norm.of_exact(where, rows[where].double()) for where in chunks(count, width))
    return Expected(tuple(x.shape), x.dtype, (count, width), parts)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0
) -> tuple[Expected, Expected]:
    grouped = math.prod(x.shape[:-1]), x.shape[-1]
    left, right = x.reshape(grouped), residual.reshape(grouped)
    norm = Norm(weight, eps, offset, x.dtype)
    u, c = roundoff(x.dtype), coarse_roundoff(x.dtype)

    def total(where: slice) -> Part:
        a, b = left[where].double(), right[where].double()
        want = a + b
        bound = want.abs().mul_(u + U32).add_(3 * FLUSH)
        # MUST admits the other neighbour, and float32 terms of 11 bits.
        return Part((where,), want, bound, lambda: u * want.abs() + 2.01 * (c - u) * (a.abs() + b.abs()))

    normalized = (norm.of_inexact(where, total(where)) for where in chunks(*grouped))
    totals = map(total, chunks(*grouped))
    return Expected(tuple(x.shape), x.dtype, grouped, normalized), Expected(tuple(x.shape), x.dtype, grouped, totals)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, eps: float, gate_first: bool = False, group: int | None = None
) -> Expected:
    count, width = math.prod(x.shape[:-1]), x.shape[-1]
    size = group or width
    grouped = count, width // size, size
    rows, gates = x.reshape(grouped), gate.reshape(grouped)
    norm = Norm(weight.reshape(-1, size), eps, 0.0, x.dtype)

    def gate_then_norm(where: slice) -> Part:
        product = partial(silu_product, where, gates[where].double(), rows[where].double())
        wide = product(torch.float32)

        def coarse() -> Tensor:
            # Only MUST lets the product be stored before it is normalized.
            stored = product(x.dtype)
            return stored.bound + stored.coarse() - wide.bound

        return norm.of_inexact(where, Part(wide.where, wide.want, wide.bound, coarse))

    def norm_then_gate(where: slice) -> Part:
        values = gates[where].double()
        normalized = norm.of_exact(where, rows[where].double())
        product = silu_product(where, values, normalized.want, x.dtype)
        opening = (values * torch.sigmoid(values)).abs_().mul_(CARRIED)
        # The weight may come last, and then multiplies an underflow.
        bound = product.bound + opening * normalized.bound + underflow(x.dtype) * norm.gain_size
        return Part(product.where, product.want, bound, lambda: product.coarse() + opening * normalized.coarse())

    parts = map(gate_then_norm if gate_first else norm_then_gate, chunks(count, width))
    return Expected(tuple(x.shape), x.dtype, grouped, parts)


def is_served(offset: float = 0.0, group: int | None = None, **shape: Any) -> bool:
    """The only offset is Gemma's."""
    return offset in (0, 1) and (group or 8) % 8 == 0 and has_model_width(**shape)


RMS_NORM = Op(
    "rms_norm",
    area="norm",
    # Some models normalize each head after moving the heads to the front.
    arguments={"x": Values("... W", served_as=["permuted"]), "weight": Values("W")},
    reference=rms_norm,
    sample=inputs.typical,
    other_sample=partial(inputs.typical, eps=0.25),
    bias_sample=partial(inputs.typical, tokens=512, width=256),
    options={"offset": {"offset": 1.0}},
    is_served=is_served,
    revision=1,
)
ADD_RMS_NORM = Op(
    "add_rms_norm",
    area="norm",
    arguments={"x": Values("... W"), "residual": Values("... W"), "weight": Values("W")},
    outputs=["out", "sum"],
    reference=add_rms_norm,
    sample=partial(inputs.added, tokens=8, width=128),
    other_sample=partial(inputs.added, tokens=8, width=128, eps=0.25),
    bias_sample=partial(inputs.added, tokens=256, width=256),
    options={"offset": {"offset": 1.0}},
    is_served=is_served,
    revision=1,
)
GATED_RMS_NORM = Op(
    "gated_rms_norm",
    area="norm",
    arguments={"x": Values("... W"), "gate": Values("... W"), "weight": Values("W")},
    reference=gated_rms_norm,
    sample=partial(inputs.gated, tokens=8, width=128),
    other_sample=partial(inputs.gated, tokens=8, width=128, eps=0.25),
    bias_sample=partial(inputs.gated, tokens=256, width=256),
    options={"gate_first": {"gate_first": True}, "group": {"gate_first": True, "group": 64}},
    uncut_with={"group": ["W"]},
    is_served=is_served,
    revision=1,
)
