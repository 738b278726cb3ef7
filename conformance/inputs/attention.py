"""Calls of the three forms of attention and of the cache write."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conformance.inputs.call import Call
from conformance.inputs.draw import Draw
from conformance.inputs.scores import LOUD, RECIPES, Batch, places
from conformance.programs.layouts import Sparse
from conformance.reference import attention as reference

Heads = tuple[int, int]
#: Caches with more elements than this are sent as their used blocks alone.
SPARSE_FROM = 1 << 25
STALE_KEY, STALE_VALUE = 1.0, 9984.0


def values(
    draw: Draw, recipe: str, dtype: torch.dtype, queries: Sequence[int], keys: Sequence[int], heads: Heads, head: int
) -> tuple[Tensor, Tensor, Tensor, float]:
    counts = (torch.tensor(lengths, dtype=torch.int64) for lengths in (queries, keys))
    return RECIPES[recipe](draw, Batch(dtype, next(counts), next(counts), *heads, head))


def options(scale: float, causal: bool = False, window: int | None = None) -> dict[str, Any]:
    """An optional argument is passed only by the cases that need it."""
    return {"scale": scale} | ({"causal": True} if causal else {}) | ({"window": window} if window else {})


def make_mask(draw: Draw, kind: str, shape: tuple[int, int, int, int]) -> Tensor:
    """Random over the axes that `kind` names from b, h, q and k; or `late`, which hides whole tiles of leading keys."""
    queries, keys = shape[2:]
    if kind == "late":
        first = draw.integers((shape[0], 1, queries, 1), keys // 8) + keys * 3 // 4 - queries
        return torch.arange(keys) >= first
    sizes = [size if axis in kind else 1 for axis, size in zip("bhqk", shape, strict=True)]
    # A plain name has four axes, as engines pass it; with `-short` the leading ones of size 1 are left out.
    mask = draw.integers(sizes["bhqk".index(kind[0]) :] if kind.endswith("-short") else sizes, 3) > 0
    if "q" in kind:
        mask[..., torch.arange(queries), torch.arange(keys - queries, keys).clamp(min=0)] = True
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
) -> Call:
    queries = keys if queries is None else queries
    q, k, v, scale = values(draw, recipe, dtype, [queries] * batch, [keys] * batch, heads, head)
    args = {
        name: t.unflatten(0, (batch, length)).transpose(1, 2).contiguous()
        for name, t, length in (("q", q, queries), ("k", k, keys), ("v", v, keys))
    }
    kwargs = options(scale, causal or bool(window), window)
    if mask:
        kwargs["mask"] = make_mask(draw, mask, (batch, heads[0], queries, keys))
    return Call("attention", reference.attention, args, kwargs)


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
) -> Call:
    queries = keys if queries is None else queries
    q, k, v, scale = values(draw, recipe, dtype, queries, keys, heads, head)
    args = {"q": q, "k": k, "v": v, "cu_seqlens_q": totals(queries), "cu_seqlens_k": totals(keys)}
    return Call("varlen_attention", reference.varlen_attention, args, options(scale, causal or bool(window), window))


def spread(draw: Draw, count: int, among: int) -> Tensor:
    """Distinct ids in no order, the last among them, since wraps and stray writes land at the ends."""
    ids = draw.permutation(among - 1)[:count]
    if count:
        ids[int(draw.integers([1], count))] = among - 1
    return ids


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
) -> Call:
    """Unused slots hold `stale` contents, unused table entries name a stale block, and `prefix` blocks are shared."""
    q, k, v, scale = values(draw, recipe, dtype, [1] * len(keys), keys, heads, head)
    lengths = torch.tensor(keys, dtype=torch.int64)
    needed = (lengths + block - 1) // block
    used = int(needed.sum())
    blocks = blocks or used + 3
    ids = spread(draw, used + 2, blocks)
    if stale != "none" and used and not (ids[:used] == blocks - 1).any():
        ids = ids.roll(2)
    columns = torch.arange(max(1, int(needed.max()) if keys else 1) + (stale != "none"))
    table = ids[used].expand(len(keys), len(columns)).masked_scatter(columns < needed[:, None], ids[:used])
    owner = torch.arange(len(keys)).repeat_interleave(lengths)
    position = places(lengths)
    fills = [math.nan] * 2 if stale == "nan" else [STALE_KEY, STALE_VALUE]
    held = ids.sort().values if blocks * block * heads[1] * head > SPARSE_FROM else torch.arange(blocks)
    caches = [torch.full((len(held), block, heads[1], head), fill, dtype=dtype) for fill in fills]
    if stale == "loud":
        q[..., 0], k[..., 0], caches[0][..., 0], scale = LOUD, 0.0, LOUD, 1.0
        if window:
            k[position < lengths[owner] - window, :, 0] = LOUD
    for cache, tokens in zip(caches, (k, v), strict=True):
        cache[torch.searchsorted(held, table[owner, position // block]), position % block] = tokens
    table[1:, :prefix] = table[:1, :prefix]
    k_cache, v_cache = (
        Sparse(blocks, held, c, f) if len(held) < blocks else c for c, f in zip(caches, fills, strict=True)
    )
    args = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "block_table": table.int(), "seq_lens": lengths.int()}
    return Call("paged_attention", reference.paged_attention, args, options(scale, window=window))


def single(draw: Draw, op: str, dtype: torch.dtype, recipe: str, keys: int, queries: int = 16, **shape: Any) -> Call:
    """One sequence in any form, with no key hidden and no slot stale: the contract's score range asks for that."""
    if op == "attention":
        return dense(draw, dtype, recipe, queries=queries, keys=keys, **shape)
    if op == "varlen_attention":
        return packed(draw, dtype, recipe, [keys], [queries], **shape)
    shape.setdefault("heads", (16, 2))
    return paged(draw, dtype, recipe, [keys], stale="none", **shape)


