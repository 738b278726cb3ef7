"""Judge random draws."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from backends.diagnosis import finding
from backends.spec import Unsupported
from conformance.device.server import Handle
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault
from conformance.ops.generator import programs
from conformance.ops.generator.programs import Sampler
from conformance.ops.generator.reference import cdf, cdf_range, edges, limits
from conformance.oracle import statistics
from conformance.oracle.rules import Violation
from conformance.oracle.tensors import bits, same_bits

FILLS = ["uniform_", "normal_", "exponential_"]
DEFAULT_PARAMS = {"uniform_": (0.0, 1.0), "normal_": (0.0, 1.0), "random_": (0, 1 << 16)}


def sampler_for(op: str, dtype: torch.dtype | None = None, params: tuple[float, ...] | None = None) -> Sampler:
    usual = {"random_": torch.int32, "multinomial": torch.int64}.get(op, torch.float32)
    return Sampler(op, dtype or usual, params or DEFAULT_PARAMS.get(op, ()))


class Stream:
    """A generator in the device process, or with `default` the default stream."""

    def __init__(self, device: Device, sampler: Sampler, seed: int | None, default: bool = False) -> None:
        self.device, self.sampler = device, sampler
        self.generator = None if default else device.keep(programs.stream, seed)
        if default and seed is not None:
            self.seed(seed)

    def seed(self, seed: int) -> "Stream":
        self.device.run(programs.reseed, self.generator, seed)
        return self

    def state(self) -> Handle:
        return self.device.keep(programs.get_state, self.generator)

    def restore(self, state: Handle) -> None:
        self.device.run(programs.set_state, self.generator, state)

    def draw(self, *shape: int, calls: int = 1) -> Tensor:
        return self.device.run(programs.sample, self.generator, self.sampler, shape, calls)


def check_that(device: Device, rule: str, found: str | None, context: str = "") -> None:
    device.check(rule, found is None, f"{context}{found}")


def check_independent(device: Device, found: str | None, context: str = "") -> None:
    check_that(device, "random.independent", found, context)


def check_range(device: Device, sampler: Sampler, draws: Tensor, rule: str = "random.distribution") -> None:
    if draws.numel():
        low, high = limits(sampler)
        least, most = (end.item() for end in draws.aminmax())
        device.check("random.in-place", not math.isnan(least), "some elements are NaN: not written, or written wrongly")
        device.check(rule, low <= least and most <= high, f"draws span [{least}, {most}], outside [{low}, {high}]")


def check_distribution(device: Device, sampler: Sampler, draws: Tensor, rule: str = "random.distribution") -> None:
    check_range(device, sampler, draws, rule)
    x = edges(sampler)
    ordered = np.sort((draws.float() if draws.is_floating_point() else draws).numpy().ravel())
    below = np.searchsorted(ordered.astype(np.float64), x.numpy())
    for broken, coarse in ((rule, True), ("random.resolution", False)):
        found = statistics.odd_interval(x.numpy(), below, len(ordered), *cdf_range(sampler, x, coarse))
        check_that(device, broken, found)


def shares(sampler: Sampler, draws: Tensor) -> Tensor:
    """Draws mapped to [0, 1], where each test of independence has the same power for every distribution."""
    return cdf(sampler, draws.float() + (0.0 if draws.is_floating_point() else 0.5))


def check_no_repeats(device: Device, sampler: Sampler, streams: Sequence[Tensor], calls: int = 1) -> None:
    """Some devices start each call from a 32-bit seed. Among many `calls`, one or two may then coincide by chance."""
    draws = torch.cat(list(streams))
    # A pick among equal classes has only 4 bits.
    length = 32 if sampler.op == "multinomial" else 16
    excused = 2 * len(draws) // calls if calls >= 16 else 0
    if places := statistics.repeated_run(bits(draws).numpy(), length, excused):
        a, b = (f"draw {at % len(streams[0])} of stream {at // len(streams[0])}" for at in places)
        check_independent(device, f"the {length} values from {a} come again from {b}")


def check_own_past(device: Device, sampler: Sampler, draws: Tensor, calls: int) -> None:
    check_range(device, sampler, draws)
    check_no_repeats(device, sampler, [draws], calls)
    u = shares(sampler, draws)
    pairs, triples = u.unfold(0, 2, 2), u.unfold(0, 3, 3)
    check_independent(device, statistics.correlation(u))
    # From uniforms of the dtype's digits, a Box-Muller pair is equal at one radius and at two angles.
    equal_pairs = 1.5 * torch.finfo(draws.dtype).eps if sampler.op == "normal_" else 0.0
    check_independent(device, statistics.echoes(bits(draws).numpy(), equal_pairs))
    check_independent(device, statistics.dependence(*pairs.T))
    check_independent(device, statistics.dependence(*triples.T, cells=16 if len(u) >= 1 << 20 else 4))


def check_each_other(device: Device, sampler: Sampler, a: Tensor, b: Tensor, what: str) -> None:
    for draws in (a, b):
        check_range(device, sampler, draws)
    check_no_repeats(device, sampler, [a, b])
    u, v = shares(sampler, a), shares(sampler, b)
    check_independent(device, statistics.correlation(u, v), f"{what}: ")
    check_independent(device, statistics.dependence(u, v), f"{what}: ")


def check_no_period(device: Device, draws: Tensor) -> None:
    """For a tensor too large to search whole: no block of it starts like another, and its start comes only once."""
    data = bits(draws).numpy().view(np.uint8)
    blocks = data[: len(data) // 4096 * 4096].reshape(-1, 4096)
    starts = np.ascontiguousarray(blocks[:, :32]).view("V32")  # The first 32 bytes of each, as one value.
    if len(np.unique(starts)) < len(blocks):
        check_independent(device, "the tensor repeats itself at a multiple of 4,096 bytes")
    # Whatever the period, the start comes again on an 8-byte boundary with one of these shifts.
    words = data[: len(data) // 8 * 8].view(np.uint64)
    for shift in range(0, 8, draws.element_size()):
        start = data[shift : shift + 32]
        first_word = start[:8].copy().view(np.uint64)
        for at in 8 * np.flatnonzero(words == first_word)[:64]:
            if at > shift and np.array_equal(data[at : at + 32], start):
                check_independent(device, f"the tensor repeats itself after {at - shift} bytes")


@contextlib.contextmanager
def stock_recipe(device: Device) -> Iterator[None]:
    """Every case that the lack of a stock generator stops fails for that one cause, and says what still works."""
    try:
        yield
    except (DeviceFault, Unsupported) as fault:
        if isinstance(fault, DeviceFault) and (fault.status, fault.op) != ("error", "stock_generator"):
            raise
        try:
            draws = [Stream(device, sampler_for("uniform_"), 1).draw(64) for _ in range(2)]
            own = "works" if same_bits(*draws) else "does not replay"
        except (DeviceFault, Unsupported):
            own = "fails too"
        device.observed.notes["adapter's own generator"] = own
        message = f"the stock recipe failed with {fault}; the adapter's own generator {own}"
        raise Violation("random.stock", message, finding=finding("no-device-generator")) from None
