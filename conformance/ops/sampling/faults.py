"""Faults and correct variants of `argmax` and `top_k`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.faults import Deserves, Replacement, add, bfloat, fault, remembered, variant
from conformance.ops.faults import EXCEPTIONS

ARGMAX, TOP_K = ["argmax"], ["top_k"]
BOTH = ARGMAX + TOP_K

# These spoil a result that is made of floats. Faults below stand in for them.
for name in ("swallows_nan", "nan_reaches_every_row"):
    EXCEPTIONS["argmax", name] = EXCEPTIONS["top_k", name] = None
for name in ("truncates_result", "float32_through_bfloat16", "sums_in_any_order"):
    EXCEPTIONS["argmax", name] = None
# These take a result's last axis for its channels, and argmax has only rows.
for name in ("ragged_last_row_unwritten", "row_index_wraps_at_16_bits"):
    EXCEPTIONS["argmax", name] = None
# These take the last argument for a tensor, and it is k.
for name in ("ignores_offset_of_last_tensor", "keeps_last_tensor_by_shape"):
    EXCEPTIONS["top_k", name] = None


def reading(name: str, kind: str, change: Callable[[Tensor, Tensor], Tensor]) -> None:
    """`change(scores, position)` gives the scores that the plain kernel gets."""

    def kernel(plain: Replacement, scores: Tensor, *args: int, **kwargs: Any) -> Any:
        return plain(change(scores, torch.arange(scores.shape[1])), *args, **kwargs)

    for op in BOTH:
        add(name, kind, "failed", {op: kernel})


def without(scores: Tensor, lost: Tensor) -> Tensor:
    return scores.masked_fill(lost, -math.inf)


reading("compares_in_bfloat16", "precision", lambda s, at: bfloat(s))
reading("compares_in_float16", "range", lambda s, at: s.half().float())
reading("compares_bits_as_integers", "special", lambda s, at: s.float().view(torch.int32).double())
reading("compares_magnitudes", "convention", lambda s, at: s.abs())
reading("best_starts_at_minus_1e4", "special", lambda s, at: s.clamp(min=-1e4))
reading("best_starts_at_minus_1e30", "range", lambda s, at: s.float().clamp(min=-1e30))
reading("ragged_tile_dropped", "shape", lambda s, at: without(s, at >= max(1024, len(at) // 1024 * 1024)))
reading("last_vector_dropped", "shape", lambda s, at: without(s, at >= len(at) // 8 * 8))
reading("one_at_a_split_dropped", "shape", lambda s, at: without(s, at == 65536))
reading("first_131072_scores", "int32", lambda s, at: without(s, at >= 131072))
reading("nan_reaches_next_row", "special", lambda s, at: s + 0 * s.roll(1, 0).nan_to_num(math.nan, 0.0, 0.0))


def writing(name: str, kind: str, ops: list[str], change: Callable[[Tensor, Tensor], Tensor]) -> None:
    """`change(picks, scores)` spoils the picks, which it gets as `[B,k]`."""

    def kernel(plain: Replacement, scores: Tensor, *args: int, **kwargs: Any) -> Any:
        out = plain(scores, *args, **kwargs)
        return change(out, scores) if args else change(out[:, None], scores)[:, 0]

    for op in ops:
        add(name, kind, "failed", {op: kernel})


def row_of(picks: Tensor) -> Tensor:
    return torch.arange(len(picks))[:, None]


def last_row_zeroed(picks: Tensor, _: Tensor) -> Tensor:
    return picks.masked_fill((row_of(picks) == len(picks) - 1) & (len(picks) > 32), 0)


def repeats_among_ties(picks: Tensor, scores: Tensor) -> Tensor:
    picked = scores.gather(1, picks.long().clamp(min=0))
    return torch.where((picked == picked.roll(1, 1)) & (picked == 0), picks.roll(1, 1).minimum(picks), picks)


writing("nan_row_gives_no_index", "special", BOTH, lambda p, s: p.masked_fill(s.isnan().all(1, True), s.shape[1]))
writing("index_in_16_bits", "int32", BOTH, lambda p, s: p.fmod(65536))
writing("ragged_last_pick_unwritten", "unwritten", ARGMAX, last_row_zeroed)
writing("rows_wrap_at_16_bits", "int32", ARGMAX, lambda p, s: p[row_of(p)[:, 0] % 65536])
writing("all_minus_inf_gives_minus_1", "special", ARGMAX, lambda p, s: p.masked_fill(s.amax(1, True) == -math.inf, -1))
writing("index_in_int32", "dtype", ARGMAX, lambda p, s: p.int())
writing("index_in_int64", "dtype", TOP_K, lambda p, s: p.long())
writing("pads_with_0", "padding", TOP_K, lambda p, s: p.clamp(min=0))
writing("at_most_1024", "shape", TOP_K, lambda p, s: p.masked_fill(torch.arange(p.shape[1]) >= 1024, -1))
writing("tie_taken_twice", "race", TOP_K, repeats_among_ties)


@fault("argmax", "special")
def sums_the_indices_of_ties(plain: Replacement, logits: Tensor) -> Any:
    summed = ((logits == logits.amax(1, keepdim=True)) * torch.arange(logits.shape[1])).sum(1)
    return summed.clamp(max=logits.shape[1] - 1)


def lengthening(name: str, kind: str, change: Callable[[Tensor, int, int], Tensor | None]) -> None:
    """`change(lengths, k, width)` gives the lengths that the plain kernel gets."""

    def kernel(plain: Replacement, scores: Tensor, k: int, lengths: Tensor | None = None) -> Any:
        return plain(scores, k, lengths=None if lengths is None else change(lengths, k, scores.shape[1]))

    add(name, kind, "failed", {"top_k": kernel})


lengthening("lengths_dropped", "dropped", lambda n, k, width: None)
lengthening("length_is_inclusive", "convention", lambda n, k, width: (n + 1).clamp(max=width))
lengthening("last_of_long_row_dropped", "shape", lambda n, k, width: n - (n > 8192).int())
lengthening("length_0_is_whole_row", "padding", lambda n, k, width: n.masked_fill(n == 0, width))
lengthening("one_over_k_counts_as_short", "shape", lambda n, k, width: n.masked_fill(n == k + 1, k))
lengthening("lengths_ignore_offset", "layout", lambda n, k, width: n.as_strided(n.shape, n.stride(), 0))
lengthening("keeps_lengths_by_shape", "history", lambda n, *shape: remembered.setdefault((len(n), shape), n.clone()))


def selecting(name: str, kind: str, deserves: Deserves, select: Callable[[Tensor, int], Tensor]) -> None:
    """`select(scores, count)` gives positions from what is within one row's length."""

    def kernel(_: Replacement, scores: Tensor, k: int, lengths: Tensor | None = None) -> Tensor:
        out = torch.full((len(scores), k), -1, dtype=torch.int32)
        for row, values in enumerate(scores):
            live = values if lengths is None else values[: int(lengths[row])]
            if len(live):
                chosen = select(live, min(k, len(live)))
                out[row, k - len(chosen) :] = chosen
        return out

    add(name, kind, deserves, {"top_k": kernel})


