"""The contract's kernels on the fused forms that torch ships for CUDA."""

from backends.cuda.kernels.attention import CudaAttention
from backends.cuda.kernels.matmul import CudaMatmul
from backends.cuda.kernels.moe import CudaMoe
from backends.cuda.kernels.norm import CudaNorm
from backends.cuda.kernels.sdpa import CUDNN, EFFICIENT, FLASH

__all__ = ["CUDNN", "EFFICIENT", "FLASH", "CudaKernels"]


class CudaKernels(CudaAttention, CudaMatmul, CudaMoe, CudaNorm):
    """The compute half of `CudaBackend`."""
