"""Calls of the three methods. What a recipe does not name is a `Batch`'s."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from conformance.ops.declaration import Call, check_recipe
from conformance.ops.recurrent.batches import Batch
from conformance.oracle.draw import Draw
from conformance.oracle.grids import BF16, FP32

SCAN_RECIPES = "owned", "dense", "alike", "gates", "strong", "memory", "large", "extreme"
#: Each head's log decay for a token is between half of one of these and all of it. None is slow by `scans.SLOW`.
RATES = torch.tensor([1 / 48, 1 / 4, 1 / 16, 1.0])
#: The same for the recipe `strong`, and for every head of `memory`.
STRONG_RATES = torch.tensor([24.0, 1 / 16, 6.0, 2.0])
MEMORY_RATE = 2.0**-15
#: The key channels that `memory` never writes.
QUIET = 16
#: A query reads the keys so many tokens back: its own, the last, and one from an earlier chunk.
LAGS = 0, 1, 67
#: Half of the largest activation, where that is not 2.
MAGNITUDES = {"large": 5e3, "extreme": 1e15}


def conv(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "normal",
    channels: int = 64,
    taps: int = 4,
    bias: bool = False,
    silu: bool = True,
    weight_dtype: torch.dtype | None = None,
    **sequences: Any,
) -> Call:
    check_recipe(recipe, "normal", "one-sign", "large", "extreme")
    batch = Batch(draw, **sequences)
    shapes = (batch.tokens, channels), (batch.count, taps - 1, channels)
    weight = draw.signed((channels, taps), weight_dtype or dtype, 0.5, 1.0)
    if recipe == "normal":
        x, states = (draw.normal(shape, dtype) for shape in shapes)
    else:
        size = MAGNITUDES.get(recipe, 1.0)
        x, states = (draw.signed(shape, dtype, size, 2 * size) for shape in shapes)
    if recipe == "one-sign":
        x, states = x.abs(), states.abs()
        weight = weight.abs() * weight[:, :1].sign()
    options: dict[str, Any] = {} if silu else {"silu": False}
    if bias:
        options["bias"] = draw.signed([channels], weight.dtype, 0.5, 2.0)
    return Call("causal_conv", batch.padded(x=x) | {"weight": weight} | batch.arguments(states), options)


def unit(t: Tensor) -> Tensor:
    """By way of float64, so that the order of a host's sums does not show."""
    return F.normalize(t.double(), dim=-1).float()


