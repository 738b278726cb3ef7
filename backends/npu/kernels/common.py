"""Which chip and release the kernels run on."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from backends.kernels import TorchKernels
from backends.npu.kernels.lengths import HostSide
from backends.spec import Unsupported

HALF = (torch.float16, torch.bfloat16)
#: Storage formats: plain, and in tiles.
ND, NZ = 2, 29
#: The first CANN release in which each of these ops takes what the adapter passes.
SINCE = {
    "npu_add_rms_norm": (8, 1),
    "npu_attention_update": (9, 0),
    "npu_clipped_swiglu": (8, 5),
    "npu_dynamic_quant": (8, 1),
    "npu_fused_infer_attention_score_v2": (8, 3),
    "npu_gemma_rms_norm": (8, 1),
    "npu_moe_gating_top_k": (8, 3),
    "npu_moe_token_unpermute": (8, 3),
    "npu_top_k_top_p": (8, 3),
}


def steps(totals: list[int]) -> list[int]:
    """The lengths behind running totals that start at 0."""
    return [end - start for start, end in pairwise(totals)]


def is_copyable(t: Tensor) -> bool:
    return t.numel() < 2**31


def require_copyable(kernel: str, t: Tensor) -> None:
    if not is_copyable(t):
        raise Unsupported(f"{kernel} needs a repacked copy, which is not made of a tensor past 2^31 elements")


class NpuCommon(TorchKernels):
    family: str  #: The name of the chip's `cann.Family`; empty for a chip newer than that table.
    toolkit: tuple[int, ...]  #: The CANN release, or nothing where it cannot be read.
    host_side: HostSide | None = None  #: Of the graph that is being made.

    @property
    def ops(self) -> Any:
        import torch_npu

        return torch_npu

    @property
    def is_310p(self) -> bool:
        return self.family == "310P"

    @property
    def is_a2_or_later(self) -> bool:
        """Whether the chip has bfloat16 and the fused attention kernels."""
        return self.family not in ("910", "310P", "310B")

    @property
    def is_a2_or_a3(self) -> bool:
        return self.family in ("A2", "A3")

    def has_cann(self, release: tuple[int, int]) -> bool:
        """A release that cannot be read is taken for a new one."""
        return not self.toolkit or self.toolkit >= release

    def has(self, op: str) -> bool:
        """Whether the chip, CANN and torch-npu are all new enough for one of the ops in `SINCE`."""
        return self.is_a2_or_later and self.has_cann(SINCE[op]) and hasattr(self.ops, op)

    def tiles_weight(self, weight: Tensor) -> bool:
        """The engine tiles a weight as it loads it, so it never asks that of a graph or of the compiler."""
        return not self.static and min(weight.shape[-2:]) > 1 and is_copyable(weight)

    def tiled(self, t: Tensor) -> Tensor:
        """A copy in NZ. The cast converts a tensor's whole storage, so it gets no view."""
        out: Tensor = self.ops.npu_format_cast(t.clone(memory_format=torch.contiguous_format), NZ)
        return out

    def read(self, t: Tensor) -> Any:
        """`tolist`, also in a capture. The graph keeps these values: only the lengths in a `Task` are renewed."""
        return t.tolist() if self.host_side is None else self.host_side.read(t)

    def fused(self, op: str, *args: Any, **options: Any) -> Any:
        """Call an op of torch-npu, and name it in the result."""
        self.ran(op, fused=True)
        return getattr(self.ops, op)(*args, **options)
