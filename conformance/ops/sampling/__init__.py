"""Choosing tokens from logits. `sample` is judged by statistics, and so has no declaration."""

from conformance.ops.declaration import Lengths, Op, Values
from conformance.ops.sampling import choices, inputs

ARGMAX = Op(
    "argmax",
    area="sampling",
    arguments={"logits": Values("B V")},
    reference=choices.argmax,
    for_choice=choices.check_argmax,
    sample=inputs.argmax,
    rule="choice.allowed",
    revision=1,
)
TOP_K = Op(
    "top_k",
    area="sampling",
    arguments={"scores": Values("B v"), "lengths": Lengths("B", within="v")},
    reference=choices.top_k,
    for_choice=choices.check_top_k,
    sample=inputs.top_k,
    # The scores are float32 whatever the model's dtype, so no card is left out for its dtypes.
    dtypes=[{}],
    options={"lengths": {"lengths": "ragged"}},
    rule="choice.allowed",
    revision=1,
)
