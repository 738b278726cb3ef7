"""Drawing from a device's random streams."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.device import modes
from conformance.device.placing import Placed, fetch, fetch_changed
from conformance.device.watched import Watched
from conformance.oracle.rules import Violation
from conformance.oracle.tensors import dense, poison, same_bits

#: The classes of `multinomial` where it stands in for a fill.
CLASSES = 16


@dataclass(frozen=True)
class Sampler:
    """One of the sampling methods, with its parameters."""

    op: str
    dtype: torch.dtype
    params: tuple[float, ...] = ()

    def blank(self, shape: tuple[int, ...]) -> Tensor:
        """Contents that no draw can have, where the dtype has room for any."""
        if self.dtype.is_floating_point:
            return poison(shape, self.dtype)
        return torch.full(shape, max(torch.iinfo(self.dtype).min, -(2**31)), dtype=self.dtype)


def stream(backend: Watched, seed: int | None) -> Any:
    generator = backend.generator()
    if seed is not None:
        generator.manual_seed(seed)
    return generator


def reseed(backend: Watched, generator: Any, seed: int) -> None:
    source = backend if generator is None else generator
    source.manual_seed(seed)


def get_state(_: Watched, generator: Any) -> Any:
    return generator.get_state()


def set_state(_: Watched, generator: Any, state: Any) -> None:
    generator.set_state(state)


def fetch_picks(backend: Watched, result: object, rows: int) -> Tensor:
    picks = fetch(backend, result)
    if picks.shape != (rows,) or picks.dtype != torch.int64:
        raise Violation("form.result", f"expected [{rows}] of int64, got {list(picks.shape)} of {picks.dtype}")
    return picks


def choose(backend: Watched, generator: Any, probs: Tensor, layout: str | None = None, calls: int = 1) -> Tensor:
    """The picks of `calls` calls of `multinomial`, end to end."""
    placed = Placed(backend, probs, layout)
    picks = []
    for _ in range(calls):
        result = backend.multinomial(placed.tensor, generator=generator)
        picks.append(fetch_picks(backend, result, len(probs)))
    if not placed.intact():
        raise Violation("effects.memory", "the call changed its probabilities")
    return torch.cat(picks)


def sample(backend: Watched, generator: Any, sampler: Sampler, shape: tuple[int, ...], calls: int = 1) -> Tensor:
    """What `calls` calls leave in tensors of this shape, end to end."""
    if sampler.op == "multinomial":
        return choose(backend, generator, torch.full((math.prod(shape), CLASSES), 1 / CLASSES), None, calls)
    draws = []
    for _ in range(calls):
        t = backend.to_device(sampler.blank(shape))
        getattr(backend, sampler.op)(t, *sampler.params, generator=generator)
        draws.append(fetch_changed(backend, t).reshape(-1))
    return draws[0] if calls == 1 else torch.cat(draws)


def fill_in_steps(backend: Watched, sampler: Sampler, count: int, steps: int) -> Tensor:
    """What one fill from the default stream leaves in each step, end to end."""
    t = backend.to_device(sampler.blank((count,)))
    step = modes.prepare(backend, sampler.op, t, *sampler.params, generator=None)
    draws = []
    for _ in range(steps):
        step()
        draws.append(fetch_changed(backend, t))
    return torch.cat(draws)


def fill_view(
    backend: Watched, generator: Any, sampler: Sampler, shape: tuple[int, ...], layout: str | None
) -> tuple[Tensor, bool, bool]:
    """Gives the view's contents, whether the call returned them, and whether the memory around them is intact."""
    placed = Placed(backend, sampler.blank(shape), layout)
    returned = fetch(backend, getattr(backend, sampler.op)(placed.tensor, *sampler.params, generator=generator))
    filled, guard_intact = placed.read_back()
    return dense(filled), same_bits(returned, dense(filled)), guard_intact


def outliers(backend: Watched, generator: Any, sampler: Sampler, calls: int, low: float, high: float) -> Tensor:
    """Of `calls` times 2^20 draws, too many to send, those that are not between `low` and `high`."""
    t = backend.to_device(sampler.blank((1 << 20,)))
    found = []
    for _ in range(calls):
        getattr(backend, sampler.op)(t, *sampler.params, generator=generator)
        draws = fetch_changed(backend, t).float().numpy()
        is_between = (draws > low) & (draws < high)  # NaN is not.
        found.append(torch.from_numpy(draws[~is_between]))
    return torch.cat(found)


def stock_draws(backend: Watched, seeds: list[int], dtype: torch.dtype) -> list[Tensor]:
    """The calls of an engine that knows nothing of this device: torch's own generator and torch's own fills."""
    draws = []
    for seed in seeds:
        generator = backend.stock_generator()
        generator.manual_seed(seed)
        uniform, exponential = (backend.to_device(poison((1024,), dtype)) for _ in range(2))
        uniform.uniform_(0.0, 1.0, generator=generator)
        exponential.exponential_(generator=generator)
        filled = {"uniform_": fetch(backend, uniform), "exponential_": fetch(backend, exponential)}
        for name, t in filled.items():
            # A fill that writes nothing would replay perfectly.
            if t.isnan().any():
                raise Violation("random.stock", f"torch's {name} left some elements unwritten, or wrote NaN")
        draws.append(torch.stack(list(filled.values())))
    return draws
