"""Calling a kernel on a batch of serving length in which only the first and last few rows are live.

The rest is padding, made on the device. So the host holds, and the reference computes, only a small call.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from conformance.device.calling import Outcome, PlacedCall
from conformance.device.watched import Watched
from conformance.ops import axes
from conformance.ops.declaration import Argument, Call, Totals

#: The arguments that mark padding with -1. All others have zeros there.
MARKED = ("slots", "ids")
#: In bytes. A host maps so large a tensor afresh, and its pages read as zeros without taking memory.
MAPPED = 1 << 25


def with_gap(backend: Watched, t: Tensor, start: int, rows: int, fill: int) -> Tensor:
    """The tensor with so many more rows of `fill`, from `start` on."""
    long = backend.reserve_tensor([len(t) + rows, *t.shape[1:]], t.dtype)
    is_zeros_already = backend.is_host and long.nbytes > MAPPED
    if fill or not is_zeros_already:
        long.fill_(fill)
    long[:start].copy_(t[:start])
    long[start + rows :].copy_(t[start:])
    return long


def without_gap(result: Any, start: int, rows: int) -> Any:
    if not isinstance(result, Tensor) or not result.dim():
        return result
    return torch.cat([result[:start], result[start + rows :]])


def exercise(count: int, each: Mapping[str, int], backend: Watched, call: Call) -> Outcome:
    """Insert `count` rows or sequences amid the batch. A sequence has `each` rows of the axes that totals divide."""
    kernel = PlacedCall(backend, call)
    batch = axes.batch_axis(call)
    middle = axes.sizes(call)[batch] // 2
    # By axis: where the padding starts, and how many rows it has.
    gaps = {batch: (middle, count)}
    longer = {}
    for name, totals in axes.having(call, Totals).items():
        rows, lengths = each.get(totals.of, 0), call[name].diff().tolist()
        gaps[totals.of] = sum(lengths[:middle]), count * rows
        lengths = lengths[:middle] + [rows] * count + lengths[middle:]
        longer[name] = backend.to_device(torch.tensor([0, *lengths]).cumsum(0).int())

    def gap_in(name: str) -> tuple[int, int] | None:
        return gaps.get(axes.dimensions(call, name)[0][0])

    for name in axes.having(call, Argument):
        if name not in longer and (gap := gap_in(name)):
            longer[name] = with_gap(backend, kernel.on_device[name], *gap, -1 if name in MARKED else 0)
    kernel.on_device = kernel.on_device.given(**longer)
    gap = gap_in(call.op.first)
    assert gap
    live = {name: without_gap(result, *gap) for name, result in kernel.launch().items()}
    return Outcome([kernel.read(live)], kernel.changed())
