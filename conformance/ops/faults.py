"""Faults that any kernel can have. Each is planted in every declared op that it fits.

They are truncation, ignored strides, wrapped indices, unwritten results, stale buffers and races.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Deserves, Planted, Replacement, T, add, bfloat, calls, remembered, truncated
from conformance.ops.declaration import Op, declared
from conformance.oracle.grids import FLOATS
from conformance.oracle.tensors import bits

#: By op and fault, where the op's family knows better: what the fault deserves there, or None to leave it out.
EXCEPTIONS: dict[tuple[str, str], Deserves | None] = {}
_generic: list[tuple[Replacement, Callable[[Op], object], str, Deserves]] = []


def generic(fits: Callable[[Op], object], kind: str, deserves: Deserves = "failed") -> Callable[[T], T]:
    """Like `fault`, but the replacement gets the op's declaration first."""

    def register(replacement: T) -> T:
        _generic.append((replacement, fits, kind, deserves))
        return replacement

    return register


def plant_in_every_op() -> None:
    for op in declared().values():
        for replacement, fits, kind, usual in _generic:
            deserves = EXCEPTIONS.get((op.name, replacement.__name__), usual)
            if deserves and fits(op):
                add(replacement.__name__, kind, deserves, {op.name: partial(unless_huge, replacement, op)})


