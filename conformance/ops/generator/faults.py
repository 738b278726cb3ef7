"""Faults and correct variants of generators and the sampling methods."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance import faults
from conformance.faults import Deserves, Planted, Replacement, calls, remembered

add = partial(faults.add, area="generator")
fault = partial(faults.fault, area="generator")
variant = partial(faults.variant, area="generator")

FLOAT_FILLS = ["uniform_", "normal_", "exponential_"]
FILLS = [*FLOAT_FILLS, "random_"]
SAMPLING = [*FILLS, "multinomial"]


def generator_with(name: str, kind: str, **methods: Callable[..., Any]) -> None:
    """A generator with some methods replaced. Each gets the generator, then its arguments."""
    faulty = type(name, (torch.Generator,), methods)
    add(name, kind, "failed", {"generator": lambda _: faulty()})


def seeding(name: str, manual_seed: Callable[..., Any], kind: str = "rng") -> None:
    generator_with(name, kind, manual_seed=manual_seed)


seed_of = torch.Generator.manual_seed
seeding("seed_in_16_bits", lambda g, seed: seed_of(g, seed & 0xFFFF))
seeding("seed_in_31_bits", lambda g, seed: seed_of(g, seed & 0x7FFFFFFF))
seeding("seed_halves_folded", lambda g, seed: seed_of(g, (seed ^ seed >> 16) & 0xFFFF))
seeding("seed_0_means_random", lambda g, seed: seed_of(g, seed or next(calls)))
seeding("seed_mixed_with_pid", lambda g, seed: seed_of(g, seed ^ os.getpid()))
seeding("seed_mixed_with_hash", lambda g, seed: seed_of(g, seed ^ hash("salt") & 0xFFFFFF))
seeding("same_seed_is_no_op", lambda g, seed: g.initial_seed() == seed or seed_of(g, seed))
seeding("seeds_default_too", lambda g, seed: (seed_of(g, seed), torch.manual_seed(seed)), "isolation")
seeding("seed_is_an_offset", lambda g, seed: torch.rand(seed % 4096 * 16, generator=seed_of(g, seed // 4096)))
generator_with("state_is_only_seed", "rng", get_state=lambda g: g.initial_seed(), set_state=seed_of)
generator_with("state_not_restored", "dropped", set_state=lambda g, state: None)


@fault("generator", "isolation")
def is_the_default(_: Replacement) -> torch.Generator:
    return torch.default_generator


@fault("generator", "isolation")
def one_for_all(plain: Replacement) -> Any:
    return remembered.setdefault("generator", plain())


@fault("generator", "missing", "raises")
@fault("stock_generator", "missing")
def missing(_: Replacement) -> None:
    raise Planted("Device type HPU is not supported for torch.Generator() api.")


@fault("manual_seed", "rng")
def never_reaches_device(_: Replacement, seed: int) -> None:
    pass


@fault("manual_seed", "rng")
def seed_in_24_bits(plain: Replacement, seed: int) -> None:
    plain(seed & 0xFFFFFF)


@fault(SAMPLING, "dropped")
def ignores_generator(plain: Replacement, *args: Any, generator: Any) -> Any:
    return plain(*args, generator=None)


@fault(SAMPLING, "isolation")
def moves_default_stream(plain: Replacement, *args: Any, generator: Any) -> Any:
    torch.rand(int(generator is not None))
    return plain(*args, generator=generator)


@fault(SAMPLING, "rng")
def state_advances_too_little(plain: Replacement, t: Tensor, *args: Any, generator: Any) -> Any:
    source = generator or torch.default_generator
    state = source.get_state()
    out = plain(t, *args, generator=generator)
    if t.numel() > 4096:
        source.set_state(state)
        most = len(t) * 15 // 16
        plain(t.clone()[: most - most % 16], *args, generator=generator)
    return out


@fault(SAMPLING, "rng")
def small_calls_do_not_advance(plain: Replacement, t: Tensor, *args: Any, generator: Any) -> Any:
    source = generator or torch.default_generator
    state = source.get_state()
    out = plain(t, *args, generator=generator)
    if out.numel() < 4:
        source.set_state(state)
    return out


def afterwards(
    ops: list[str], name: str, kind: str, change: Callable[[Tensor], object], deserves: Deserves = "failed"
) -> None:
    """`change` spoils the draws, which it gets as one flat view."""

    def fill(plain: Replacement, *args: Any, generator: Any) -> Any:
        out = plain(*args, generator=generator)
        if out.is_contiguous():
            change(out.view(-1))
        return out

    for op in ops:
        add(name, kind, deserves, {op: fill})


def repeat_after(period: int) -> Callable[[Tensor], object]:
    def repeat(t: Tensor) -> None:
        second_period = t[period : 2 * period]
        second_period.copy_(t[: len(second_period)])

    return repeat


def echo_one_in_200(t: Tensor) -> None:
    t[1::200] = t[:-1:200].clone()


def mirror_pairs(t: Tensor) -> None:
    t[1::2] = 2 * t.mean() - t[:-1:2]


def sort_some_pairs(t: Tensor) -> None:
    pairs = t[: len(t) // 2 * 2].view(-1, 2)[::8]
    pairs.copy_(pairs.sort().values)


def floored(t: Tensor, bits: int) -> Tensor:
    return (t * 2**bits).floor() / 2**bits


def coarsen_float32(t: Tensor) -> None:
    if t.element_size() == 4:
        t.copy_(floored(t, 16))


afterwards(SAMPLING, "period_65536", "rng", repeat_after(65536))
afterwards(["uniform_", "normal_", "random_"], "period_2_to_24", "int32", repeat_after(1 << 24))
afterwards(["uniform_"], "period_of_a_prime", "rng", repeat_after(5_000_011))
afterwards(FILLS, "one_in_200_echoes", "rng", echo_one_in_200)
afterwards(SAMPLING, "some_pairs_in_order", "rng", sort_some_pairs)
afterwards(FILLS, "ragged_end_is_zero", "unwritten", lambda t: t[len(t) // 4 * 4 :].zero_())
afterwards(["normal_"], "antithetic_pairs", "rng", mirror_pairs)
afterwards(["exponential_"], "rate_off_by_2_percent", "precision", lambda t: t.mul_(1.02))
afterwards(["exponential_"], "tail_ends_at_11", "precision", lambda t: t.clamp_(max=11), "degraded")
afterwards(["exponential_"], "rare_zero", "special", lambda t: t.mul_(t > 2e-7), "degraded")
afterwards(FLOAT_FILLS, "float32_has_16_bits", "precision", coarsen_float32, "degraded")


@fault(FILLS, "rng")
def five_axes_repeat(plain: Replacement, t: Tensor, *args: Any, generator: Any) -> Any:
    plain(t, *args, generator=generator)
    return t.copy_(t[:1].clone()) if t.dim() >= 5 else t


@fault(FILLS, "layout")
def fills_a_copy_of_a_view(plain: Replacement, t: Tensor, *args: Any, generator: Any) -> Any:
    return plain(t.contiguous(), *args, generator=generator)


@fault(FILLS, "layout")
def fills_span_of_a_view(plain: Replacement, t: Tensor, *args: Any, generator: Any) -> Any:
    span = 1 + sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    plain(t.as_strided([span if t.numel() else 0], [1]), *args, generator=generator)
    return t


def drawn(op: str, name: str, kind: str, deserves: Deserves, formula: Callable[..., Tensor]) -> None:
    """`formula(uniform, *params)`, where `uniform()` gives float64 in [0, 1) of the tensor's shape."""

    def fill(_: Replacement, t: Tensor, *params: float, generator: Any) -> Tensor:
        return t.copy_(formula(lambda: torch.rand(t.shape, dtype=torch.float64, generator=generator), *params))

    add(name, kind, deserves, {op: fill})


