"""`route`: which experts a token gets, and with what weights."""

from typing import Any

import torch

from conformance.harness.catalogue import cases, rule
from conformance.harness.device import Device
from conformance.ops.judge import judge, judge_speed
from conformance.ops.moe import DEEPSEEK, inputs
from conformance.ops.moe.inputs import SCORINGS
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FLOATS, FP32, edges, grid, pairwise
from conformance.oracle.sizes import TOKENS

STEERED = {"scoring": "sigmoid", "renormalize": True, "bias": "small"}
DEEPSEEK_V3 = DEEPSEEK | {"experts": 256, "top_k": 8}
MODELS: list[dict[str, Any]] = [
    {"experts": 8, "top_k": 2, "renormalize": True},  # Mixtral
    {"experts": 16, "top_k": 1, "scoring": "sigmoid"},  # Llama 4
    {"experts": 60, "top_k": 4},  # Qwen1.5
    {"experts": 128, "top_k": 8, "renormalize": True},  # Qwen3
    {"experts": 512, "top_k": 10, "renormalize": True},  # Qwen3-Next
    {"experts": 160, "top_k": 6, "groups": (8, 3), "scale": 16.0},  # DeepSeek V2
    DEEPSEEK_V3,
    STEERED | {"experts": 384, "top_k": 6, "scoring": "sqrt_softplus", "scale": 2.5},  # DeepSeek V4
    STEERED | {"experts": 384, "top_k": 8, "groups": (1, 1), "scale": 2.827},  # Kimi K2
    STEERED | {"experts": 896, "top_k": 16},  # Kimi K3
    STEERED | {"experts": 288, "top_k": 8, "groups": (1, 1), "scale": 2.5},  # GLM
    STEERED | {"experts": 512, "top_k": 22, "groups": (1, 1), "scale": 5.0},  # Nemotron
]
COMBINED = pairwise(
    dtype=FLOATS,
    scoring=SCORINGS,
    renormalize=[False, True],
    bias=["none", *inputs.BIASES],
    groups=[(), (8, 4), (4, 1), (16, 5)],
    scale=[1.0, 2.5],
    experts=[64, 160, 896],
    top_k=[1, 3, 8, 16],
    tokens=[1, 33, 70],
)


@rule("choice.allowed", "route")
@cases(grid(dtype=BF16, **DEEPSEEK_V3), smoke=1)
@cases(grid(dtype=BF16, scoring=SCORINGS, renormalize=[False, True], bias=["none", "small"], groups=[(), (8, 3)]))
@cases(grid(dtype=[BF16, FP32], scoring=SCORINGS, bias=["negative", "high"], groups=(8, 3)))
@cases({"dtype": dtype, "tokens": 67} | model for model in MODELS for dtype in (BF16, FP32))
@cases({"dtype": BF16, "tokens": 1} | model for model in MODELS)
@cases(grid(dtype=BF16, experts=256, top_k=8, bias=["none", "small"], groups=[(2, 1), (16, 5), (32, 8)]))
@cases(COMBINED)
@cases(grid(dtype=FLOATS, recipe=["close", "ties", "peaked"], scoring=["softmax", "sigmoid"], renormalize=True))
@cases(grid(dtype=BF16, recipe=["close", "ties", "peaked"], scoring=SCORINGS, groups=(8, 3)))
@cases(grid(dtype=BF16, experts=[1, 2, 3], top_k=1) + grid(dtype=BF16, experts=[4, 8, 32], top_k=4))
@cases(grid(dtype=BF16, experts=[8, 32], top_k=8) + grid(dtype=BF16, top_k=[5, 7, 9, 17, 32]))
@cases(grid(dtype=BF16, experts=edges(896, 7, both_sides_to=128), scoring=["softmax", "sigmoid"]))
@cases(grid(dtype=BF16, tokens=[*edges(4097, both_sides_to=1), TOKENS], experts=8, top_k=2, renormalize=True))
@cases(grid(dtype=BF16, tokens=8195, **DEEPSEEK))
@cases(grid(dtype=BF16, tokens=1025, experts=896, top_k=16, **STEERED))
def test_route(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.route(draw, dtype, **shape))


@rule("range.serving", "route")
@cases(grid(dtype=BF16, recipe=["high", "low", "large"], scoring=SCORINGS, renormalize=[False, True]))
@cases(grid(dtype=FLOATS, recipe=["high", "low", "large"], scoring=["softmax", "sqrt_softplus"], bias="small"))
@cases(grid(dtype=BF16, recipe="vanishing", scoring=SCORINGS, renormalize=True))
@cases(grid(dtype=BF16, recipe="vanishing", scoring=["sigmoid", "sqrt_softplus"], renormalize=True, bias="small"))
def test_route_range(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.route(draw, dtype, **shape), "range.serving")


@rule("precision.bound", "route")
@cases(grid(dtype=FLOATS, recipe="extreme", scoring=SCORINGS, renormalize=True))
def test_route_extremes(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    """Finite logits MUST give finite weights, however large they are."""
    judge(device, inputs.route(draw, dtype, **shape))


@rule("edges.nan-row", "route")
@cases({"dtype": BF16, "tokens": 48, "padding": 13} | model for model in MODELS)
def test_route_padded(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge(device, inputs.route(draw, dtype, **shape), "edges.nan-row")


@rule("choice.allowed", "route")
@cases(grid(dtype=BF16, tokens=64, **DEEPSEEK_V3))
def test_speed_route(device: Device, draw: Draw, dtype: torch.dtype, **shape: Any) -> None:
    judge_speed(device, inputs.route(draw, dtype, **shape))
