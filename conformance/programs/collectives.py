"""One rank's part in a collective."""

from typing import Any

import torch
from torch import Tensor

from conformance.programs.kernels import fetch
from conformance.programs.layouts import Placed

IN_PLACE = ("all_reduce", "broadcast")


def exchange(backend: Any, op: str, t: Tensor, *args: int) -> tuple[Tensor, bool]:
    """Gives the result, and whether the memory that the call must not write is intact. Engines pass slices."""
    placed = Placed(backend, t, "offset")
    result = fetch(backend, getattr(backend, op)(placed.tensor, *args))
    if op not in IN_PLACE:
        return result, placed.intact()
    # Callers of an in-place collective read the tensor that they passed.
    buffer = fetch(backend, placed.buffer)
    return placed.view(buffer).clone(), placed.guard_intact(buffer)


def relay(backend: Any, t: Tensor, mixer: Tensor, layers: int) -> Tensor:
    """A matmul and then an all-reduce for each layer, as tensor parallelism queues them, with no wait between."""
    raw = backend.raw
    backend.methods |= {"linear", "all_reduce"}
    state, weight = backend.to_device(t), backend.to_device(mixer)
    for _ in range(layers):
        state = raw.all_reduce(raw.linear(state, weight))
    return fetch(backend, state)


def meet(backend: Any) -> Tensor:
    """The number of ranks that took part."""
    return fetch(backend, backend.all_reduce(backend.to_device(torch.ones(1024))))