def box_muller(u: Callable[[], Tensor], mean: float, std: float, bits: int) -> Tensor:
    above_zero = floored(u(), bits) + 2.0**-bits
    radius = (-2 * above_zero.log()).sqrt()
    return mean + std * radius * (2 * math.pi * u()).cos()


def modulo_of_16_bits(u: Callable[[], Tensor], low: int, high: int) -> Tensor:
    words = 2**16 if high - low < 2**16 else 2**62
    return low + (u() * words).long() % (high - low)


uniform, normal, exponential, integers = (partial(drawn, op) for op in FILLS)
uniform("cast_unguarded", "special", "degraded", lambda u, low, high: low + (high - low) * u())
uniform("high_as_width", "convention", "failed", lambda u, low, high: low + high * u())
normal("std_as_variance", "convention", "failed", lambda u, mean, std: box_muller(u, mean, std**0.5, 24))
normal("std_off_by_2_percent", "precision", "failed", lambda u, mean, std: box_muller(u, mean, std * 1.02, 24))
normal("sum_of_12", "precision", "degraded", lambda u, mean, std: mean + std * (sum(u() for _ in range(12)) - 6))
normal("radius_from_14_bits", "precision", "degraded", partial(box_muller, bits=14))
normal("inverse_cdf", "exact", "passed", lambda u, mean, std: mean + std * torch.special.ndtri(u().clamp_(min=1e-17)))
exponential("from_bfloat16_uniform", "special", "degraded", lambda u: -(-u().bfloat16().double()).log1p())
integers("high_included", "convention", "failed", lambda u, low, high: low + (u() * (high - low + 1)).floor())
integers("rounds_to_nearest", "convention", "failed", lambda u, low, high: low + (u() * (high - low - 1)).round())
integers("from_float32", "precision", "failed", lambda u, low, high: low + (floored(u(), 24) * (high - low)).long())
integers("modulo_of_16_bits", "rng", "failed", modulo_of_16_bits)


