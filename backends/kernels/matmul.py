"""Plain and 8-bit products, and conversions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.common import Kernels


class MatmulKernels(Kernels):
    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        self.ran("linear", fused=True)
        return F.linear(x, weight)

    def cast(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        self.ran("to", fused=True)
        return t.to(dtype, copy=True)

    def scaled_matmul(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out_dtype: torch.dtype
    ) -> Tensor:
        self.ran("float32 matmul, mul", fused=False)
        return ((a.float() @ b.float()) * scale_a * scale_b).to(out_dtype)
