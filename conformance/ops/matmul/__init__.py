"""Plain and quantized matrix products, and conversion between dtypes."""

from functools import partial

import torch

from conformance.ops.declaration import Op, Values
from conformance.ops.matmul import inputs, reference
from conformance.oracle.grids import BF16, E4M3, E5M2, FP32, grid
from conformance.oracle.sizes import is_model_width


def linear_is_served(k: int = 64, m: object = 1, **_: object) -> bool:
    """Any number of outputs occurs, in gates, routers and vocabularies."""
    return is_model_width(k) and m != ()


def scaled_is_served(dtype: torch.dtype, k: int = 64, n: int = 64, **_: object) -> bool:
    """No model has both operands in e5m2."""
    return dtype != E5M2 and is_model_width(k) and n % 8 == 0


LINEAR = Op(
    "linear",
    area="matmul",
    arguments={"x": Values("... K", served_as=["permuted"]), "weight": Values("N K", served_as=["transposed"])},
    reference=reference.linear,
    sample=inputs.linear,
    bias_sample=partial(inputs.linear, recipe="positive", m=256, n=256),
    is_served=linear_is_served,
    revision=1,
)
SCALED_MATMUL = Op(
    "scaled_matmul",
    area="matmul",
    arguments={
        "a": Values("M K"),
        "b": Values("K N", served_as=["transposed"]),
        "scale_a": Values("M 1", served_as=["transposed"]),
        "scale_b": Values("1 N", served_as=["transposed"]),
    },
    reference=reference.scaled_matmul,
    sample=inputs.scaled,
    dtypes=grid(dtype=[torch.int8, E4M3], out=BF16),
    bias_sample=partial(inputs.scaled, recipe="positive", m=256, n=256),
    is_served=scaled_is_served,
    revision=1,
)
CAST = Op(
    "cast",
    area="matmul",
    arguments={"t": Values("... W", served_as=["transposed", "expanded"])},
    reference=reference.cast,
    sample=inputs.conversion,
    dtypes=grid(dtype=BF16, to=[E4M3, FP32]),
    revision=1,
)
