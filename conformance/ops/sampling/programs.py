"""In a device process: drawing tokens."""

from typing import Any

import torch
from torch import Tensor

from conformance.device import modes
from conformance.device.calling import PlacedCall
from conformance.device.watched import Watched
from conformance.ops.declaration import Call
from conformance.ops.generator.programs import fetch_picks
from conformance.oracle.rules import Violation
from conformance.oracle.tensors import dense, same_bits


def launch(kernel: PlacedCall, generator: Any) -> tuple[Tensor, Tensor]:
    """The picks on the device, and on the host."""
    call = kernel.on_device
    (rows,) = call.args.values()
    result = getattr(kernel.backend, call.method)(rows, generator=generator, **call.kwargs)
    return result, fetch_picks(kernel.backend, result, len(rows))


def check_inputs(kernel: PlacedCall) -> None:
    for name, placed in kernel.placed.items():
        if not placed.intact():
            raise Violation("effects.memory", f"the call changed {name} or memory by it")


def picks(backend: Watched, generator: Any, call: Call, calls: int) -> Tensor:
    """`[calls,B]`."""
    kernel = PlacedCall(backend, call)
    found = torch.stack([launch(kernel, generator)[1] for _ in range(calls)])
    check_inputs(kernel)
    return found


def in_steps(backend: Watched, calls: list[Call]) -> list[Tensor]:
    """Each call's picks from the default stream, with one set of tensors that is refilled for each step."""
    kernel = PlacedCall(backend, calls[0])
    step = modes.prepare(backend, "sample", kernel.on_device["logits"], generator=None, **kernel.on_device.kwargs)
    found = []
    for call in calls:
        for name, t in call.tensors.items():
            kernel.placed[name].overwrite(dense(t))
        found.append(fetch_picks(backend, step(), len(call["logits"])))
    return found


def alternate(backend: Watched, generator: Any, calls: list[Call], repeats: int) -> list[Tensor]:
    """Each call's picks, from making calls of one shape in turn: in their own tensors, and in one refilled set."""
    kernels = [PlacedCall(backend, call) for call in calls]
    static = PlacedCall(backend, calls[0])
    found: list[list[tuple[Tensor, Tensor]]] = [[] for _ in calls]
    for turn in range(repeats):
        which = turn // 3 % len(calls)
        kernel = kernels[which]
        if turn % 2:
            static.refill(kernel, static.placed)
            kernel = static
        found[which].append(launch(kernel, generator))
    for kernel, results in zip(kernels, found, strict=True):
        check_inputs(kernel)
        if not all(same_bits(backend.to_host(result), host) for result, host in results[:8]):
            raise Violation("effects.memory", "a later call changed the result of an earlier one")
    return [torch.stack([host for _, host in results]) for results in found]
