"""Activations, norms and rope."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backends.kernels.elementwise import halves
from backends.npu.kernels.common import NpuCommon
from backends.preconditions import require
from backends.spec import Unsupported

#: The only sections that the engine sends to `npu_mrope`: those of Qwen2.5-VL.
SECTIONS = [16, 24, 24]
#: Four copies of a token's heads have to fit the 310P's buffer.
MOST_HEADS_310P = 128


class NpuElementwise(NpuCommon):
    def _swiglu(self, x: Tensor, limit: float | None, alpha: float, beta: float) -> Tensor:
        """SwiGLU over halves, for dense layers and for experts."""
        is_silu = alpha == 1 and beta == 0
        # On the 310P each half of a row is a multiple of 64 bytes. The engine asks only half of that.
        has_size = not self.is_310p or x.shape[-1] * x.element_size() % (2 * 64) == 0
        if is_silu and has_size:
            require("npu_swiglu", x, not_empty=True)
            if limit is not None:
                self.ran("clamp, cat", fused=False)
                gate, up = halves(x)
                x = torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], -1)
            out: Tensor = self.fused("npu_swiglu", x.contiguous())
            return out
        if limit is not None and x.numel() and self.has("npu_clipped_swiglu"):
            rows = x.reshape(-1, x.shape[-1]).contiguous()
            out = self.fused("npu_clipped_swiglu", rows, alpha=alpha, limit=limit, bias=beta, interleaved=False)
            return out.reshape(*x.shape[:-1], -1)
        return super().swiglu(x, limit=limit, alpha=alpha, beta=beta)

    def swiglu(
        self, x: Tensor, *, limit: float | None = None, alpha: float = 1.0, beta: float = 0.0, interleaved: bool = False
    ) -> Tensor:
        if interleaved:
            return super().swiglu(x, limit=limit, alpha=alpha, beta=beta, interleaved=True)
        return self._swiglu(x, limit, alpha, beta)

    def _require_norm_sizes(self, kernel: str, x: Tensor) -> None:
        require(kernel, x, not_empty=True)
        if self.is_310p and x.shape[-1] * x.element_size() < 32:
            raise Unsupported(f"on the 310P {kernel} needs rows of at least 32 bytes")

    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Tensor:
        same_dtype = weight.dtype == x.dtype
        if offset == 1 and same_dtype and self.family in ("310P", "950"):
            # These chips lack Gemma's kernel, so the engine adds the offset, in the weight's dtype.
            weight, offset = 1 + weight, 0
        if offset == 0 and (same_dtype or self.is_a2_or_later):
            self._require_norm_sizes("npu_rms_norm", x)
            out: Tensor = self.fused("npu_rms_norm", torch.atleast_2d(x), weight, epsilon=eps)[0]
            return out.reshape(x.shape)
        if offset == 1 and same_dtype and x.numel() and self.is_a2_or_a3 and self.has("npu_gemma_rms_norm"):
            rows = torch.atleast_2d(x).contiguous()
            out = self.fused("npu_gemma_rms_norm", rows, weight.contiguous(), epsilon=eps)[0]
            return out.reshape(x.shape)
        return super().rms_norm(x, weight, eps=eps, offset=offset)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        if weight.dtype != x.dtype or not (self.is_310p or self.has("npu_add_rms_norm")):
            return super().add_rms_norm(x, residual, weight, eps=eps, offset=offset)
        self._require_norm_sizes("npu_add_rms_norm", x)
        if offset:
            weight = offset + weight  # In the weight's dtype, as the engine does for Gemma.
        out, _, total = self.fused("npu_add_rms_norm", x, residual, weight, epsilon=eps)
        return out, total

    def _rope_310p(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The kernel turns a query and a key in place, by angles for each token. One head serves as the key."""
        self.ran("index_select, cat", fused=False)
        query, key = (t[None].clone(memory_format=torch.contiguous_format) for t in (x, x[:, :1]))
        cos, sin = (torch.cat([t.index_select(0, positions)] * 2, 1)[None, :, None] for t in (cos, sin))
        out: Tensor = self.fused("npu_apply_rotary_pos_emb", query, key, cos, sin)[0]
        return out[0]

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
        size, rotary_size = x.shape[-1], 2 * cos.shape[1]
        is_usual = sections is None and not interleaved and size == rotary_size == 128
        if self.is_310p and is_usual and x.dtype == torch.float16 and x.numel() and x.shape[1] <= MOST_HEADS_310P:
            return self._rope_310p(x, positions, cos, sin)
        multiple = 64 // x.element_size()
        has_sizes = x.numel() and size % multiple == 0 and rotary_size % multiple == 0
        has_sections = sections is None or (list(sections) == SECTIONS and not sections_interleaved)
        if not (self.is_a2_or_later and has_sizes and has_sections):
            return super().rope(
                x,
                positions,
                cos,
                sin,
                interleaved=interleaved,
                sections=sections,
                sections_interleaved=sections_interleaved,
            )
        # The kernel turns a query and a key at once. One head serves as the key.
        # Of all strides it reads only those of their rows, in steps of 32 bytes, so a view would be misread.
        positions, query, key = (t.contiguous() for t in (positions.long(), x.flatten(1), x[:, 0]))
        out: Tensor = self.fused(
            "npu_mrope",
            positions,
            query,
            key,
            torch.cat([cos, sin], -1),
            size,
            mrope_section=[0, 0, 0] if sections is None else SECTIONS,
            # torch-npu refuses "interleaved", which its own reference gives.
            rotary_mode="interleave" if interleaved else "half",
        )[0]
        return out.reshape(x.shape)
