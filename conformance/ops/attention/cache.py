"""The cache write: its calls and its reference. It is a copy, and so has no bound."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from conformance.device.calling import Outcome, PlacedCall
from conformance.device.watched import Watched
from conformance.ops.declaration import Call, check_recipe
from conformance.oracle.draw import Draw
from conformance.oracle.tensors import Sparse

#: Caches with more elements than this are sent as their used blocks alone.
SPARSE_FROM = 1 << 25


def written(cache: Tensor | Sparse, tokens: Tensor, slots: Tensor) -> Tensor | Sparse:
    size = cache.shape[1]
    if isinstance(cache, Tensor):
        return cache.flatten(0, 1).index_copy(0, slots, tokens).view(cache.shape)
    cache = cache.holding(slots // size)
    within = torch.searchsorted(cache.ids, slots // size) * size + slots % size
    return replace(cache, content=cache.content.flatten(0, 1).index_copy(0, within, tokens).view(cache.content.shape))


def reference(
    k: Tensor, v: Tensor, k_cache: Tensor | Sparse, v_cache: Tensor | Sparse, slots: Tensor
) -> tuple[Tensor | Sparse, ...]:
    live = (slots >= 0).nonzero()[:, 0]
    targets = slots[live].long()
    return written(k_cache, k.index_select(0, live), targets), written(v_cache, v.index_select(0, live), targets)


def spread(draw: Draw, count: int, among: int) -> Tensor:
    """Distinct ids in no order, the last among them, since wraps and stray writes land at the ends."""
    ids = draw.permutation(among - 1)[:count]
    if count:
        ids[int(draw.integers([1], count))] = among - 1
    return ids


def write(
    draw: Draw,
    dtype: torch.dtype,
    tokens: int = 37,
    kv_heads: int = 2,
    head: int = 128,
    block: int = 128,
    blocks: int | None = None,
    slots: str = "scattered",
    padding: str = "none",
) -> Call:
    """Padding rows hold NaN. With padding, the first and last slot stay free, since that is where it tends to land."""
    blocks = blocks or tokens // block + 3
    count, shape = blocks * block, (blocks, block, kv_heads, head)
    index = torch.arange(tokens)
    check_recipe(slots, "scattered", "run")
    if slots == "run":
        chosen = index + block // 2
    elif padding == "none":
        chosen = spread(draw, tokens, count)
        if 0 not in chosen and count - 1 not in chosen[:1]:
            chosen[:1] = 0
    else:
        chosen = 1 + draw.permutation(count - 2)[:tokens]
    k, v = (draw.normal((tokens, kv_heads, head), dtype) for _ in "kv")
    k[:, :, 1], v[:, :, 1] = -0.0, torch.finfo(dtype).max
    padded = {"none": index < 0, "mixed": index % 3 == 0, "end": index >= tokens - 5, "all": index >= 0}[padding]
    chosen[padded], k[padded], v[padded] = -1, math.nan, math.nan

    def cache(fill: float) -> Tensor | Sparse:
        if math.prod(shape) <= SPARSE_FROM:
            return draw.signed(shape, dtype, 8, 16)
        return Sparse(blocks, index[:0], torch.zeros(0, *shape[1:], dtype=dtype), fill)

    return Call(
        "write_kv_cache", {"k": k, "v": v, "k_cache": cache(7.0), "v_cache": cache(-9.0), "slots": chosen.int()}
    )


def write_in_pairs(backend: Watched, call: Call) -> Outcome:
    """In a device process: the write as a decode makes it, two tokens at a time."""
    kernel = PlacedCall(backend, call)
    for start in range(0, len(call["slots"]), 2):
        k, v, slots = (backend.to_device(call[name][start : start + 2]) for name in ("k", "v", "slots"))
        backend.write_kv_cache(k, v, kernel.on_device["k_cache"], kernel.on_device["v_cache"], slots)
    return Outcome([kernel.read({})], kernel.changed())
