"""What the codes and scales of a weight stand for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conformance.oracle.rounding import U32
from conformance.oracle.tensors import bits

EIGHT_BIT = ("int8", "fp8")
#: Rows and columns that share a scale in the 8-bit formats.
BLOCK = 128
#: The int4 code that stands for 0 in a weight without zeros.
INT4_ZERO = 8
#: An MXFP4 scale is an exponent plus this.
MXFP4_BIAS = 127


def e2m1(code: int) -> float:
    """A sign bit, two bits of exponent and one of mantissa."""
    exponent, mantissa = code >> 1 & 3, code & 1
    size = (2 + mantissa) * 2.0 ** (exponent - 2) if exponent else mantissa / 2
    return -size if code & 8 else size


E2M1 = torch.tensor([e2m1(code) for code in range(16)], dtype=torch.float64)


def elements(t: Tensor, experts: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`t[experts, rows, columns]`, several times quicker, and for fp8 too."""
    places = (experts * t.shape[1] + rows) * t.shape[2] + columns
    return bits(t).take(places).view(t.dtype)


@dataclass(frozen=True)
class Weight:
    """`[E,N,K]`: a matrix for each expert. Without a format, the codes are the values."""

    codes: Tensor
    format: str | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    global_scales: Tensor | None = None

    @classmethod
    def lone(cls, codes: Tensor, format: str, scales: Tensor, zeros: Tensor | None) -> "Weight":
        """The `[N,K]` matrix of a linear layer, as the only expert."""
        return cls(codes[None], format, scales[None], None if zeros is None else zeros[None])

    @property
    def in_blocks(self) -> bool:
        return self.scales is not None and self.scales.shape[1] != self.codes.shape[1]

    @property
    def group(self) -> int:
        """The columns that share a scale."""
        assert self.scales is not None
        return BLOCK if self.in_blocks else self.codes.shape[2] // self.scales.shape[2]

    def shared(self, t: Tensor, experts: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The entries that these elements use of `t`, which has the shape of the scales."""
        return elements(t, experts, rows // BLOCK if self.in_blocks else rows, columns // self.group).double()

    def at(self, experts: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The float64 values at indices that broadcast."""
        codes = elements(self.codes, experts, rows, columns)
        if self.scales is None:
            return codes.double()
        scales = self.shared(self.scales, experts, rows, columns)
        if self.format in EIGHT_BIT:
            return codes.double() * scales
        if self.format == "int4":
            zeros = INT4_ZERO if self.zeros is None else self.shared(self.zeros, experts, rows, columns)
            return (codes.double() - zeros) * scales
        if self.format == "mxfp4":
            scales = torch.exp2(scales - MXFP4_BIAS)
        if self.global_scales is not None:
            scales = scales * self.global_scales[experts]
        return E2M1.take(codes.long()) * scales

    def nonzero(self) -> Tensor:
        """True wherever a value is not zero, and perhaps for a -0."""
        codes = bits(self.codes).numpy()
        if self.zeros is None:
            return torch.from_numpy(codes != (INT4_ZERO if self.format == "int4" else 0))
        differs = codes.reshape(*self.zeros.shape, -1) != bits(self.zeros).numpy()[..., None]
        return torch.from_numpy(differs).reshape(self.codes.shape)

    def cancellation(self, c: float) -> Tensor:
        """In the shape of the scales, an int4 weight's error where code and zero are scaled or summed apart."""
        assert self.scales is not None
        scales = self.scales.double()
        # Any code times a scale of four significant bits is exact in 16 bits.
        is_rounded = torch.frexp(scales).mantissa * 16 % 1 != 0
        zeros = INT4_ZERO if self.zeros is None else self.zeros.clamp(min=INT4_ZERO)
        return scales.abs() * 2 * zeros * (is_rounded * c + min(self.group, BLOCK) * U32)
