"""The contract's kernels as vLLM calls them on Gaudi."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from backends.kernels import TorchKernels, spans, visible_keys
from backends.preconditions import require
from backends.spec import Unsupported

WIDE = (torch.float32, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
#: Sequences share one padded call until padding would multiply their tokens by more than this.
PADDING = 4


def hpex(module: str) -> Any:
    return import_module(f"habana_frameworks.torch.hpex.{module}")


def indices(values: list[int], like: Tensor) -> Tensor:
    """Metadata for a call. Engines, too, work it out on the host."""
    return torch.tensor(values, dtype=torch.int32).to(like.device)


class HpuKernels(TorchKernels):
    """The compute half of `HpuBackend`. SwiGLU, linear and sampling are plain torch ops there, as in the base."""

    def fused_sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float, lengths: Tensor | None
    ) -> Tensor:
        require("Gaudi's attention", q, dtypes=WIDE)
        softmax = "fast" if q.dtype == torch.bfloat16 else "None"
        self.ran(f"FusedSDPA (softmax_mode={softmax})", fused=True)
        # By position, and only the eleven arguments that every release has.
        out: Tensor = hpex("kernels").FusedSDPA.apply(
            q, k, v, bias, 0.0, causal, scale, softmax, True, lengths, "right"
        )
        return out

    def attend(  # type: ignore[override]
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> Tensor:
        queries, keys = q.shape[2], k.shape[2]
        # The kernel's own triangle is top-left, and its window needs lengths in multiples of 1024.
        if mask is None and window is None and (not causal or queries == keys):
            return self.fused_sdpa(q, k, v, None, causal, scale, None)
        visible = visible_keys(queries, keys, causal, window, mask, q.device)
        assert visible is not None
        bias = q.new_zeros(len(q), *visible.shape[1:]).masked_fill_(~visible, -torch.inf)
        return self.fused_sdpa(q, k, v, bias, False, scale, None)

    def varlen_attention(  # type: ignore[override]
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *,
        scale: float,
        causal: bool = False,
        window: int | None = None,
    ) -> Tensor:
        require("Gaudi's attention", q, dtypes=WIDE)
        sequences = spans(cu_seqlens_q)
        prompts = [range(rows.start, rows.stop) for rows in sequences if rows.stop > rows.start]
        width = max(map(len, prompts), default=0)
        is_prefill = causal and window is None and sequences == spans(cu_seqlens_k)
        if not (is_prefill and v.shape[-1] == q.shape[-1] and 0 < len(prompts) * width <= PADDING * len(q)):
            return super().varlen_attention(
                q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, causal=causal, window=window
            )
        self.ran("index_select to pad on the right", fused=False)
        padded = indices([min(rows.start + at, rows[-1]) for rows in prompts for at in range(width)], q)
        q, k, v = (t.index_select(0, padded).unflatten(0, (-1, width)).transpose(1, 2) for t in (q, k, v))
        out = self.fused_sdpa(q, k, v, None, True, scale, indices([len(rows) for rows in prompts], q))
        live = [number * width + at for number, rows in enumerate(prompts) for at in range(len(rows))]
        return out.transpose(1, 2).flatten(0, 1).index_select(0, indices(live, q))

    def paged_attention(  # type: ignore[override]
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """Gaudi has no paged kernel: engines attend within each block of the batch, then merge by sequence."""
        require("Gaudi's attention", q, dtypes=WIDE)
        self.ran("index_select, matmul and softmax by block", fused=False)
        size, kv_heads = k_cache.shape[1:3]
        # For each block in use: its sequence, its cell of the table, and the range of its visible keys.
        used = [
            (row, row * block_table.shape[1] + block, first - block * size, length - block * size)
            for row, length in enumerate(seq_lens.tolist())
            for first in [max(0, length - (window or length))]
            for block in range(first // size, -(-length // size))
        ]
        if not used:
            return q.new_zeros(q.shape)
        owner, cell, start, stop = (indices(list(column), q) for column in zip(*used, strict=True))
        blocks = block_table.flatten().index_select(0, cell)
        k, v = (cache.index_select(0, blocks).transpose(1, 2) for cache in (k_cache, v_cache))
        offset = torch.arange(size, dtype=torch.int32, device=q.device)
        hidden = (offset < start[:, None]) | (offset >= stop[:, None])

        scores = q.index_select(0, owner).unflatten(1, (kv_heads, -1)) @ k.transpose(2, 3)
        scores = (scores.float() * scale).masked_fill(hidden[:, None, None], -torch.inf)
        peak: Tensor = scores.amax(-1, keepdim=True)
        shape = len(q), *peak.shape[1:]
        spread = owner.long().view(-1, 1, 1, 1).expand_as(peak)
        highest = peak.new_full(shape, -torch.inf).scatter_reduce_(0, spread, peak, "amax")
        weights = (scores - highest.index_select(0, owner)).exp()
        total = peak.new_zeros(shape).index_add_(0, owner, weights.sum(-1, keepdim=True))
        parts: Tensor = (weights / total.index_select(0, owner)).to(q.dtype) @ v
        return peak.new_zeros(q.shape).index_add_(0, owner, parts.flatten(1, 2).float()).to(q.dtype)

    def write_kv_cache(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:  # type: ignore[override]
        if any(cache.stride(0) != cache.shape[1] * cache.stride(1) for cache in (k_cache, v_cache)):
            raise Unsupported("on Gaudi a KV cache is one run of slots, with nothing between its blocks")
        self.ran("index_copy_", fused=True)
        # Engines send padding to a spare block, which the contract's cache does not have.
        live = indices([row for row, slot in enumerate(slots.tolist()) if slot >= 0], k)
        where = slots.index_select(0, live).long()
        for cache, new in (k_cache, k), (v_cache, v):
            cache.view(-1, *cache.shape[2:]).index_copy_(0, where, new.index_select(0, live))

    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
        self.ran("FusedRMSNorm", fused=True)
        out: Tensor = hpex("normalization").FusedRMSNorm.apply(x.reshape(1, -1, x.shape[-1]), weight, eps)
        return out.reshape(x.shape)

    def rope(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
        self.ran("apply_rotary_pos_emb", fused=True)
        kernels, width = hpex("kernels"), 2 * cos.shape[1]
        mode = kernels.RotaryPosEmbeddingMode["PAIRWISE" if interleaved else "BLOCKWISE"]
        rows = (table.index_select(0, positions)[:, None] for table in (cos, sin))
        cos, sin = (torch.stack([row, row], -1 if interleaved else -2).flatten(-2) for row in rows)
        turned: Tensor = kernels.apply_rotary_pos_emb(x[..., :width], cos, sin, None, 0, mode)
        return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)

    def cast(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        out: Tensor
        if t.dtype in WIDE and dtype in FP8:
            self.ran("cast_to_fp8_v2", fused=True)
            out, _ = torch.ops.hpu.cast_to_fp8_v2(t, None, False, False, dtype)
        elif t.dtype in FP8 and dtype in WIDE:
            self.ran("cast_from_fp8", fused=True)
            out = torch.ops.hpu.cast_from_fp8(t, None, dtype)
        else:
            out = super().cast(t, dtype)
        return out

    def scaled_matmul(
        self, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out_dtype: torch.dtype
    ) -> Tensor:
        if a.dtype not in FP8:
            raise Unsupported("Gaudi has no int8 matmul")
        if out_dtype not in WIDE:
            raise Unsupported("fp8_gemm_v2 gives float32 or bfloat16 only")
        self.ran("fp8_gemm_v2", fused=True)
        transposed = not b.is_contiguous() and b.t().is_contiguous()
        # The arguments named `_scale_inv` are the ordinary multipliers.
        out: Tensor = torch.ops.hpu.fp8_gemm_v2(
            a, False, b.t() if transposed else b, transposed, None, out_dtype, scale_a, scale_b, None, False
        )
        return out

    def generator(self) -> Any:
        try:
            return torch.Generator(device=self.device)
        except RuntimeError:
            # Older releases have none for the device. Their ops take a host generator, and draw only a seed from it.
            return torch.Generator()
