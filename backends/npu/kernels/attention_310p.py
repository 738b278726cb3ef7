"""Attention on the 310P: ATB's kernels, in float16 and over caches in NZ."""

import math
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from backends.kernels import visible_keys
from backends.npu.kernels.common import ND, is_copyable, steps
from backends.npu.kernels.infer import MOST_HEADS, TRIANGLE
from backends.npu.kernels.paged import ATB, NpuPaged
from backends.spec import Unsupported

FLASH, FLASH_V3, SPLIT_FUSE = "_npu_flash_attention", "_npu_flash_attention_v3", "_npu_paged_attention_splitfuse_v2"
TILE = 16
#: The side of a whole mask is rounded up to a multiple of this.
MASK_STEP = 128
#: The most elements of one head in a block, and the largest block in prefill.
BLOCK_ELEMENTS, PREFILL_BLOCK = 128 * 128, 128
#: The most sequences in one prefill, and the longest one for which a whole mask is made.
PREFILL_BATCH, LONGEST_MASKED = 2000, 16384
#: What the engine adds to a hidden score in paged prefill.
HIDDEN = -10000.0
OTHER_FORMS = "the 310P's attention kernels do not take this form of call, and its float32 products drop to float16"


def in_tiles(t: Tensor) -> Tensor:
    """`[count, rows, ...]` as ATB lays out caches and masks: `[count, columns / 16, rows, 16]`."""
    return t.flatten(2).unflatten(2, (-1, TILE)).transpose(1, 2)


def additive_triangle(size: int, hidden: float) -> Tensor:
    return torch.full((size, size), hidden, dtype=torch.float16).triu(1)


def as_pages(lengths: list[int], block: int) -> tuple[Tensor, Tensor]:
    """For packed keys: the row that goes to each slot of a cache, and the table. Spare slots repeat a last key."""
    counts = [math.ceil(length / block) for length in lengths]
    rows = []
    for start, length, count in zip(accumulate([0, *lengths[:-1]]), lengths, counts, strict=True):
        rows.append(start + torch.arange(count * block).clamp(max=length - 1))
    first_blocks = torch.tensor([0, *accumulate(counts[:-1])])
    table = first_blocks[:, None] + torch.arange(max(counts))
    return torch.cat(rows), table.clamp(max=sum(counts) - 1).int()


def attend_lone(q: Tensor, k: Tensor, v: Tensor, scale: float, visible: Tensor | None) -> Tensor:
    """One query a sequence, by products and sums of elements, which do stay in float32."""
    k, v = k.float(), v.float()
    grouped = (k.shape[1], -1)
    scores = torch.stack([(k * row).sum(3) for row in q.float().unflatten(1, grouped).unbind(2)], 2)
    scores = scores.flatten(1, 2)[:, :, None] * scale
    if visible is None:
        weights = scores.softmax(3)
    else:
        weights = scores.masked_fill(~visible, -torch.inf).softmax(3).masked_fill(~visible, 0.0)
    sums = [(v * row.mT).sum(2, keepdim=True) for row in weights.unflatten(1, grouped).unbind(2)]
    return torch.stack(sums, 2).flatten(1, 2).to(q.dtype)


