"""What the fills draw: distributions, ends and tails, shapes and views."""

from typing import Any

import numpy as np
import torch

import markers
from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.generator import checks, programs
from conformance.ops.generator.checks import FILLS, Stream, check_distribution, check_range, check_that, sampler_for
from conformance.ops.generator.reference import cdf, distinct_values, limits
from conformance.ops.judge import layout_rule
from conformance.oracle import statistics
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP32, edges, grid

INT8, INT32, INT64 = torch.int8, torch.int32, torch.int64
FILLED = [*grid(dtype=FLOATS, op=FILLS), {"dtype": INT32, "op": "random_"}]
#: By fill, the edges at which its lower and its upper tail are counted.
TAILS = {
    "normal_": ([-5.0, -4.75, -4.5, -4.25, -4.0], [4.0, 4.25, 4.5, 4.75, 5.0]),
    "exponential_": ([1e-6, 4e-6, 1.5e-5, 6e-5], [10.0, 11.0, 12.0, 13.0, 14.0, 15.0]),
    "uniform_": ([1e-6, 4e-6, 1.5e-5, 6e-5], [1 - 6e-5, 1 - 1.5e-5, 1 - 4e-6, 1 - 1e-6]),
}
SHAPES = [(), (0,), (3, 0), (64, 65), (2, 2, 8, 8, 8), (2, 3, 2, 3, 5, 32), *((size,) for size in edges(4097))]


@rule("random.distribution")
@cases(grid(dtype=BF16, op=FILLS, draws=1 << 18), smoke=3)
@cases(grid(dtype=FLOATS, op=FILLS, draws=1 << 21))
@cases(grid(dtype=FLOATS, op="uniform_", params=[(-3.0, 5.0), (-0.001, 0.001), (-9000.0, -1000.0)]))
@cases(grid(dtype=FLOATS, op="normal_", params=[(3.0, 2.0), (-0.05, 0.02), (0.0, 1000.0)]))
@cases(grid(dtype=[INT8, INT32, INT64], op="random_", params=[(-128, 128), (0, 2), (-3, 4), (5, 6), (-100, 92)]))
@cases(grid(dtype=torch.uint8, op="random_", params=(0, 256)))
@cases(grid(dtype=[INT32, INT64], op="random_", params=[(0, 49152), (7, 100_010)]))
@cases(grid(dtype=[INT32, INT64], op="random_", params=(-(2**31), 2**31 - 1)), reach="hardening")
@cases(grid(dtype=INT64, op="random_", params=[(0, 6_000_000_000), (-(2**40), 2**41)]), reach="hardening")
@cases(row | {"stream": "default"} for row in FILLED)
def test_distribution(
    device: Device,
    draw: Draw,
    op: str,
    dtype: torch.dtype,
    params: Any = None,
    draws: int = 1 << 19,
    stream: str = "own",
) -> None:
    sampler = sampler_for(op, dtype, params)
    check_distribution(device, sampler, Stream(device, sampler, draw.seed(), stream == "default").draw(draws))


@rule("random.distribution", "random_")
@cases(grid(dtype=INT8, params=(-128, 128)))
@cases(grid(dtype=INT32, params=(-500, 524)))
@cases(grid(dtype=INT32, params=(0, 2**30)), reach="hardening")
@cases(grid(dtype=INT64, params=[(0, 2**34), (2**40, 2**40 + 1024), (0, 2**45)]), reach="hardening")
def test_low_bits(device: Device, draw: Draw, dtype: torch.dtype, params: tuple[int, int]) -> None:
    """Integers made from floats lose these, and a bad modulus loses the ends."""
    sampler = sampler_for("random_", dtype, params)
    draws = Stream(device, sampler, draw.seed()).draw(1 << 18)
    check_range(device, sampler, draws)
    classes = min(1024, params[1] - params[0])
    counts = torch.bincount(draws.long() % classes, minlength=classes).numpy()
    found = statistics.odd_class(counts, np.full(classes, 1 / classes))
    check_that(device, "random.distribution", found, "low bits: ")


