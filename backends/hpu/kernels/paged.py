"""Attention over a paged cache, for which Gaudi has no kernel, and the cache write."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from backends.hpu.kernels.attention import HpuAttention, require_attention
from backends.hpu.kernels.common import FP8, WIDE, indices
from backends.hpu.kernels.decode import BY_BLOCK, HpuDecode, blocks_to_decode
from backends.kernels import paging
from backends.kernels.common import live_rows
from backends.preconditions import require
from backends.spec import Unsupported

#: A batch with at most so many new tokens to a sequence is a decode, perhaps of drafts. Any other is a prefill.
DRAFTS = 8
#: The most tokens that are decoded together. The one-hot matrices grow with the square of it.
BATCH = 256


def copy_live(pool: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`put_live` without indexing, which Gaudi's compiler lacks, or `where`, which early releases lack for fp8."""
    is_live = slots >= 0
    source = live_rows(is_live)
    any_live = is_live.int().amax()
    places = slots.index_select(0, source).clamp(min=0).long()
    # With no live row, every place is the first slot, which gets back what it holds: the row after the new ones.
    source = source * any_live + len(rows) * (1 - any_live)
    pool.index_copy_(0, places, torch.cat([rows, pool[:1]]).index_select(0, source))


def blocks_in_use(block_table: Tensor, seq_lens: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The blocks that a batch reads, and on the host its table for a cache that holds just these, in this order."""
    is_used = torch.arange(block_table.shape[1]) * size < seq_lens.cpu()[:, None]
    cells = indices(is_used.flatten().nonzero()[:, 0].tolist(), block_table)
    places = is_used.flatten().cumsum(0) - 1
    return block_table.flatten().index_select(0, cells), places.int().view(is_used.shape)


def require_fp8(cache: Tensor, scale: float | None) -> None:
    if scale is not None:
        require("Gaudi's quantized KV cache", cache, dtypes=FP8)


class HpuPaged(HpuAttention, HpuDecode):
    def is_decode(self, cu_seqlens_q: Tensor | None) -> bool:
        """In a graph no length can be read, and every batch counts as one."""
        return self.static or cu_seqlens_q is None or bool((cu_seqlens_q.cpu().diff() <= DRAFTS).all())

    def decode(
        self,
        q: Tensor,
        cache: Tensor,
        value_size: int,
        fetch_both: Callable[[Tensor], tuple[Tensor, Tensor]],
        tables: Tensor,
        ends: Tensor,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Each token has a table of its own, and its keys end at `ends`. `fetch_both` reads blocks of k and v."""
        self.ran(BY_BLOCK, fused=False)
        if not len(q) or not tables.shape[1]:
            return q.new_zeros(*q.shape[:2], value_size)
        size = cache.shape[1]
        step = BATCH
        if self.static:
            tables, ends = paging.within_window(tables, ends, window, size)
            gathered_each = tables.shape[1] * math.prod(cache.shape[1:])
            step = min(BATCH, max(1, paging.GATHERED // gathered_each))
        results = []
        for start in range(0, len(q), step):
            part = slice(start, start + step)
            blocks = blocks_to_decode(tables[part], ends[part], size, window, padded=self.static)
            if len(blocks.ids):
                results.append(self.attend_by_block(q[part], *fetch_both(blocks.ids), blocks, scale, sinks))
            else:
                results.append(q.new_zeros(*q[part].shape[:2], value_size))
        return torch.cat(results)

    def fetch(self, cache: Tensor, ids: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
        blocks = cache.index_select(0, ids)
        if scale is not None:
            self.ran("cast_from_fp8", fused=True)
            blocks = torch.ops.hpu.cast_from_fp8(blocks, scale, dtype)
        return blocks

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
        require_attention(q, softcap)
        require_fp8(k_cache, k_scale)

        def fetch_both(ids: Tensor) -> tuple[Tensor, Tensor]:
            return self.fetch(k_cache, ids, k_scale, q.dtype), self.fetch(v_cache, ids, v_scale, q.dtype)

        if self.is_decode(cu_seqlens_q):
            tables, ends = paging.per_query(len(q), block_table, seq_lens, cu_seqlens_q)
            return self.decode(q, k_cache, q.shape[2], fetch_both, tables, ends, scale, window, sinks)

        if k_scale is not None:
            # Only the blocks in use are converted to q's dtype.
            ids, small_table = blocks_in_use(block_table, seq_lens, k_cache.shape[1])
            k_cache, v_cache = fetch_both(ids)
            block_table = small_table.to(q.device)
        return super().paged_attention(
            q,
            k_cache,
            v_cache,
            block_table,
            seq_lens,
            scale=scale,
            window=window,
            sinks=sinks,
            cu_seqlens_q=cu_seqlens_q,
        )

    def latent_attention(
        self,
        q: Tensor,
        cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        scale: float,
        value_size: int,
        cu_seqlens_q: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> Tensor:
        require_attention(q)
        if indices is not None and self.static and not self.lazy:
            raise Unsupported("hpu_backend compiles no indexing of single keys, and vLLM has no sparse form on Gaudi")

        def fetch_both(ids: Tensor) -> tuple[Tensor, Tensor]:
            keys = cache.index_select(0, ids)[:, :, None]
            return keys, keys[..., :value_size]

        # For a prefill, vLLM expands the latents.
        if indices is not None or not self.is_decode(cu_seqlens_q):
            return super().latent_attention(
                q,
                cache,
                block_table,
                seq_lens,
                scale=scale,
                value_size=value_size,
                cu_seqlens_q=cu_seqlens_q,
                indices=indices,
            )
        tables, ends = paging.per_query(len(q), block_table, seq_lens, cu_seqlens_q)
        return self.decode(q, cache, value_size, fetch_both, tables, ends, scale)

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
        if any(cache.stride(0) != cache.shape[1] * cache.stride(1) for cache in (k_cache, v_cache)):
            raise Unsupported("on Gaudi a KV cache is one run of slots, with nothing between its blocks")
        require_fp8(k_cache, k_scale)
        if k_scale is not None:
            require("cast_to_fp8_v2", k, dtypes=WIDE)
        self.ran("index_copy_", fused=True)
        if not len(slots):
            return
        # Engines send padding to a spare block, which the contract's cache does not have.
        may_be_padded = self.static or min(slots.tolist()) < 0
        for cache, new, scale in (k_cache, k, k_scale), (v_cache, v, v_scale):
            if scale is not None:
                self.ran("cast_to_fp8_v2", fused=True)
                new, _ = torch.ops.hpu.cast_to_fp8_v2(new, 1 / scale, False, False, cache.dtype)
            pool = cache.view(-1, *cache.shape[2:])
            if may_be_padded:
                copy_live(pool, slots, new)
            else:
                pool.index_copy_(0, slots.long(), new)