@variant("uniform_")
def philox_rounded(_: Replacement, t: Tensor, low: float, high: float, *, generator: Any) -> Tensor:
    """As CUDA's and Gaudi's do it: one seed from the generator, float32 draws, and `high` folded onto `low`."""
    philox = np.random.Generator(np.random.Philox(int(torch.randint(2**62, (), generator=generator))))
    low, high = torch.tensor([low, high], dtype=t.dtype).tolist()
    t.copy_(torch.from_numpy(philox.random(t.numel(), np.float32)).view(t.shape).mul_(high - low).add_(low))
    return t.masked_fill_(t == high, low)


def sampler(name: str, kind: str, deserves: Deserves, formula: Callable[..., Tensor]) -> None:
    """`formula(probs, uniform)`, where `uniform(*shape)` gives float32 in [0, 1)."""

    def choose(_: Replacement, probs: Tensor, *, generator: Any) -> Tensor:
        return formula(probs, lambda *shape: torch.rand(shape, generator=generator))

    add(name, kind, deserves, {"multinomial": choose})


def search(totals: Tensor, u: Tensor) -> Tensor:
    return torch.searchsorted(totals.contiguous(), (u * totals[:, -1:]).contiguous(), right=True)[:, 0]


def race(probs: Tensor, noise: Tensor) -> Tensor:
    return (probs / noise).argmax(1)


def without_rare(probs: Tensor) -> Tensor:
    return probs * (probs > probs.amax(1, True) * 1e-4)


def rarely_negative(u: Tensor) -> Tensor:
    """Exponential noise from all but a row's first uniform, which gives one row in 1,000 the wrong sign."""
    noise = -(1 - u[..., 1:]).log().clamp(max=-1e-9)
    return noise * torch.where(u[..., :1] < 1e-3, -1, 1)


sampler("zero_noise_wins", "special", "failed", lambda p, u: race(p, -(1 - u(*p.shape)).log()))
sampler("noise_overwritten", "race", "failed", lambda p, u: race(p, rarely_negative(u(len(p), p.shape[1] + 1))))
sampler("uniform_noise", "convention", "failed", lambda p, u: race(p, 1 - u(*p.shape)))
sampler("epsilon_added", "special", "failed", lambda p, u: search((p + 1e-6).double().cumsum(1), u(len(p), 1)))
sampler("one_draw_for_all_rows", "dropped", "failed", lambda p, u: search(p.cumsum(1), u(1, 1)))
sampler("first_row_for_all", "dropped", "failed", lambda p, u: search(p[:1].expand_as(p).cumsum(1), u(len(p), 1)))
sampler("total_not_reached", "precision", "failed", lambda p, u: search(p.cumsum(1), u(len(p), 1) * 1.0001))
sampler("sums_in_bfloat16", "precision", "failed", lambda p, u: search(p.cumsum(1).bfloat16().float(), u(len(p), 1)))
sampler("rare_classes_dropped", "dropped", "failed", lambda p, u: search(without_rare(p).cumsum(1), u(len(p), 1)))
sampler("index_in_16_bits", "int32", "failed", lambda p, u: search(p.double().cumsum(1), u(len(p), 1)) % 65536)
sampler("index_in_int32", "dtype", "failed", lambda p, u: search(p.double().cumsum(1), u(len(p), 1)).int())
sampler("inverse_cdf", "exact", "passed", lambda p, u: search(p.double().nan_to_num(1.0).cumsum(1), u(len(p), 1)))
