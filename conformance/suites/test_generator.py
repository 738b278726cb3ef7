"""Random streams: seeding, state and independence, for each sampling method."""

from typing import Any

import torch

from conformance.harness.catalogue import Row, cases, rule
from conformance.harness.device import Device
from conformance.ops.generator import checks, programs
from conformance.ops.generator.checks import FILLS, Stream, check_independent, check_range, sampler_for, shares
from conformance.oracle import statistics
from conformance.oracle.compare import check_same
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FP16, FP32, NARROW, Rows, grid
from reports.record import MODES

STREAM = ["generator", "manual_seed"]
MULTINOMIAL: Row = {"op": "multinomial", "_dtype": None}
SAMPLERS: Rows = [*grid(dtype=[BF16, FP32], op=FILLS), {"op": "random_", "dtype": torch.int32}, MULTINOMIAL]
EVERY_DTYPE: Rows = [*SAMPLERS, *grid(dtype=FP16, op=FILLS), {"op": "random_", "dtype": torch.int64}]
BOTH_STREAMS = [row | {"stream": stream} for row in SAMPLERS for stream in ("own", "default")]


def size(op: str, draws: int) -> int:
    """`multinomial` gets fewer draws, as each costs as much as sixteen of the others."""
    return draws // 8 if op == "multinomial" else draws


