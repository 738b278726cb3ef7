"""Attention and the cache write on a CPU. One paged kernel serves prefill, decode and encoders."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.kernels.batching import query_totals
from backends.spec import Unsupported
from backends.vllm.kernels.common import VllmKernels, cache_format, contiguous, require_repackable
from backends.vllm.kernels.cpu_cache import Layout, layout_for

#: The engine's default on a CPU.
BLOCK_SIZE = 128


class PagedBatch(NamedTuple):
    table: Tensor
    query_totals: Tensor
    lengths: Tensor


def scales_of(k_scale: float | None, v_scale: float | None) -> list[float]:
    return [1.0 if scale is None else scale for scale in (k_scale, v_scale)]


def consecutive_blocks(cu_seqlens: Tensor) -> tuple[int, Tensor, Tensor]:
    """For keys that have no cache yet: the number of blocks, the table, and each key's slot."""
    lengths = cu_seqlens.diff()
    counts = (lengths + BLOCK_SIZE - 1) // BLOCK_SIZE
    first = counts.cumsum(0) - counts
    table = first[:, None] + torch.arange(max([1, *counts.tolist()]))
    shifts = (first * BLOCK_SIZE - cu_seqlens[:-1]).repeat_interleave(lengths)
    return int(counts.sum()), table.int(), torch.arange(len(shifts)) + shifts


class CpuAttention(VllmKernels):
    imports = ("vllm.v1.attention.backends.cpu_attn",)

    def _attend_paged(
        self,
        layout: Layout,
        q: Tensor,
        halves: tuple[Tensor, ...],
        batch: PagedBatch,
        scale: float,
        causal: bool,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
        scales: list[float],
    ) -> Tensor:
        from vllm import _custom_ops as ops
        from vllm import envs

        self.ran(f"_C.cpu_attention_with_kv_cache ({layout.isa})", fused=True)
        table, totals, lengths = batch
        window = -1 if window is None else window
        schedule = ops.cpu_attn_get_scheduler_metadata(
            num_reqs=len(lengths),
            num_heads=q.shape[1],
            num_kv_heads=halves[0].shape[1],
            head_dim=layout.head_size,
            seq_lens=lengths,
            dtype=q.dtype,
            query_start_loc=totals,
            causal=causal,
            sliding_window_size=window,
            isa=layout.isa,
            enable_kv_split=envs.VLLM_CPU_ATTN_SPLIT_KV,
            kv_cache_dtype=layout.format,
        )
        out = q.new_empty(q.shape)
        ops.cpu_attention_with_kv_cache(
            query=q,
            key_cache=halves[0],
            value_cache=halves[1],
            output=out,
            query_start_loc=totals,
            seq_lens=lengths,
            scale=scale,
            causal=causal,
            alibi_slopes=None,
            sliding_window=window,
            block_table=table,
            softcap=softcap or 0.0,
            scheduler_metadata=schedule,
            s_aux=contiguous(sinks),
            k_scale=scales[0],
            v_scale=scales[1],
            kv_cache_dtype=layout.format,
        )
        return out

    def varlen_attention(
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
        softcap: float | None = None,
        sinks: Tensor | None = None,
        lse: bool = False,
    ) -> Any:
        if lse or v.shape[2] != q.shape[2]:
            raise Unsupported("vLLM's CPU attention gives no log-sum-exp, and takes no values of another head size")
        layout = layout_for(q, q.dtype, "auto", BLOCK_SIZE)
        blocks, table, slots = consecutive_blocks(cu_seqlens_k)
        halves = layout.halves(blocks, k.shape[1])
        layout.write(k, v, halves, slots)
        batch = PagedBatch(table, cu_seqlens_q.contiguous(), cu_seqlens_k.diff())
        return self._attend_paged(layout, q, halves, batch, scale, causal, window, softcap, sinks, [1.0, 1.0])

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
        require_repackable(k_cache)
        layout = layout_for(q, k_cache.dtype, cache_format(k_cache, k_scale), k_cache.shape[1])
        halves, scales = layout.packed(k_cache, v_cache), scales_of(k_scale, v_scale)
        batch = PagedBatch(block_table.contiguous(), query_totals(q, cu_seqlens_q), seq_lens.contiguous())
        return self._attend_paged(layout, q, halves, batch, scale, True, window, softcap, sinks, scales)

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
        require_repackable(k_cache)
        layout = layout_for(k, k_cache.dtype, cache_format(k_cache, k_scale), k_cache.shape[1])
        self.ran(f"_C.cpu_attn_reshape_and_cache ({layout.isa})", fused=True)
        halves = layout.packed(k_cache, v_cache)
        layout.write(k, v, halves, slots, *scales_of(k_scale, v_scale))
        layout.unpack(halves, k_cache, v_cache)
