"""Random inputs that are the same bits on every host, torch and numpy.

Their own samplers promise no such thing. PCG64's raw output does, so all else is a table look-up on that.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from conformance.oracle.tensors import bits

LEVELS = 1 << 16
#: Larger tensors repeat at this prime, which no stride or index wrap divides.
PERIOD = 524_269


@cache
def quantiles(kind: str) -> Tensor:
    """In float32. The irrational offset fills every mantissa bit."""
    share = (torch.arange(LEVELS, dtype=torch.float64) + math.sqrt(0.3)) / LEVELS
    if kind == "normal":
        return torch.special.ndtri(share).float()
    return (torch.cos(2 * math.pi * share) if kind == "cosine" else share).float()


@lru_cache(maxsize=64)
def table(kind: str, dtype: torch.dtype, scale: float = 1.0, shift: float = 0.0, signed: bool = False) -> Tensor:
    """The `LEVELS` values that a draw picks among."""
    values = quantiles(kind) * scale + shift
    if signed:
        values[::2] *= -1
    return values.to(dtype)


class Draw:
    """One case's source of inputs."""

    def __init__(self, seed: int, name: str) -> None:
        self.key = f"{seed} {name}"

    @cached_property
    def _source(self) -> np.random.PCG64:
        digest = hashlib.sha256(self.key.encode()).digest()
        return np.random.PCG64(int.from_bytes(digest, "little"))

    def raw(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Any bit pattern."""
        size = math.prod(shape) * dtype.itemsize
        words = size // 8 + 1
        data = np.resize(self._source.random_raw(min(words, PERIOD)), words)
        return torch.from_numpy(data.view(np.uint8))[:size].view(dtype).view(tuple(shape))

    def integers(self, shape: Sequence[int], high: int) -> Tensor:
        return (self.raw(shape, torch.int64) & (2**62 - 1)) % high

    def seed(self) -> int:
        return int(self.integers([1], 2**31))

    def permutation(self, count: int) -> Tensor:
        return self.raw([count], torch.int64).argsort(stable=True)

    def choose(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """Elements of a table of `LEVELS` values."""
        count = math.prod(shape)
        fresh = min(count, PERIOD)
        index = self._source.random_raw(fresh // 4 + 1).view(np.uint16)[:fresh]
        picked = bits(values).numpy().take(index, mode="wrap")
        if fresh < count:
            picked = np.resize(picked, count)
        return torch.from_numpy(picked).view(values.dtype).view(tuple(shape))

    def normal(self, shape: Sequence[int], dtype: torch.dtype, std: float = 1.0) -> Tensor:
        return self.choose(table("normal", dtype, std), shape)

    def uniform(self, shape: Sequence[int], dtype: torch.dtype, low: float, high: float) -> Tensor:
        return self.choose(table("uniform", dtype, high - low, low), shape)

    def signed(self, shape: Sequence[int], dtype: torch.dtype, low: float = 1.0, high: float = 2.0) -> Tensor:
        """Either sign, with a magnitude in this range: no element is too small to count."""
        return self.choose(table("uniform", dtype, high - low, low, signed=True), shape)

    def signs(self, shape: Sequence[int]) -> Tensor:
        return self.signed(shape, torch.float32, 1, 1)
