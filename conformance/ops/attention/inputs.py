"""Calls of the three forms of attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.ops.attention import far, features, pages
from conformance.ops.attention.scores import LOUD, RECIPES, Batch, places
from conformance.ops.declaration import Call, check_recipe, switched_on
from conformance.oracle.draw import Draw
from conformance.oracle.tensors import Sparse

#: Those of q, and those of k and v.
Heads = tuple[int, int]
#: Values are so much larger beside loud hidden keys, where even a small leak then shows.
LOUD_VALUES = 4096


def values(
    draw: Draw,
    recipe: str,
    dtype: torch.dtype,
    queries: Sequence[int],
    keys: Sequence[int],
    heads: Heads,
    head: int,
    value: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, float]:
    query_counts, key_counts = (torch.tensor(lengths, dtype=torch.int64) for lengths in (queries, keys))
    return RECIPES[recipe](draw, Batch(dtype, query_counts, key_counts, *heads, head, value))


def unpaged_options(scale: float, causal: bool, window: int | None, **others: Any) -> dict[str, Any]:
    """A window is always causal."""
    return {"scale": scale} | switched_on(causal=causal or bool(window), window=window, **others)


def sinks_for(
    draw: Draw, q: Tensor, k: Tensor, queries: Sequence[int], keys: Sequence[int], kwargs: dict[str, Any]
) -> Tensor:
    """For packed q and k. They suit the last query of the longest sequence, and outweigh the keys of most others."""
    longest = max(range(len(keys)), key=lambda number: (queries[number] > 0, keys[number]))
    query = q[sum(queries[: longest + 1]) - 1]
    end = sum(keys[: longest + 1])
    seen = min(keys[longest], kwargs.get("window", end))
    return features.sinks_beside(draw, query, k[end - seen : end], kwargs["scale"], kwargs.get("softcap"))


def make_mask(draw: Draw, kind: str, shape: tuple[int, int, int, int]) -> Tensor:
    """Random over the axes that `kind` names from b, h, q and k; or `late`, which hides whole tiles of leading keys.

    It has four axes, as engines pass it. With `-short` after the name, the leading ones of size 1 are left out.
    """
    batch, _, queries, keys = shape
    if kind == "late":
        first = draw.integers((batch, 1, queries, 1), keys // 8) + keys * 3 // 4 - queries
        return torch.arange(keys) >= first
    axes = kind.removesuffix("-short")
    check_recipe(axes, "k", "qk", "hk", "bk", "hqk", "bqk", "bhk", "bhqk")
    sizes = [size if axis in axes else 1 for axis, size in zip("bhqk", shape, strict=True)]
    if kind.endswith("-short"):
        sizes = sizes["bhqk".index(axes[0]) :]
    mask = draw.integers(sizes, 3) > 0
    # Every query keeps a key: its own, or the first.
    if "q" in axes:
        own_keys = torch.arange(keys - queries, keys).clamp(min=0)
        mask[..., torch.arange(queries), own_keys] = True
    else:
        mask[..., 0] = True
    return mask


def dense(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "owned",
    batch: int = 1,
    heads: Heads = (2, 1),
    queries: int | None = None,
    keys: int = 128,
    head: int = 128,
    causal: bool = False,
    window: int | None = None,
    mask: str | None = None,
    value: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
) -> Call:
    queries = keys if queries is None else queries
    q, k, v, scale = values(draw, recipe, dtype, [queries] * batch, [keys] * batch, heads, head, value)

    def heads_first(t: Tensor, length: int) -> Tensor:
        return t.unflatten(0, (batch, length)).transpose(1, 2).contiguous()

    args = {"q": heads_first(q, queries), "k": heads_first(k, keys), "v": heads_first(v, keys)}
    kwargs = unpaged_options(scale, causal, window, softcap=softcap)
    if mask:
        kwargs["mask"] = make_mask(draw, mask, (batch, heads[0], queries, keys))
    if sinks:
        kwargs["sinks"] = sinks_for(draw, q, k, [queries], [keys], kwargs)
    return Call("attention", args, kwargs)


def totals(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *lengths]).cumsum(0).int()


def packed(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "owned",
    keys: Sequence[int] = (70, 1, 129),
    queries: Sequence[int] | None = None,
    heads: Heads = (2, 1),
    head: int = 128,
    causal: bool = False,
    window: int | None = None,
    value: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    lse: bool = False,
) -> Call:
    queries = keys if queries is None else queries
    q, k, v, scale = values(draw, recipe, dtype, queries, keys, heads, head, value)
    args = {"q": q, "k": k, "v": v, "cu_seqlens_q": totals(queries), "cu_seqlens_k": totals(keys)}
    kwargs = unpaged_options(scale, causal, window, softcap=softcap, lse=lse)
    if sinks:
        kwargs["sinks"] = sinks_for(draw, q, k, queries, keys, kwargs)
    return Call("varlen_attention", args, kwargs)


def behind_window(counts: Sequence[int], lengths: Tensor, window: int) -> Tensor:
    """For sequences end to end with so many queries each, the keys that even the first query no longer sees."""
    first_query = lengths - torch.tensor(counts)
    return places(lengths) <= first_query.repeat_interleave(lengths) - window


def paged(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "owned",
    keys: Sequence[int] = (70, 1, 129),
    heads: Heads = (2, 1),
    head: int = 128,
    block: int = 128,
    blocks: int | None = None,
    window: int | None = None,
    stale: str = "large",
    prefix: int = 0,
    queries: Sequence[int] | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    cache: torch.dtype | None = None,
    scales: str = "fitted",
    bits: int | None = None,
) -> Call:
    """Unused slots hold `stale` contents, unused table entries name a stale block, and `prefix` blocks are shared.

    `cache` is the dtype of quantized caches. With `bits`, each cache has more than `2^bits` elements.
    """
    check_recipe(stale, "large", "loud", "nan", "none")
    counts = queries or [1] * len(keys)
    q, k, v, scale = values(draw, recipe, dtype, counts, keys, heads, head)
    lengths = torch.tensor(keys, dtype=torch.int64)

    needed = pages.blocks_needed(lengths, block)
    used = int(needed.sum())
    block_shape = block, heads[1], head
    block_elements = math.prod(block_shape)
    spare_entry = stale != "none"
    if bits:
        blocks = far.elements(bits) // block_elements
        ids = far.blocks(draw, used + 1, bits, block_elements)
        held = far.with_landings(ids, block_elements, cache or dtype)
    else:
        blocks = blocks or used + 3
        ids, held = pages.near_blocks(draw, used, blocks, block_elements, spare_entry)
    table = pages.block_table(ids[:used], ids[used], needed, spare_entry)

    k_fill, v_fill = (math.nan, math.nan) if stale == "nan" else (pages.STALE_KEY, pages.STALE_VALUE)
    k_blocks = torch.full((len(held), *block_shape), k_fill, dtype=dtype)
    v_blocks = torch.full_like(k_blocks, v_fill)
    if stale == "loud":
        # The first channel gives a huge score to every key that must stay hidden, and nothing to the others.
        scale = 1.0
        q[..., 0] = k_blocks[..., 0] = LOUD
        k[..., 0] = 0.0
        if window:
            k[behind_window(counts, lengths, window), :, 0] = LOUD
    elif stale == "nan" and window:
        # An engine frees the slots that have left the window.
        is_freed = behind_window(counts, lengths, window)
        k[is_freed] = v[is_freed] = math.nan
    slots = pages.slots(table, lengths, block, held)

    def cache_of(tokens: Tensor, content: Tensor, fill: float) -> Tensor | Sparse:
        content.flatten(0, 1)[slots] = tokens
        return content if len(held) == blocks else Sparse(blocks, held, content, None if bits else fill)

    args = {
        "q": q,
        "k_cache": cache_of(k, k_blocks, k_fill),
        "v_cache": cache_of(v, v_blocks, v_fill),
        "block_table": pages.with_shared_prefix(table, prefix),
        "seq_lens": lengths.int(),
    }
    kwargs = {"scale": scale} | switched_on(window=window, softcap=softcap)
    if sinks:
        kwargs["sinks"] = sinks_for(draw, q, k, counts, keys, kwargs)
    if queries:
        kwargs["cu_seqlens_q"] = totals(queries)
    call = Call("paged_attention", args, kwargs)
    return features.quantized(call, k, v, cache, scales) if cache else call


def chunk(draw: Draw, op: str, dtype: torch.dtype, recipe: str, keys: int, queries: int, **shape: Any) -> Call:
    """The last queries of one sequence in any form, causal unless `shape` says otherwise."""
    unpaged: dict[str, Any] = {"causal": True} | shape
    if op == "attention":
        return dense(draw, dtype, recipe, queries=queries, keys=keys, **unpaged)
    if op == "varlen_attention":
        return packed(draw, dtype, recipe, [keys], [queries], **unpaged)
    return paged(draw, dtype, recipe, [keys], queries=[queries] if queries > 1 else None, **shape)


def single(draw: Draw, op: str, dtype: torch.dtype, recipe: str, keys: int, queries: int = 16, **shape: Any) -> Call:
    """One sequence in any form, with no key hidden and no slot stale: the contract's score range asks for that."""
    if op == "attention":
        return dense(draw, dtype, recipe, queries=queries, keys=keys, **shape)
    if op == "varlen_attention":
        return packed(draw, dtype, recipe, [keys], [queries], **shape)
    shape.setdefault("heads", (16, 2))
    return paged(draw, dtype, recipe, [keys], stale="none", **shape)


