"""8-bit and 4-bit products on cuBLASLt and tinygemm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.cuda.kernels.layout import dense
from backends.kernels import TorchKernels
from backends.machine import release
from backends.spec import Unsupported

INT_MM_ROWS = 32  #: `_int_mm` refuses 16 rows or fewer.
FP8_BLOCK = 128
SCALE_ALIGNMENT = 4  #: Each column of the weight's block scales is a multiple of so many long.
BLOCK_MM_ROWS = 8  #: NVIDIA's Transformer Engine gives the block kernel rows only in multiples of this.
INT4_GROUPS = (32, 64, 128, 256)
#: The rows of x, the rows of the weight and the channels in one tile of the int4 kernel.
TILE_M, TILE_N, TILE_K = 16, 8, 16
MOST_TILES = 65535  #: Along M and along N, which are a grid's y and z.


def toolkit() -> tuple[int, ...]:
    """The CUDA release that torch was built with."""
    return release(torch.version.cuda or "")


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def has_row_wise_kernel(b: Tensor, out_dtype: torch.dtype) -> bool:
    """Early releases have only Hopper's, for bfloat16 results. On compute capability 12 it has been seen to fail."""
    if b.dtype != torch.float8_e4m3fn or capability(b.device)[0] > 10:
        return False
    if torch.__version__ >= "2.11":
        return out_dtype in (torch.bfloat16, torch.float16)
    return torch.__version__ >= "2.5" and capability(b.device)[0] == 9 and out_dtype == torch.bfloat16


def has_block_kernel(a: Tensor, b: Tensor, block: int) -> bool:
    """torch 2.9 has the kernel too, but passes it unpadded scales, which are misread at most depths."""
    if torch.__version__ < "2.10" or toolkit() < (12, 9) or capability(a.device)[0] != 9:
        return False
    has_sizes = all(0 < t.numel() < 2**31 for t in (a, b))
    return has_sizes and block == FP8_BLOCK and a.dtype == b.dtype == torch.float8_e4m3fn


def in_whole_blocks(codes: Tensor, rows: int) -> Tensor:
    """Row-major, with zeros up to a multiple of `rows` and a whole block of channels."""
    padding = 0, -codes.shape[1] % FP8_BLOCK, 0, -len(codes) % rows
    if any(padding):
        codes = F.pad(codes.view(torch.uint8), padding).view(codes.dtype)
    return dense(codes)


def in_padded_columns(scales: Tensor, multiple: int) -> Tensor:
    rows, columns = scales.shape
    padded = scales.new_ones(columns, rows + -rows % multiple).t()
    padded[:rows] = scales
    return padded


def fp8_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch._scaled_mm(a, b, scale_a=scale_a, scale_b=scale_b, out_dtype=dtype, use_fast_accum=False)
    return out if isinstance(out, Tensor) else out[0]  # Before torch 2.5 it came with an amax.


def int8_product(a: Tensor, b: Tensor) -> Tensor:
    missing_rows = max(0, INT_MM_ROWS - len(a))
    return torch._int_mm(F.pad(a, (0, 0, 0, missing_rows)), b)[: len(a)]


def fits_int4_kernel(x: Tensor, codes: Tensor, scales: Tensor, tile_n: int = TILE_N) -> bool:
    """Before torch 2.5 the weight was packed otherwise."""
    tokens = x.shape[:-1].numel()
    width, depth = codes.shape
    fits_grid = 0 < tokens <= MOST_TILES * TILE_M and 0 < width <= MOST_TILES * tile_n
    fits_offsets = max(x.numel(), codes.numel(), tokens * width) < 2**31
    has_tiles = width % tile_n == 0 and depth // scales.shape[1] in INT4_GROUPS
    return torch.__version__ >= "2.5" and x.dtype == torch.bfloat16 and fits_grid and fits_offsets and has_tiles


def has_int4_kernel(x: Tensor, codes: Tensor, scales: Tensor) -> bool:
    return toolkit() >= (12,) and capability(x.device)[0] >= 8 and fits_int4_kernel(x, codes, scales)


