"""Sums over ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance.reference.rounding import Expected, Part, chunks, roundoff, underflow


def total(terms: Sequence[Tensor]) -> Expected:
    """Rings and trees send partial sums in the storage type, so each of the n - 1 additions rounds once.

    In any order a term passes through at most n - 1 of them, which gives ((1 + u)^(n-1) - 1) times the sum of the
    magnitudes. Each term and each partial sum may also underflow. Integers are exact.
    """
    dtype, count, size = terms[0].dtype, len(terms), terms[0].numel()
    relative = (1 + roundoff(dtype)) ** (count - 1) - 1 if dtype.is_floating_point else 0.0
    tiny = 2 * count * underflow(dtype) if dtype.is_floating_point else 0.0

    def part(where: slice) -> Part:
        block = torch.stack([t.reshape(-1)[where] for t in terms]).double()
        want = block.sum(0)
        return Part((where,), want, block.abs_().sum(0).mul_(relative).add_(tiny), lambda: torch.zeros(()))

    return Expected(tuple(terms[0].shape), dtype, (size,), map(part, chunks(size, count)))
