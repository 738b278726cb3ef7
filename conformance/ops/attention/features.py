"""What today's models and engines add to a call of attention: sinks, quantized caches and padding."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from conformance.ops.declaration import Call
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32
from conformance.oracle.tensors import Sparse

#: The codes that the largest key and the largest value become. 240 is where e4m3 ends on some cards.
TOP_CODES = {"fitted": (240.0, 90.0), "full": (math.inf, math.inf), "subnormal": (2.0**-6, 2.0**-5)}


def largest_code(dtype: torch.dtype) -> float:
    return 127.0 if dtype == torch.int8 else torch.finfo(dtype).max


def as_float32(value: float | Tensor) -> float:
    """Engines keep scales in float32."""
    return float(torch.as_tensor(value, dtype=FP32))


def sinks_beside(draw: Draw, query: Tensor, keys: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Sinks that weigh about as much as all of `keys` do for one query `[Hq,D]`: a light one would hide any mistake."""
    grouped = query.unflatten(0, (keys.shape[1], -1)).double()
    scores = grouped @ keys.permute(1, 2, 0).double() * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    # Rounded, so that every host gives the same bits.
    level = scores.logsumexp(-1).flatten().round().float()
    offset = draw.uniform(level.shape, FP32, 0.5, 1.25)
    offset[1::2] *= -1  # Heavier and lighter by turns.
    sinks = level + offset
    # A bfloat16 model keeps its sinks in bfloat16 too, and some kernels take no others.
    return sinks.bfloat16().float() if query.dtype == torch.bfloat16 else sinks


def quantized(call: Call, k: Tensor, v: Tensor, dtype: torch.dtype, scales: str) -> Call:
    """A paged call with its caches in 8 bits. The scales suit the live `k` and `v`, or are 1 as without calibration."""

    def encoded(content: Tensor, scale: float, top: float) -> Tensor:
        codes = content.float().div_(scale).clamp_(-top, top)
        return (codes.round_() if dtype == torch.int8 else codes).to(dtype)

    tops = TOP_CODES["fitted" if scales == "unit" else scales]
    for name, live, top in zip("kv", (k, v), tops, strict=True):
        top = min(top, largest_code(dtype))
        largest = float(live.abs().max()) if live.numel() else top
        scale = 1.0 if scales == "unit" else as_float32(largest / top)
        cache = call[f"{name}_cache"]
        if isinstance(cache, Sparse):
            assert cache.fill is None, "a fill would have to be encoded too"
            cache = replace(cache, content=encoded(cache.content, scale, top))
        else:
            cache = encoded(cache, scale, top)
        call = call.given(**{f"{name}_cache": cache, f"{name}_scale": scale})
    return call


def padded(call: Call, rows: int, width: int) -> Call:
    """A paged call as an engine pads it: more rows of length 0 and NaN, and a wide table that is 0 where unused.

    Block 0 is the engine's null block, so a stale one is put there.
    """
    table, lengths = call["block_table"], call["seq_lens"]
    size = call["k_cache"].shape[1]
    stale = int(table[0, -1])
    caches = {name: torch.cat([call[name][stale : stale + 1], call[name]]) for name in ("k_cache", "v_cache")}
    wide = table.new_zeros(len(table) + rows, width)
    is_used = torch.arange(table.shape[1]) * size < lengths[:, None]
    wide[: len(table), : table.shape[1]] = (table + 1) * is_used
    call = call.given(**caches, block_table=wide, seq_lens=torch.cat([lengths, lengths.new_zeros(rows)]))
    tokens = rows
    if (totals := call.kwargs.get("cu_seqlens_q")) is not None:
        # Padded tokens take a row each, and the rows after those are empty.
        tokens = rows // 2
        more = totals[-1] + torch.arange(1, rows + 1).clamp(max=tokens)
        call = call.given(cu_seqlens_q=torch.cat([totals, more.int()]))
    q = call["q"]
    return call.given(q=torch.cat([q, q.new_full((tokens, *q.shape[1:]), math.nan)]))


def further_on(call: Call, positions: int) -> Call:
    """A windowed paged call so many positions later. Engines free the blocks behind a window, so those are stale."""
    table, size = call["block_table"], call["k_cache"].shape[1]
    freed = table[:, -1:].expand(-1, positions // size)
    return call.given(block_table=torch.cat([freed, table], 1), seq_lens=call["seq_lens"] + freed.shape[1] * size)


def in_pages(call: Call, block: int) -> Call:
    """A causal packed call of one sequence, which fills its blocks, as a paged one."""
    k_cache, v_cache = (call[name].unflatten(0, (-1, block)) for name in "kv")
    table = torch.arange(len(k_cache), dtype=torch.int32)[None]
    lengths = call["cu_seqlens_k"].diff()
    args = {"q": call["q"], "k_cache": k_cache, "v_cache": v_cache, "block_table": table, "seq_lens": lengths}
    options = {name: value for name, value in call.kwargs.items() if name != "causal"}
    return Call("paged_attention", args, options | {"cu_seqlens_q": call["cu_seqlens_q"]})
