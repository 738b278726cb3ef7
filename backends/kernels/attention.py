"""Dense, packed and paged attention, and the cache write."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.common import Kernels

T = TypeVar("T")
NATIVE_GQA = torch.__version__ >= "2.5"


def visible_keys(
    queries: int, keys: int, causal: bool, window: int | None, mask: Tensor | None, device: torch.device
) -> Tensor | None:
    """The contract's rules as one 4-D mask in which True attends, or None when every key is visible."""
    if causal:
        position = torch.arange(keys - queries, keys, device=device)[:, None]
        key = torch.arange(keys, device=device)
        band = key <= position if window is None else (key <= position) & (key > position - window)
        mask = band if mask is None else mask & band
    return None if mask is None else mask.expand(*(1, 1, *mask.shape[:-2])[-2:], queries, keys)


def spans(totals: Tensor) -> list[slice]:
    """Running totals as slices. Engines keep these lengths on the host, too."""
    return [slice(start, end) for start, end in pairwise(totals.tolist())]


def alike(lengths: Sequence[T]) -> dict[T, list[int]]:
    """The sequences of each length. Batching them keeps the shapes few, which a lazy device pays for one by one."""
    groups: dict[T, list[int]] = {}
    for number, length in enumerate(lengths):
        groups.setdefault(length, []).append(number)
    return groups


def heads_first(t: Tensor) -> Tensor:
    """One packed sequence `[T,H,D]` as a batch of one, `[1,H,T,D]`."""
    return t.transpose(0, 1).unsqueeze(0)


class AttentionKernels(Kernels):
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, window: int | None, mask: Tensor | None
    ) -> Tensor:
        """The dense kernel behind all three forms of attention."""
        self.ran("scaled_dot_product_attention", fused=True)
        queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
        options: dict[str, Any] = {"scale": scale}
        # torch aligns its triangle top-left, which is the contract's only for a square.
        if causal and queries == keys and window is None and mask is None:
            options["is_causal"] = True
        else:
            options["attn_mask"] = visible_keys(queries, keys, causal, window, mask, q.device)
        if group > 1 and self.attends_grouped():
            options["enable_gqa"] = True
        elif group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        return F.scaled_dot_product_attention(q, k, v, **options)

    def attends_grouped(self) -> bool:
        """Whether torch's attention takes fewer KV heads than query heads on this device."""
        return NATIVE_GQA

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool = False,
        window: int | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        return self.attend(q, k, v, scale, causal, window, mask)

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
    ) -> Tensor:
        self.ran("gather, one call per length", fused=False)
        out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
        rows, keys = spans(cu_seqlens_q), spans(cu_seqlens_k)
        lengths = [(a.stop - a.start, b.stop - b.start) for a, b in zip(rows, keys, strict=True)]
        for (queries, length), members in alike(lengths).items():
            if queries and length:
                at_q, at_k = (
                    (torch.tensor([starts[m].start for m in members])[:, None] + torch.arange(n)).flatten().to(q.device)
                    for starts, n in ((rows, queries), (keys, length))
                )
                batch = (
                    t.index_select(0, at).unflatten(0, (len(members), -1))
                    for t, at in ((q, at_q), (k, at_k), (v, at_k))
                )
                q_batch, k_batch, v_batch = (t.transpose(1, 2) for t in batch)
                result = self.attend(q_batch, k_batch, v_batch, scale, causal, window, None)
                out.index_copy_(0, at_q, result.transpose(1, 2).flatten(0, 1))
        return out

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
    ) -> Tensor:
        self.ran("gather, one call per length", fused=False)
        out = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
        for length, members in alike(seq_lens.tolist()).items():
            if length:
                rows = torch.tensor(members).to(q.device)
                blocks = block_table.index_select(0, rows)[:, : -(-length // k_cache.shape[1])].flatten()
                keys = slice(0 if window is None else max(0, length - window), length)
                k, v = (
                    cache.index_select(0, blocks).reshape(len(members), -1, *cache.shape[2:])[:, keys].transpose(1, 2)
                    for cache in (k_cache, v_cache)
                )
                result = self.attend(q.index_select(0, rows)[:, :, None], k, v, scale, False, None, None)
                out.index_copy_(0, rows, result[:, :, 0])
        return out

    def write_kv_cache(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
        self.ran("index_put_", fused=False)
        # Sorted out on the host, as engines do: a shape that depends on values stalls a device, or leaves it.
        slots, size = slots.cpu().long(), k_cache.shape[1]
        live = (slots >= 0).nonzero()[:, 0]
        rows, block, offset = (t.to(k.device) for t in (live, slots[live] // size, slots[live] % size))
        k_cache[block, offset], v_cache[block, offset] = k.index_select(0, rows), v.index_select(0, rows)
