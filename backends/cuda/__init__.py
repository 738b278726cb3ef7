"""NVIDIA GPUs. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from backends.registry import lazy_exports

if TYPE_CHECKING:
    from backends.cuda.adapter import CudaBackend, CudaCudnnBackend, CudaEfficientBackend, CudaFlashBackend

__all__ = ["CudaBackend", "CudaCudnnBackend", "CudaEfficientBackend", "CudaFlashBackend"]
__getattr__ = lazy_exports("backends.cuda.adapter", *__all__)
