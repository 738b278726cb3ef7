"""Attention over the paged cache, and writing to it."""

import math
from typing import Any

import torch
from torch import Tensor

from backends.kernels.paging import encoded
from backends.npu.kernels.attention import NpuAttention
from backends.npu.kernels.common import HALF, require_copyable
from backends.npu.kernels.infer import INFER, INFER_V2, LONGEST_DECODE, V2_NAMES
from backends.npu.kernels.lengths import WORKSPACE, atb_issue, infer_issue
from backends.spec import Unsupported

ATB = "_npu_paged_attention"
#: Infer's keyword for the keys' lengths. With a block table they are plain lengths, not running totals.
KV_LENGTHS = "actual_seq_lengths_kv"


def atb_takes_pages(cache: Tensor) -> bool:
    """The sizes of `_npu_paged_attention`."""
    _, size, _, head = cache.shape
    if size % 16:
        return False
    if head > 256:
        return head <= 576 and size <= 128
    return head * size <= 128 * 128 or (head == 256 and size % 128 == 0)


def dense_cache(kernel: str, cache: Tensor) -> Tensor:
    if not cache.is_contiguous():
        require_copyable(kernel, cache)
    return cache.contiguous()


class NpuPaged(NpuAttention):
    def query_ends(self, q: Tensor, cu_seqlens_q: Tensor | None) -> list[int]:
        """Running totals without the leading 0."""
        totals = range(len(q) + 1) if cu_seqlens_q is None else self.read(cu_seqlens_q)
        return list(totals[1:])

    def can_refresh(self, kernel: str) -> bool:
        """Whether a call is eager, or torch-npu has what it takes to give a captured kernel new lengths."""
        return not self.static or hasattr(self.ops, WORKSPACE[kernel])

    def infer_takes_pages(self, cache: Tensor, block_table: Tensor, lengths: list[int]) -> bool:
        blocks, size = cache.shape[:2]
        # Older kernels want no fewer blocks in the cache than the batch reads, shared ones counted each time.
        read = block_table.numel() if self.static else sum(math.ceil(length / size) for length in lengths)
        has_blocks = read <= blocks or (self.has_cann((8, 5)) and cache.dtype in HALF)
        return has_blocks and block_table.numel() > 0 and len(lengths) <= self.infer_batch

    def infer_pages(
        self, kernel: str, seq_lens: Tensor, shape: tuple[int, ...], *args: Tensor, **options: Any
    ) -> Tensor:
        """Infer over a block table, whose result has this shape."""
        lengths_as = KV_LENGTHS if kernel == INFER else V2_NAMES[KV_LENGTHS]
        if self.host_side is None or not self.host_side.is_capturing:
            out: Tensor = self.fused(kernel, *args, **options)[0]
            return out
        out = args[0].new_empty(shape)
        issue = infer_issue(self.ops, kernel, lengths_as, out, *args, **options)
        self.host_side.add(seq_lens, options[lengths_as], issue)
        return out

    def _atb_decode(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        lengths: list[int],
        scale: float,
    ) -> Tensor:
        out = q.new_empty(q.shape)
        options = {
            "query": q,
            "key_cache": dense_cache(ATB, k_cache),
            "value_cache": dense_cache(ATB, v_cache),
            "num_kv_heads": k_cache.shape[2],
            "num_heads": q.shape[1],
            "scale_value": scale,
            "block_table": block_table,
            "out": out,
        }
        if self.host_side is None or not self.host_side.is_capturing:
            self.fused(ATB, context_lens=torch.tensor(lengths, dtype=torch.int32), **options)
        else:
            self.host_side.add(seq_lens, lengths, atb_issue(self.ops, **options))
        return out

    def _decodes_int8(self, q: Tensor, cache: Tensor, block_table: Tensor, lengths: list[int]) -> bool:
        _, size, kv_heads, head = cache.shape
        has_sizes = size % 32 == 0 and size <= 512 and head % 32 == 0 and 0 < max(lengths, default=0) <= LONGEST_DECODE
        has_batch = self.infer_takes_pages(cache, block_table, lengths) and self.infer_takes(q, kv_heads)
        # A graph may meet a step with no key at all.
        return not self.static and cache.dtype == torch.int8 and has_sizes and has_batch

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
        self._decline_cap(softcap)
        _, size, kv_heads, head = k_cache.shape
        lengths = self.read(seq_lens)
        is_plain_decode = cu_seqlens_q is None and sinks is None and window is None
        is_scaled = k_scale is not None or v_scale is not None

        def infer(query: Tensor, causal: bool, **options: Any) -> Tensor:
            if cu_seqlens_q is None and k_cache.numel() >= 2**31:
                raise Unsupported(f"{INFER} documents decode only over caches under 2^31 elements")
            k, v = (dense_cache(INFER, t).flatten(2) for t in (k_cache, v_cache))
            options |= {"block_table": block_table.contiguous(), "block_size": size, KV_LENGTHS: lengths}
            kernel, options = self.infer_form(query, kv_heads, causal, window, sinks, scale=scale, **options)
            return self.infer_pages(kernel, seq_lens, query.shape, query.contiguous(), k, v, **options)

        has_heads = self.infer_takes_packed(q, kv_heads, window, sinks, size)
        ends = self.query_ends(q, cu_seqlens_q)
        # Any step of a graph may have padding.
        has_keys = self.infer_takes_padding if self.static else self.infer_takes_lengths([0, *ends], lengths)
        has_form = not is_scaled and self.can_refresh(INFER if sinks is None else INFER_V2)
        if has_form and has_heads and has_keys and self.infer_takes_pages(k_cache, block_table, lengths):
            return infer(q, True, input_layout="TND", actual_seq_lengths=ends)
        if is_plain_decode and is_scaled and self._decodes_int8(q, k_cache, block_table, lengths):
            # The engine's scales are per channel, in the model's dtype.
            keys, values = (q.new_full((1, kv_heads, 1, head), factor or 1.0) for factor in (k_scale, v_scale))
            scales = {"key_antiquant_scale": keys, "value_antiquant_scale": values}
            return infer(q[:, :, None], False, input_layout="BNSD", **scales)[:, :, 0]
        has_atb = self.is_a2_or_a3 and q.dtype in HALF and q.numel() and atb_takes_pages(k_cache)
        if is_plain_decode and not is_scaled and has_atb and self.can_refresh(ATB):
            return self._atb_decode(q, k_cache, v_cache, block_table, seq_lens, lengths, scale)
        return super().paged_attention(
            q,
            k_cache,
            v_cache,
            block_table,
            seq_lens,
            scale=scale,
            window=window,
            softcap=softcap,
            sinks=sinks,
            cu_seqlens_q=cu_seqlens_q,
            k_scale=k_scale,
            v_scale=v_scale,
        )

    def _scatter_takes(self, cache: Tensor, slots: Tensor) -> bool:
        scatter = getattr(torch.ops.npu, "npu_scatter_pa_kv_cache", None)
        # This kernel once wrote tiled caches only.
        if scatter is None or "cache_mode" not in str(scatter.default._schema):
            return False
        # It skips the slot -1 from CANN 9.0. Before, it would write outside the cache.
        has_slots = self.has_cann((9, 0)) or (not self.static and -1 not in slots.tolist())
        return self.is_a2_or_later and has_slots and len(slots) <= len(cache) * cache.shape[1]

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
        scatters = self._scatter_takes(k_cache, slots)
        has_atb = self.is_a2_or_a3 and k_cache.dtype in (*HALF, torch.int8)
        if not (k.numel() and (scatters or has_atb)):
            super().write_kv_cache(k, v, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale)
            return
        if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
            raise Unsupported("Ascend's kernels write only to a contiguous KV cache")
        if k_scale is not None or v_scale is not None:
            self.ran("div, round, clamp", fused=False)
            k, v = encoded(k, k_scale, k_cache.dtype), encoded(v, v_scale, v_cache.dtype)
        if scatters:
            k, v, slots = k.contiguous(), v.contiguous(), slots.contiguous()
            self.fused("npu_scatter_pa_kv_cache", k, v, k_cache, v_cache, slots, cache_mode="Norm")
        else:
            caches = {"key_cache": k_cache, "value_cache": v_cache}
            self.fused("_npu_reshape_and_cache", key=k, value=v, slot_indices=slots.int(), **caches)