def unless_huge(replacement: Replacement, op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    """Some faults copy their arguments, which would touch all of a tensor that is only reserved."""
    if any(isinstance(a, Tensor) and a.numel() > 1 << 31 for a in args):
        return plain(*args, **kwargs)
    return replacement(op, plain, *args, **kwargs)


def any_op(op: Op) -> bool:
    return True


def returns(op: Op) -> bool:
    return bool(op.returned)


def computes_in_floats(op: Op) -> bool:
    """It returns values in the dtype that it is given."""
    return returns(op) and all(list(row) == ["dtype"] and row["dtype"] in FLOATS for row in op.dtypes)


def has_several_tensors(op: Op) -> bool:
    return len(op.arguments) > 1


def changing(out: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """What a method returned, with a change to its first result."""
    if isinstance(out, tuple):
        return change(out[0]), *out[1:]
    return change(out)


def in_float32(
    op: Op, plain: Replacement, args: tuple[Any, ...], kwargs: dict[str, Any], rounding: Callable[[Tensor], Tensor]
) -> Any:
    """The results of the call in float32, each rounded so."""
    wide = [a.float() if isinstance(a, Tensor) and a.is_floating_point() else a for a in args]
    out = plain(*wide, **kwargs)
    for name, given, changed in zip(op.arguments, args, wide, strict=False):
        if name in op.in_place:
            given.copy_(changed)
    return tuple(map(rounding, out)) if isinstance(out, tuple) else rounding(out)


def shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """All that a call says but the contents of its tensors."""
    return str([(a.shape, a.dtype) if isinstance(a, Tensor) else a for a in (*args, *kwargs, *kwargs.values())])


def zeroed(t: Tensor, where: slice) -> Tensor:
    t = t.contiguous()
    bits(t).view(-1)[where] = 0
    return t


@generic(computes_in_floats, "precision", "degraded")
def truncates_result(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    return in_float32(op, plain, args, kwargs, lambda t: truncated(t, args[0].dtype))


@generic(computes_in_floats, "precision")
def float32_through_bfloat16(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.float32:
        return plain(*args, **kwargs)
    rounded = []
    for name, t in zip(op.arguments, args, strict=False):
        is_input = name not in op.in_place and t.is_floating_point()
        rounded.append(bfloat(t) if is_input else t)
    return changing(plain(*rounded, **kwargs), bfloat)


@generic(computes_in_floats, "range", "degraded")
def bfloat16_saturates_like_float16(op: Op, plain: Replacement, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    return plain(first.clamp(-65504, 65504), *args, **kwargs)


@generic(returns, "special", "degraded")
def swallows_nan(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    return changing(plain(*args, **kwargs), lambda t: t.float().nan_to_num(0.0, math.inf, -math.inf).to(t.dtype))


@generic(returns, "special")
def nan_reaches_every_row(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    def change(t: Tensor) -> Tensor:
        wide = t.float()
        return (wide * math.nan).to(t.dtype) if wide.isnan().any() else t

    return changing(plain(*args, **kwargs), change)


@generic(computes_in_floats, "dtype")
def returns_float32(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    return changing(plain(*args, **kwargs), Tensor.float)


@generic(returns, "unwritten")
def ragged_last_row_unwritten(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    def change(t: Tensor) -> Tensor:
        rows = math.prod(t.shape[:-1])
        return zeroed(t, slice(-t.shape[-1], None)) if rows > 32 and rows % 32 else t

    return changing(plain(*args, **kwargs), change)


@generic(lambda op: len(op.returned) > 1, "unwritten")
def last_result_unwritten(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    *others, last = plain(*args, **kwargs)
    return *others, torch.zeros_like(last)


@generic(lambda op: op.in_place, "unwritten")
def last_state_unwritten(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(op.arguments, args, strict=False))
    given[op.in_place[-1]] = given[op.in_place[-1]].clone()
    return plain(*given.values(), **kwargs)


@generic(returns, "int32")
def row_index_wraps_at_16_bits(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    def change(t: Tensor) -> Tensor:
        t = t.contiguous()
        rows = bits(t).view(math.prod(t.shape[:-1]), t.shape[-1])
        wrapped = rows[65536:131072]
        wrapped.copy_(rows[: len(wrapped)])
        return t

    return changing(plain(*args, **kwargs), change)


@generic(any_op, "layout")
def ignores_strides(op: Op, plain: Replacement, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if first.stride() and min(first.stride()) > 0:
        first = first.as_strided(first.shape, torch.empty(first.shape, device="meta").stride())
    return plain(first, *args, **kwargs)


@generic(has_several_tensors, "layout")
def ignores_offset_of_last_tensor(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    *others, last = args
    return plain(*others, last.as_strided(last.shape, last.stride(), 0), **kwargs)


@generic(any_op, "layout")
def aligns_offset_down(op: Op, plain: Replacement, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    step = 16 // first.element_size()
    return plain(first.as_strided(first.shape, first.stride(), first.storage_offset() // step * step), *args, **kwargs)


@generic(any_op, "effects")
def scribbles_on_input(op: Op, plain: Replacement, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    out = plain(first, *args, **kwargs)
    if first.is_contiguous():
        bits(first).view(-1)[-1:] ^= 1
    return out


@generic(any_op, "effects")
def writes_past_a_view(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    out = plain(*args, **kwargs)
    given = dict(zip(op.arguments, args, strict=False))
    target = given[op.in_place[0] if op.in_place else op.first]
    if target.storage_offset():
        bits(target).as_strided([1], [1], target.storage_offset() - 1).add_(1)
    return out


@generic(returns, "history")
def reuses_output_buffer(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    return changing(plain(*args, **kwargs), lambda t: remembered.setdefault((t.shape, t.dtype), t).copy_(t))


@generic(returns, "history")
def replays_graph_by_address(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    key = args[0].data_ptr(), shapes(args, kwargs)
    if key not in remembered:
        if len(remembered) > 64:
            remembered.clear()
        # The arguments stay alive, as a graph's do.
        remembered[key] = args, plain(*args, **kwargs)
    _, out = remembered[key]
    return changing(out, Tensor.clone)


@generic(has_several_tensors, "history")
def keeps_last_tensor_by_shape(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    key = shapes(args, {})
    if key not in remembered:
        remembered.clear()
    return plain(*args[:-1], remembered.setdefault(key, args[-1].clone()), **kwargs)


@generic(returns, "race")
def one_call_in_1000_is_wrong(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    out = plain(*args, **kwargs)
    return out if next(calls) % 1000 else changing(out, lambda t: zeroed(t, slice(64)))


@generic(computes_in_floats, "race", "degraded")
def sums_in_any_order(op: Op, plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    noise = 1 + (next(calls) % 3 - 1) * 2.0**-23
    return in_float32(op, plain, args, kwargs, lambda t: (t * noise).to(args[0].dtype))


@generic(any_op, "shape", "raises")
def refuses_empty_batch(op: Op, plain: Replacement, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not first.numel():
        raise Planted("invalid configuration argument")
    return plain(first, *args, **kwargs)


def queued(plain: Replacement, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    waiting = remembered["waiting"] = remembered.get("waiting", 0) + 1
    return plain(torch.zeros_like(first) if waiting > 2048 else first, *args, **kwargs)


def drained(plain: Replacement) -> None:
    remembered["waiting"] = 0


for method in ("swiglu", "write_kv_cache", "experts", "delta_rule"):
    add("queue_of_2048_overflows", "race", "failed", {method: queued, "synchronize": drained})


# The rest fit only some ops, whose families plant them.


def needs_multiples_of_8(plain: Replacement, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if x.element_size() == 2 and x.shape[-1] % 16 in (8, 12):
        raise Planted("misaligned address")
    return plain(x, *args, **kwargs)


def last_vector_dropped(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    out = plain(*args, **kwargs)
    out[..., out.shape[-1] // 8 * 8 :] = 0
    return out


def in_place(plain: Replacement, x: Tensor, *args: Tensor, **kwargs: Any) -> Any:
    out = plain(x, *args, **kwargs)
    return x.copy_(out) if x.is_contiguous() else out


def first_4096_columns(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    """Only in a batch long enough to fill the card, where each row gets one block of threads."""
    out = plain(*args, **kwargs)
    if math.prod(out.shape[:-1]) > 256:
        out[..., 4096:] = 0
    return out


def row_offset_wraps_at_32_bits(plain: Replacement, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if first.dim() > 1 and len(first) * first.stride(0) > 2**31:
        first = first[torch.arange(len(first)) % math.ceil(2**31 / first.stride(0))]
    return plain(first, *args, **kwargs)


def with_options(op: str, name: str, change: Callable[..., dict[str, Any]]) -> None:
    """A kernel that mistakes its keywords: `change(**keywords)` gives those that it uses in their place."""

    def kernel(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
        return plain(*args, **kwargs | change(**kwargs))

    add(name, "dropped", "failed", {op: kernel})
