"""Rows of parameters: products where they are small, pairs where they are not, and sizes at the edges of tiles."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations, product
from typing import Any

import torch

from backends.spec import Traits, dtype_name
from conformance.oracle.tensors import INTEGERS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FNUZ = torch.float8_e4m3fnuz
FLOATS = [BF16, FP16, FP32]
NARROW = [BF16, FP16]

Rows = list[dict[str, Any]]
#: A batch: a count, or the sizes of several axes.
Tokens = int | tuple[int, ...]


def serving_dtype(traits: Traits) -> torch.dtype:
    """The dtype that an engine would serve in on this card."""
    return next(dtype for dtype in FLOATS if dtype_name(dtype) in traits.dtypes)


def grid(**axes: Any) -> Rows:
    """Every combination. A list is an axis; anything else is fixed."""
    lists = [values if isinstance(values, list) else [values] for values in axes.values()]
    return [dict(zip(axes, values, strict=True)) for values in product(*lists)]


def pairwise(**axes: Sequence[Any]) -> Rows:
    """Few rows, in which every value of each axis meets every value of each other."""
    sizes = [len(values) for values in axes.values()]
    # A cell is the number of an axis and that of one of its values.
    cells = [(axis, value) for axis, size in enumerate(sizes) for value in range(size)]
    unmet = dict.fromkeys((a, b) for a, b in combinations(cells, 2) if a[0] != b[0])

    def new_pairs(row: dict[int, int], axis: int, value: int) -> int:
        cell = axis, value
        return sum((min(cell, other), max(cell, other)) in unmet for other in row.items())

    rows: Rows = []
    while unmet:
        row = dict(next(iter(unmet)))
        for axis, size in enumerate(sizes):
            if axis not in row:
                # Ties go to another value in each row.
                candidates = [(value + len(rows)) % size for value in range(size)]
                row[axis] = max(candidates, key=partial(new_pairs, row, axis))
        for pair in combinations(sorted(row.items()), 2):
            unmet.pop(pair, None)
        rows.append({name: values[row[axis]] for axis, (name, values) in enumerate(axes.items())})
    return rows


def edges(last: int, first: int = 1, both_sides_to: int | None = None, extra: Iterable[int] = ()) -> list[int]:
    """Each power of two and its neighbours. Past `both_sides_to`, only the one above, which has the ragged tile."""
    sizes = {last, *extra}
    for bit in range(last.bit_length()):
        power = 1 << bit
        sizes.add(power + 1)
        if power <= (both_sides_to or last):
            sizes |= {power - 1, power}
    return sorted(size for size in sizes if first <= size <= last)


def leading(tokens: Tokens) -> tuple[int, ...]:
    return tokens if isinstance(tokens, tuple) else (tokens,)


def every_value(dtype: torch.dtype, limit: float) -> torch.Tensor:
    """Every value of a dtype up to this magnitude; for float32, 65,536 spread over all its exponents."""
    patterns = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    if dtype == FP32:
        values = (patterns << 16 | (patterns * 40503) & 0xFFFF).view(FP32)
    else:
        values = patterns[: 256**dtype.itemsize].to(INTEGERS[dtype.itemsize]).view(dtype)
    return values.float()[values.float().abs() <= limit].to(dtype)
