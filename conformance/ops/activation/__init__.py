"""Gated activations."""

from functools import partial

from conformance.ops.activation import inputs, reference
from conformance.ops.declaration import Op, Values, has_model_width

SWIGLU = Op(
    "swiglu",
    area="swiglu",
    arguments={"x": Values("... 2*W")},
    reference=reference.swiglu,
    sample=inputs.typical,
    bias_sample=partial(inputs.typical, tokens=256, width=256, std=1.0),
    is_served=has_model_width,
    revision=1,
)
