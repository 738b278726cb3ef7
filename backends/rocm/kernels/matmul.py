"""8-bit and 4-bit products on hipBLASLt and tinygemm."""

import torch
from torch import Tensor

from backends.cuda.kernels.layout import fresh
from backends.cuda.kernels.matmul import fits_int4_kernel, fp8_product, int4_product, int8_product
from backends.kernels import TorchKernels
from backends.rocm import targets
from backends.spec import Unsupported, dtype_name

TILE_N = 16  #: The rows of the weight in one tile of the int4 kernel: twice as many as on CUDA.


class RocmMatmul(TorchKernels):
    target: str
    dtypes: frozenset[str]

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
        # torch has no kernel for float32 scales by block on ROCm.
        if block is not None:
            return super().scaled_matmul(a, b, scale_a, scale_b, out_dtype=out_dtype, block=block)
        name = dtype_name(a.dtype)
        if name not in self.dtypes or not self.target.startswith(targets.HIPBLASLT):
            raise Unsupported(f"hipBLASLt does not multiply {name} on {self.target}")
        multiple = 8 if a.dtype == torch.int8 else 16
        if any(size % multiple for size in b.shape):
            raise Unsupported(f"torch multiplies {name} only where K and N are multiples of {multiple}")
        rows, columns = a.contiguous(), b.t().contiguous().t()
        if a.dtype != torch.int8:
            return self.fp8_matmul(rows, columns, scale_a, scale_b, out_dtype)
        self.ran("_int_mm, mul", fused=False)
        return (int8_product(rows, columns) * scale_a * scale_b).to(out_dtype)

    def fp8_matmul(self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype) -> Tensor:
        """The three forms that vLLM has for torch's kernel, each where vLLM picks it."""
        if scale_a.numel() == scale_b.numel() == 1:
            self.ran("_scaled_mm", fused=True)
            return fp8_product(a, b, scale_a, scale_b, out_dtype)
        is_row_wise = scale_a.numel() == len(a) and scale_b.numel() == b.shape[1]
        if is_row_wise and out_dtype == torch.bfloat16 and b.dtype != torch.float8_e5m2 and torch.__version__ >= "2.7":
            self.ran("_scaled_mm (row-wise)", fused=True)
            return fp8_product(a, b, scale_a.contiguous(), scale_b.contiguous(), out_dtype)
        self.ran("_scaled_mm, mul", fused=False)
        one = scale_a.new_ones(1, 1)
        return (fp8_product(a, b, one, one, torch.float32) * scale_a * scale_b).to(out_dtype)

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
        has_kernel = format == "int4" and global_scale == 1 and self.target.startswith(targets.INT4_KERNEL)
        if not (has_kernel and fits_int4_kernel(x, codes, scales, TILE_N)):
            return super().dequant_linear(x, codes, scales, format=format, zeros=zeros, global_scale=global_scale)
        self.ran("_weight_int4pack_mm", fused=True)
        # The kernel loads four elements at a time and checks no address, so a view may not keep its start.
        rows = fresh(x.reshape(-1, x.shape[-1]))
        return int4_product(rows, codes, scales, zeros).view(*x.shape[:-1], len(codes))
