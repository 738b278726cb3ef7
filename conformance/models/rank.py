"""One rank of a real model: whether the machine has room for it, and calls at its sizes."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from backends.spec import GiB, Unsupported
from conformance.device.placing import fetch
from conformance.device.watched import Watched
from conformance.harness.device import Device
from conformance.harness.lease import need_host_memory
from conformance.models.answer import TOO_SMALL
from conformance.ops.declaration import Call
from conformance.ops.formats import inputs as formats
from conformance.ops.matmul import inputs
from conformance.oracle.draw import Draw
from conformance.oracle.rounding import coarse_roundoff
from conformance.oracle.rules import Observations
from conformance.oracle.tensors import bits
from conformance.system import programs
from markers import Needs

#: Of a tensor under test: the worker's, the device process's, the one read back and, on the host, the card's.
HOST_COPIES = 4
#: A larger one takes longer than all the other cases of a model.
LARGEST_MATRIX = 3 * GiB
#: A matrix that is too large is cut to at most this size, in whole tiles of outputs.
CUT_MATRIX, TILE = GiB // 4, 128
#: Weights repeat after this many rows: a prime, so that no tile or wrapped index lands on an equal row.
PERIOD = 1021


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


def columns(device: Device, n: int, bytes_each: int) -> int:
    """All n where they leave half of the host's free memory to other workers. Else fewer, and the answer says so."""
    room = min(psutil.virtual_memory().available // (2 * HOST_COPIES), LARGEST_MATRIX)
    if n * bytes_each > room:
        tiles = min(room, CUT_MATRIX) // (TILE * bytes_each)
        fewer = max(tiles, 1) * TILE
        device.observed.notes[TOO_SMALL] = f"a matrix of {n * bytes_each / GiB:.1f} GiB ran with {fewer} of {n} outputs"
        n = fewer
    need_room(device, n * bytes_each)
    return n


def check_weights_fit(device: Device, weights: int, tp: int) -> None:
    traits, is_host = device.run(programs.card)
    size, where = (weights * tp, "in all") if is_host else (weights, "on each card")
    found = f"the weights take {size / GiB:.1f} GiB {where}, and {traits.name} has {traits.memory / GiB:.1f} GiB"
    device.observed.notes["memory"] = found
    with sizing(device.observed):
        if size > traits.memory:
            raise Unsupported(found)


def lengths(batch: str, keys: int) -> tuple[list[int], list[int]]:
    """Those of the queries and of the keys, where the longest sequence has `keys`.

    A `ragged` batch has a prefill, a later chunk and decode steps together.
    """
    if batch == "long":
        return [min(keys, 9), 1], [keys, 1]
    prompt = min(keys, 129)
    return [prompt, 1, min(keys, 17), 1], [prompt, 1, keys, min(keys, 70)]


def repeated(rows: Tensor, count: int) -> Tensor:
    return bits(rows).index_select(0, torch.arange(count) % len(rows)).view(rows.dtype)


def linear(draw: Draw, dtype: torch.dtype, n: int, **shape: Any) -> Call:
    call = inputs.linear(draw, dtype, n=min(n, PERIOD), **shape)
    return call.given(weight=repeated(call["weight"], n))


def scaled(draw: Draw, dtype: torch.dtype, n: int, **shape: Any) -> Call:
    call = inputs.scaled(draw, dtype, n=min(n, PERIOD), **shape)
    scales = call["scale_b"]
    if shape.get("block"):
        scales = repeated(scales.T, math.ceil(n / shape["block"])).T
    elif scales.numel() > 1:
        scales = repeated(scales[0], n)[None]
    return call.given(b=repeated(call["b"].T, n).T, scale_b=scales)


def dequant(draw: Draw, dtype: torch.dtype, n: int, **shape: Any) -> Call:
    call = formats.linear(draw, dtype, n=min(n, PERIOD), **shape)
    by_output = [name for name in ("codes", "scales", "zeros") if name in call.tensors]
    return call.given(**{name: repeated(call[name], n) for name in by_output})


ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gate": lambda x, y: x * torch.sigmoid(y),
    "cap": lambda x, _: torch.tanh(x / 30) * 30,
    "scale": lambda x, y: x * y[:, :1],
    "layer_norm": lambda x, y: torch.nn.functional.layer_norm(x, x.shape[1:], y[0], y[1]),
}


def elementwise(backend: Watched, kind: str, x: Tensor, y: Tensor) -> Tensor:
    return fetch(backend, ELEMENTWISE[kind](backend.to_device(x), backend.to_device(y)))


def check_elementwise(device: Device, draw: Draw, dtype: torch.dtype, kind: str, width: int) -> None:
    """Each has at most four roundings. Hardware's tanh and sigmoid are no finer than float16."""
    x, y = draw.normal([5, width], dtype, 20.0), draw.normal([5, width], dtype)
    want = ELEMENTWISE[kind](x.double(), y.double())
    size = want.abs() + 2.0**-10
    if kind == "layer_norm":
        size += y[:2].double().abs().sum(0)  # Its terms can cancel.
    bound = 4 * max(coarse_roundoff(dtype), coarse_roundoff(torch.float16)) * size
    error = (device.run(elementwise, kind, x, y).double() - want).abs()
    wrong = ~(error <= bound)  # Also where it is NaN.
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} results of torch's {kind} are beyond four roundings"