def queries_and_keys(draw: Draw, recipe: str, shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    """Of unit length, in float32."""
    k = draw.normal(shape, FP32)
    if recipe == "alike":
        k += 2 * draw.normal(shape[1:], FP32)
    if recipe == "memory":
        k[..., :QUIET] = 0
    q = draw.normal(shape, FP32, 0.5)
    for lag in LAGS:
        q += k.roll(lag, 0)
    if recipe == "memory":
        q[..., :QUIET] += 4
    return unit(q), unit(k)


def values(draw: Draw, batch: Batch, recipe: str, dtype: torch.dtype, heads: int, width: int) -> Tensor:
    """Tokens take turns at the channels, so that each has a row of the state to itself for a while.

    The shorter a sequence, the more channels each token takes: every row gets written.
    """
    size = MAGNITUDES.get(recipe, 1.0)
    v = draw.signed((batch.tokens, heads, width), dtype, size, 2 * size)
    if recipe == "dense":
        return v
    period = batch.per_token(batch.lengths.clamp(max=width))[:, None].int()
    position = (torch.arange(batch.tokens) - batch.per_token(batch.starts))[:, None].int()
    # The turns shift by one in each round, and each head has its own.
    turn = (position + position // period + 17 * torch.arange(heads).int()) % period
    channel = torch.arange(width).int() % period
    return v.masked_fill_(turn[:, :, None] != channel[:, None], 0)


def first_states(draw: Draw, batch: Batch, recipe: str, k: Tensor, heads: int, width: int) -> Tensor:
    """Each row is half noise and half its sequence's first key, so that even one token erases and reads much of it."""
    key = k.shape[-1]
    first_keys = k[batch.starts.clamp(max=batch.tokens - 1)].repeat_interleave(heads // k.shape[1], 1)
    states = draw.normal((batch.count, heads, width, key), FP32, key**-0.5)
    states += draw.signed((batch.count, heads, width, 1), FP32, 0.5, 1.5) * first_keys[:, :, None]
    if recipe == "memory":
        rows = states.shape[:-1]
        states[..., :QUIET] = draw.signs((*rows, 1)) * draw.uniform((*rows, QUIET), FP32, 4, 8)
    return states


def rates(recipe: str, index: Tensor) -> Tensor:
    if recipe == "memory":
        return torch.full(index.shape, MEMORY_RATE)
    choices = STRONG_RATES if recipe == "strong" else RATES
    return choices[index % len(choices)]


def delta(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "owned",
    heads: tuple[int, int] = (2, 4),
    key: int = 64,
    value: int = 64,
    decay: str = "head",
    scale: float | None = None,
    **sequences: Any,
) -> Call:
    """`heads` are those of the keys and of the values. The decay is per `head` or per `channel`."""
    check_recipe(recipe, *SCAN_RECIPES)
    check_recipe(decay, "head", "channel")
    batch = Batch(draw, **sequences)
    key_heads, value_heads = heads
    q, k = queries_and_keys(draw, recipe, (batch.tokens, key_heads, key))
    v = values(draw, batch, recipe, dtype, value_heads, value)
    index = torch.arange(value_heads) if decay == "head" else draw.integers((value_heads, key), len(RATES))
    g = -rates(recipe, index) * draw.uniform((batch.tokens, *index.shape), FP32, 0.5, 1.0)
    beta = draw.uniform((batch.tokens, value_heads), BF16, 0.5, 1.0).float()
    if recipe == "gates":
        # The ends of both ranges, where a kernel that takes a logarithm or divides goes wrong.
        beta = torch.tensor([0.0, 1.0, 1e-3, 0.3])[draw.integers(beta.shape, 4)]
        g[draw.integers(g.shape, 3) == 0] = 0
    states = first_states(draw, batch, recipe, k, value_heads, value)
    tokens = batch.padded(q=q.to(dtype), k=k.to(dtype), v=v, g=g, beta=beta)
    return Call("delta_rule", tokens | batch.arguments(states), {"scale": scale or key**-0.5})


def ssm(
    draw: Draw,
    dtype: torch.dtype,
    recipe: str = "owned",
    heads: tuple[int, int] = (2, 4),
    key: int = 64,
    value: int = 64,
    skip: bool = False,
    **sequences: Any,
) -> Call:
    """`heads` are the groups and the heads, `key` is the state size and `value` the head size. `skip` passes D."""
    check_recipe(recipe, *SCAN_RECIPES)
    batch = Batch(draw, **sequences)
    groups, count = heads
    q, k = queries_and_keys(draw, recipe, (batch.tokens, groups, key))
    # Unlike the delta rule's, these have any length.
    shortest, longest = (0.5, 1.0) if recipe in ("large", "extreme") else (1.5, 3.0)
    C, B = (t * draw.uniform((batch.tokens, groups, 1), FP32, shortest, longest) for t in (q, k))
    x = values(draw, batch, recipe, dtype, count, value)
    dt = draw.uniform((batch.tokens, count), BF16, 0.5, 1.0).float()
    A = -rates(recipe, torch.arange(count)) * draw.uniform([count], FP32, 1.0, 1.25)
    if recipe == "gates":
        # The same decays from steps of 0.0005 to 32, beyond both ends of any usual clamp.
        stretch = torch.tensor([2.0**-10, 2.0**5, 2.0**-6, 2.0**-3])[torch.arange(count) % 4]
        dt, A = dt * stretch, A / stretch
    states = first_states(draw, batch, recipe, k, count, value)
    tokens = batch.padded(x=x, dt=dt) | {"A": A} | batch.padded(B=B.to(dtype), C=C.to(dtype))
    options = {"D": draw.signed([count], FP32, 0.5, 1.5)} if skip else {}
    return Call("ssm_scan", tokens | batch.arguments(states), options)


def rounding_down(call: Call) -> Call:
    """A float32 scan in which all four factors of a first token's output lose almost a whole roundoff of bfloat16."""
    names = ("q", "k", "v", "beta") if call.method == "delta_rule" else ("C", "B", "x", "dt")
    _, k, v, gate = (call[name] for name in names)
    above = 1 + 0.97 * 2.0**-8
    key = k.sign() * (above * k.shape[-1] ** -0.5)
    # The last channel restores the unit length.
    key[..., -1] = (1 - (k.shape[-1] - 1) * above**2 / k.shape[-1]) ** 0.5
    changed = key, key, v.sign() * above, torch.full_like(gate, above / 2)
    return call.given(**dict(zip(names, changed, strict=True)))
