"""Faults and correct variants of paged attention alone: its table, its new tokens, and quantized and large caches."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Replacement, add, fault, through, variant
from conformance.ops.attention.pages import blocks_needed
from conformance.oracle.grids import E4M3, E5M2, FNUZ


def paging(name: str, kind: str, change: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """`change(table, lengths, block size)` gives the table and lengths that the plain kernel gets."""

    def kernel(
        plain: Replacement, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **kwargs: Any
    ) -> Any:
        return plain(q, k, v, *change(table, lengths, k.shape[1]), **kwargs)

    add(name, kind, "failed", {"paged_attention": kernel})


def without_full_last_block(table: Tensor, lengths: Tensor, block: int) -> tuple[Tensor, Tensor]:
    is_dropped = (lengths % block == 0) & (lengths > block)
    return table, lengths - block * is_dropped


paging("length_rounded_up", "padding", lambda table, n, block: (table, blocks_needed(n, block) * block))
paging("full_last_block_dropped", "shape", without_full_last_block)
paging("block_id_in_15_bits", "int32", lambda table, n, block: (table % 32768, n))
paging("blocks_taken_in_id_order", "dropped", lambda table, n, block: (table.sort().values, n))
paging("first_16384_keys", "shape", lambda table, n, block: (table, n.clamp(max=16384)))


@fault("paged_attention", "convention")
def window_one_longer(plain: Replacement, *args: Tensor, scale: float, window: int | None = None) -> Any:
    return plain(*args, scale=scale, window=window and window + 1)


def whole_blocks(hidden: float) -> Replacement:
    """Gathers whole blocks and hides stale slots by a bias, as Gaudi's decode does."""

    def kernel(
        _: Replacement,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        table: Tensor,
        lengths: Tensor,
        *,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        out = torch.zeros(q.shape, dtype=q.dtype)
        for row, length in enumerate(lengths.tolist()):
            blocks = table[row, : math.ceil(length / k_cache.shape[1])]
            k, v = (cache[blocks].flatten(0, 1).transpose(0, 1).float() for cache in (k_cache, v_cache))
            key = torch.arange(k.shape[1])
            bias = torch.where((key < length) & (key >= length - (window or length)), 0.0, hidden)
            scores = q[row].float().unflatten(0, (len(k), -1)) @ k.mT * scale + bias
            out[row] = (through(F.softmax(scores, -1), q.dtype) @ v).flatten(0, 1)
        return out

    return kernel


def nan_as_1000(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    """`edges.nan-slots` excuses a NaN, and no other garbage."""
    out = plain(*args, **kwargs)
    return out + 1000 if args[1].isnan().all(-1).any() else out


add("stale_slots_biased_by_1e4", "padding", "failed", {"paged_attention": whole_blocks(-1e4)})
add("nan_slots_become_large", "padding", "failed", {"paged_attention": nan_as_1000})
add("nan_slots_leak", "padding", "degraded", {"paged_attention": whole_blocks(-math.inf)})
add("whole_blocks", "MUST only", "passed-or-degraded", {"paged_attention": whole_blocks(-math.inf)})


def positioning(op: str, name: str, kind: str, rule: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """Each query as a decode of its own.

    `rule(its number, its sequence's queries, the sequence's length)` gives the last key that it sees.
    """

    def kernel(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
        *caches, table, lengths = args
        if (totals := kwargs.pop("cu_seqlens_q", None)) is not None:
            counts = totals.diff()
            owner = torch.repeat_interleave(counts)
            last = rule(torch.arange(len(q)) - totals[owner], counts[owner], lengths[owner])
            table, lengths = table[owner], (last + 1).clamp(min=0)
        return plain(q, *caches, table, lengths, **kwargs)

    add(name, kind, "failed", {op: kernel})


new_tokens = partial(positioning, "paged_attention")
new_tokens("new_tokens_see_each_other", "convention", lambda i, n, length: length - 1)
new_tokens("new_tokens_from_the_start", "convention", lambda i, n, length: i)
new_tokens("new_tokens_in_pairs", "convention", lambda i, n, length: length - n + (i | 1).minimum(n - 1))
new_tokens("position_restarts_at_64", "convention", lambda i, n, length: length - n + i % 64)


def reading(name: str, kind: str, dtype: torch.dtype, change: Callable[[Tensor], Tensor]) -> None:
    """`change(codes)` gives what the kernel takes a small cache of this dtype to hold."""

    def kernel(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Tensor, **kwargs: Any) -> Any:
        if k.dtype == dtype and k.numel() < 1 << 30:
            k, v = change(k), change(v)
        return plain(q, k, v, *args, **kwargs)

    add(name, kind, "failed", {"paged_attention": kernel})


reading("fnuz_read_as_e4m3fn", "dtype", FNUZ, lambda t: t.view(E4M3))
reading("e5m2_read_as_e4m3fn", "dtype", E5M2, lambda t: t.view(E4M3))
reading("int8_read_unsigned", "dtype", torch.int8, lambda t: t.view(torch.uint8))
reading("e4m3_read_up_to_240", "range", E4M3, lambda t: t.float().clamp(-240, 240))
reading("subnormal_codes_are_zero", "special", E4M3, lambda t: t.float() * (t.float().abs() >= 2.0**-6))


@variant("paged_attention")
def scales_folded(plain: Replacement, q: Tensor, *args: Tensor, scale: float, **kwargs: Any) -> Any:
    """The codes go in as they are. One scale joins the scores', and the other multiplies the float32 result."""
    if "k_scale" not in kwargs:
        return plain(q, *args, scale=scale, **kwargs)
    out = plain(q.float(), *args, scale=scale * kwargs["k_scale"], **kwargs | {"k_scale": 1.0, "v_scale": 1.0})
    return (out * kwargs["v_scale"]).to(q.dtype)


@fault("paged_attention", "padding")
def padded_rows_join_the_last(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    """Rows of length 0 take part in the last live row's sum, with a weight of 0."""
    *_, lengths = args
    live = int(lengths.count_nonzero())
    out = plain(q, *args, **kwargs)
    if "cu_seqlens_q" not in kwargs and 0 < live < len(q):
        out[live - 1] += 0 * q[-1]
    return out


@fault("paged_attention", "shape", report="https://github.com/flashinfer-ai/flashinfer/issues/4347")
def pages_of_256_end_at_4096(
    plain: Replacement, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, **kwargs: Any
) -> Any:
    """Only the first 16 pages and the last count."""
    if k.shape[1] == 256 and table.shape[1] > 17:
        skipped = ((lengths - 1) // 256 - 16).clamp(min=0)
        last = table.gather(1, 16 + skipped[:, None].long())
        table, lengths = torch.cat([table[:, :16], last], 1), lengths - 256 * skipped
    return plain(q, k, v, table, lengths, **kwargs)


def wrapping(limit: Callable[[Tensor], int]) -> Replacement:
    """A block's offset in elements is taken modulo `limit(cache)`."""

    def kernel(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, table: Tensor, *args: Tensor, **kwargs: Any) -> Any:
        block_elements = math.prod(k.shape[1:])
        offsets = table.long() * block_elements % limit(k)
        return plain(q, k, v, (offsets // block_elements).int(), *args, **kwargs)

    return kernel


add("offset_wraps_at_2_to_31", "int32", "failed", {"paged_attention": wrapping(lambda k: 1 << 31)})
add("offset_wraps_at_2_to_32", "int32", "failed", {"paged_attention": wrapping(lambda k: 1 << 32)})
add("bytes_wrap_at_2_gib", "int32", "failed", {"paged_attention": wrapping(lambda k: (1 << 31) // k.element_size())})
