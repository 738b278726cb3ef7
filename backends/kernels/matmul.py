"""Plain and 8-bit products, and conversions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.common import Kernels, in_pieces, two_to_the

#: Keeps a row of zeros from being divided by zero.
SMALLEST_SCALE = 2.0**-100


def per_element(scales: Tensor, block: int, size: int, dim: int) -> Tensor:
    """Each block's scale for each of its elements. The last block may be short."""
    return scales.index_select(dim, torch.arange(size, device=scales.device) // block)


def next_power_of_two(t: Tensor) -> Tensor:
    power = two_to_the(torch.log2(t).round())
    return torch.where(power < t, 2 * power, power)


class MatmulKernels(Kernels):
    #: The largest float8_e4m3fn value. A card without the capability `e4m3-448` sets 240.
    e4m3_largest = 448.0

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        self.ran("linear", fused=True)
        return F.linear(x, weight)

    def cast(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        self.ran("to", fused=True)
        return t.to(dtype, copy=True)

    @in_pieces(0)
    def quantize(
        self, x: Tensor, dtype: torch.dtype, *, group: int | None = None, power_of_two: bool = False
    ) -> tuple[Tensor, Tensor]:
        self.ran("amax, div, to", fused=False)
        if dtype == torch.int8:
            largest = 127.0
        elif dtype == torch.float8_e4m3fn:
            largest = self.e4m3_largest
        else:
            largest = torch.finfo(dtype).max
        size = group or x.shape[1]
        groups = x.float().reshape(len(x), x.shape[1] // size, size)
        scales = (groups.abs().amax(-1) / largest).clamp(min=SMALLEST_SCALE)
        if power_of_two:
            scales = next_power_of_two(scales)
        codes = (groups / scales[..., None]).clamp(-largest, largest).flatten(1)
        if dtype == torch.int8:
            codes = codes.round()
        return codes.to(dtype), scales

    @in_pieces(0, 2, result_width=lambda a, b, *_: b.shape[1])
    def scaled_matmul(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        *,
        out_dtype: torch.dtype,
        block: int | None = None,
    ) -> Tensor:
        self.ran("float32 matmul, mul", fused=False)
        if block is None:
            return ((a.float() @ b.float()) * scale_a * scale_b).to(out_dtype)
        depth, width = b.shape
        left = a.float() * per_element(scale_a, block, depth, 1)
        right = b.float() * per_element(per_element(scale_b, block, width, 1), block, depth, 0)
        return (left @ right).to(out_dtype)
