"""Reported faults of dense and packed attention, and of the merge."""

import math
from typing import Any

import torch
from torch import Tensor

from backends.kernels import spans, visible_keys
from conformance.faults import Replacement, fault, remembered
from conformance.field.common import (
    AITER,
    ASCEND,
    FLASH_ATTENTION,
    FLASHINFER,
    HANG,
    ILLEGAL_ACCESS,
    MISALIGNED,
    PYTORCH,
    VLLM,
    XPU,
    as_contiguous,
    filled,
    first,
    first_index_past,
    garbled,
    raise_if,
)

UNPAGED = ["attention", "varlen_attention"]


def sequences(args: tuple[Tensor, ...]) -> list[tuple[slice, slice]]:
    """The query rows and key rows of each sequence of a packed call that has queries."""
    *_, cu_seqlens_q, cu_seqlens_k = args
    pairs = zip(spans(cu_seqlens_q), spans(cu_seqlens_k), strict=True)
    return [(rows, keys) for rows, keys in pairs if count(rows)]


def count(rows: slice) -> int:
    return rows.stop - rows.start


def without_keys(args: tuple[Tensor, ...]) -> list[slice]:
    """The query rows of each sequence that has no keys."""
    return [rows for rows, keys in sequences(args) if not count(keys)]


def fill_with_lse(out: Any, rows: slice, value: float, lse: float) -> None:
    filled(out, rows, value)
    if isinstance(out, tuple):
        out[1][rows] = lse


