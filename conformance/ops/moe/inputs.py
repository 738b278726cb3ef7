"""Calls of `route` and `experts`."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.ops.declaration import Call, check_recipe
from conformance.ops.formats import inputs as formats
from conformance.ops.formats.weight import Weight
from conformance.ops.matmul.inputs import E4M3_COMMON
from conformance.ops.moe.mixture import PERIOD
from conformance.oracle.draw import Draw
from conformance.oracle.grids import E4M3, FP16, FP32
from conformance.oracle.tensors import Sparse, bits

SCORINGS = ["softmax", "sigmoid", "sqrt_softplus"]
#: By name, the mean of a router's bias. One below -1 makes every rank negative, and DeepSeek's are near 8.
BIASES = {"small": 0.0, "negative": -1.25, "high": 8.0}
#: By recipe, what the tokens are multiplied by, and the first weight divided by.
BOOSTS = {"large": 2.0**10, "extreme": 2.0**40}
#: By name, the biases that experts have.
BIASED = {"none": [], "in": ["b_in"], "out": ["b_out"], "both": ["b_in", "b_out"]}
#: By name, the options of an expert's activation.
GATES: dict[str, dict[str, Any]] = {
    "silu": {},
    "gelu": {"activation": "gelu_tanh"},
    "relu2": {"activation": "relu2"},
    "limit": {"limit": 10.0},
    "alpha": {"alpha": 1.702},
    "beta": {"beta": 1.0},
    "gpt-oss": {"limit": 7.0, "alpha": 1.702, "beta": 1.0},
}


def logits(draw: Draw, dtype: torch.dtype, recipe: str, tokens: int, experts: int, scoring: str) -> Tensor:
    check_recipe(recipe, "spread", "close", "ties", "peaked", "high", "low", "large", "extreme", "vanishing")
    # Low enough that a sigmoid tells the best ones apart.
    z = draw.normal((tokens, experts), FP32, 2.0) - min(5.0, math.log(experts))
    # Each expert wins in turn, the last one first.
    rows = torch.arange(tokens)
    winners = rows, (experts - 1 - rows) % experts
    z[winners] = z.amax(-1) + 0.5
    if recipe == "close":
        z /= 64
    elif recipe == "ties":
        z = (z / 2).round()
        z[::4] = 0.0
    elif recipe == "peaked":
        # Under softmax, all but the winner's score then underflow.
        z[winners] += 120
    elif recipe == "high":
        z = z * (1 if scoring == "softmax" else 8) + 100
    elif recipe == "low":
        z -= 120 if scoring == "softmax" else 14
    elif recipe == "large":
        z *= 9.9e3 / z.abs().max()
    elif recipe == "extreme":
        z = z / z.abs().max() * (6e4 if dtype == FP16 else 1e30)
    elif recipe == "vanishing":
        z -= 25 * (1 + rows[:, None] % 10)
    return z.to(dtype)


def route(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "spread",
    tokens: int = 32,
    experts: int = 64,
    top_k: int = 4,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: str = "none",
    groups: tuple[int, ...] = (),
    scale: float = 1.0,
    padding: int = 0,
    other: bool = False,
) -> Call:
    """`groups` has their number, and how many of them win. The last `padding` rows are NaN."""
    check_recipe(scoring, *SCORINGS)
    z = logits(draw, dtype, recipe, tokens, experts, scoring)
    padded = z[tokens - padding :]
    padded.fill_(math.nan)
    # A kernel that ranks by bits puts a NaN with the sign set last, not first.
    bits(padded)[::2] = -1
    kwargs: dict[str, Any] = {"top_k": top_k}
    if scoring != "softmax":
        kwargs["scoring"] = scoring
    if renormalize:
        kwargs["renormalize"] = True
    if bias != "none":
        kwargs["bias"] = draw.normal([experts], FP32, 0.04) + BIASES[bias]
    if groups:
        kwargs["groups"], kwargs["top_groups"] = groups
    if scale != 1:
        kwargs["scale"] = scale + 1 if other else scale
    return Call("route", {"logits": z}, kwargs)


def choice(draw: Draw, routing: str, tokens: int, experts: int, top_k: int) -> Tensor:
    """Distinct experts for each token. Each expert is chosen in turn, the last one first."""
    check_recipe(routing, "even", "same", "remote", "all-remote", "few")
    rows = torch.arange(tokens)
    luck = draw.integers((tokens, experts), 2**40)
    luck[rows, (experts - 1 - rows) % experts] = 2**40
    if routing == "few":
        # Most experts get no token.
        luck[:, draw.permutation(experts)[: top_k + 2]] += 2**41
    # Rotated by one more in each row, so that the luckiest expert comes in every slot.
    rotation = (rows[:, None] + torch.arange(top_k)) % top_k
    ids = luck.topk(top_k).indices.gather(1, rotation)
    if routing == "same":
        ids = ids[:1].repeat(tokens, 1)
    elif routing == "remote":
        # The first token keeps all its experts, the others about half, and every fifth none.
        is_remote = draw.integers((tokens - 1, top_k), 2) == 0
        ids[1:][is_remote] = -1
        ids[2::5] = -1
    elif routing == "all-remote":
        ids.fill_(-1)
    return ids.int()


def thin_out(first: Weight, second: Weight, period: int, spacing: int) -> None:
    """Leave each output one term of a token's expert, or with `spacing` none from most experts.

    A token whose channels are `period` apart then activates only every `period`-th channel, and an output reads that
    many neighbouring ones.
    """
    count, hidden, width = second.codes.shape
    outputs, channels = torch.arange(hidden), torch.arange(width)
    if period > 1:
        keep = torch.ones(first.codes.shape[1:], dtype=torch.bool)
        keep[-width:] = formats.congruent(channels, outputs, period)
        formats.keep_only(first, keep)
    experts = torch.arange(count)[:, None, None]
    starts = (outputs[:, None] // spacing + 5 * experts) * period
    is_fed = (outputs[:, None] + experts) % spacing == 0
    keep = torch.zeros(second.codes.shape, dtype=torch.bool)
    keep.scatter_(2, (starts + torch.arange(period)) % width, is_fed.expand(-1, -1, period))
    formats.keep_only(second, keep)


def swamped(weight: Weight) -> Weight:
    """One large term, then many that a narrow accumulator drops."""
    values = weight.codes.float().abs() * 2.0**-13
    values[..., 0] = 8
    return Weight(values.to(weight.codes.dtype))


def expert_spacing(recipe: str, scheme: str, experts: int, top_k: int) -> int:
    """One expert in so many feeds an output."""
    if recipe == "alone":
        # Each output has one term of one expert, whose loss no other's allowance can hide.
        return experts
    # About four of a token's experts feed one output, and two under the wider bound of a format.
    return math.ceil(top_k / (4 if scheme == "float" else 2))


def first_weight_size(recipe: str, dtype: torch.dtype, terms: int) -> float:
    size = terms**-0.5 * 1.5 / BOOSTS.get(recipe, 1.0)
    if recipe == "large":
        # The activations of float16 must fit it.
        size *= 2 if dtype == FP16 else 2**8
    elif recipe == "alone":
        # Where silu is straight, it does not magnify the first product's allowance. float16 must hold the result.
        size *= 4 if dtype == FP16 else 16
    return size


def make_padding(x: Tensor, weights: Tensor, ids: Tensor) -> None:
    """Turn these tokens into NaN, in place. Every other one has no expert."""
    x.fill_(math.nan)
    weights.fill_(math.nan)
    weights[::2] = 0.0
    ids[::2] = -1
    ids[1::4] = 0  # A router may name one expert again and again for a row of NaN.


def format_options(first: Weight, second: Weight) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if first.format:
        options |= {"format": first.format, "s_in": first.scales, "s_out": second.scales}
    if first.zeros is not None:
        options["zeros"] = first.zeros, second.zeros
    if first.global_scales is not None:
        options["global_scales"] = first.global_scales, second.global_scales
    return options


def experts(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "owned",
    tokens: int = 8,
    experts: int = 3,
    top_k: int = 2,
    hidden: int = 128,
    width: int = 128,
    gate: str = "silu",
    bias: str = "none",
    weight_input: bool = False,
    routing: str = "even",
    scheme: str = "float",
    group: int = 128,
    fp8: torch.dtype = E4M3,
    top: float = E4M3_COMMON,
    terms: int = 4,
    padding: int = 0,
    other: bool = False,
) -> Call:
    """A token has `terms` nonzero channels. The last `padding` tokens are NaN."""
    check_recipe(recipe, "owned", "alone", "uneven", "codes", "positive", "swamp", "large", "extreme")
    if weight_input:
        top_k = 1
    distinct = min(tokens, PERIOD)
    terms = {"alone": 1, "codes": 1, "positive": hidden, "swamp": hidden}.get(recipe, terms)
    spacing = expert_spacing(recipe, scheme, experts, top_k)
    period = min(hidden, math.ceil(width * spacing / hidden))
    stride = 1 if terms == hidden else period * math.ceil(hidden / terms / period)
    x = formats.few_terms(draw, distinct, hidden, stride, is_exact=scheme != "float" and recipe != "uneven")

    size = first_weight_size(recipe, dtype, terms)
    rows = width if gate == "relu2" else 2 * width
    first = formats.weight(draw, dtype, scheme, (experts, rows, hidden), size, group, fp8)
    second = formats.weight(draw, dtype, scheme, (experts, hidden, width), 0.75, group, fp8)
    if recipe == "uneven":
        x = formats.uneven(x)
    elif recipe == "codes":
        first, second = (formats.with_every_code(draw, weight, top) for weight in (first, second))
    if recipe == "swamp":
        x = draw.uniform(x.shape, FP32, 0.5, 1)
        first, second = swamped(first), swamped(second)
    elif recipe == "positive":
        x = x.abs() / 16
        first, second = formats.positive(first), formats.positive(second)
    else:
        thin_out(first, second, period, spacing)

    weights = draw.uniform((distinct, top_k), FP32, 0.25, 1.25)
    if weight_input and scheme != "float":
        # Powers of two, so that the weighted input still quantizes exactly.
        weights = 0.5 ** (1 + draw.integers((distinct, 1), 2))
    ids = choice(draw, routing, distinct, experts, top_k)
    x = (x * BOOSTS.get(recipe, 1.0)).to(dtype)
    repeating = torch.arange(tokens) % PERIOD
    x, weights, ids = (t.index_select(0, repeating) for t in (x, weights, ids))
    padded = slice(tokens - padding, None)
    make_padding(x[padded], weights[padded], ids[padded])

    kwargs = GATES[gate] | format_options(first, second)
    if other:
        kwargs |= {name: value / 2 for name, value in kwargs.items() if isinstance(value, float)}
    for name in BIASED[bias]:
        kwargs[name] = draw.signed((experts, rows if name == "b_in" else hidden), dtype)
        if weight_input:
            # An adapter may give an id of -1 to the first expert with an input of zeros, which must then add nothing.
            kwargs[name][0] = 0
    if weight_input:
        kwargs["weight_input"] = True
    return Call("experts", {"x": x, "w_in": first.codes, "w_out": second.codes, "weights": weights, "ids": ids}, kwargs)


def among(call: Call, count: int) -> Call:
    """The same call with its experts spread from the first to the last of so many. The rest are only reserved."""
    live = torch.linspace(0, count - 1, len(call["w_in"])).long()
    per_expert = [name for name in call.tensors if call.op.arguments[name].axes[0] == "e"]
    spread = {name: Sparse(count, live, call[name], None) for name in per_expert}
    ids = call["ids"].long()
    return call.given(**spread, ids=torch.where(ids < 0, -1, live[ids]).int())
