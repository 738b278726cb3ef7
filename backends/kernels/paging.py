"""Reading and writing paged caches, also in shapes that do not depend on the lengths."""

import torch
from torch import Tensor

from backends.kernels.common import gathered

#: Elements of the keys that are gathered at a time, where each query gets its own.
GATHERED = 1 << 22


def indexable(t: Tensor) -> Tensor:
    """fp8 as bytes for torch's own kernels, which index it only in late releases. A lazy device has no such view."""
    is_fp8 = t.is_floating_point() and t.element_size() == 1
    return t.view(torch.uint8) if is_fp8 and t.device.type in ("cpu", "cuda", "npu") else t


def read_blocks(cache: Tensor, blocks: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    content = indexable(cache).index_select(0, blocks)
    if content.dtype != cache.dtype:
        content = content.view(cache.dtype)
    return content if scale is None else (content.float() * scale).to(dtype)


def encoded(t: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    """Tokens as a cache of this dtype stores them."""
    if scale is None:
        return t
    quotient = t.float() / scale
    if dtype == torch.int8:
        return quotient.round().clamp(-128, 127).to(dtype)
    return quotient.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def per_query(count: int, block_table: Tensor, seq_lens: Tensor, cu_seqlens_q: Tensor | None) -> tuple[Tensor, Tensor]:
    """The table and the lengths of the same batch, with each of its queries a sequence of its own."""
    if cu_seqlens_q is None:
        return block_table, seq_lens
    query = torch.arange(count, device=seq_lens.device)
    ends = cu_seqlens_q[1:]
    owner = (query[:, None] >= ends).sum(1)
    return block_table.index_select(0, owner), (seq_lens - ends).index_select(0, owner) + query + 1


def within_window(block_table: Tensor, lengths: Tensor, window: int | None, size: int) -> tuple[Tensor, Tensor]:
    """The table and the lengths without the blocks that have left the window."""
    if window is None:
        return block_table, lengths
    first = (lengths - window).clamp(min=0) // size
    width = min(window // size + 2, block_table.shape[1])  # A window may start and end within a block.
    columns = first[:, None] + torch.arange(width, device=lengths.device)
    return gathered(block_table, columns.clamp(max=block_table.shape[1] - 1)), lengths - first * size


def few_at_a_time(queries: int, gathered_each: int) -> list[slice]:
    step = max(1, GATHERED // gathered_each)
    return [slice(start, start + step) for start in range(0, queries, step)]


def visible_slots(cache: Tensor, block_table: Tensor, lengths: Tensor, window: int | None = None) -> Tensor:
    """`[B,keys]`: which slots of its whole table each sequence's last query sees."""
    key = torch.arange(block_table.shape[1] * cache.shape[1], device=lengths.device)
    ends = lengths[:, None]
    return key < ends if window is None else (key < ends) & (key >= ends - window)


def read_tables(cache: Tensor, block_table: Tensor, visible: Tensor, scale: float | None, dtype: torch.dtype) -> Tensor:
    """`[B,keys,...]`, with zeros in the slots that are not visible, which may hold NaN."""
    is_used = visible.unflatten(1, (-1, cache.shape[1])).any(2)
    content = read_blocks(cache, (block_table * is_used).flatten(), scale, dtype)
    content = content.reshape(*visible.shape, *cache.shape[2:])
    return content.masked_fill_(~visible.view(*visible.shape, *[1] * (cache.dim() - 2)), 0.0)
