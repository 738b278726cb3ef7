"""A product with a weight in any format, and its error. Only the terms that may be nonzero are ever formed.

These formulas are the MUST. SHOULD has u for c, and lacks the allowances of the level MUST. For an input x that is
itself off by d, a product with n terms is off by

    (d + (k c + (n + 8) ε) (|x| + d)) @ |W|ᵀ  +  2c |bias|

k is 2, for the sum and for a bias or scale after it. A format adds 2, for its scale and the dequantized weight, and so
do the 11-bit operands of float32. A quantized input adds 1 for its scale, and in fp8 the 14-bit term of `ops/matmul`.

Quantizing has allowances of its own. The first two are in the SHOULD beside 8-bit codes; all else is in the MUST alone.

    an input in int8                  the row's largest / 254, plus 2c of itself
    an input in fp8                   1/16 + 2c of itself, plus half a subnormal step
    blocks requantized per channel    the same two, for a weight
    int4's zero applied apart         2 max(zero, 8) scale (c + 128ε), without c for a scale of four bits

A row of zeros and ± one power of two quantizes exactly, and gets no allowance. `dequant_linear` is one such product.
`experts` is two, and between them the activation moves by its largest change over the gate's interval, with six
roundings. The weighted sum adds `(top_k + 2) c` of each expert's output.

docs/bounds.md defines u, c, t and ε.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conformance.ops.formats.weight import EIGHT_BIT, Weight
from conformance.ops.matmul import FP8_BLOCK, FP8_TRUNCATION
from conformance.ops.matmul.quantizing import HIGHEST_FLOOR
from conformance.oracle.rounding import U32, coarse_roundoff, roundoff, underflow

LARGEST_CODE = {"int8": 128, "fp8": 448}


@dataclass(frozen=True)
class Level:
    """What the SHOULD, or the MUST, lets a kernel of this dtype do."""

    dtype: torch.dtype
    is_must: bool

    @property
    def c(self) -> float:
        return coarse_roundoff(self.dtype) if self.is_must else roundoff(self.dtype)

    @property
    def tiny(self) -> float:
        return underflow(self.dtype)

    def input_formats(self, format: str | None) -> tuple[str, ...]:
        """What a product's input may be quantized to, beside a weight of this format."""
        if format in EIGHT_BIT:
            return (format,)
        return EIGHT_BIT if format and self.is_must else ()


def quantizing_error(size: Tensor, top: Tensor, format: str, c: float) -> Tensor:
    """For elements of this size, in a row whose largest is `top`. The scale and the quotient may be rounded first."""
    if format == "int8":
        error = (top / 127).clamp(min=HIGHEST_FLOOR) / 2
    else:
        # A scale is at most top / 224 raised to a power of two, and half a subnormal step is 2^-10.
        error = size / 16 + (top / 112).clamp(min=HIGHEST_FLOOR) * 2.0**-10
    return torch.minimum(size, error + 2 * c * size)


def quantizes_exactly(x: Tensor) -> Tensor:
    """`[P,1]`: the rows that hold only zeros and ± one power of two."""
    size = x.abs()
    top = size.amax(-1, keepdim=True)
    is_flat = ((size == top) | (size == 0)).all(-1, keepdim=True)
    is_power_of_two = torch.frexp(top).mantissa == 0.5
    clears_the_floor = top >= LARGEST_CODE["fp8"] * HIGHEST_FLOOR
    return is_flat & is_power_of_two & clears_the_floor


def true_columns(mask: Tensor) -> Tensor:
    """For each row of the last axis, where it is True, padded with -1 to the longest."""
    height = mask.shape[:-1].numel()
    rows, columns = np.divmod(np.flatnonzero(mask.numpy()), mask.shape[-1])
    counts = np.bincount(rows, minlength=height)
    found = np.full((height, counts.max(initial=1)), -1)
    in_earlier_rows = counts.cumsum() - counts
    place_in_row = np.arange(len(rows)) - in_earlier_rows[rows]
    found[rows, place_in_row] = columns
    return torch.from_numpy(found).view(*mask.shape[:-1], found.shape[1])


class Product:
    """P rows, each times its own expert's matrix. `columns`, `[P,N,n]` or `[P,1,n]`, has each output's terms."""

    def __init__(self, weight: Weight, experts: Tensor, columns: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight
        self.experts = experts
        self.columns = columns.clamp(min=0)
        #: The expert and the row of the weight for each output, as indices that broadcast with the columns.
        self.rows = experts[:, None, None], torch.arange(weight.codes.shape[1])[:, None]
        #: `[P,N,n]`: the weight's value in each term, and 0 for padding.
        self.factors = weight.at(*self.rows, self.columns) * (columns >= 0)
        self.bias = None if bias is None else bias[experts].double()

    def times(self, factors: Tensor, x: Tensor) -> Tensor:
        taken = x.gather(1, self.columns.flatten(1)).view(self.columns.shape)
        if taken.shape[1] == 1:
            return (taken @ factors.mT)[:, 0]
        return (factors * taken).sum(-1)

    def of(self, x: Tensor) -> Tensor:
        result = self.times(self.factors, x)
        return result if self.bias is None else result + self.bias

    def error(self, x: Tensor, x_error: Tensor, level: Level, is_exact: Tensor | None = None) -> Tensor:
        """Of `of(x)`, as it is stored. `is_exact` marks the rows that lose nothing by being quantized."""
        format, c, count = self.weight.format, level.c, self.columns.shape[-1]
        input_formats = level.input_formats(format)
        size = x.abs() + x_error
        if input_formats:
            top = size.amax(-1, keepdim=True)
            lost = torch.stack([quantizing_error(size, top, each, c) for each in input_formats]).amax(0)
            if is_exact is not None:
                lost = lost * ~is_exact
            x_error, size = x_error + lost, size + lost

        roundings = 2  # The sum, and again after a bias or a scale.
        if format or c > roundoff(level.dtype):
            roundings += 2  # The scale and the dequantized weight, or both operands of a float32 product.
        if input_formats:
            roundings += 1  # The input's scale.
        relative = (1 + c) ** roundings - 1 + (count + 8) * U32
        if "fp8" in input_formats:
            relative += (min(count, FP8_BLOCK) + 1) * FP8_TRUNCATION

        error = self.times(self.factors.abs(), x_error + relative * size) + (count + 2) * level.tiny
        if format:
            # A dequantized weight may be subnormal, and so may the scale that a code of up to 8 multiplies.
            error += 9 * level.tiny * size.sum(-1, keepdim=True)
        if level.is_must:
            error += self.reworking_error(size, c) * (1 + relative)
        return error if self.bias is None else error + 2 * c * self.bias.abs()

    def reworking_error(self, size: Tensor, c: float) -> Tensor | float:
        """What only the MUST allows: requantizing blocks per channel, and applying int4's zeros apart."""
        weight = self.weight
        if weight.in_blocks:
            assert weight.format
            assert weight.scales is not None
            largest_scale = weight.shared(weight.scales.amax(-1, keepdim=True), *self.rows, torch.tensor(0))
            top = largest_scale * LARGEST_CODE[weight.format]
            return self.times(quantizing_error(self.factors.abs(), top, weight.format, c), size)
        if weight.format == "int4":
            # Weights that are zero count too, so this goes by groups and not by terms.
            cancellation = weight.cancellation(c)
            group_sizes = size.unflatten(1, (-1, weight.group)).sum(-1)
            error = size.new_empty(self.factors.shape[:2])
            for expert in self.experts.unique():
                own = self.experts == expert
                error[own] = group_sizes[own] @ cancellation[expert].T
            return error
        return 0.0
