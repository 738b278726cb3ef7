"""Calling a kernel: once and again, many times over, and against the clock."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.harness.verdict import Violation
from conformance.inputs.draw import bits
from conformance.programs.layouts import Placed, Sparse, same_bits

Arguments = dict[str, Any]
#: Elements in the largest tensor of a call that is made twice. It takes in the long sums that kernels split up.
REPEATED_UP_TO = 1 << 22


def fetch(backend: Any, result: object) -> Tensor:
    if not isinstance(result, Tensor):
        raise Violation("form.result", f"expected a tensor, got {type(result).__name__}")
    if result.device.type != backend.device.type:
        raise Violation("device.no-fallback", f"the result is on {result.device}, not on {backend.device}")
    host = backend.to_host(result)
    if not isinstance(host, Tensor) or host.device.type != "cpu":
        raise Violation("copy.exact", "to_host did not return a tensor on the host")
    return host


class Bound:
    """A kernel with its arguments on the device."""

    def __init__(self, backend: Any, op: str, args: Arguments, kwargs: Arguments, layouts: dict[str, str]) -> None:
        self.backend, self.op = backend, op
        self.placed = {
            name: Placed(backend, value, layouts.get(name))
            for name, value in (args | kwargs).items()
            if isinstance(value, Tensor | Sparse)
        }
        self.args, self.kwargs = (
            {name: self.placed[name].tensor if name in self.placed else value for name, value in group.items()}
            for group in (args, kwargs)
        )

    def __call__(self) -> Any:
        return getattr(self.backend, self.op)(*self.args.values(), **self.kwargs)

    def changed(self, *outputs: str) -> list[str]:
        return [name for name, placed in self.placed.items() if name not in outputs and not placed.intact()]


def resume(backend: Any, kernel: Bound) -> Tensor:
    """Call a kernel whose arguments have been on the device for a while."""
    return fetch(backend, kernel())


@dataclass
class Outcome:
    results: list[Tensor]  #: The first, and that of the repeat if it differs.
    changed: list[str]


def exercise(backend: Any, op: str, args: Arguments, kwargs: Arguments, layouts: dict[str, str]) -> Outcome:
    """Call a kernel, again if it is small, and see what became of its inputs."""
    kernel = Bound(backend, op, args, kwargs, layouts)
    results = [fetch(backend, kernel())]
    changed = kernel.changed()
    small = (
        max(t.numel() for t in (results[0], *(placed.buffer for placed in kernel.placed.values()))) <= REPEATED_UP_TO
    )
    if small and not changed and not same_bits(again := fetch(backend, kernel()), results[0]):
        results.append(again)
    return Outcome(results, changed)


def alternate(
    backend: Any, op: str, calls: list[tuple[Arguments, Arguments]], repeats: int
) -> tuple[list[list[tuple[int, Tensor]]], bool]:
    """Make calls of one shape in turn: in new tensors, in the first call's tensors, and then many times over.

    Gives each call's distinct results with the turn that they came in, and whether earlier results stayed intact.
    """
    kernels = [Bound(backend, op, args, kwargs, {}) for args, kwargs in calls]
    seen: list[list[tuple[int, Tensor]]] = [[] for _ in calls]
    earlier: list[tuple[Tensor, Tensor]] = []

    def note(turn: int, which: int, result: Tensor) -> None:
        host = fetch(backend, result)
        if turn < 2 * len(calls):
            earlier.append((result, host))
        if not any(same_bits(host, known) for _, known in seen[which]):
            seen[which].append((turn, host))

    for which, kernel in enumerate(kernels):
        note(which, which, kernel())
    # Engines refill the same buffers, so a kernel that remembers an address must not trust it.
    static = Bound(backend, op, *calls[0], {})
    for which, kernel in enumerate(kernels):
        for name, placed in static.placed.items():
            placed.tensor.copy_(kernel.placed[name].tensor)
        static.kwargs |= {name: value for name, value in kernel.kwargs.items() if name not in static.placed}
        note(len(calls) + which, which, static())
    for turn in range(2 * len(calls), repeats):
        # Runs of one call and changes of call both occur.
        which = turn // 3 % len(calls)
        note(turn, which, kernels[which]())
    return seen, all(same_bits(backend.to_host(result), host) for result, host in earlier)


@dataclass
class Written:
    slots: Tensor  #: Those whose bits changed, ascending.
    content: Tensor
    guard_intact: bool


def differences(after: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
    """The slots whose bits differ between two caches, and what they hold after."""
    after = after.flatten(0, 1)
    now, was = bits(after).numpy(), bits(before.flatten(0, 1)).numpy()
    differs = np.concatenate([(now[i : i + 4096] != was[i : i + 4096]).any((1, 2)) for i in range(0, len(now), 4096)])
    slots = torch.from_numpy(np.flatnonzero(differs))
    return slots, after.index_select(0, slots)


def read_cache(backend: Any, placed: Placed, before: Tensor | Sparse) -> Written:
    if isinstance(before, Tensor):
        buffer = backend.to_host(placed.buffer)
        return Written(*differences(placed.view(buffer), before), placed.guard_intact(buffer))
    # In parts, so that the host need not hold the whole.
    step, size, blank = -(-before.blocks // 16), before.shape[1], before.blank()
    slots, contents = [], []
    for start in range(0, before.blocks, step):
        part = slice(start, start + step)
        changed, content = differences(backend.to_host(placed.buffer[part]), blank[part])
        slots.append(changed + start * size)
        contents.append(content)
    return Written(torch.cat(slots), torch.cat(contents), True)


def write_cache(backend: Any, args: Arguments, layouts: dict[str, str], each: int) -> tuple[list[Written], list[str]]:
    """Write `each` tokens at a time, or if 0 all at once. Gives what changed in each cache, and which inputs did."""
    kernel = Bound(backend, "write_kv_cache", args, {}, layouts)
    if not each:
        kernel()
    for start in range(0, len(args["slots"]), each) if each else ():
        k, v, slots = (backend.to_device(args[name][start : start + each]) for name in ("k", "v", "slots"))
        backend.write_kv_cache(k, v, kernel.args["k_cache"], kernel.args["v_cache"], slots)
    found = [read_cache(backend, kernel.placed[name], args[name]) for name in ("k_cache", "v_cache")]
    return found, kernel.changed("k_cache", "v_cache")


def stopwatch(backend: Any, op: str, args: Arguments, kwargs: Arguments, samples: int) -> list[float]:
    """Seconds per call, warmed up and synchronized. Each sample is a batch long enough for the clock."""
    kernel = Bound(backend.raw, op, args, kwargs, {})

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            # A lazy device computes only what is still referenced when it synchronizes.
            result = kernel()
            backend.synchronize()
            del result
        return (time.perf_counter() - start) / calls

    sample(1)
    calls = max(1, min(100, round(0.004 / sample(1))))
    return [float(f"{sample(calls):.4g}") for _ in range(samples)]
