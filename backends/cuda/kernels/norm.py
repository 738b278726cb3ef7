"""RMSNorm on torch's fused kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels import TorchKernels


def has_norm_kernel(x: Tensor, weight: Tensor, offset: float) -> bool:
    """The kernel takes a weight only in x's dtype, in which a sum with the offset would lose a small weight."""
    return torch.__version__ >= "2.9" and weight.dtype == x.dtype and not offset


class CudaNorm(TorchKernels):
    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Tensor:
        if not has_norm_kernel(x, weight, offset):
            return super().rms_norm(x, weight, eps=eps, offset=offset)
        self.ran("rms_norm", fused=True)
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        if not has_norm_kernel(x, weight, offset):
            return super().add_rms_norm(x, residual, weight, eps=eps, offset=offset)
        self.ran("add, rms_norm", fused=False)
        total = x + residual
        return F.rms_norm(total, x.shape[-1:], weight, eps), total