@rule("random.resolution")
@cases(grid(dtype=FP32, op=FILLS))
def test_resolution(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    sampler = sampler_for(op, dtype)
    draws = Stream(device, sampler, draw.seed()).draw(1 << 20)
    check_range(device, sampler, draws)
    # A right generator has 23 bits or more, and the count varies by a few hundred.
    found, least = len(np.unique(draws.numpy())), distinct_values(1 << 20, 22)
    message = f"{found} distinct values in 2^20 draws; 22 bits give {least:.0f}"
    device.check("random.resolution", found >= least, message)


@rule("random.resolution")
@cases(grid(dtype=FP32, op=["normal_", "exponential_"], millions=64))
@cases(grid(dtype=FP32, op="uniform_", millions=16))
def test_tails(device: Device, draw: Draw, op: str, dtype: torch.dtype, millions: int) -> None:
    sampler = sampler_for(op, dtype)
    lower, upper = TAILS[op]
    generator = Stream(device, sampler, draw.seed()).generator
    found = device.run(programs.outliers, generator, sampler, millions, max(lower), min(upper))
    check_range(device, sampler, found)
    total = millions << 20
    below = [int((found < edge).sum()) for edge in lower]
    below += [total - int((found >= edge).sum()) for edge in upper]
    x = np.array(lower + upper)
    chance = cdf(sampler, torch.from_numpy(x)).numpy()
    odd = statistics.odd_interval(x, np.array(below), total, chance - 2**-23, chance + 2**-23)
    check_that(device, "random.resolution", odd)
    if op == "exponential_":
        device.check("random.exponential-ends", found.isfinite().all() and found.all(), f"0 or inf in {total} draws")
    if op == "uniform_":
        device.check("random.high", not (found == 1).any(), f"uniform_(0, 1) returned 1 in {total} draws")


@rule("random.high", "uniform_")
@cases(grid(dtype=FLOATS, params=[(0.0, 1.0), (-0.001, 0.001), (96.0, 100.0)]), smoke=1)
def test_never_high(device: Device, draw: Draw, dtype: torch.dtype, params: tuple[float, float]) -> None:
    sampler = sampler_for("uniform_", dtype, params)
    draws = Stream(device, sampler, draw.seed()).draw(1 << 21 if dtype == FP32 else 1 << 18)
    check_range(device, sampler, draws)
    count = int((draws == limits(sampler)[1]).sum())
    device.check("random.high", not count, f"uniform_{params} returned its upper limit {count} times")


@rule("random.in-place")
@cases(FILLED, smoke=1)
def test_shapes(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    sampler = sampler_for(op, dtype)
    generator = Stream(device, sampler, draw.seed()).generator
    drawn = []
    for shape in SHAPES:
        filled, returned, _ = device.run(programs.fill_view, generator, sampler, shape, None)
        message = f"for the shape {list(shape)}, the call did not return what it filled"
        device.check("random.in-place", returned, message)
        drawn.append(filled.flatten())
    draws = torch.cat(drawn)
    check_distribution(device, sampler, draws)
    checks.check_no_repeats(device, sampler, [draws])
    # A ragged end is a small share of all draws, so it is judged by itself.
    rows = Stream(device, sampler, draw.seed()).draw(19, calls=256).view(-1, 19)
    check_distribution(device, sampler, rows[:, -3:])


@rule("layout.aligned")
@cases(row | {"layout": layout} for row in FILLED for layout in ("rows", "transposed", "offset"))
@cases((row | {"layout": layout} for row in FILLED for layout in ("columns", "unaligned")), reach="hardening")
def test_fill_view(device: Device, draw: Draw, op: str, dtype: torch.dtype, layout: str) -> None:
    sampler, broken = sampler_for(op, dtype), layout_rule(layout)
    generator = Stream(device, sampler, draw.seed()).generator
    filled, returned, guard_intact = device.run(programs.fill_view, generator, sampler, (67, 121), layout)
    is_written = returned and filled.ge(limits(sampler)[0]).all()
    device.check(broken, is_written and guard_intact, "the call left part of the view unwritten, or wrote outside it")
    check_distribution(device, sampler, filled, broken)
    checks.check_no_repeats(device, sampler, [filled.flatten()])


@rule("random.independent")
@cases(grid(dtype=BF16, op="uniform_", mib=256), markers.memory(markers.GiB))
@cases([*grid(dtype=FP32, op=["uniform_", "normal_"], mib=80), *grid(dtype=BF16, op="normal_", mib=80)])
@cases([*grid(dtype=FP32, op="exponential_", mib=65), *grid(dtype=INT8, op="random_", mib=65, params=(-127, 128))])
@cases(grid(dtype=BF16, op="uniform_", mib=4100), markers.memory(9 * markers.GiB), depth="full")
def test_large(device: Device, draw: Draw, op: str, dtype: torch.dtype, mib: int, params: Any = None) -> None:
    sampler = sampler_for(op, dtype, params)
    draws = Stream(device, sampler, draw.seed()).draw(mib * markers.MiB // dtype.itemsize + 4099)
    check_range(device, sampler, draws)
    checks.check_no_period(device, draws)
    # Its end, and as many draws from all over it.
    count = 1 << 18
    check_distribution(device, sampler, draws[-count:])
    check_distribution(device, sampler, draws[:: len(draws) // count])
