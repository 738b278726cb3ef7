"""Rotary position embedding."""

from functools import partial

from conformance.ops.declaration import Indices, Op, Values
from conformance.ops.rope import inputs, reference


def is_served(rotary: int | None = None, **_: object) -> bool:
    """No model rotates fewer than 16 channels."""
    return rotary is None or rotary >= 16


ROPE = Op(
    "rope",
    area="rope",
    arguments={
        "x": Values("T H d", served_as=["permuted"]),
        "positions": Indices("T", into="p"),
        "cos": Values("p r"),
        "sin": Values("p r"),
    },
    reference=reference.rope,
    sample=inputs.typical,
    bias_sample=partial(inputs.typical, tokens=256),
    is_served=is_served,
    revision=1,
)
