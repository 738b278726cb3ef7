"""Normalization."""

from functools import partial

from conformance.ops.declaration import Op, Values, has_model_width
from conformance.ops.norm import inputs, reference

RMS_NORM = Op(
    "rms_norm",
    area="norm",
    # Some models normalize each head after moving the heads to the front.
    arguments={"x": Values("... W", served_as=["permuted"]), "weight": Values("W")},
    reference=reference.rms_norm,
    sample=inputs.typical,
    other_sample=partial(inputs.typical, eps=0.25),
    bias_sample=partial(inputs.typical, tokens=512, width=256),
    is_served=has_model_width,
    revision=1,
)
