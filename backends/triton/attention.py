"""Paged and packed attention, the merge and the cache write, with the arguments that vLLM's `TRITON_ATTN` passes."""

from typing import Any

import torch
from torch import Tensor

from backends.kernels.batching import query_totals
from backends.preconditions import require
from backends.spec import Unsupported
from backends.triton import work
from backends.triton.common import TritonKernels, require_strides

SMALLEST_HEAD = 32


def as_scale(value: float | None, like: Tensor) -> Tensor:
    """Filled on the device, since a graph cannot record a copy from the host."""
    return like.new_full((), 1.0 if value is None else value, dtype=torch.float32)


def require_attention(kernel: str, q: Tensor, *vectors: Tensor | None) -> None:
    require(kernel, q, *(vector for vector in vectors if vector is not None), unit_stride=True)
    if q.shape[2] < SMALLEST_HEAD:
        raise Unsupported(f"vLLM's Triton attention takes heads of {SMALLEST_HEAD} or more")


class TritonAttention(TritonKernels):
    def paged_attention(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
    ) -> Tensor:
        require_attention("unified_attention", q, block_table, seq_lens, sinks, cu_seqlens_q)
        is_decode = cu_seqlens_q is None
        cu_seqlens_q = query_totals(q, cu_seqlens_q)
        segments = self.segment_arguments(q, k_cache) if is_decode else {}
        self.afford(work.paged, q, k_cache, seq_lens, cu_seqlens_q, window, bool(segments))
        out = q.new_empty(q.shape)
        self.vllm.unified_attention(
            q=q,
            k=k_cache,
            v=v_cache,
            out=out,
            cu_seqlens_q=cu_seqlens_q,
            # Upper limits serve for both lengths, so neither is read back.
            max_seqlen_q=1 if is_decode else len(q),
            seqused_k=seq_lens,
            max_seqlen_k=block_table.shape[1] * k_cache.shape[1],
            softmax_scale=scale,
            causal=True,
            window_size=(-1, -1) if window is None else (window - 1, 0),
            block_table=block_table,
            softcap=softcap or 0,
            sinks=sinks,
            q_descale=None,
            **self.scale_arguments(k_cache, k_scale, v_scale),
            **segments,
        )
        return out

    def segment_arguments(self, q: Tensor, cache: Tensor) -> dict[str, Any]:
        """For a decode too small to fill the card, the buffers with which the launcher splits each sequence's keys."""
        threshold = self.vllm.MIN_LAUNCH_GRID_SIZE_2D // cache.shape[2]
        if len(q) > threshold:
            return {}
        shape = *q.shape[:2], self.vllm.NUM_PAR_SOFTMAX_SEGMENTS
        padded_head = 1 << (q.shape[2] - 1).bit_length()
        return {
            "seq_threshold_3D": threshold,
            "num_par_softmax_segments": shape[2],
            "softmax_segm_output": q.new_empty((*shape, padded_head), dtype=torch.float32),
            "softmax_segm_max": q.new_empty(shape, dtype=torch.float32),
            "softmax_segm_expsum": q.new_empty(shape, dtype=torch.float32),
        }

    def scale_arguments(self, cache: Tensor, k_scale: float | None, v_scale: float | None) -> dict[str, Any]:
        modes = self.vllm.KVQuantMode
        k, v = as_scale(k_scale, cache), as_scale(v_scale, cache)
        arguments = {"k_descale": k, "v_descale": v}
        if k_scale is None:
            return arguments
        if cache.dtype != torch.int8:
            self.require_fp8(cache.dtype)
            return arguments | {"kv_quant_mode": modes.FP8_PER_TENSOR}
        # vLLM's int8 has a scale for each token and head. Here they are all the same.
        per_head = {"k_scale_cache": k.expand(cache.shape[:3]), "v_scale_cache": v.expand(cache.shape[:3])}
        return arguments | per_head | {"kv_quant_mode": modes.INT8_PER_TOKEN_HEAD}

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
        sinks: Tensor | None = None,
    ) -> Tensor:
        kernel = "context_attention_fwd"
        require_attention(kernel, q, k, v, cu_seqlens_k, sinks)
        if v.shape[2] != q.shape[2]:
            raise Unsupported(f"{kernel} takes no values of another head size")
        if window == 1:
            raise Unsupported(f"{kernel} counts the keys before the query's own, and takes 0 for no window")
        if self.static:
            raise Unsupported(f"{kernel} needs the lengths on the host, so no graph can record it")
        queries, lengths = cu_seqlens_q.diff(), cu_seqlens_k.diff()
        if (queries > lengths).any():
            raise Unsupported(f"{kernel} takes no more queries than keys")
        self.afford(work.packed, q, lengths)
        rows = None
        if len(q) < len(k):
            # The kernel has a query for every key. Those of a chunk go last, and the results of the others are dropped.
            self.ran("index_copy_, index", fused=False)
            shifts = (cu_seqlens_k - cu_seqlens_q)[1:].repeat_interleave(queries)
            rows = torch.arange(len(q), device=q.device) + shifts
            q = q.new_zeros(len(k), *q.shape[1:]).index_copy_(0, rows, q)
        out = q.new_empty(q.shape)
        self.vllm.context_attention_fwd(
            q=q,
            k=k,
            v=v,
            o=out,
            b_start_loc=cu_seqlens_k,
            b_seq_len=lengths,
            max_input_len=max(lengths.tolist(), default=0),
            is_causal=causal,
            softmax_scale=scale,
            sliding_window_q=None if window is None else window - 1,
            sinks=sinks,
        )
        return out if rows is None else out[rows]

    def merge_attention(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        tokens, heads, _ = out_a.shape
        for part in out_a, out_b:
            require_strides("merge_attn_states", part, heads * out_a.stride(1), out_a.stride(1), 1)
        self.afford(work.merge, out_a)
        out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(heads, tokens)
        self.vllm.merge_attn_states(out, out_a, lse_a.T, out_b, lse_b.T, lse)
        return out, lse.T

    def write_kv_cache(
        self,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        *,
        k_scale: float | None = None,
        v_scale: float | None = None,
    ) -> None:
        kernel = "triton_reshape_and_cache_flash"
        if k_cache.dtype == torch.int8:
            raise Unsupported("vLLM's Triton write to an int8 cache chooses its own scales")
        if k_scale is not None:
            self.require_fp8(k_cache.dtype)
        for tokens, cache in (k, k_cache), (v, v_cache):
            require_strides(kernel, tokens, None, tokens.shape[2], 1)
            require_strides(kernel, cache, *k_cache.stride()[:3], 1)
        require_strides(kernel, slots, 1)
        self.afford(work.write, k)
        stored = "auto" if k_scale is None else "fp8"
        scales = as_scale(k_scale, k), as_scale(v_scale, v)
        self.vllm.triton_reshape_and_cache_flash(k, v, k_cache, v_cache, slots, stored, *scales)
