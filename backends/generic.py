"""Devices that torch itself drives, served by the base class."""

import torch

from backends.base import Backend
from backends.spec import USUAL_DTYPES, Memory


class XpuBackend(Backend):
    device_type = "xpu"
    dtypes = USUAL_DTYPES - {"float64"}


class MpsBackend(Backend):
    device_type = "mps"
    dtypes = USUAL_DTYPES - {"float64", "float8_e4m3fn", "float8_e5m2"}

    @classmethod
    def traces(cls) -> list[str]:
        return ["Metal reports a device"] if torch.backends.mps.is_available() else []

    def memory(self) -> Memory:
        total = torch.mps.recommended_max_memory()
        return Memory(torch.mps.current_allocated_memory(), total - torch.mps.driver_allocated_memory(), total)
