"""Reported faults of latent and sparse attention, and of the indexer."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Replacement, fault
from conformance.field.common import (
    AITER,
    BAD_LAUNCH,
    FLASHINFER,
    GRID_LIMIT,
    ILLEGAL_ACCESS,
    SGLANG,
    VLLM,
    Request,
    filled,
    first_index_past,
    garbled,
    last_offset,
    most_queries,
    nan_after_the_end,
    raise_if,
    rows_reading,
    rows_where,
)

latent_fault = partial(fault, "latent_attention")


def is_sparse(options: dict[str, Any]) -> bool:
    return options.get("indices") is not None


def is_dense_decode(options: dict[str, Any]) -> bool:
    return not is_sparse(options) and most_queries(options) == 1


@latent_fault("special", report=f"{VLLM}/pull/48366")
def sixteen_leading_pads_give_nan(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A query whose first 16 indices are all padding starts from a maximum of -inf, and comes out as NaN."""
    out = plain(*args, **options)
    return filled(out, (options["indices"][:, :16] < 0).all(-1), math.nan) if is_sparse(options) else out


@latent_fault("special", "degraded", report=f"{FLASHINFER}/pull/942")
def rest_of_the_last_page_loaded(
    plain: Replacement, q: Tensor, cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """A NaN that an earlier request left in the unused part of the last page spreads to the whole output."""
    out = plain(q, cache, table, lens, **options)
    if is_sparse(options):
        return out
    return filled(out, rows_where(table, lens, options, lambda request: nan_after_the_end(request, cache)), math.nan)


@latent_fault("special", "degraded", report=f"{AITER}/pull/4245")
def tail_of_a_tile_reads_slot_0(
    plain: Replacement, q: Tensor, cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """The unused end of the last tile is loaded from slot 0 and given weight 0, so a NaN in that slot spreads.

    Guess: a tile is 32 keys.
    """
    out = plain(q, cache, table, lens, **options)
    if most_queries(options) == 1 and cache[:1, :1].isnan().any():
        filled(out, rows_where(table, lens, options, lambda request: request.length % 32), math.nan)
    return out


@latent_fault("int32", report=f"{FLASHINFER}/pull/3136")
def page_offset_wraps_at_32_bits(
    plain: Replacement, q: Tensor, cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """The offset of a page is an unsigned product, so pages past 2^32 elements are read from elsewhere."""
    rows = rows_reading(first_index_past(2**32, cache.stride(0)), cache, table, lens, options)
    return filled(plain(q, cache, table, lens, **options), rows, 0)


@latent_fault("int32", "raises", report=f"{AITER}/pull/4474")
def large_cache_path_multiplies_in_int32(
    plain: Replacement, q: Tensor, cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """The path that exists for large caches still computes a signed offset, and faults past 2^31 elements."""
    raise_if(rows_reading(first_index_past(2**31, cache.stride(0)), cache, table, lens, options), ILLEGAL_ACCESS)
    return plain(q, cache, table, lens, **options)


@latent_fault("int32", report=f"{AITER}/pull/4673")
def offset_width_chosen_by_logical_size(
    plain: Replacement, q: Tensor, cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """A strided cache of under 2 GiB gets 32-bit offsets, and the sparse gather reads zeros past 2 GiB of its span."""
    out = plain(q, cache, table, lens, **options)
    reach = 2**31 // cache.element_size()  # In elements.
    if is_sparse(options) and cache.numel() < reach <= last_offset(cache):
        block = first_index_past(reach, cache.stride(0))
        filled(out, rows_reading(block, cache, table, lens, options), 0)
    return out


@latent_fault("shape", report=f"{AITER}/pull/3641")
def empty_last_split_is_consumed(
    plain: Replacement, q: Tensor, cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """Rounding the size of a split up can leave the last one empty, and its stale result is merged all the same.

    Guess: there are 16 splits.
    """

    def last_split_is_empty(request: Request) -> bool:
        split = math.ceil(request.length / 16)
        return 15 * split >= request.length

    out = plain(q, cache, table, lens, **options)
    if is_dense_decode(options):
        garbled(out, rows_where(table, lens, options, last_split_is_empty))
    return out


@latent_fault("shape", "raises", report=f"{AITER}/pull/2983")
def thirty_two_heads_store_through_null(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """The bfloat16 decode kernel for 32 heads, a shard of a quarter, is given no pointer for its unsplit output.

    Guess: the keys are never split.
    """
    raise_if(len(q) and q.shape[1] == 32 and q.dtype == torch.bfloat16 and most_queries(options) == 1, ILLEGAL_ACCESS)
    return plain(q, *args, **options)


@latent_fault("effects", "raises", report=f"{AITER}/pull/3391")
def short_last_draft_stores_a_whole_tile(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """Drafts that fit a tile of 64 rows store all of it, so a last sequence with fewer queries overruns the output."""
    longest = most_queries(options)
    if longest > 1 and longest * q.shape[1] <= 64:
        raise_if(0 < options["cu_seqlens_q"].diff()[-1] < longest, ILLEGAL_ACCESS)
    return plain(q, *args, **options)


@latent_fault("shape", report=f"{SGLANG}/pull/19247")
def persistent_decode_lacks_128_heads(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """An unsharded model brings 128 heads to a decode kernel that was written for fewer.

    Guess: the first 16 heads are right.
    """
    out = plain(q, *args, **options)
    if is_dense_decode(options) and q.shape[1] == 128:
        garbled(out[:, 16:])
    return out


@latent_fault("shape", "raises", report=f"{SGLANG}/issues/29453")
def sparse_queries_on_the_third_grid_axis(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """Each query of a sparse prefill is a block on a short axis of the grid, so 65,536 of them fail to launch."""
    raise_if(is_sparse(options) and len(q) > GRID_LIMIT, BAD_LAUNCH)
    return plain(q, *args, **options)


@fault("index_scores", "int32", report=f"{AITER}/pull/4244")
def score_rows_past_2_gib_unwritten(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Stores past 2^31 bytes of the result are dropped: at a million positions, from row 512 on."""
    out = plain(*args, **options)
    return filled(out, slice(first_index_past(2**31, 4 * out.shape[1]), None), 0)


@fault("index_scores", "int32", "raises", report=f"{VLLM}/pull/46222")
def indexer_block_offset_goes_negative(
    plain: Replacement, q: Tensor, weights: Tensor, cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """Gathering a block that lies 2^31 elements into a cache with wide strides faults."""
    raise_if(rows_reading(first_index_past(2**31, cache.stride(0)), cache, table, lens, options), ILLEGAL_ACCESS)
    return plain(q, weights, cache, table, lens, **options)
