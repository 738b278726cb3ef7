"""One rank of a real model: whether the machine has room for it, and calls at its sizes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from backends.spec import GiB, Unsupported
from conformance.harness.device import Device
from conformance.harness.lease import need_host_memory
from conformance.models.answer import TOO_SMALL
from conformance.ops.declaration import Call
from conformance.ops.matmul import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations
from conformance.oracle.tensors import bits
from conformance.system import programs
from markers import Needs

#: Of a tensor under test: the worker's, the device process's, the one read back and, on the host, the card's.
HOST_COPIES = 4


@contextlib.contextmanager
def sizing(observed: Observations) -> Iterator[None]:
    """Tells the answer that an `unsupported` from here is the machine's size."""
    try:
        yield
    except Unsupported as limit:
        observed.notes[TOO_SMALL] = str(limit)
        raise


def need_room(device: Device, size: int) -> None:
    """Before making inputs of this many bytes: running out of memory later would look like the vendor's crash."""
    with sizing(device.observed):
        traits, _ = device.run(programs.card)
        if reason := Needs(memory=size).unmet("", 1, traits):
            raise Unsupported(f"a case {reason}")
    need_host_memory(HOST_COPIES * size)


def check_weights_fit(device: Device, weights: int, tp: int) -> None:
    traits, is_host = device.run(programs.card)
    size, where = (weights * tp, "in all") if is_host else (weights, "on each card")
    found = f"the weights take {size / GiB:.1f} GiB {where}, and {traits.name} has {traits.memory / GiB:.1f} GiB"
    device.observed.notes["memory"] = found
    with sizing(device.observed):
        if size > traits.memory:
            raise Unsupported(found)


#: Weights repeat after this many rows: a prime, so that no tile or wrapped index lands on an equal row.
PERIOD = 1021
#: Query and key lengths for a longest sequence of `keys`: a prefill, a later chunk and a decode step together.
BATCHES = {
    "ragged": lambda keys: ([min(keys, 129), 1, min(keys, 17), 1], [min(keys, 129), 1, keys, min(keys, 70)]),
    "long": lambda keys: ([min(keys, 9), 1], [keys, 1]),
}


def repeated(rows: Tensor, count: int) -> Tensor:
    return bits(rows).index_select(0, torch.arange(count) % len(rows)).view(rows.dtype)


def linear(draw: Draw, dtype: torch.dtype, n: int, **shape: Any) -> Call:
    call = inputs.linear(draw, dtype, n=min(n, PERIOD), **shape)
    return call.given(weight=repeated(call["weight"], n))


def scaled(draw: Draw, dtype: torch.dtype, n: int, **shape: Any) -> Call:
    call = inputs.scaled(draw, dtype, n=min(n, PERIOD), **shape)
    scales = call["scale_b"]
    if scales.numel() > 1:
        scales = repeated(scales[0], n)[None]
    return call.given(b=repeated(call["b"].T, n).T, scale_b=scales)
