"""Quantized weights, and the product with a 4-bit one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from conformance.ops.declaration import Op, Values
from conformance.ops.formats import inputs
from conformance.ops.formats.product import Level, Product, quantizes_exactly, true_columns
from conformance.ops.formats.weight import Weight
from conformance.oracle.grids import NARROW, grid
from conformance.oracle.rounding import Expected, Part, chunks


def dequant_linear(
    x: Tensor, codes: Tensor, scales: Tensor, *, format: str, zeros: Tensor | None = None, global_scale: float = 1.0
) -> Expected:
    overall = torch.tensor([global_scale], dtype=torch.float64)
    weight = replace(Weight.lone(codes, format, scales, zeros), global_scales=overall)
    tokens = x.reshape(-1, x.shape[-1])

    def part(rows: slice, columns: Tensor) -> Part:
        wide = tokens[rows].double()
        product = Product(weight, torch.zeros(len(wide), dtype=torch.int64), columns[:, None])

        def bound(is_must: bool) -> Tensor:
            is_exact = quantizes_exactly(wide) if is_must else None
            return product.error(wide, torch.zeros(()), Level(x.dtype, is_must), is_exact)

        should = bound(False)
        return Part((rows,), product.of(wide), should, lambda: bound(True) - should)

    def parts() -> Iterator[Part]:
        columns = true_columns(tokens != 0)
        for rows in chunks(len(tokens), max(x.shape[-1], len(codes) * columns.shape[1])):
            yield part(rows, columns[rows])

    return Expected((*x.shape[:-1], len(codes)), x.dtype, (len(tokens), len(codes)), parts())


def is_served(n: int = 64, recipe: str = "", **_: object) -> bool:
    """Routers and other narrow layers are left unquantized."""
    return n % 8 == 0 and recipe != "extreme"


DEQUANT_LINEAR = Op(
    "dequant_linear",
    area="matmul",
    arguments={
        "x": Values("... k", served_as=["permuted"]),
        "codes": Values("N k", served_as=["transposed"]),
        "scales": Values("N g", served_as=["transposed"]),
        "zeros": Values("N g", served_as=["transposed"]),
    },
    reference=dequant_linear,
    sample=inputs.linear,
    dtypes=grid(dtype=NARROW),
    bias_sample=partial(inputs.linear, recipe="normal", m=128, n=128, terms=2),
    options={
        "format": inputs.with_dtypes({"scheme": "mxfp4"}),
        "zeros": inputs.with_dtypes({"scheme": "int4-zeros"}),
        "global_scale": inputs.with_dtypes({"scheme": "nvfp4"}),
    },
    is_served=is_served,
    revision=1,
)
