"""Huawei Ascend. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from backends.registry import lazy_exports

if TYPE_CHECKING:
    from backends.npu.adapter import NpuBackend

__all__ = ["NpuBackend"]
__getattr__ = lazy_exports("backends.npu.adapter", *__all__)