# First in its area: on a device that mixes up calls of different shapes, that fault would otherwise hide this one.
@rule("random.exponential-ends", "exponential_")
@cases(grid(dtype=[BF16, FP16, FP32]), smoke=1)
def test_exponential_ends(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    """Samplers divide by these draws, so a 0 picks a token of no probability."""
    sampler = sampler_for("exponential_", dtype)
    draws = Stream(device, sampler, draw.seed()).draw(1 << 20)
    check_range(device, sampler, draws)
    infinite = int(draws.isinf().sum())
    zero = 0 if dtype == FP16 else int((draws == 0).sum())
    message = f"2^20 draws held inf {infinite} times and 0 {zero} times"
    device.check("random.exponential-ends", infinite == zero == 0, message)


@rule("random.replay", uses=STREAM)
@cases(grid(dtype=NARROW, op="uniform_", stream="own"), depth="smoke", core="a seeded generator")
@cases(BOTH_STREAMS, smoke=2)
@cases(row | {"stream": "own"} for row in EVERY_DTYPE)
def test_seed_replays(device: Device, draw: Draw, op: str, dtype: torch.dtype, stream: str) -> None:
    sampler, default = sampler_for(op, dtype), stream == "default"
    for seed in (draw.seed(), 0, 2**32 - 1):
        first = Stream(device, sampler, seed, default)
        # An odd count leaves half of a Box-Muller pair behind, which seeding must clear.
        expected = [first.draw(count) for count in (1, 4097, 5, size(op, 70_008) + 1)]
        for what, again in (("seeded again", first), ("a new generator", Stream(device, sampler, None, default))):
            again.seed(seed)
            for draws in expected:
                check_same(again.draw(len(draws)), draws, "random.replay", f"{what} with {seed}: ")


@rule("random.replay", uses=STREAM)
@cases(EVERY_DTYPE, smoke=1)
def test_state_replays(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    sampler = sampler_for(op, dtype)
    source = Stream(device, sampler, draw.seed())
    for skipped in (0, 1, 70_001):
        source.draw(skipped)
        state = source.state()
        expected = [source.draw(count) for count in (3, 4097)]
        other = Stream(device, sampler, draw.seed())
        other.draw(1)
        for what, again in (("restored", source), ("restored twice", source), ("restored into another", other)):
            again.restore(state)
            for draws in expected:
                check_same(again.draw(len(draws)), draws, "random.replay", f"a state {what}: ")


@rule("random.seed-bits", uses=STREAM)
@cases(BOTH_STREAMS, smoke=1)
def test_seed_bits(device: Device, draw: Draw, op: str, dtype: torch.dtype, stream: str) -> None:
    base = draw.seed()
    single_bits = [1 << bit for bit in range(32)]
    seeds = dict.fromkeys([base, 0, *(base ^ bit for bit in single_bits), *single_bits])
    seen: dict[tuple[float, ...], int] = {}
    for seed in seeds:
        draws = Stream(device, sampler_for(op, dtype), seed, stream == "default").draw(64)
        twin = seen.setdefault(tuple(draws.tolist()), seed)
        device.check("random.seed-bits", twin == seed, f"seeds {twin:#x} and {seed:#x} give the same stream")


@rule("random.independent", uses=STREAM)
@cases(EVERY_DTYPE, smoke=1)
def test_isolation(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    """Making, seeding and drawing from one stream must not move another."""
    sampler = sampler_for(op, dtype)
    seeds = [draw.seed() for _ in range(3)]

    def seeded(number: int) -> Stream:
        return Stream(device, sampler, seeds[number], default=number == 0)

    alone = [seeded(number).draw(257, calls=3) for number in range(3)]
    streams = [seeded(number) for number in range(3)]
    rounds = []
    for _ in range(3):
        rounds.append([stream.draw(257) for stream in streams])
        streams[1].restore(streams[1].state())
        Stream(device, sampler, draw.seed())
    for number, name in enumerate(("the default stream", "a generator", "a second generator")):
        mixed = torch.cat([draws[number] for draws in rounds])
        check_same(mixed, alone[number], "random.independent", f"{name}, once others are in use: ")
    streams[1].seed(seeds[1])
    streams[0].seed(draw.seed())
    check_same(streams[1].draw(257), alone[1][:257], "random.independent", "a generator, after manual_seed: ")


@rule("random.independent", uses=STREAM)
@cases(grid(dtype=BF16, op="uniform_", other="next-seed"), smoke=1)
@cases(row | {"other": other} for row in SAMPLERS for other in ("next-seed", "default"))
@cases(grid(dtype=FP32, op="uniform_", other="high-bit"))
def test_streams_differ(device: Device, draw: Draw, op: str, dtype: torch.dtype, other: str) -> None:
    sampler, seed, count = sampler_for(op, dtype), draw.seed(), size(op, 1 << 18)
    a = Stream(device, sampler, seed)
    other_seed = seed ^ (1 << 31) if other == "high-bit" else seed + 1
    b = Stream(device, sampler, other_seed, other == "default")
    # Two calls each: a generator that reseeds from a counter runs into its neighbour's stream on the second.
    from_a, from_b = (stream.draw(count // 2, calls=2) for stream in (a, b))
    checks.check_each_other(device, sampler, from_a, from_b, "two streams")


@rule("random.independent", uses=STREAM)
@cases(grid(dtype=[BF16, FP32], op="uniform_"))
@cases([MULTINOMIAL])
def test_many_seeds(device: Device, op: str, dtype: torch.dtype) -> None:
    """Requests are seeded 0, 1, 2 and so on, and use the start of their streams."""
    sampler = sampler_for(op, dtype)
    source = Stream(device, sampler, 0)
    starts = [source.seed(seed).draw(64) for seed in range(1024)]
    draws = torch.cat(starts)
    check_range(device, sampler, draws)
    checks.check_no_repeats(device, sampler, starts, len(starts))
    check_independent(device, statistics.correlation(shares(sampler, draws)))
    first = shares(sampler, torch.stack(starts)[:, 0])
    check_independent(device, statistics.correlation(first), "first draws of seeds 0 to 1023: ")


@rule("random.independent", uses=STREAM)
@cases(grid(dtype=BF16, op="uniform_", calls=16), smoke=1)
@cases(row | {"calls": 2} for row in EVERY_DTYPE)
@cases(row | {"calls": 1024} for row in SAMPLERS)
@cases(row | {"calls": 16, "stream": "default"} for row in SAMPLERS)
@cases(grid(dtype=torch.int64, op="random_", calls=2, params=(0, 6_000_000_000)), reach="hardening")
@cases((row | {"calls": 32768} for row in SAMPLERS), depth="full")
def test_own_past(
    device: Device, draw: Draw, op: str, dtype: torch.dtype, calls: int, stream: str = "own", params: Any = None
) -> None:
    sampler = sampler_for(op, dtype, params)
    least = {FP32: 1 << 21, FP16: 1 << 18}.get(dtype, 1 << 20) if calls == 2 else 1 << 18
    count = size(op, max(least, 256 * calls))
    # An odd size, since a counter tends to advance by whole blocks.
    draws = Stream(device, sampler, draw.seed(), stream == "default").draw(count // calls + 1, calls=calls)
    checks.check_own_past(device, sampler, draws[:count], calls)


@rule("random.independent", uses=["manual_seed"])
@cases(grid(dtype=FP32, op=["exponential_", "uniform_"]), smoke=1, modes=MODES)
def test_fresh_steps(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    """A graph or a compiler that keeps the stream's position gives the same noise in each step."""
    sampler, steps = sampler_for(op, dtype), 8
    Stream(device, sampler, draw.seed(), default=True)  # Seeds the default stream.
    checks.check_own_past(device, sampler, device.run(programs.fill_in_steps, sampler, 8192, steps), steps)


@rule("random.independent", uses=STREAM)
@cases(SAMPLERS)
def test_small_calls(device: Device, draw: Draw, op: str, dtype: torch.dtype) -> None:
    """Decoding draws a few values at a time, for ever."""
    sampler = sampler_for(op, dtype)
    source = Stream(device, sampler, draw.seed())
    draws = torch.cat([source.draw(1, calls=256), source.draw(3, calls=1280)])
    check_range(device, sampler, draws)
    checks.check_no_repeats(device, sampler, [draws])
    check_independent(device, statistics.correlation(shares(sampler, draws)))


@rule("random.stock", "stock_generator")
@cases(grid(dtype=[BF16, FP32]), smoke=1)
def test_stock_generator(device: Device, draw: Draw, dtype: torch.dtype) -> None:
    seed = draw.seed()
    with checks.stock_recipe(device):
        first, again, other = device.run(programs.stock_draws, [seed, seed, seed + 1], dtype)
    check_range(device, sampler_for("uniform_", dtype), first[0], "random.stock")
    check_same(again, first, "random.stock", "two stock generators with one seed: ")
    device.check("random.stock", not torch.equal(first, other), "stock generators with two seeds draw the same")
