"""The references of `route`, `experts` and `dequant_linear`, against the specification in plain loops."""

import math

import pytest
import torch

from conformance.ops import axes
from conformance.ops.formats import inputs as formats
from conformance.ops.judge import check_outputs
from conformance.ops.moe import inputs
from conformance.ops.moe.mixture import PERIOD
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FP32
from conformance.oracle.rules import Observations, Violation

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def matrix(codes, format=None, scales=None, zeros=None, global_scale=1.0):
    if format is None:
        return codes.double()
    (height, depth), groups = codes.shape, scales.shape[1]
    codes, scales = codes.double().tolist(), scales.double().tolist()
    zeros = [[8] * groups] * height if zeros is None else zeros.tolist()

    def value(n, k):
        code, group = codes[n][k], k * groups // depth
        if format in ("int8", "fp8"):
            return code * (scales[n][0] if len(scales) == height else scales[n // 128][k // 128])
        if format == "int4":
            return (code - zeros[n][group]) * scales[n][group]
        if format == "mxfp4":
            return E2M1[int(code)] * 2 ** (scales[n][k // 32] - 127)
        return E2M1[int(code)] * scales[n][k // 16] * global_scale

    return torch.tensor([[value(n, k) for k in range(depth)] for n in range(height)], dtype=torch.float64)


def activate(hidden, activation="silu", limit=math.inf, alpha=1.0, beta=0.0, **_):
    if activation == "relu2":
        return [max(value, 0) ** 2 for value in hidden]
    pairs = zip(hidden[: len(hidden) // 2], hidden[len(hidden) // 2 :], strict=True)
    if activation == "gelu_tanh":
        return [0.5 * g * (1 + math.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) * u for g, u in pairs]
    pairs = [(min(g, limit), max(-limit, min(u, limit))) for g, u in pairs]
    return [g / (1 + math.exp(-alpha * g)) * (u + beta) for g, u in pairs]


def mixed(call):
    options, out = call.kwargs, torch.zeros(call["x"].shape, dtype=torch.float64)

    def layer(side, name, expert):
        scales = options[f"s_{name}"][expert] if "format" in options else None
        zeros = options["zeros"][side][expert] if "zeros" in options else None
        overall = float(options["global_scales"][side][expert]) if "global_scales" in options else 1.0
        bias = options[f"b_{name}"][expert].double() if f"b_{name}" in options else 0
        weight = matrix(call[f"w_{name}"][expert], options.get("format"), scales, zeros, overall)
        return lambda row: weight @ row + bias

    layers = [(layer(0, "in", expert), layer(1, "out", expert)) for expert in range(len(call["w_in"]))]
    for token, x in enumerate(call["x"].double()):
        for expert, weight in zip(call["ids"][token].tolist(), call["weights"][token].tolist(), strict=True):
            if expert >= 0:
                before, after = (weight, 1) if options.get("weight_input") else (1, weight)
                first, second = layers[expert]
                activated = activate(first(before * x).tolist(), **options)
                out[token] += after * second(torch.tensor(activated, dtype=x.dtype))
    return out


@pytest.mark.parametrize(
    "shape",
    [
        *({"gate": gate, "bias": "both"} for gate in inputs.GATES),
        *({"scheme": scheme, "hidden": 160, "width": 96, "group": 32} for scheme in formats.SCHEMES),
        {"weight_input": True, "bias": "both"},
        {"recipe": "positive", "scheme": "int4-zeros"},
        {"hidden": 8, "width": 40, "experts": 9, "top_k": 6, "tokens": 2 * PERIOD + 9},
    ],
    ids=str,
)
def test_experts(shape):
    call = inputs.experts(Draw(0, "experts"), BF16, routing="remote", **shape)
    want = mixed(call)
    assert want.abs().max() > 1
    torch.testing.assert_close(call.expected().values(), want, rtol=1e-10, atol=1e-10)


def test_reserved_experts_change_nothing():
    call = inputs.experts(Draw(0, "experts"), BF16, routing="remote", scheme="nvfp4", bias="both")
    spread = inputs.among(call, 896)
    assert set(spread["ids"].flatten().tolist()) == {-1, 0, 447, 895}
    assert torch.equal(spread.expected().values(), call.expected().values())


def test_the_members_of_a_pair_are_arguments_like_any_other():
    call = inputs.experts(Draw(0, "experts"), BF16, scheme="int4-zeros", tokens=1, top_k=1)
    smaller = next(axes.smaller(call))
    assert [len(member) for member in smaller["zeros"]] == [1, 1]
    assert torch.equal(smaller.expected().values(), call.expected().values())


@pytest.mark.parametrize("scheme", ["float", *formats.SCHEMES])
def test_no_token_can_lose_an_expert_unseen(scheme):
    call = inputs.experts(Draw(0, "lost"), BF16, scheme=scheme, tokens=64, experts=8, top_k=4, hidden=256)
    without = call.given(ids=call["ids"].index_fill(1, torch.tensor([3]), -1)).expected().values()
    for part in call.expected().parts:
        ratio = (without[part.where] - part.want).abs() / (part.bound + part.coarse())
        assert ratio.amax(-1).min() > 1


@pytest.mark.parametrize("recipe", ["normal", "owned", "scales"])
@pytest.mark.parametrize("scheme", formats.FOUR_BIT_SCHEMES)
def test_dequant_linear(scheme, recipe):
    call = formats.linear(Draw(0, "linear"), BF16, scheme, recipe, m=(2, 3), n=24, group=64)
    want = call["x"].double() @ matrix(call["codes"], scales=call["scales"], **call.kwargs).T
    torch.testing.assert_close(call.expected().values(), want, rtol=1e-12, atol=1e-13)


def routed(logits, top_k, scoring="softmax", renormalize=False, bias=None, groups=1, top_groups=1, scale=1.0):
    """For one row, the weight of each chosen expert."""
    scores = {
        "softmax": [math.exp(z) / sum(map(math.exp, logits)) for z in logits],
        "sigmoid": [1 / (1 + math.exp(-z)) for z in logits],
        "sqrt_softplus": [math.sqrt(math.log1p(math.exp(z))) for z in logits],
    }[scoring]
    ranks = scores if bias is None else [score + steer for score, steer in zip(scores, bias.tolist(), strict=True)]
    size, counted = len(logits) // groups, 1 if bias is None else 2
    members = [range(start, start + size) for start in range(0, len(logits), size)]
    members.sort(key=lambda group: sum(sorted(ranks[expert] for expert in group)[-counted:]))
    chosen = sorted((expert for group in members[-top_groups:] for expert in group), key=ranks.__getitem__)[-top_k:]
    total = sum(scores[expert] for expert in chosen) if renormalize else 1
    return {expert: scores[expert] / total * scale for expert in chosen}


@pytest.mark.parametrize("scoring", inputs.SCORINGS)
@pytest.mark.parametrize("bias", ["none", "negative"])
@pytest.mark.parametrize("options", [{}, {"groups": (8, 3), "renormalize": True, "scale": 2.5}], ids=str)
def test_route(scoring, bias, options):
    call = inputs.route(Draw(0, "route"), FP32, scoring=scoring, bias=bias, **options)
    ids, weights = call.answers()["ids"].tolist(), call.expected().values().tolist()
    for row, logits in enumerate(call["logits"].tolist()):
        assert dict(zip(ids[row], weights[row], strict=True)) == pytest.approx(routed(logits, **call.kwargs), rel=1e-12)


def test_a_mistyped_scoring_is_not_taken_for_another():
    with pytest.raises(KeyError, match="'sigmod' is none of softmax, sigmoid, sqrt_softplus"):
        inputs.route(Draw(0, "route"), FP32, scoring="sigmod")


@pytest.mark.parametrize(
    ("logits", "ids", "is_allowed"),
    [
        ([3, 1, 1, 0, 0, 0], [0, 1], True),
        ([3, 1, 1, 0, 0, 0], [2, 0], True),
        ([3, 1, 1, 0, 0, 0], [1, 2], False),
        ([3, 1, 1, 0, 0, 0], [0, 0], False),
        ([3, 1, 1, 0, 0, 0], [0, -1], False),
        ([3, 2, 1, 0, 0, 0], [0, 1], True),  # The second group wins, and holds no chosen expert.
        ([3, 0, 1, 0, 1, 0], [0, 4], True),
        ([3, 0, 2, 0, 1, 0], [0, 4], False),
        ([math.nan] * 6, [-1, -1], True),
        ([math.nan] * 6, [0, 6], False),
    ],
)
def test_a_choice_may_follow_a_tie_and_nothing_else(logits, ids, is_allowed):
    call = inputs.route(Draw(0, ""), BF16, top_k=2, groups=(3, 2)).given(logits=torch.tensor([logits], dtype=BF16))
    ids = torch.tensor([ids])
    got = {"weights": call["logits"].float().softmax(-1).gather(1, ids % 6), "ids": ids.int()}
    observed, broken = Observations(), None
    try:
        check_outputs(observed, call, got, "precision.bound")
    except Violation as violation:
        broken = violation.rule
    assert (broken, observed.shortfalls) == (None if is_allowed else "choice.allowed", [])
