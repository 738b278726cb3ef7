"""Activations, norms and rope."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.common import Kernels


class ElementwiseKernels(Kernels):
    def swiglu(self, x: Tensor) -> Tensor:
        self.ran("silu, mul", fused=False)
        half = x.shape[-1] // 2
        return F.silu(x[..., :half]) * x[..., half:]

    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        self.ran("mean, rsqrt, mul", fused=False)
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight

    def rope(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
        self.ran("index_select, mul, cat", fused=False)
        half = cos.shape[1]
        c, s = (table.index_select(0, positions)[:, None] for table in (cos, sin))
        turned, rest = x[..., : 2 * half], x[..., 2 * half :]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else (turned[..., :half], turned[..., half:])
        pair = a * c - b * s, b * c + a * s
        return torch.cat([torch.stack(pair, -1 if interleaved else -2).flatten(-2), rest], -1)
