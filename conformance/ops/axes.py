"""Other calls made from one by its op's declared axes: smaller, empty, or with a row of NaN.

Each is valid by itself, and gets its own reference.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from conformance.ops.declaration import Argument, Call, Indices, Lengths, Totals, Values
from conformance.oracle.tensors import Sparse

Role = TypeVar("Role", bound=Argument)


def having(call: Call, role: type[Role]) -> dict[str, Role]:
    """The call's arguments of one role."""
    arguments = call.op.arguments.items()
    return {name: argument for name, argument in arguments if isinstance(argument, role) and name in call.tensors}


def dimensions(call: Call, name: str) -> list[list[str]]:
    """For each dimension of an argument, the axes that it is the product of. Leading ones are L0, L1 and so on."""
    argument, rank = call.op.arguments[name], len(call[name].shape)
    axes = argument.axes
    for other, totals in call.op.arguments.items():
        if isinstance(totals, Totals) and other not in call.tensors:  # Then each sequence has one row.
            axes = [totals.axes[0] if axis == totals.of else axis for axis in axes]
    if axes[0] == "...":
        named = axes[1:]
        axes = [f"L{number}" for number in range(rank - len(named))] + named
    if rank > len(axes) and argument.extra_axis:
        axes = [*axes, argument.extra_axis]
    # An option may add leading ones, which keep their size.
    axes = [f"extra{number}" for number in range(rank - len(axes))] + axes
    # A mask may lack the first ones.
    return [axis.split("*") for axis in axes[len(axes) - rank :]]


