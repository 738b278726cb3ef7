"""Faults and correct variants of latent attention and the indexer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backends.kernels import heads_first, spans
from backends.kernels.latent import keys_of
from conformance.faults import Deserves, Replacement, add, calls, fault, through, to_bits, variant
from conformance.ops.attention.faults import (
    FAST_SOFTMAX,
    default_scale,
    first_channels,
    if_bfloat16,
    keeps_scale_by_shape,
    no_key_gives_nan,
    zeroed_from_empty_sequence,
)
from conformance.ops.attention.faults_paged import positioning
from conformance.ops.attention.flash import Flash, by_exp2
from conformance.ops.faults import EXCEPTIONS

LATENT, INDEXER = "latent_attention", "index_scores"
BOTH = [LATENT, INDEXER]

# MUST allows six roundings to 11 bits, and one to 8 bits is hardly more.
EXCEPTIONS[LATENT, "float32_through_bfloat16"] = "degraded"
# The indexer's result is float32 whatever it is given.
for name in ("returns_float32", "truncates_result", "sums_in_any_order"):
    EXCEPTIONS[INDEXER, name] = None
# No decode step has that many rows.
EXCEPTIONS[INDEXER, "row_index_wraps_at_16_bits"] = None


def core(name: str, kind: str, deserves: Deserves, attend: Callable[..., Tensor]) -> None:
    """Latent attention, a sequence at a time, on a dense kernel that takes the whole keys for values."""

    def kernel(
        _: Replacement, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, *, scale: float, **options: Any
    ) -> Tensor:
        size, indices = options["value_size"], options.get("indices")
        totals = options.get("cu_seqlens_q", torch.arange(len(q) + 1))
        block = cache.shape[1]
        out = torch.zeros(*q.shape[:2], size, dtype=q.dtype)
        for row, tokens in enumerate(spans(totals)):
            length, queries = int(lengths[row]), tokens.stop - tokens.start
            if not (length and queries):
                continue
            if indices is None:
                keys = keys_of(cache, table[row : row + 1], length)[None]
                result = attend(heads_first(q[tokens]), keys, keys, scale, True, None, None)[0].transpose(0, 1)
            else:
                # Each query is a sequence of its own, over the keys that it chose.
                chosen, position = indices[tokens], torch.arange(length - queries, length)[:, None]
                seen = (chosen >= 0) & (chosen <= position)
                read = chosen * seen
                keys = cache[table[row, read // block], read % block][:, None]
                result = attend(q[tokens, :, None], keys, keys, scale, False, None, seen[:, None, None])[:, :, 0]
            out[tokens] = result[..., :size]
        return out

    add(name, kind, deserves, {LATENT: kernel})


core("maximum_starts_at_minus_5e4", "special", "failed", Flash(first_maximum=-5e4))
core("maximum_of_first_tile", "range", "failed", Flash(updates_maximum=False))
core("sum_not_rescaled", "dropped", "failed", Flash(tile=2048, rescales_sum=False))
core("tile_of_padding_gives_nan", "special", "failed", Flash(tile=64, guards_hidden_tiles=False))
core("mask_is_minus_1e4", "special", "failed", Flash(hidden=-1e4))
core("padding_keys_count", "padding", "failed", Flash(tile=64, pads_tiles=True))
core("scores_stored", "range", "failed", Flash(raw_scores=through))
core("output_summed_in_storage", "precision", "failed", Flash(tile=64, running_output=if_bfloat16))
core("keys_in_fp8", "precision", "failed", Flash(inputs=lambda t, _: to_bits(t, 4)))
core("light_keys_skipped", "precision", "failed", Flash(exp=lambda x, _: x.exp() * (x > -9)))
core("softmax_in_bfloat16", "precision", "degraded", FAST_SOFTMAX)

core("flash_by_exp2", "exact", "passed", Flash(tile=1024, exp=by_exp2))
core("backwards", "exact", "passed", Flash(tile=256, backwards=True, sums_rounded_weights=True))
core("gaudi_fast_mode", "MUST only", "passed-or-degraded", FAST_SOFTMAX)

fault(LATENT, "dropped")(default_scale)
fault(LATENT, "history")(keeps_scale_by_shape)
fault(LATENT, "special", "degraded")(no_key_gives_nan)


@fault(LATENT, "convention")
def values_are_the_last_channels(plain: Replacement, q: Tensor, *args: Tensor, value_size: int, **kwargs: Any) -> Any:
    return plain(q, *args, value_size=q.shape[2], **kwargs)[..., q.shape[2] - value_size :]


@fault(LATENT, "shape")
def last_64_channels_are_never_values(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    out = plain(q, *args, **kwargs)
    out[..., q.shape[2] - 64 :] = 0
    return out


@fault(LATENT, "dropped")
def rotated_part_lost_at_long_context(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    *_, lengths = args
    if (lengths > 8192).any():
        q = first_channels(q, kwargs["value_size"])
    return plain(q, *args, **kwargs)


@fault(LATENT, "padding", "degraded")
def nan_slots_leak(plain: Replacement, q: Tensor, cache: Tensor, table: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    out = plain(q, cache, table, *args, **kwargs)
    return out * math.nan if cache[table[:, :1]].isnan().any() else out


@fault(LATENT, "shape")
def stops_at_empty_sequence(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    totals = kwargs.get("cu_seqlens_q", torch.arange(len(q) + 1))
    return zeroed_from_empty_sequence(plain(q, *args, **kwargs), totals)


def seeing(name: str, kind: str, rule: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """`rule` is that of `positioning`, but no query sees past the end of its sequence."""
    positioning(LATENT, name, kind, lambda i, n, length: rule(i, n, length).minimum(length - 1))


seeing("not_causal", "dropped", lambda i, n, length: length - 1)
seeing("causal_top_left", "convention", lambda i, n, length: i)
seeing("causal_strict", "convention", lambda i, n, length: length - n + i - (n > 1).int())
seeing("causal_leaks_past_8192", "shape", lambda i, n, length: length - n + i + (length > 8192))
seeing("causal_by_tiles_from_64", "shape", lambda i, n, length: length - n + i.where(i < 64, i | 15))


def indexing(name: str, kind: str, change: Callable[[Tensor], Tensor | None]) -> None:
    """`change` gives the indices that the plain kernel gets."""

    def kernel(plain: Replacement, *args: Tensor, indices: Tensor | None = None, **kwargs: Any) -> Any:
        return plain(*args, indices=None if indices is None else change(indices), **kwargs)

    add(name, kind, "failed", {LATENT: kernel})


indexing("indices_dropped", "dropped", lambda at: None)
indexing("indices_of_first_query", "dropped", lambda at: at[:1].expand_as(at))
indexing("padding_reads_key_0", "padding", lambda at: at.clamp(min=0))
indexing("key_0_is_padding", "padding", lambda at: at.masked_fill(at == 0, -1))
indexing("stops_at_padding", "padding", lambda at: at.masked_fill((at < 0).cumsum(1) > 0, -1))
indexing("ragged_tile_of_indices_dropped", "shape", lambda at: at[:, : max(64, at.shape[1] // 64 * 64)])
indexing("last_of_2048_indices_dropped", "shape", lambda at: at[:, :2047])
indexing("indices_in_19_bits", "int32", lambda at: at.fmod(1 << 19))
indexing("indices_ignore_strides", "layout", lambda at: at.as_strided(at.shape, (at.shape[1], 1)))


@fault(LATENT, "dropped")
def indices_see_stale_slots(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
    *others, lengths = args
    return plain(*others, lengths + 1 if "indices" in kwargs else lengths, **kwargs)


def paging(name: str, kind: str, change: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
    """`change(table, lengths, cache)` gives the table and lengths that the plain kernel gets."""

    def kernel(plain: Replacement, *args: Tensor, **kwargs: Any) -> Any:
        *others, cache, table, lengths = args
        return plain(*others, cache, *change(table, lengths, cache), **kwargs)

    for op in BOTH:
        add(name, kind, "failed", {op: kernel})


def rounded_down(lengths: Tensor, cache: Tensor) -> Tensor:
    """To whole blocks."""
    return lengths // cache.shape[1] * cache.shape[1]


def blocks_in_31_bits(cache: Tensor) -> int:
    return math.ceil(2**31 / cache[0].numel())


paging("ragged_last_block_dropped", "shape", lambda table, n, cache: (table, rounded_down(n, cache)))
paging("last_key_of_long_sequence_dropped", "shape", lambda table, n, cache: (table, n - (n > 8192).int()))
paging("first_65536_keys", "int32", lambda table, n, cache: (table, n.clamp(max=65536)))
paging("first_4096_keys_of_large_pages", "shape", lambda t, n, c: (t, n.clamp(max=4096) if c.shape[1] > 128 else n))
paging("blocks_taken_in_id_order", "dropped", lambda table, n, cache: (table.sort().values, n))
paging("table_of_first_row", "dropped", lambda table, n, cache: (table[:1].expand_as(table), n))
paging("offset_wraps_at_31_bits", "int32", lambda table, n, cache: (table.long() % blocks_in_31_bits(cache), n))


@fault(LATENT, "padding")
def length_rounded_up(plain: Replacement, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, **kw: Any) -> Any:
    return plain(q, cache, table, rounded_down(lengths + cache.shape[1] - 1, cache), **kw)


def querying(name: str, kind: str, change: Callable[[Tensor], Tensor]) -> None:
    """`change` gives the q that the plain kernel gets."""

    def kernel(plain: Replacement, q: Tensor, *args: Tensor, **kwargs: Any) -> Any:
        return plain(change(q), *args, **kwargs)

    for op in BOTH:
        add(name, kind, "failed", {op: kernel})


def whole_tiles_of_heads(q: Tensor) -> Tensor:
    heads = q.shape[1]
    is_kept = torch.arange(heads) < max(16, heads // 16 * 16)
    return q * is_kept[:, None]


querying("last_channel_dropped", "shape", lambda q: first_channels(q, q.shape[2] - 1))
querying("heads_wrap_at_32", "shape", lambda q: q[:, torch.arange(q.shape[1]) % 32])
querying("ragged_tile_of_heads_dropped", "shape", whole_tiles_of_heads)


def scoring(name: str, kind: str, deserves: Deserves, formula: Callable[..., Tensor], past: float = 0.0) -> None:
    """`formula(q, weights, keys)` scores one sequence, from `[H,D]`, `[H,1]` and `[D,K]`. `past` fills the rest."""

    def kernel(_: Replacement, q: Tensor, weights: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        out = torch.full((len(q), table.shape[1] * cache.shape[1]), past)
        for row, length in enumerate(lengths.tolist()):
            if length:
                keys = keys_of(cache, table[row : row + 1], length)[0]
                out[row, :length] = formula(q[row], weights[row, :, None], keys.T)
        return out

    add(name, kind, deserves, {INDEXER: kernel})


def dot(q: Tensor, keys: Tensor) -> Tensor:
    return q.float() @ keys.float()


def summed_in_storage(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    total = torch.zeros(keys.shape[1])
    for term in weights * dot(q, keys).relu():
        total = if_bfloat16(total + term, q.dtype)
    return total


def in_bfloat16(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """As plain torch ops in bfloat16 give it."""
    stored = partial(if_bfloat16, dtype=q.dtype)
    terms = stored(stored(weights) * stored(dot(q, keys)).relu())
    return stored(terms.sum(0))


def heads_in_tiles(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    tiles = [(w * dot(rows, keys).clamp(min=0)).sum(0) for rows, w in zip(q.split(16), weights.split(16), strict=True)]
    return torch.stack(tiles[::-1]).sum(0)


scoring("no_relu", "dropped", "failed", lambda q, w, k: (w * dot(q, k)).sum(0))
scoring("relu_after_weights", "convention", "failed", lambda q, w, k: (w * dot(q, k)).relu().sum(0))
scoring("relu_of_the_sum", "convention", "failed", lambda q, w, k: (w * dot(q, k).relu()).sum(0).relu())
scoring("scaled_by_head_size", "convention", "failed", lambda q, w, k: heads_in_tiles(q, w, k) * len(k) ** -0.5)
scoring("products_in_float16", "range", "failed", lambda q, w, k: (w * dot(q, k).half().relu()).sum(0))
scoring("keys_in_fp8", "precision", "failed", lambda q, w, k: heads_in_tiles(q, w, to_bits(k, 4)))
scoring("heads_summed_in_storage", "precision", "failed", summed_in_storage)
scoring("rounds_every_step", "precision", "degraded", in_bfloat16)
scoring("tf32", "precision", "degraded", lambda q, w, k: heads_in_tiles(to_bits(q, 11), w, to_bits(k, 11)))
scoring(
    "sums_in_varying_order", "race", "degraded", lambda *args: heads_in_tiles(*args) * (1 + next(calls) % 3 / 2**23)
)

scoring("tiled_with_minus_inf", "exact", "passed", heads_in_tiles, -math.inf)
scoring("composed_in_bfloat16", "MUST only", "passed-or-degraded", in_bfloat16, math.nan)


@fault(INDEXER, "dtype")
def returns_storage_dtype(plain: Replacement, q: Tensor, *args: Tensor) -> Any:
    return plain(q, *args).to(q.dtype)


@fault(INDEXER, "dropped")
def weights_of_first_row(plain: Replacement, q: Tensor, weights: Tensor, *args: Tensor) -> Any:
    return plain(q, weights[:1].expand_as(weights), *args)


@variant(INDEXER)
def leaves_garbage_past_the_length(plain: Replacement, *args: Tensor) -> Any:
    *_, lengths = args
    out = plain(*args)
    return out.masked_fill_(torch.arange(out.shape[1]) >= lengths[:, None], next(calls) % 7)
