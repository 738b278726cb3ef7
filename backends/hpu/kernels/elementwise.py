"""Norms and rope."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backends.hpu.kernels.common import BridgeKernels, bridge
from backends.kernels.elementwise import table_rows


class HpuElementwise(BridgeKernels):
    def fused_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        self.ran("FusedRMSNorm", fused=True)
        if offset:
            self.ran("add to the weight", fused=False)
            weight = weight + offset
        out: Tensor = bridge("hpex.normalization").FusedRMSNorm.apply(x.reshape(1, -1, x.shape[-1]), weight, eps)
        # With a weight of another dtype, the kernel gives float32.
        if weight.dtype != x.dtype:
            out = out.to(x.dtype)
        return out.reshape(x.shape)

    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Tensor:
        return self.fused_norm(x, weight, eps, offset)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        self.ran("add", fused=False)
        total = residual + x
        return self.fused_norm(total, weight, eps, offset), total

    def rope(
        self,
        x: Tensor,
        positions: Tensor,
        cos: Tensor,
        sin: Tensor,
        *,
        interleaved: bool = False,
        sections: Sequence[int] | None = None,
        sections_interleaved: bool = False,
    ) -> Tensor:
        self.ran("apply_rotary_pos_emb", fused=True)
        kernels = bridge("hpex.kernels")
        width = 2 * cos.shape[1]
        mode = kernels.RotaryPosEmbeddingMode["PAIRWISE" if interleaved else "BLOCKWISE"]
        rows = (table_rows(table, positions, sections, sections_interleaved)[:, None] for table in (cos, sin))
        # The kernel wants an angle for each element, so each is repeated: side by side, or in both halves.
        cos, sin = (torch.stack([row, row], -1 if interleaved else -2).flatten(-2) for row in rows)
        turned: Tensor = kernels.apply_rotary_pos_emb(x[..., :width], cos, sin, None, 0, mode)
        return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)
