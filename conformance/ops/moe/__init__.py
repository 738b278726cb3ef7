"""A mixture of experts: the router's choice, and the experts' weighted sum."""

from functools import partial

import torch

from conformance.ops.declaration import Indices, Op, Values
from conformance.ops.formats.inputs import with_dtypes
from conformance.ops.formats.weight import BLOCK
from conformance.ops.moe import inputs, mixture, routing
from conformance.oracle.grids import FP32
from conformance.oracle.sizes import is_model_width


def route_is_served(recipe: str = "", **_: object) -> bool:
    return recipe not in ("extreme", "vanishing")


def experts_is_served(
    dtype: torch.dtype, hidden: int = 128, width: int = 128, scheme: str = "float", recipe: str = "", **_: object
) -> bool:
    """Engines refuse a shard that splits a block of scales, and quantize only models of 16 bits."""
    if scheme.endswith("blocks") and (hidden % BLOCK or width % BLOCK):
        return False
    if scheme != "float" and dtype == FP32:
        return False
    return is_model_width(hidden) and is_model_width(width) and recipe != "extreme"


#: DeepSeek V3's router, which uses every option.
DEEPSEEK = {"scoring": "sigmoid", "renormalize": True, "bias": "small", "groups": (8, 4), "scale": 2.5}
ROUTE = Op(
    "route",
    area="moe",
    arguments={"logits": Values("T e"), "bias": Values("e")},
    outputs=["weights", "ids"],
    reference=routing.route,
    for_choice=routing.for_choice,
    sample=inputs.route,
    other_sample=partial(inputs.route, other=True),
    options={
        "scoring": {"scoring": "sqrt_softplus"},
        "renormalize": {"renormalize": True},
        **dict.fromkeys(["bias", "groups", "top_groups", "scale"], DEEPSEEK),
    },
    is_served=route_is_served,
    revision=1,
)
EXPERTS = Op(
    "experts",
    area="moe",
    arguments={
        "x": Values("T h"),
        "w_in": Values("e m h", served_as=["transposed"]),
        "w_out": Values("e h i", served_as=["transposed"]),
        "weights": Values("T K"),
        "ids": Indices("T K", into="e"),
        "b_in": Values("e m"),
        "b_out": Values("e h"),
        "s_in": Values("e r g", served_as=["transposed"]),
        "s_out": Values("e s j", served_as=["transposed"]),
        "zeros.0": Values("e r g", served_as=["transposed"]),
        "zeros.1": Values("e s j", served_as=["transposed"]),
        "global_scales.0": Values("e"),
        "global_scales.1": Values("e"),
    },
    reference=mixture.experts,
    sample=inputs.experts,
    other_sample=partial(inputs.experts, other=True),
    bias_sample=partial(inputs.experts, tokens=251, top_k=1, hidden=256, terms=2),
    options={
        "activation": {"gate": "relu2"},
        **{name: {"gate": "gpt-oss", "bias": "both"} for name in ("limit", "alpha", "beta", "b_in", "b_out")},
        "weight_input": {"weight_input": True},
        "format": {"scheme": "int8"},
        "s_in": with_dtypes({"scheme": "fp8-blocks", "hidden": 256}),
        "s_out": {"scheme": "mxfp4"},
        **{name: {"scheme": "int4-zeros", "group": 64} for name in ("zeros.0", "zeros.1")},
        **{name: with_dtypes({"scheme": "nvfp4"}) for name in ("global_scales.0", "global_scales.1")},
    },
    is_served=experts_is_served,
    revision=1,
)
