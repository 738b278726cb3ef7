"""fp8 and int4: conversions and products."""

from functools import reduce

import torch
from torch import Tensor

from backends.hpu.kernels.common import E4M3, FP8, WIDE, BridgeKernels
from backends.kernels.matmul import per_element
from backends.kernels.moe import dequantized
from backends.spec import Unsupported

#: vLLM adds this to a row's largest magnitude, so that zeros are not divided by zero.
NUDGE = 1e-8
#: int4 codes in an int32.
NIBBLES = 8
#: The zero point of int4 weights that come without any.
MIDDLE_CODE = 8


def require_copyable(weight: Tensor) -> None:
    if weight.numel() >= 2**31:
        raise Unsupported("Gaudi's kernel needs this weight repacked, and the adapter copies none of 2^31 elements")


def packed(codes: Tensor) -> Tensor:
    """`[N,K]` as int32 `[K,N/8]`, with the first of each eight in the lowest bits."""
    columns = codes.int().T.unflatten(1, (-1, NIBBLES)).unbind(2)
    return reduce(torch.bitwise_or, (column << 4 * place for place, column in enumerate(columns))).contiguous()


def dequantized_blocks(codes: Tensor, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    """A matrix with a scale for each square block. As in vLLM, both are first converted to `dtype`."""
    rows, columns = codes.shape
    weights = codes.to(dtype)
    by_column = per_element(scales.to(dtype), block, columns, 1)
    return weights * per_element(by_column, block, rows, 0)


class HpuMatmul(BridgeKernels):
    def cast(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        out: Tensor
        if t.dtype in WIDE and dtype in FP8:
            self.ran("cast_to_fp8_v2", fused=True)
            out, _ = torch.ops.hpu.cast_to_fp8_v2(t, None, False, False, dtype)
        elif t.dtype in FP8 and dtype in WIDE:
            self.ran("cast_from_fp8", fused=True)
            out = torch.ops.hpu.cast_from_fp8(t, None, dtype)
        else:
            out = super().cast(t, dtype)
        return out

    def quantize_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """e4m3 codes and float32 `[rows,1]` scales. As in vLLM, the scales are computed in x's dtype."""
        self.ran("amax, div", fused=False)
        self.ran("cast_to_fp8_v2", fused=True)
        scales = (x.abs().amax(-1, keepdim=True) + NUDGE) / self.e4m3_largest
        codes, _ = torch.ops.hpu.cast_to_fp8_v2(x, 1.0 / scales, False, False, E4M3)
        return codes, scales.float()

    def quantize(
        self, x: Tensor, dtype: torch.dtype, *, group: int | None = None, power_of_two: bool = False
    ) -> tuple[Tensor, Tensor]:
        if x.dtype in WIDE and dtype == E4M3 and group is None and not power_of_two:
            return self.quantize_rows(x)
        return super().quantize(x, dtype, group=group, power_of_two=power_of_two)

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
        if a.dtype not in FP8:
            raise Unsupported("Gaudi has no int8 matmul")
        if out_dtype not in WIDE:
            raise Unsupported("fp8_gemm_v2 gives float32 or bfloat16 only")
        if block is not None:
            self.ran("dequantize the blocks, matmul", fused=False)
            left = a.to(out_dtype) * per_element(scale_a.to(out_dtype), block, a.shape[1], 1)
            return left @ dequantized_blocks(b, scale_b, block, out_dtype)
        self.ran("fp8_gemm_v2", fused=True)
        transposed = not b.is_contiguous() and b.t().is_contiguous()
        # The arguments named `_scale_inv` are the ordinary multipliers. vLLM's for the weight has one axis.
        out: Tensor = torch.ops.hpu.fp8_gemm_v2(
            a, False, b.t() if transposed else b, transposed, None, out_dtype, scale_a, scale_b.flatten(), None, False
        )
        return out

    def converts_int4(self, scales: Tensor) -> bool:
        """Whether `convert_from_uint4` serves a weight with these scales `[..., N, groups]`."""
        fits = scales.dtype == torch.bfloat16 and scales.shape[-2] % NIBBLES == 0
        return fits and self.serves_by_graph and self.chip != "GAUDI"

    def from_int4(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """The weight `[N,K]` as `[K,N]`, in the scales' dtype."""
        self.ran("convert_from_uint4", fused=True)
        if not self.builds_graphs:
            # The warm-up cannot reach the kernel, and nothing reads its result.
            return dequantized(codes, "int4", scales, zeros).to(scales.dtype).T.contiguous()
        if zeros is None:
            # To the kernel, no zeros means 0.
            zeros = torch.full(scales.shape, MIDDLE_CODE, dtype=torch.int32, device=scales.device)
        weight: Tensor = torch.ops.hpu.convert_from_uint4(
            packed(codes), scales.T.contiguous(), packed(zeros), scales.dtype
        )
        return weight

    def dequant_linear(
        self,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        *,
        format: str,
        zeros: Tensor | None = None,
        global_scale: float = 1.0,
    ) -> Tensor:
        if format != "int4" or global_scale != 1 or not self.converts_int4(scales):
            return super().dequant_linear(x, codes, scales, format=format, zeros=zeros, global_scale=global_scale)
        require_copyable(codes)
        self.ran("matmul", fused=False)
        return x @ self.from_int4(codes, scales, zeros)
