"""Reported faults of paged attention."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backends.kernels import visible_keys
from conformance.faults import Replacement, fault
from conformance.field.common import (
    AITER,
    BAD_LAUNCH,
    FLASH_ATTENTION,
    FLASHINFER,
    GAUDI,
    HPU_EXTENSION,
    ILLEGAL_ACCESS,
    SGLANG,
    VLLM,
    XPU,
    Request,
    filled,
    first_index_past,
    garbled,
    most_queries,
    nan_after_the_end,
    raise_if,
    requests,
    rows_reading,
    rows_where,
    with_strides,
)

#: From how many keys a kernel is taken to split a sequence among its blocks. The real number depends on the card.
SPLIT_FROM = 1024

paged_fault = partial(fault, "paged_attention")


def raw_scores(q: Tensor, k_cache: Tensor, request: Request, start: int) -> Tensor:
    """`[Hkv, group, queries, keys]` from this key on, before any scale."""
    keys = request.read(k_cache, start, request.length)
    grouped = q[request.rows].float().unflatten(1, (k_cache.shape[2], -1))
    return torch.einsum("qhgd,khd->hgqk", grouped, keys)


def window_start(request: Request, options: dict[str, Any]) -> int:
    """The oldest key that any query of the sequence sees."""
    window = options.get("window")
    return 0 if window is None else max(0, request.length - request.queries + 1 - window)


def rows_with(args: tuple[Tensor, ...], options: dict[str, Any], hit: Callable[[Request], object]) -> list[int]:
    *_, block_table, seq_lens = args
    return rows_where(block_table, seq_lens, options, hit)


@paged_fault("range", report=f"{VLLM}/pull/56579")
def soft_cap_from_two_exponentials(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """tanh is a ratio of exponentials, which is NaN for a score beyond 88.7 times the cap."""
    out = plain(q, k_cache, v_cache, table, lens, **options)
    if not options.get("softcap"):
        return out
    factor = options["scale"] * (options.get("k_scale") or 1.0) / options["softcap"]
    for request in requests(table, lens, options):
        start = window_start(request, options)
        overflows = (raw_scores(q, k_cache, request, start) * factor).abs() > 88.7
        seen = visible_keys(request.queries, request.length - start, True, options.get("window"), None, q.device)
        assert seen is not None
        filled(out[request.rows], (overflows & seen).any(-1).flatten(0, 1).T, math.nan)
    return out


@paged_fault("special", "degraded", report=f"{VLLM}/pull/30887")
def values_before_the_window_loaded(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Values just before the window are loaded and given weight 0, so a NaN in a freed slot spreads.

    Guess: a tile is 32 keys.
    """
    _, _, v_cache, _, _ = args

    def hit(request: Request) -> bool:
        start = window_start(request, options)
        return start > 0 and bool(request.read(v_cache, start // 32 * 32, start).isnan().any())

    return filled(plain(*args, **options), rows_with(args, options, hit), math.nan)


@paged_fault("special", "degraded", report=f"{VLLM}/pull/53856")
def values_after_the_end_loaded(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A decode step multiplies the unused values of the last block by 0, so a NaN among them spreads."""
    _, _, v_cache, _, _ = args
    rows = rows_with(args, options, lambda request: request.queries == 1 and nan_after_the_end(request, v_cache))
    return filled(plain(*args, **options), rows, math.nan)


@paged_fault("layout", "raises", report=f"{VLLM}/pull/40737")
def odd_stride_on_a_single_kv_head(
    plain: Replacement, q: Tensor, k_cache: Tensor, *args: Tensor, **options: Any
) -> Any:
    """With one KV head, that axis may have any stride, and one that is no multiple of 16 bytes faults."""
    odd = k_cache.stride(2) * k_cache.element_size() % 16
    raise_if(k_cache.shape[2] == 1 and odd, "an illegal instruction was encountered")
    return plain(q, k_cache, *args, **options)


@paged_fault("layout", "raises", report=f"{VLLM}/pull/32417")
def one_query_cut_from_a_projection(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """A single query row keeps the stride of its fused projection even after `contiguous`, and is refused.

    Guess: the server that fails to start does so with a clean error.
    """
    raise_if(len(q) == 1 and q.is_contiguous() and q.stride(0) != q.numel(), "unexpected query stride")
    return plain(q, *args, **options)


@paged_fault("int32", "raises", report=f"{SGLANG}/pull/9344")
def slot_times_stride_goes_negative(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """Reading a key that lies 2^31 elements into the cache faults."""
    raise_if(rows_reading(first_index_past(2**31, k_cache.stride(0)), k_cache, table, lens, options), ILLEGAL_ACCESS)
    return plain(q, k_cache, v_cache, table, lens, **options)


@paged_fault("int32", report=f"{AITER}/pull/3211")
def block_ids_cut_to_16_bits(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """Blocks from number 65,536 on are read from the start of the cache."""
    return plain(q, k_cache, v_cache, torch.where(table > 65535, table % 65536, table), lens, **options)


@paged_fault("int32", report=f"{AITER}/pull/2893")
def prefill_reaches_only_4_gib(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """The kernel for several queries has 32-bit byte offsets, which wrap in a cache of more than 4 GiB."""
    out = plain(q, k_cache, v_cache, table, lens, **options)
    block = first_index_past(2**32, k_cache.stride(0) * k_cache.element_size())
    return garbled(out, rows_reading(block, k_cache, table, lens, options)) if most_queries(options) > 1 else out


@paged_fault("int32", report=f"{XPU}/pull/459")
def cache_height_has_24_bits(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """The cache is addressed as rows of one token, and row numbers wrap at 2^24."""
    block = first_index_past(2**24, k_cache.stride(0) // max(k_cache.stride(1), 1))
    out = plain(q, k_cache, v_cache, table, lens, **options)
    return garbled(out, rows_reading(block, k_cache, table, lens, options))


@paged_fault("layout", report=f"{AITER}/pull/3498")
def block_stride_derived_from_slots(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, *args: Tensor, **options: Any
) -> Any:
    """Blocks are taken to be adjacent, which they are not where keys and values alternate block by block."""
    caches = (with_strides(c, c.shape[1] * c.stride(1), *c.stride()[1:]) for c in (k_cache, v_cache))
    return plain(q, *caches, *args, **options)


@paged_fault("shape", report=f"{AITER}/pull/2273")
def large_batch_kernel_knows_only_head_128(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """An int8 cache, or more heads in a step than twice the card's 304 units, selects a kernel for heads of 128."""
    out = plain(q, *args, **options)
    k_cache, *_ = args
    selected = k_cache.dtype == torch.int8 or q.shape[0] * q.shape[1] > 2 * 304
    return garbled(out) if selected and most_queries(options) == 1 and q.shape[2] != 128 else out


@paged_fault("special", report=f"{XPU}/pull/514")
def sink_added_before_the_maximum_is_known(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """In a decode step, the sink is measured against one subgroup's maximum, which a window can leave at -inf.

    Guess: that happens when the window starts past the first 16 keys of a tile of 64.
    """
    out = plain(*args, **options)
    if options.get("sinks") is None or most_queries(options) > 1:
        return out
    return filled(out, rows_with(args, options, lambda request: window_start(request, options) % 64 >= 16), math.nan)


@paged_fault("shape", report=f"{XPU}/pull/181")
def causal_decode_adds_a_tile_of_keys(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A decode step uses the causal bound of a whole tile of queries, and so sees stale slots.

    Guess: up to 8 of them, within the last block.
    """
    q, k_cache, v_cache, table, lens = args
    if most_queries(options) == 1:
        lens = lens + (-lens % k_cache.shape[1]).clamp(max=8)
    return plain(q, k_cache, v_cache, table, lens, **options)


@paged_fault("dropped", report=f"{HPU_EXTENSION}/commit/5d2ee1a60d20c63cd2f1b017fc9b3052b28016d2")
def block_bias_never_added(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A decode step omits the bias that hides the rest of the last block."""
    q, k_cache, v_cache, table, lens = args
    if most_queries(options) == 1:
        lens = lens + -lens % k_cache.shape[1]
    return plain(q, k_cache, v_cache, table, lens, **options)


@paged_fault("precision", "degraded", report=f"{HPU_EXTENSION}/pull/71")
def decode_scores_kept_in_bfloat16(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """The plain decode step rounds scores to bfloat16 before the softmax, which hurts models with large scores."""
    out = plain(q, k_cache, v_cache, table, lens, **options)
    given = {name for name, value in options.items() if value is not None}
    if q.dtype != torch.bfloat16 or given - {"scale", "window"}:
        return out
    for request in requests(table, lens, options):
        start = window_start(request, options)
        scores = (raw_scores(q, k_cache, request, start) * options["scale"]).bfloat16().float()
        values = request.read(v_cache, start, request.length)
        out[request.rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2)
    return out


@paged_fault("shape", "raises", report=f"{XPU}/pull/409")
def decode_groups_end_at_16(plain: Replacement, q: Tensor, k_cache: Tensor, *args: Tensor, **options: Any) -> Any:
    """The decode kernel has no form for more than 16 query heads to a KV head."""
    raise_if(most_queries(options) == 1 and q.shape[1] > 16 * k_cache.shape[2], "no kernel for this ratio of heads")
    return plain(q, k_cache, *args, **options)


@paged_fault("dropped", report=f"{GAUDI}/pull/1546")
def context_taken_from_the_first_blocks(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """A prefill that follows cached context fetches the first blocks of the cache, whatever its table says."""
    table = table.clone()
    for request in requests(table, lens, options):
        if request.queries > 1:
            blocks = (request.length - request.queries) // k_cache.shape[1]
            request.table[:blocks] = torch.arange(blocks) % len(k_cache)
    return plain(q, k_cache, v_cache, table, lens, **options)


@paged_fault("shape", report=f"{FLASHINFER}/pull/3022")
def head_256_values_from_the_wrong_page(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """With heads of 256 and pages under 64, a decode step moves to the next page of values at the wrong time.

    Guess: every sequence of more than 32 keys is wrong.
    """
    out = plain(q, k_cache, v_cache, table, lens, **options)
    if q.shape[2] == 256 and k_cache.shape[1] < 64 and most_queries(options) == 1:
        garbled(out, rows_where(table, lens, options, lambda request: request.length > 32))
    return out


@paged_fault("shape", report=f"{FLASHINFER}/pull/4382")
def head_512_drafts_reduced_at_the_wrong_rows(plain: Replacement, q: Tensor, *args: Tensor, **options: Any) -> Any:
    """With heads of 512, 5 or more draft tokens and split keys, every request but the first is wrong.

    Guess: the length from which keys are split, and that drafts end at 16.
    """
    out = plain(q, *args, **options)
    if q.shape[2] == 512 and 5 <= most_queries(options) <= 16:
        garbled(out, rows_with(args, options, lambda request: request.rows.start and request.length >= SPLIT_FROM))
    return out


@paged_fault("shape", "raises", report=f"{FLASHINFER}/pull/3393")
def no_kernel_for_head_512_drafts(plain: Replacement, q: Tensor, k_cache: Tensor, *args: Tensor, **options: Any) -> Any:
    """Heads of 512 select a kernel that was never built when queries times group size is 33 to 64.

    Guess: the report has 5 to 8 queries in groups of 8; other ways to fill that tile fail alike.
    """
    tile = most_queries(options) * (q.shape[1] // k_cache.shape[2])
    raise_if(q.shape[2] == 512 and 32 < tile <= 64, "no such kernel")
    return plain(q, k_cache, *args, **options)


@paged_fault("shape", report=f"{FLASHINFER}/pull/1614")
def query_across_two_tiles_merged_as_one(
    plain: Replacement, q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, lens: Tensor, **options: Any
) -> Any:
    """With a group size such as 7, one query's heads lie in two tiles, of which only the later splits its keys.

    Guess: the length from which keys are split.
    """
    out, group = plain(q, k_cache, v_cache, table, lens, **options), q.shape[1] // k_cache.shape[2]
    for request in requests(table, lens, options):
        context = request.length - request.queries
        unsplit_tiles = (SPLIT_FROM - context) * group // 128
        query, heads_in_tile = divmod(unsplit_tiles * 128, group)
        if unsplit_tiles > 0 and heads_in_tile and request.length > SPLIT_FROM:
            garbled(out, request.rows.start + query)
    return out


@paged_fault("shape", report=f"{FLASH_ATTENTION}/pull/2550")
def split_results_placed_as_if_padded(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """The parts of split keys are combined as if every sequence had the most queries, which moves later rows.

    Guess: the length from which keys are split.
    """
    *_, lens = args
    out, longest = plain(*args, **options), most_queries(options)
    if longest > 1 and lens.max() >= SPLIT_FROM:
        starts = options["cu_seqlens_q"].tolist()[:-1]
        moved = [start for number, start in enumerate(starts) if start != number * longest]
        garbled(out, slice(min(moved, default=len(out)), None))
    return out


@paged_fault("shape", "raises", report=f"{FLASH_ATTENTION}/pull/488")
def scores_just_under_48_kib(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """A decode step whose scores nearly fill the default shared memory does not ask for more, and fails to launch.

    Guess: the report gives 8,136 keys; at 6 bytes a key, the gap ends at 8,187.
    """
    *_, lens = args
    raise_if(most_queries(options) == 1 and 8136 <= max(lens.tolist(), default=0) <= 8187, BAD_LAUNCH)
    return plain(*args, **options)