def int4_weight(codes: Tensor) -> Tensor:
    pairs = codes[:, 0::2] << 4 | codes[:, 1::2]
    inner_tiles = next(count for count in (8, 4, 2) if codes.shape[1] % (count * TILE_K) == 0)
    return torch._convert_weight_to_int4pack(pairs.contiguous(), inner_tiles)


def int4_scales(scales: Tensor, zeros: Tensor | None) -> Tensor:
    """`[groups,N,2]`, for a kernel whose weight is `(code - 8) * scale + offset`."""
    offsets = torch.zeros_like(scales) if zeros is None else (8 - zeros.to(scales.dtype)) * scales
    return torch.stack([scales.t(), offsets.t()], 2).contiguous()


def int4_product(rows: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    group = codes.shape[1] // scales.shape[1]
    return torch._weight_int4pack_mm(rows, int4_weight(codes), group, int4_scales(scales, zeros))


class CudaMatmul(TorchKernels):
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
        if block is not None and has_block_kernel(a, b, block):
            return self.block_matmul(a, b, scale_a, scale_b, out_dtype)
        if block is not None:
            return super().scaled_matmul(a, b, scale_a, scale_b, out_dtype=out_dtype, block=block)
        multiple = 8 if a.dtype == torch.int8 else 16
        if b.shape[0] % multiple or b.shape[1] % multiple:
            raise Unsupported(f"cuBLASLt multiplies {a.dtype} only where K and N are multiples of {multiple}")
        # cuBLASLt takes 8-bit weights column-major.
        a, b = dense(a), dense(b.t()).t()
        if a.dtype != torch.int8:
            return self.fp8_matmul(a, b, scale_a, scale_b, out_dtype)
        self.ran("_int_mm, mul", fused=False)
        return (int8_product(a, b) * scale_a * scale_b).to(out_dtype)

    def fp8_matmul(self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype) -> Tensor:
        if capability(a.device) < (8, 9):
            raise Unsupported("fp8 matmul needs compute capability 8.9 or later")
        if a.dtype == b.dtype == torch.float8_e5m2:
            raise Unsupported("cuBLASLt does not multiply two float8_e5m2 matrices")
        if scale_a.numel() == scale_b.numel() == 1:
            self.ran("_scaled_mm", fused=True)
            return fp8_product(a, b, dense(scale_a), dense(scale_b), out_dtype)
        if has_row_wise_kernel(b, out_dtype):
            self.ran("_scaled_mm (row-wise)", fused=True)
            by_row, by_column = scale_a.expand(len(a), 1), scale_b.expand(1, b.shape[1])
            return fp8_product(a, b, dense(by_row), dense(by_column), out_dtype)
        self.ran("_scaled_mm, mul", fused=False)
        one = scale_a.new_ones(1, 1)
        return (fp8_product(a, b, one, one, torch.float32) * scale_a * scale_b).to(out_dtype)

    def block_matmul(self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype) -> Tensor:
        self.ran("scaled_mm (1x128, 128x128)", fused=True)
        scale_a, scale_b = in_padded_columns(scale_a, BLOCK_MM_ROWS), in_padded_columns(scale_b, SCALE_ALIGNMENT)
        # Not every release takes a short last block.
        left, right = in_whole_blocks(a, BLOCK_MM_ROWS), in_whole_blocks(b.t(), FP8_BLOCK).t()
        # torch tests the kernel with these two result types only.
        dtype = torch.bfloat16 if out_dtype == torch.bfloat16 else torch.float32
        by_row, by_block = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        product = F.scaled_mm(left, right, scale_a, by_row, scale_b, by_block, output_dtype=dtype)
        return product[: len(a), : b.shape[1]].to(out_dtype)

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
        # torch's fp4 kernels take the activations to 4 bits too.
        if format != "int4" or global_scale != 1 or not has_int4_kernel(x, codes, scales):
            return super().dequant_linear(x, codes, scales, format=format, zeros=zeros, global_scale=global_scale)
        self.ran("_weight_int4pack_mm", fused=True)
        rows = dense(x.reshape(-1, x.shape[-1]))
        return int4_product(rows, codes, scales, zeros).view(*x.shape[:-1], len(codes))