def sizes(call: Call) -> dict[str, int]:
    """The length of each axis. Where an argument broadcasts, the others tell."""
    found: dict[str, int] = {}
    products: list[tuple[list[str], int]] = []
    for name, argument in having(call, Argument).items():
        for factors, size in zip(dimensions(call, name), call[name].shape, strict=True):
            if len(factors) > 1:
                products.append((factors, size))
            elif isinstance(argument, Totals):
                found[factors[0]] = size - 1
            elif found.get(factors[0], 1) == 1:
                found[factors[0]] = size
    for (outer, inner), size in products:
        parts = int(outer) if outer.isdecimal() else found[outer]
        found.setdefault(inner, size // max(1, parts))
    return found


def outer_axis(call: Call, product: str) -> tuple[str, int, int]:
    """Of `A*B`: the name A, its length, and the length of B. A plain `A` has parts of 1."""
    outer, _, inner = product.partition("*")
    lengths = sizes(call)
    return outer, lengths[outer], lengths[inner] if inner else 1


def cut(call: Call, axis: str, start: int, length: int) -> Call:
    """The call with only this stretch of one axis."""
    lengths = sizes(call)
    changes = {}
    for name, argument in having(call, Totals).items():
        if argument.of == axis:
            changes[name] = (call[name] - start).clamp(0, length)
        elif argument.axes == [axis]:  # These sequences take their rows with them.
            totals = call[name][start : start + length + 1]
            first, last = int(totals[0]), int(totals[-1])
            call = cut(call, argument.of, first, last - first)
            changes[name] = totals - first
    for name in having(call, Argument).keys() - changes.keys():
        for dimension, factors in enumerate(dimensions(call, name)):
            if axis not in factors:
                continue
            split = [int(factor) if factor.isdecimal() else lengths[factor] for factor in factors]
            broadcasts = call[name].shape[dimension] != math.prod(split)
            if not broadcasts:
                piece = call[name].unflatten(dimension, split).narrow(dimension + factors.index(axis), start, length)
                changes[name] = piece.flatten(dimension, dimension + len(split) - 1)
    return call.given(**changes)


def batch_axis(call: Call) -> str:
    """Its rows are tokens, or in attention sequences."""
    for totals in having(call, Totals).values():
        return totals.axes[0]
    return dimensions(call, call.op.first)[0][0]


def without_rows(call: Call) -> Call:
    is_empty = call[call.op.first].numel() == 0
    return call if is_empty else cut(call, batch_axis(call), 0, 0)


def with_nan_row(call: Call, row: int = 1) -> Call:
    """The call with NaN for all the floats of one row, as padding leaves them."""
    stretches = {batch_axis(call): slice(row, row + 1)}
    for name, totals in having(call, Totals).items():
        stretches[totals.of] = slice(int(call[name][row]), int(call[name][row + 1]))
    changes = {}
    for name in having(call, Values):
        stretch = stretches.get(dimensions(call, name)[0][0])
        if stretch and call[name].is_floating_point():
            wide = call[name].to(torch.float32, copy=True)
            wide[stretch] = math.nan
            changes[name] = wide.to(call[name].dtype)
    return call.given(**changes)


def with_null_block(call: Call) -> Call:
    """A paged call whose caches start with one more block, of NaN. Engines keep block 0 for padding to write to."""
    caches = {name: call[name] for name in call.tensors if name.endswith("cache")}
    longer = {name: torch.cat([torch.full_like(t[:1], math.nan), t]) for name, t in caches.items()}
    return call.given(**longer, block_table=call["block_table"] + 1)


def only_used(call: Call, name: str, indices: Indices) -> Iterator[Call]:
    """The call with only what an argument points at, renumbered."""
    axis, length, step = outer_axis(call, indices.into)
    pointers = call[name]
    used, renumbered = (pointers.clamp(min=0) // step).unique(return_inverse=True)
    if 0 < len(used) < length:
        targets = [other for other, argument in having(call, Argument).items() if argument.axes[0] == axis]
        changes = {other: call[other][used.long()] for other in targets}
        changes[name] = torch.where(pointers < 0, pointers, renumbered * step + pointers % step).to(pointers.dtype)
        yield call.given(**changes)


def pieces(size: int) -> list[tuple[int, int]]:
    """Starts and lengths: either half, then all but an ever smaller end, for a fault that needs a least size."""
    all_but_an_end = [size - size // share for share in (2, 4, 8, 16, 32, 64)]
    lengths = dict.fromkeys([size // 2, *all_but_an_end, size - 1])
    return [(start, length) for length in lengths if 0 < length < size for start in (0, size - length)]


def fixed_axes(call: Call) -> set[str]:
    """Those of a tensor that is too large to cut, and those that an option of the call needs whole."""
    fixed: set[str] = set()
    for name, value in call.tensors.items():
        if isinstance(value, Sparse):
            fixed.update(*dimensions(call, name))
    for option, uncut in call.op.uncut_with.items():
        if call.kwargs.get(option):
            fixed.update(uncut)
    return fixed


def smaller(call: Call) -> Iterator[Call]:
    if call.layouts:
        yield call.without_views()
    for name, indices in having(call, Indices).items():
        yield from only_used(call, name, indices)
    fixed = fixed_axes(call)
    for axis, size in sizes(call).items():
        if axis[0].isupper() and axis not in fixed:
            yield from (cut(call, axis, *piece) for piece in pieces(size))
    for name, lengths in having(call, Lengths).items():
        yield from shorter(call, name, lengths)


def shorter(call: Call, name: str, lengths: Lengths) -> Iterator[Call]:
    """The call with ever less of its longest sequences."""
    axis, width, step = outer_axis(call, lengths.within)
    longest = max(call[name].tolist(), default=0)
    for length in dict.fromkeys(length for _, length in pieces(longest)):
        # One entry more than they need stays, for a kernel that reads too far.
        entries = min(length // step + 1, width)
        yield cut(call, axis, 0, entries).given(**{name: call[name].clamp(max=length)})


def shrink(call: Call, still_fails: Callable[[Call], bool], seconds: float) -> Call:
    """Greedy: take the first smaller call that still fails, until none does or the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        for candidate in smaller(call):
            if time.monotonic() > deadline:
                return call
            if still_fails(candidate):
                call = candidate
                break
        else:
            return call
