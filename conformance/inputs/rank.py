"""Calls at the sizes of a real model, whose matrices are too large to draw afresh."""

from typing import Any

import torch
from torch import Tensor

from conformance.inputs import matmul
from conformance.inputs.call import Call
from conformance.inputs.draw import Draw, bits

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
    call = matmul.linear(draw, dtype, n=min(n, PERIOD), **shape)
    return call.given(weight=repeated(call["weight"], n))


def scaled(draw: Draw, dtype: torch.dtype, n: int, **shape: Any) -> Call:
    call = matmul.scaled(draw, dtype, n=min(n, PERIOD), **shape)
    scales = call["scale_b"]
    return call.given(
        b=repeated(call["b"].T, n).T, scale_b=scales if scales.numel() == 1 else repeated(scales[0], n)[None]
    )
