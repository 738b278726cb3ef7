"""The distributions that the fills draw from, and how far a dtype's resolution may bend them."""

import math

import torch
from torch import Tensor

from conformance.ops.generator.programs import CLASSES, Sampler
from conformance.oracle.statistics import Array

FLOAT16_EPS = 2.0**-10


def limits(sampler: Sampler) -> tuple[float, float]:
    """The least and the greatest value that a MUST allows."""
    if sampler.op == "uniform_":
        low, high = torch.tensor(sampler.params, dtype=torch.float64).to(sampler.dtype).tolist()
        return low, high
    if sampler.op in ("random_", "multinomial"):
        low, high = sampler.params or (0, CLASSES)
        return low, high - 1
    largest = torch.finfo(sampler.dtype).max
    return (0.0, math.inf) if sampler.op == "exponential_" else (-largest, largest)


def cdf(sampler: Sampler, x: Tensor) -> Tensor:
    """The chance of a draw below x."""
    if sampler.op == "normal_":
        return torch.special.ndtr((x - sampler.params[0]) / sampler.params[1])
    if sampler.op == "exponential_":
        return -torch.expm1(-x.clamp(min=0))
    low, high = limits(sampler)
    width = high - low if sampler.op == "uniform_" else high - low + 1
    return ((x - low) / width).clamp(0, 1)


def edges(sampler: Sampler) -> Tensor:
    """Where to count: evenly through the bulk, and ever closer to both ends."""
    tail = 2.0 ** -torch.arange(7.0, 23.0, dtype=torch.float64)
    share = torch.cat([tail.flip(0), torch.arange(1, 64) / 64, 1 - tail])
    if sampler.op == "normal_":
        return sampler.params[0] + sampler.params[1] * torch.special.ndtri(share)
    if sampler.op == "exponential_":
        return -torch.log1p(-share)
    low, high = limits(sampler)
    if sampler.op == "uniform_":
        return low + (high - low) * share
    return (low + (high - low + 1) * share).ceil().unique()


def cdf_range(sampler: Sampler, x: Tensor, coarse: bool) -> tuple[Array, Array]:
    """The least and greatest chance of a draw below x, if it was made at the dtype's resolution.

    Under the MUST rule (`coarse`), float32 needs no more resolution than float16 has.
    """
    step: Tensor | float = 0.0
    if sampler.dtype.is_floating_point:
        info = torch.finfo(sampler.dtype)
        # The underlying uniform may have only the dtype's digits; the draw is rounded, and may move by one step.
        slack = max(info.eps, FLOAT16_EPS) if coarse else info.eps
        mean = sampler.params[0] if sampler.op == "normal_" else 0.0
        size = max(map(abs, limits(sampler))) if sampler.op == "uniform_" else x.abs() + abs(mean)
        step = 1.5 * (info.eps * size + info.eps * info.smallest_normal)
    else:
        _, greatest = limits(sampler)
        slack = FLOAT16_EPS if coarse and greatest > 2**16 else 0.0
    least = cdf(sampler, x - step).numpy() - slack
    most = cdf(sampler, x + step).numpy() + slack
    return least.clip(0, 1), most.clip(0, 1)


def distinct_values(draws: int, bits: int) -> float:
    """How many different values this many draws from a grid of 2^bits have, on average."""
    return 2.0**bits * -math.expm1(-draws / 2.0**bits)