@fault("attention", "special", report=f"{PYTORCH}/pull/130014")
def hidden_first_tile_gives_nan(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """A query whose mask hides the whole first tile of keys subtracts -inf from -inf, and never recovers.

    Guess: a tile is 512 keys.
    """
    out = plain(q, k, v, **options)
    window, mask = options.get("window"), options.get("mask")
    if k.shape[2] <= 512 or (window is None and mask is None):
        return out
    seen = visible_keys(q.shape[2], k.shape[2], options.get("causal", False), window, mask, q.device)
    assert seen is not None
    starts_late = ~seen[..., :512].any(-1) & seen[..., 512:].any(-1)
    return filled(out, starts_late.expand(q.shape[:3]), math.nan)


@fault("attention", "int32", report=f"{PYTORCH}/pull/187225")
def mask_row_offset_wraps_at_32_bits(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Queries whose row of the mask starts past 2^32 elements use another row."""
    out, mask = plain(*args, **options), options.get("mask")
    if mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
        garbled(out[:, :, first_index_past(2**32, mask.stride(-2)) :])
    return out


@fault("attention", "layout", report=f"{PYTORCH}/issues/191937")
def broadcast_keys_one_past_a_tile(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """With a mask, keys that are expanded over the heads give wrong values when they number 32n + 1.

    Guess: the lone last key is lost.
    """
    mask, keys = options.get("mask"), k.shape[2]
    if mask is not None and k.stride(1) == 0 and keys > 1 and keys % 32 == 1:
        options["mask"] = mask & (torch.arange(keys) < keys - 1)
    return plain(q, k, v, **options)


@fault("attention", "layout", "raises", report=f"{PYTORCH}/issues/183484")
def aligned_kernel_chosen_by_strides_alone(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """The vector kernel is chosen for aligned strides, though q, k or v starts off a 16-byte boundary."""
    aligned_rows = all(t.stride(-1) == 1 and t.stride(-2) * t.element_size() % 16 == 0 for t in args)
    raise_if(aligned_rows and any(t.storage_offset() * t.element_size() % 16 for t in args), MISALIGNED)
    return plain(*args, **options)


@fault("attention", "shape", report=f"{PYTORCH}/pull/193632")
def negative_diagonal_is_unsigned(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """With more queries than keys, the tile of queries in which the causal diagonal starts has no mask.

    Guess: a tile is 64 queries.
    """
    out, surplus = plain(q, k, v, **options), q.shape[2] - k.shape[2]
    if options.get("causal") and surplus > 0 and surplus % 64:
        tile = slice(surplus // 64 * 64, surplus // 64 * 64 + 64)
        out[:, :, tile] = plain(q, k, v, **options | {"causal": False, "window": None})[:, :, tile]
    return out


@fault("attention", "special", "degraded", report=f"{PYTORCH}/issues/141128")
def nan_query_taken_for_a_masked_row(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """A query that holds a NaN comes out as zeros."""
    return filled(plain(q, *args, **options), q.isnan().any(-1), 0)


@fault(UNPAGED, "layout", report=f"{FLASH_ATTENTION}/pull/2666")
def head_256_assumes_packed_tokens(
    plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any
) -> Any:
    """The kernel for heads of 256 derives its strides from the shapes, which is wrong for a slice of a projection."""
    if q.shape[-1] == 256:
        q, k, v = (t if t.transpose(-2, -3).is_contiguous() else as_contiguous(t) for t in (q, k, v))
    return plain(q, k, v, *args, **options)


@fault("attention", "int32", "raises", report=f"{FLASH_ATTENTION}/pull/2662", depth="full")
def bytes_of_one_head_overflow(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """A causal call faults once the keys and values of one head take 2^31 bytes."""
    size = k.shape[2] * (k.shape[3] + v.shape[3]) * k.element_size()
    raise_if(options.get("causal") and size >= 2**31, ILLEGAL_ACCESS)
    return plain(q, k, v, **options)


@fault(UNPAGED, "shape", "raises", report=f"{FLASH_ATTENTION}/pull/2515")
def split_count_divides_by_no_queries(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """With no queries at all, the choice of how to split the keys divides by zero."""
    raise_if(not q.numel(), "division by zero")
    return plain(q, *args, **options)


@fault("varlen_attention", "shape", report=f"{FLASH_ATTENTION}/commit/a3a257c71de8600a9388cd8c35a96f959d1d2f64")
def keyless_sequence_zeroes_its_neighbours(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A sequence without keys stores whole tiles of zeros, over the rows of the sequences after it.

    Guess: a tile is 128 queries.
    """
    out = plain(*args, **options)
    for rows in without_keys(args):
        fill_with_lse(out, slice(rows.stop, rows.stop + -count(rows) % 128), 0, -math.inf)
    return out


@fault("varlen_attention", "unwritten", report=f"{FLASHINFER}/pull/3779")
def keyless_sequence_keeps_stale_lse(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Nothing is written for a sequence that has queries but no keys, so a later merge gives it weight."""
    out = plain(*args, **options)
    for rows in without_keys(args):
        fill_with_lse(out, rows, 1, 1)
    return out


@fault("varlen_attention", "special", report=f"{AITER}/pull/1442")
def keyless_sequence_has_nan_lse(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A sequence that has queries but no keys gets NaN for its output and its log-sum-exp."""
    out = plain(*args, **options)
    for rows in without_keys(args):
        fill_with_lse(out, rows, math.nan, math.nan)
    return out


@fault("varlen_attention", "shape", "raises", report=f"{FLASHINFER}/pull/1198")
def keyless_sequence_never_finishes(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """The epilogue waits for ever for a sequence that has queries but no keys."""
    raise_if(without_keys(args), HANG)
    return plain(*args, **options)


@fault("varlen_attention", "unwritten", "degraded", report=f"{FLASHINFER}/pull/1533")
def queries_before_the_first_key_skipped(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """In a causal sequence with more queries than keys, the rows that see nothing keep what the buffer held."""
    out = plain(*args, **options)
    for rows, keys in sequences(args):
        if options.get("causal") and 0 < count(keys) < count(rows):
            filled(out, slice(rows.start, rows.stop - count(keys)), 1)
    return out


@fault("varlen_attention", "shape", report=f"{FLASHINFER}/pull/1148")
def causal_bound_rounds_down_for_odd_groups(
    plain: Replacement, q: Tensor, k: Tensor, v: Tensor, *totals: Tensor, **options: Any
) -> Any:
    """Where a tile of 128 (query, head) pairs ends inside a query whose key opens a tile of 64, it misses that key.

    Guess: the sizes of the two tiles.
    """
    out, group = plain(q, k, v, *totals, **options), q.shape[1] // k.shape[1]
    if not options.get("causal") or 128 % group == 0:
        return out
    for rows, keys in sequences(totals):
        for tile_end in range(128, count(rows) * group, 128):
            query, heads_in_tile = divmod(tile_end, group)
            position = count(keys) - count(rows) + query
            if heads_in_tile and position > 0 and position % 64 == 0:
                window = options.get("window")
                oldest = max(0, position + 1 - window) if window else 0
                row = rows.start + query
                earlier = slice(keys.start + oldest, keys.start + position)
                ends = torch.tensor([[0, 1], [0, count(earlier)]], dtype=torch.int32)
                short = first(plain(q[row : row + 1], k[earlier], v[earlier], *ends, **options))
                heads = torch.arange(q.shape[1]) % group < heads_in_tile
                first(out)[row, heads] = short[0, heads]
    return out


@fault("varlen_attention", "int32", "raises", report=f"{FLASHINFER}/pull/2134")
def packed_keys_count_overflows(plain: Replacement, q: Tensor, k: Tensor, *args: Tensor, **options: Any) -> Any:
    """The number of elements of k serves as a 32-bit stride, and 2^31 of them make the launch fail."""
    raise_if(k.numel() >= 2**31, "cannot build the descriptor: invalid argument")
    return plain(q, k, *args, **options)


@fault(["varlen_attention", "paged_attention"], "history", report=f"{FLASHINFER}/pull/4014")
def cached_plan_keeps_its_first_scale(plain: Replacement, *args: Tensor, scale: float, **options: Any) -> Any:
    """The scale is compiled into a plan that is looked up without it, so equal shapes reuse the first one."""
    key = tuple((t.shape, t.dtype) for t in args), options.get("causal"), options.get("lse")
    return plain(*args, scale=remembered.setdefault(key, scale), **options)


@fault("varlen_attention", "unwritten", report=f"{XPU}/pull/434")
def lse_stored_by_one_lane(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """One lane stores the log-sum-exp of a whole subgroup's queries, though it holds only the first.

    Guess: a subgroup has 16 queries, and all get the first one's value.
    """
    out = plain(*args, **options)
    if options.get("lse"):
        _, lse = out
        for rows, _ in sequences(args):
            lse[rows] = lse[rows][torch.arange(count(rows)) // 16 * 16]
    return out


@fault("varlen_attention", "shape", report=f"{ASCEND}/pull/6803")
def causal_mask_built_for_2048(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """The causal mask has a fixed size, and a longer prompt reads past it.

    Guess: only the queries past position 2048 are wrong.
    """
    out = plain(*args, **options)
    if options.get("causal"):
        for rows, keys in sequences(args):
            garbled(out, slice(max(rows.start, rows.stop - count(keys) + 2048), rows.stop))
    return out


@fault("varlen_attention", "dropped", report=f"{ASCEND}/pull/8508")
def prefill_mode_has_no_window(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """The vendor's kernel is called in its plain causal mode, so a prompt longer than the window sees every key.

    Guess: the report names the mode and repeated text, not what the mode does with a window.
    """
    return plain(*args, **options | {"window": None})


@fault("merge_attention", "layout", report=f"{VLLM}/pull/18807")
def merge_reads_sliced_heads_as_whole(
    plain: Replacement, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, **options: Any
) -> Any:
    """Parts that are slices of wider heads, as padded values leave, are read as if they were contiguous."""
    return plain(as_contiguous(out_a), lse_a, as_contiguous(out_b), lse_b, **options)


@fault("merge_attention", "special", report=f"{VLLM}/issues/27491")
def two_empty_parts_merge_to_nan(
    plain: Replacement, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, **options: Any
) -> Any:
    """Where neither part saw a key, the output and the log-sum-exp are NaN."""
    out, lse = plain(out_a, lse_a, out_b, lse_b, **options)
    empty = lse_a.isneginf() & lse_b.isneginf()
    return filled(out, empty, math.nan), filled(lse, empty, math.nan)
