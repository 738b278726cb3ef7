"""What changes in a call from one decode step to the next, and what an engine captures its graphs on.

Weights, caches, scalars and the number of queries in each sequence stay as they are while a graph lives.
"""

from typing import Literal

import torch
from torch import Tensor

from conformance.ops import axes
from conformance.ops.declaration import Argument, Call, Indices, Lengths, Totals
from conformance.oracle.tensors import Sparse, bits

#: A graph is captured on a batch of padding with the shortest sequences, or on a full one with the longest.
Dummy = Literal["short", "long"]


def per_step(call: Call) -> list[str]:
    """The arguments that have a row for each token or sequence."""
    if not call[call.op.first].dim():
        return [call.op.first]
    rows = {axes.batch_axis(call), *(totals.of for totals in axes.having(call, Totals).values())}
    names = []
    for name, argument in axes.having(call, Argument).items():
        has_rows = any(rows.intersection(factors) for factors in axes.dimensions(call, name))
        if has_rows and not isinstance(argument, Totals) and name not in call.op.in_place:
            names.append(name)
    return names


def extent(call: Call, axis: str) -> int:
    """The length of an axis, or of a product of two."""
    _, parts, each = axes.outer_axis(call, axis)
    return parts * each


def dummy(call: Call, name: str, kind: Dummy) -> Tensor:
    """Valid contents for an argument that differ from the call's own."""
    argument, t = call.op.arguments[name], call[name]
    if isinstance(argument, Lengths):
        longest = torch.full_like(t, extent(call, argument.within))
        if kind == "long":
            return longest
        # A sequence is at least as long as its queries are many.
        totals = list(axes.having(call, Totals))
        return call[totals[0]].diff() if totals else longest.clamp(max=1)
    if isinstance(argument, Indices):
        # A state that is too large to copy could not be put back after a write.
        if call.op.in_place and (kind == "short" or isinstance(call[call.op.in_place[0]], Sparse)):
            return torch.full_like(t, -1)
        size = max(1, extent(call, argument.into))
        lowest = torch.arange(t.numel(), dtype=t.dtype).view(t.shape) % size
        return lowest if kind == "short" else size - 1 - lowest
    if kind == "short":
        return torch.zeros_like(bits(t)).view(t.dtype)
    return bits(t).roll(1).view(t.dtype)


def dummies(call: Call, kind: Dummy) -> dict[str, Tensor]:
    return {name: dummy(call, name, kind) for name in per_step(call)}


def next_step(call: Call, other: Call) -> Call:
    """The call with the tokens, lengths and slots of another of its shapes."""
    return call.given(**{name: other[name] for name in per_step(call)})


def with_padding(call: Call) -> Call:
    """The last row as an engine pads a batch: NaN, length 0 and slot -1."""
    rows = axes.sizes(call)[axes.batch_axis(call)]
    call = axes.with_nan_row(call, rows - 1)
    ends = dict.fromkeys(axes.having(call, Lengths), 0)
    if call.op.in_place:
        ends |= dict.fromkeys(axes.having(call, Indices), -1)
    for name, end in ends.items():
        call = call.given(**{name: torch.cat([call[name][:-1], call[name].new_tensor([end])])})
    return call
