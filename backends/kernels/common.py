"""What every family of kernels builds on."""

import torch
from torch import Tensor


class Kernels:
    device_type = ""
    device: torch.device

    def ran(self, kernel: str, *, fused: bool) -> None:
        """Note for the result which kernel serves the current call."""
        vars(self).setdefault("kernels_run", {})[kernel] = fused

    def to_device(self, t: Tensor) -> Tensor:
        return t.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def to_host(self, t: Tensor) -> Tensor:
        return t.to("cpu", copy=True, memory_format=torch.contiguous_format)
