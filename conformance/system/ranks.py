"""The programs that each rank of a group runs."""

from typing import Any

import torch
from torch import Tensor

from backends.spec import Unsupported
from conformance.device.placing import Placed, fetch
from conformance.device.refusals import is_device_fault
from conformance.device.watched import Watched
from conformance.oracle.tensors import dense, same_bits

IN_PLACE = ("all_reduce", "broadcast")
#: The layout of a tensor without gaps, which no library may refuse.
PLAIN = "offset"
#: A rank's process lasts for one case, and so do these.
subgroups: dict[tuple[int, ...], Any] = {}
last_results: dict[str, tuple[Tensor, Tensor]] = {}


def form_subgroups(backend: Watched, teams: list[list[int]]) -> None:
    subgroups.update({tuple(team): backend.subgroup(team) for team in teams})


def take_part(
    backend: Watched, op: str, t: Tensor, layout: str, team: tuple[int, ...] | None, *args: Any
) -> tuple[Tensor, bool] | str:
    """Gives the result, and whether the memory that the call must not write is intact; or why a view was refused."""
    placed = Placed(backend, t, layout)
    options = {"group": subgroups[team]} if team else {}
    try:
        returned = getattr(backend, op)(placed.tensor, *args, **options)
    except (RuntimeError, ValueError, AssertionError) as error:
        if layout == PLAIN or is_device_fault(str(error)) or not placed.intact():
            raise
        return str(error)
    result = fetch(backend, returned)
    if op in IN_PLACE:
        # Callers of an in-place collective read the tensor that they passed.
        content, guard_intact = placed.read_back()
        return dense(content), guard_intact
    earlier, as_it_was = last_results.get(op, (returned, result))
    last_results[op] = returned, result
    return result, placed.intact() and same_bits(fetch(backend, earlier), as_it_was)


def relay(backend: Watched, t: Tensor, mixer: Tensor, layers: int) -> Tensor:
    """A matmul and then an all-reduce for each layer, as tensor parallelism queues them, with no wait between."""
    raw = backend.raw
    backend.note("linear", "all_reduce")
    state, weight = backend.to_device(t), backend.to_device(mixer)
    for _ in range(layers):
        state = raw.all_reduce(raw.linear(state, weight))
        raw.flush()
    return fetch(backend, state)


def require_time_limit(backend: Watched) -> None:
    if not backend.group_times_out:
        raise Unsupported("the collective library takes no time limit, so a dead rank leaves its peers waiting")


def meet(backend: Watched) -> Tensor:
    """The number of ranks that took part."""
    return fetch(backend, backend.all_reduce(backend.to_device(torch.ones(1024))))