class Npu310pAttention(NpuPaged):
    @cached_property
    def tiled_triangle(self) -> Tensor:
        return self.tiled(in_tiles(additive_triangle(TRIANGLE, -torch.inf)[None].to(self.device)))

    @cached_property
    def paged_triangle(self) -> Tensor:
        return additive_triangle(TRIANGLE, HIDDEN).to(self.device)

    def has_fixed_masks(self, op: str) -> bool:
        return self.has_cann((9, 1)) and hasattr(self.ops, op)

    def atb_takes(self, q: Tensor) -> bool:
        """A graph cannot hold the cast to NZ."""
        has_size = q.shape[-1] in range(TILE, 257, TILE)
        return self.is_310p and not self.static and q.dtype == torch.float16 and q.numel() > 0 and has_size

    def _decline_window(self, window: int | None) -> None:
        """As with a soft cap, a pass in plain ops would mislead."""
        if self.is_310p and window is not None:
            raise Unsupported("the engine gives the 310P's attention kernels no window")

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float, causal: bool) -> Tensor:
        """Packed sequences with as many queries as keys."""
        lengths = [length for length in lengths if length]
        if len(lengths) > PREFILL_BATCH:
            raise Unsupported(f"the 310P's prefill takes up to {PREFILL_BATCH} sequences")
        if causal and self.has_fixed_masks(FLASH_V3):
            kernel, mask = FLASH_V3, self.tiled_triangle
        elif max(lengths) <= LONGEST_MASKED:
            side = math.ceil(max(lengths) / MASK_STEP) * MASK_STEP
            square = additive_triangle(side, -torch.inf if causal else 0.0)
            kernel, mask = FLASH, self.tiled(in_tiles(square[None].to(self.device)))
        else:
            raise Unsupported(f"{FLASH} needs a whole mask, which is made for up to {LONGEST_MASKED} tokens")
        out = q.new_empty(q.shape)
        heads = {"num_heads": q.shape[1], "num_kv_heads": k.shape[1]}
        seq_len = torch.tensor(lengths, dtype=torch.int32)
        self.fused(kernel, query=q, key=k, value=v, mask=mask, seq_len=seq_len, scale_value=scale, out=out, **heads)
        return out

    def _tiled_caches(self, k_cache: Tensor, v_cache: Tensor) -> dict[str, Tensor]:
        self.ran("copy the caches into NZ", fused=False)
        return {"key_cache": self.tiled(in_tiles(k_cache)), "value_cache": self.tiled(in_tiles(v_cache))}

    def _paged(self, kernel: str, q: Tensor, k_cache: Tensor, v_cache: Tensor, scale: float, **given: Tensor) -> Tensor:
        out = q.new_empty(q.shape)
        heads = {"num_heads": q.shape[1], "num_kv_heads": k_cache.shape[2]}
        caches = self._tiled_caches(k_cache, v_cache)
        self.fused(kernel, query=q, scale_value=scale, out=out, **caches, **heads, **given)
        return out

    def _split_fuse_takes(self, q: Tensor, sequences: int, block: int) -> bool:
        has_heads = q.shape[1] <= MOST_HEADS and q.shape[1] * q.shape[2] <= BLOCK_ELEMENTS
        return has_heads and sequences <= PREFILL_BATCH and block <= PREFILL_BLOCK and self.has_fixed_masks(SPLIT_FUSE)

    def _split_fuse(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        queries: list[int],
        scale: float,
    ) -> Tensor:
        """Causal prefill over pages. The kernel takes no sequence without a query."""
        counts = torch.tensor(queries, dtype=torch.int32)
        live = counts.nonzero()[:, 0]
        table, lengths = (t.index_select(0, live.to(self.device)) for t in (table, lengths))
        given = {"block_table": table, "context_lens": lengths, "seq_len": counts[live], "mask": self.paged_triangle}
        return self._paged(SPLIT_FUSE, q, k_cache, v_cache, scale, **given)

    def _prefill(
        self, q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int], scale: float, causal: bool
    ) -> Tensor | None:
        """Packed sequences, if a kernel takes them. As in the engine, earlier keys are read from pages."""
        if queries == keys:
            return self._flash(q, k, v, keys, scale, causal)
        block = PREFILL_BLOCK if q.shape[2] * PREFILL_BLOCK <= BLOCK_ELEMENTS else PREFILL_BLOCK // 2
        has_keys = all(count <= length for count, length in zip(queries, keys, strict=True))
        if not (causal and has_keys and is_copyable(k) and self._split_fuse_takes(q, len(keys), block)):
            return None
        rows, table = (t.to(self.device) for t in as_pages(keys, block))
        lengths = torch.tensor(keys, dtype=torch.int32).to(self.device)
        k_cache, v_cache = (t.index_select(0, rows).unflatten(0, (-1, block)) for t in (k, v))
        return self._split_fuse(q, k_cache, v_cache, table, lengths, queries, scale)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        causal: bool,
        window: int | None,
        mask: Tensor | None,
        **options: Any,
    ) -> Any:
        if not self.is_310p:
            return super().attend(q, k, v, scale, causal, window, mask, **options)
        self._decline_cap(options.get("softcap"))
        self._decline_window(window)
        queries, keys = q.shape[2], k.shape[2]
        if not options and queries > 1 and mask is None and self.atb_takes(q) and keys:
            query, key, value = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
            out = self._prefill(query, key, value, [queries] * len(q), [keys] * len(q), scale, causal)
            if out is not None:
                return out.unflatten(0, (len(q), queries)).transpose(1, 2)
        if options or queries != 1:
            raise Unsupported(OTHER_FORMS)
        self.ran("float32 mul, sum and softmax", fused=False)
        return attend_lone(q, k, v, scale, visible_keys(1, keys, False, None, mask, q.device))

    def varlen_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *,
        scale: float,
        **options: Any,
    ) -> Any:
        is_plain = not options.get("lse") and all(options.get(name) is None for name in ("window", "softcap", "sinks"))
        if is_plain and self.atb_takes(q) and v.shape == k.shape:
            queries, keys = steps(cu_seqlens_q.tolist()), steps(cu_seqlens_k.tolist())
            out = self._prefill(q, k, v, queries, keys, scale, options.get("causal", False))
            if out is not None:
                return out
        return super().varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, **options)

    def _can_tile(self, tokens: Tensor, cache: Tensor) -> bool:
        has_blocks = cache.shape[1] % TILE == 0 and is_copyable(cache)
        return self.atb_takes(tokens) and cache.dtype == tokens.dtype and has_blocks

    def paged_attention(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        scale: float,
        cu_seqlens_q: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        self._decline_window(options.get("window"))
        block = k_cache.shape[1]
        is_plain = all(value is None for value in options.values())
        if is_plain and self._can_tile(q, k_cache) and q.shape[2] * block <= BLOCK_ELEMENTS:
            if cu_seqlens_q is None:
                return self._paged(ATB, q, k_cache, v_cache, scale, block_table=block_table, context_lens=seq_lens)
            if self._split_fuse_takes(q, len(seq_lens), block):
                queries = steps(cu_seqlens_q.tolist())
                return self._split_fuse(q, k_cache, v_cache, block_table, seq_lens, queries, scale)
        options |= {"scale": scale, "cu_seqlens_q": cu_seqlens_q}
        return super().paged_attention(q, k_cache, v_cache, block_table, seq_lens, **options)

    def write_kv_cache(
        self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **scales: float | None
    ) -> None:
        if not self._can_tile(k, k_cache):
            super().write_kv_cache(k, v, k_cache, v_cache, slots, **scales)
            return
        tiled = self._tiled_caches(k_cache, v_cache)
        self.fused("_npu_reshape_and_cache", key=k, value=v, slot_indices=slots.int(), **tiled)
        for cache, written in zip((k_cache, v_cache), tiled.values(), strict=True):
            cache.copy_(self.ops.npu_format_cast(written, ND).transpose(1, 2).reshape(cache.shape))