def small(draw: Draw, op: str, dtype: torch.dtype, recipe: str = "normal", turn: int = 0, **shape: Any) -> Call:
    """A small batch in any form. `turn` 1 has the same shapes with other lengths, masks and scale."""
    shape = {"heads": (4, 2)} | shape
    if op == "attention":
        call = dense(draw, dtype, recipe, 2, queries=8, keys=24, mask="bqk", **shape)
    elif op == "varlen_attention":
        keys, queries = ([13, 11], [6, 4]) if turn else ([9, 15], [3, 7])
        call = packed(draw, dtype, recipe, keys, queries, causal=True, **shape)
    else:
        if turn and "queries" in shape:
            shape["queries"] = shape["queries"][::-1]
        past_a_block = max(128, shape.get("block", 0)) + 2
        keys = [past_a_block + 1, 25] if turn else [past_a_block, 40]
        call = paged(draw, dtype, recipe, keys, **shape)
    if "softcap" in call.kwargs:
        call = call.given(softcap=call["softcap"] * (1 + turn))
    return call.given(scale=call["scale"] * (1 + turn / 2))


def with_nan(draw: Draw, op: str, dtype: torch.dtype, argument: str) -> Call:
    """One element of a live row of q, k or v is NaN."""
    call = single(draw, op, dtype, "normal", 128)
    if argument in call.args:
        rows = call[argument]
    else:
        first_block = int(call["block_table"][0, 0])
        rows = call[f"{argument}_cache"][first_block]
    rows.flatten(0, -2)[3, 5] = math.nan
    return call