def small(draw: Draw, op: str, dtype: torch.dtype, recipe: str = "normal", turn: int = 0, **shape: Any) -> Call:
    """A small batch in any form. Another `turn` has the same shapes with other lengths, masks and scale."""
    shape = {"heads": (4, 2)} | shape
    if op == "attention":
        call = dense(draw, dtype, recipe, 2, queries=8, keys=24, mask="bqk", **shape)
    elif op == "varlen_attention":
        call = packed(draw, dtype, recipe, [[9, 15], [13, 11]][turn], [[3, 7], [6, 4]][turn], causal=True, **shape)
    else:
        call = paged(draw, dtype, recipe, [[130, 40], [131, 25]][turn], **shape)
    return call.given(scale=call["scale"] * (1 + turn / 2))


def with_nan(draw: Draw, op: str, dtype: torch.dtype, argument: str) -> Call:
    call = single(draw, op, dtype, "normal", 128)
    target = call[argument if argument in call.args else f"{argument}_cache"]
    if target.dim() == 4 and op == "paged_attention":
        target = target[int(call["block_table"][0, 0])]
    target.view(-1)[3 * 128 + 5 if len(target.view(-1)) > 512 else 5] = math.nan
    return call


def loudly_hidden(call: Call) -> Call:
    """Give each key of a one-sequence call, up to a head's size of them, a huge score wherever it is hidden."""
    is_dense = call.op == "attention"
    q, k = (call[name][0] if is_dense else call[name].transpose(0, 1) for name in "qk")
    queries, keys = q.shape[1], k.shape[1]
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    visible = (behind >= 0) & (behind < call.kwargs.get("window", keys)) if "causal" in call.kwargs else behind < keys
    if "mask" in call.kwargs:
        visible = visible & call["mask"][0]
    q[..., :keys], k[..., :keys] = LOUD * ~visible, LOUD * torch.eye(keys)
    return call.given(v=call["v"] * 4096, scale=1.0)


def cache_write(
    draw: Draw,
    dtype: torch.dtype,
    tokens: int = 37,
    kv_heads: int = 2,
    head: int = 128,
    block: int = 128,
    blocks: int | None = None,
    slots: str = "scattered",
    padding: str = "none",
) -> dict[str, Any]:
    """Padding rows hold NaN. With padding, the first and last slot stay free, since that is where it tends to land."""
    blocks = blocks or tokens // block + 3
    count, shape = blocks * block, (blocks, block, kv_heads, head)
    if slots == "run":
        chosen = torch.arange(tokens) + block // 2
    elif padding == "none":
        chosen = spread(draw, tokens, count)
        chosen[chosen == chosen[:1]] = chosen[:1] if 0 in chosen or count - 1 in chosen[:1] else 0
    else:
        chosen = 1 + draw.permutation(count - 2)[:tokens]
    k, v = (draw.normal((tokens, kv_heads, head), dtype) for _ in "kv")
    k[:, :, 1], v[:, :, 1] = -0.0, torch.finfo(dtype).max
    index = torch.arange(tokens)
    padded = {"none": index < 0, "mixed": index % 3 == 0, "end": index >= tokens - 5, "all": index >= 0}[padding]
    chosen[padded], k[padded], v[padded] = -1, math.nan, math.nan
    nothing = torch.zeros(0, dtype=torch.int64), torch.zeros(0, *shape[1:], dtype=dtype)
    k_cache, v_cache = (
        Sparse(blocks, *nothing, fill) if math.prod(shape) > SPARSE_FROM else draw.signed(shape, dtype, 8, 16)
        for fill in (7.0, -9.0)
    )
    return {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "slots": chosen.int()}


def loud_neighbours(call: Call) -> Call:
    """Give the keys of a packed prefill a huge score for the queries of every other sequence."""
    lengths = call["cu_seqlens_k"].diff().long()
    own = torch.eye(len(lengths)).repeat_interleave(lengths, 0)[:, None]
    call["q"][..., : len(lengths)], call["k"][..., : len(lengths)] = LOUD * (1 - own), LOUD * own
    return call.given(v=call["v"] * 4096, scale=1.0)
