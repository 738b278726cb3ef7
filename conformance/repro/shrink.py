"""Smaller calls made from a failing one. Each is valid by itself, and gets its own reference."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from conformance.inputs.call import Call
from conformance.programs.layouts import Sparse

#: For each op, the axes that can be cut together: the dimension of each in each argument.
AXES: dict[str, list[dict[str, int]]] = {
    "swiglu": [],
    "cast": [{"t": -1}],
    "rms_norm": [{"x": -1, "weight": 0}],
    "linear": [{"weight": 0}, {"x": -1, "weight": 1}],
    "scaled_matmul": [{"a": 0, "scale_a": 0}, {"b": 1, "scale_b": 1}, {"a": 1, "b": 0}],
    "rope": [{"x": 0, "positions": 0}, {"x": 1}],
    "attention": [{"q": 0, "k": 0, "v": 0, "mask": -4}, {"q": 2, "mask": -2}, {"k": 2, "v": 2, "mask": -1}],
    "varlen_attention": [],
    "paged_attention": [{"q": 0, "block_table": 0, "seq_lens": 0}],
    "write_kv_cache": [{"k": 0, "v": 0, "slots": 0}, {"k": 1, "v": 1, "k_cache": 2, "v_cache": 2}],
}
#: Where each form of attention keeps its KV heads.
KV_HEADS = {
    "attention": {"k": 1, "v": 1},
    "varlen_attention": {"k": 1, "v": 1},
    "paged_attention": {"k_cache": 2, "v_cache": 2},
}


def pieces(size: int) -> list[tuple[int, int]]:
    """Starts and lengths: either half, then all but an ever smaller end, for a fault that needs a least size."""
    lengths = dict.fromkeys([size // 2, size - size // 2, *(size - (size >> bit) for bit in range(2, 7)), size - 1])
    return [(start, length) for length in lengths if 0 < length < size for start in (0, size - length)]


def cut(call: Call, axes: dict[str, int], start: int, length: int) -> Call:
    values = call.args | call.kwargs
    # An axis of length 1 broadcasts, and so stays.
    present = {
        n: axis for n, axis in axes.items() if n in values and values[n].dim() >= -axis and values[n].shape[axis] > 1
    }
    return call.given(**{name: values[name].narrow(axis, start, length) for name, axis in present.items()})


def along(call: Call, axes: dict[str, int]) -> Iterator[Call]:
    name, axis = next(iter(axes.items()))
    if call[name].dim() and not any(isinstance((call.args | call.kwargs).get(n), Sparse) for n in axes):
        yield from (cut(call, axes, *piece) for piece in pieces(call[name].shape[axis]))


def fewer_heads(call: Call) -> Iterator[Call]:
    kv = KV_HEADS[call.op]
    name, axis = next(iter(kv.items()))
    count = call[name].shape[axis]
    group = call["q"].shape[1] // count
    if count == 1:
        yield from along(call, {"q": 1, "mask": -3})
    elif not isinstance(call[name], Sparse):
        for start, length in pieces(count):
            yield cut(cut(call, kv, start, length), {"q": 1, "mask": -3}, start * group, length * group)


def fewer_sequences(call: Call) -> Iterator[Call]:
    totals = call["cu_seqlens_q"], call["cu_seqlens_k"]
    for start, length in pieces(len(totals[0]) - 1):
        q, k = (t[start : start + length + 1] for t in totals)
        rows, keys = slice(int(q[0]), int(q[-1])), slice(int(k[0]), int(k[-1]))
        yield call.given(
            q=call["q"][rows], k=call["k"][keys], v=call["v"][keys], cu_seqlens_q=q - q[0], cu_seqlens_k=k - k[0]
        )
    if len(totals[0]) == 2:
        for smaller in (*along(call, {"q": 0}), *along(call, {"k": 0, "v": 0})):
            yield smaller.given(**{f"cu_seqlens_{n}": torch.tensor([0, len(smaller[n])]).int() for n in "qk"})


def smaller_cache(call: Call) -> Iterator[Call]:
    """Only the blocks in use, renumbered; and for paged attention shorter sequences."""
    size = call["k_cache"].shape[1]
    if call.op == "paged_attention":
        longest = int(call["seq_lens"].max()) if len(call["seq_lens"]) else 0
        for length in dict.fromkeys(length for _, length in pieces(longest)):
            table = call["block_table"][:, : length // size + 1]
            yield call.given(seq_lens=call["seq_lens"].clamp(max=length), block_table=table)
        used, table = call["block_table"].unique(return_inverse=True)
        changes = {"block_table": table.int()}
    else:
        slots = call["slots"]
        used, block = (slots.clamp(min=0) // size).unique(return_inverse=True)
        changes = {"slots": torch.where(slots < 0, slots, block * size + slots % size).int()}
    if 0 < len(used) < call["k_cache"].shape[0]:
        yield call.given(**changes, **{name: call[name][used.long()] for name in ("k_cache", "v_cache")})


def smaller(call: Call) -> Iterator[Call]:
    if call.layouts:
        yield replace(call, layouts={})
    first: Tensor = next(iter(call.args.values()))
    leading = range(first.dim() - 1) if call.op in ("swiglu", "rms_norm", "linear", "cast") else ()
    for axes in [*({next(iter(call.args)): axis} for axis in leading), *AXES[call.op]]:
        yield from along(call, axes)
    if call.op == "swiglu":
        halves = first.unflatten(-1, (2, -1))
        yield from (call.given(x=halves.narrow(-1, *piece).flatten(-2)) for piece in pieces(halves.shape[-1]))
    if call.op == "rope":
        used, positions = call["positions"].unique(return_inverse=True)
        if 0 < len(used) < len(call["cos"]):
            yield call.given(positions=positions, cos=call["cos"][used], sin=call["sin"][used])
    if call.op == "varlen_attention":
        yield from fewer_sequences(call)
    if call.op in KV_HEADS:
        yield from fewer_heads(call)
    if "k_cache" in call.args:
        yield from smaller_cache(call)


def shrink(call: Call, still_fails: Callable[[Call], bool], seconds: float) -> Call:
    """Greedy: take the first smaller call that still fails, until none does or the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        candidates = (c for c in smaller(call) if time.monotonic() < deadline and still_fails(c))
        if (found := next(candidates, None)) is None:
            return call
        call = found