def loudly_hidden(call: Call) -> Call:
    """Give each key of a one-sequence call, up to a head's size of them, a huge score wherever it is hidden."""
    if call.method == "attention":
        q, k = call["q"][0], call["k"][0]
    else:
        q, k = call["q"].transpose(0, 1), call["k"].transpose(0, 1)
    queries, keys = q.shape[1], k.shape[1]
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    visible = behind < call.kwargs.get("window", keys)
    if "causal" in call.kwargs:
        visible &= behind >= 0
    if "mask" in call.kwargs:
        visible = visible & call["mask"][0]
    # Each key has a channel to itself.
    k[..., :keys] = LOUD * torch.eye(keys)
    q[..., :keys] = LOUD * ~visible
    return call.given(v=call["v"] * LOUD_VALUES, scale=1.0)


def loud_neighbours(call: Call) -> Call:
    """Give the keys of a packed prefill a huge score for the queries of every other sequence."""
    lengths = call["cu_seqlens_k"].diff().long()
    sequences = len(lengths)
    # Each sequence has a channel to itself.
    own = torch.eye(sequences).repeat_interleave(lengths, 0)[:, None]
    call["k"][..., :sequences] = LOUD * own
    call["q"][..., :sequences] = LOUD * (1 - own)
    return call.given(v=call["v"] * LOUD_VALUES, scale=1.0)