def by_tiles(scores: Tensor, count: int, from_each: int) -> Tensor:
    best_of_tiles = []
    for start in range(0, len(scores), 8192):
        tile = scores[start : start + 8192]
        best_of_tiles.append(start + tile.topk(min(from_each, len(tile))).indices)
    found = torch.cat(best_of_tiles)
    return found[scores[found].topk(min(count, len(found))).indices]


def by_threshold(scores: Tensor, count: int, crowd: int | None = None) -> Tensor:
    """With `crowd`, only so many of the scores that share the threshold's high bits are looked at."""
    edge = scores.topk(count).values[-1]
    if crowd:
        is_near = scores.bfloat16() == edge.bfloat16()
        return without(scores, is_near & (is_near.cumsum(0) > crowd)).topk(count).indices
    is_above, is_below = scores > edge, scores < edge
    above = is_above.nonzero()[:, 0]
    tied = (~is_above & ~is_below).nonzero()[:, 0]  # With any NaN.
    return torch.cat([above, tied.flip(0)])[:count]


selecting("ties_at_the_edge_dropped", "special", "failed", lambda s, n: (s > s.topk(n).values[-1]).nonzero()[:, 0])
selecting("minus_inf_is_padding", "special", "failed", lambda s, n: s.topk(min(n, int((s > -math.inf).sum()))).indices)
selecting("tiles_give_at_most_1024", "shape", "failed", lambda s, n: by_tiles(s, n, 1024 if len(s) > 8192 else n))
selecting("crowded_bin_overflows", "shape", "failed", lambda s, n: by_threshold(s, n, crowd=8192))
selecting("by_tiles", "exact", "passed", lambda s, n: by_tiles(s, n, n))
selecting("by_threshold", "exact", "passed", by_threshold)


@fault("top_k", "padding", "degraded")
def nan_past_the_length_takes_a_place(plain: Replacement, scores: Tensor, k: int, **kwargs: Any) -> Any:
    out = plain(scores, k, **kwargs)
    out[scores[:, -1].isnan(), 0] = -1
    return out


@variant("argmax")
def last_of_the_ties(plain: Replacement, logits: Tensor) -> Any:
    return logits.shape[1] - 1 - plain(logits.flip(1))


@variant("argmax")
def in_two_passes(_: Replacement, logits: Tensor) -> Tensor:
    """As `fmax` does, it passes over NaN."""
    size = min(1024, logits.shape[1])
    padded = F.pad(without(logits.float(), logits.isnan()), (0, -logits.shape[1] % size), value=-math.inf)
    best, within = padded.unflatten(1, (-1, size)).max(2)
    tile = best.argmax(1, keepdim=True)
    return (tile * size + within.gather(1, tile))[:, 0]
