"""Intel Gaudi. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from backends.registry import lazy_exports

if TYPE_CHECKING:
    from backends.hpu.adapter import HpuBackend, HpuEagerBackend, HpuLazyBackend

__all__ = ["HpuBackend", "HpuEagerBackend", "HpuLazyBackend"]
__getattr__ = lazy_exports("backends.hpu.adapter", *__all__)
