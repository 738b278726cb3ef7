"""Calls of `argmax`, `top_k` and `sample`.

What the rows for `sample` expose:

- `ladder` shows an edge that is off by one token, filters in the wrong order, and a cap on the candidates.
- `heavy_token` shows noise from a fixed table. With 95% or 50% of the mass on one token and 151,935 equal ones, it
  catches about four in five tables of 2^20 values.
- `far_pair`, with its tokens 2^20 apart, shows any table whose size is a power of two up to that.

`multinomial` gets `heavy_token` only at full depth, because torch's own kernel takes seconds for it on a CPU.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from conformance.ops.declaration import Call, check_recipe
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32, edges
from conformance.oracle.tensors import bits

Shape = tuple[int, int]
#: A prime, so that its multiples visit every token of any vocabulary once.
STRIDE = 1_299_709


def masked(draw: Draw, shape: Shape, dtype: torch.dtype) -> Tensor:
    """As a grammar leaves them. In turn a row keeps about half its tokens, about five, and none."""
    kept = torch.tensor([shape[1] // 2, 5, 0])[torch.arange(shape[0]) % 3, None]
    return draw.normal(shape, dtype).masked_fill(draw.integers(shape, shape[1]) >= kept, -math.inf)


def tied(draw: Draw, shape: Shape, dtype: torch.dtype) -> Tensor:
    """A few values, which are zeros of both signs in every other row."""
    values = draw.normal(shape, dtype).round().clamp(-2, 2)
    values[1::2] *= 0
    return values


def rising(_: Draw, shape: Shape, dtype: torch.dtype) -> Tensor:
    """And in every other row falling, so that the largest all lie in one tile."""
    slope = 1 - 2 * (torch.arange(shape[0])[:, None] % 2)
    return (slope * torch.linspace(-8, 8, shape[1], dtype=torch.float64)).to(dtype)


def some_infinite(draw: Draw, shape: Shape, dtype: torch.dtype) -> Tensor:
    scores = draw.normal(shape, dtype)
    return scores.masked_fill_(draw.integers(shape, 97) == 0, math.inf)


SCORES: dict[str, Callable[[Draw, Shape, torch.dtype], Tensor]] = {
    "normal": lambda draw, shape, dtype: draw.normal(shape, dtype, 4.0),
    "negative": lambda draw, shape, dtype: draw.uniform(shape, dtype, -3e4, -1.1e4),
    # In float32 they differ only in their low bits, and so crowd one bin of a radix search.
    "close": lambda draw, shape, dtype: draw.uniform(shape, dtype, 1.0, 1.0 + 2.0**-11),
    "tiny": lambda draw, shape, dtype: draw.signed(shape, dtype, 1e-30, 2e-30),
    "huge": lambda draw, shape, dtype: draw.normal(shape, dtype, 1e30),
    "lowest": lambda draw, shape, dtype: draw.uniform(shape, dtype, -3e38, -1e38),
    "infinite": some_infinite,
    "masked": masked,
    "ties": tied,
    "rising": rising,
}


def tile_ends(rows: int, vocabulary: int) -> Tensor:
    """A token for each row: the last, the first, and then either side of each power of two, from the top."""
    places = torch.tensor([vocabulary - 1, 0, *edges(vocabulary - 1)[::-1]])
    return places[torch.arange(rows) % len(places)]


def with_winners(scores: Tensor) -> Tensor:
    """Each row gets one score at the end of a tile that is a single step above its best."""
    best = scores.amax(1)
    # The bits of a float count away from zero.
    above = torch.where(best < 0, bits(best) - 1, bits(best) + 1).view(best.dtype)
    winners = torch.where(best.isfinite() & (best != 0), above, best)
    return scores.scatter(1, tile_ends(*scores.shape)[:, None], winners[:, None])


def argmax(draw: Draw, dtype: torch.dtype, recipe: str = "normal", rows: int = 6, vocabulary: int = 328) -> Call:
    logits = SCORES[recipe](draw, (rows, vocabulary), dtype)
    if recipe != "ties":
        logits = with_winners(logits)
    # Two calls of one shape must not have the same answer.
    return Call("argmax", {"logits": logits[draw.permutation(rows)]})


def top_k(
    draw: Draw,
    recipe: str = "normal",
    rows: int = 6,
    width: int = 328,
    k: int = 20,
    lengths: str | None = None,
    past: float = 1e38,
) -> Call:
    """`ragged` lengths are whole, about k, 0 or anything. `past` is what lies beyond them."""
    scores = SCORES[recipe](draw, (rows, width), FP32)
    if recipe == "normal" and k >= 512:  # There is room among the largest for the end of every tile.
        scores[:, edges(width - 1)] = scores.amax(1, keepdim=True)
    if recipe != "ties":
        scores = with_winners(scores)
    if lengths is None:
        return Call("top_k", {"scores": scores, "k": k})
    check_recipe(lengths, "ragged")
    counts = draw.integers([rows], width + 1)
    for row, length in zip(range(0, rows, 2), [width, width - 1, k + 1, k - 1, 0, k, 1], strict=False):
        counts[row] = min(length, width)
    position = torch.arange(width)
    # The last position within a length is among the largest.
    scores = torch.where(position == counts[:, None] - 1, scores.amax(1, keepdim=True), scores)
    scores = scores.masked_fill(position >= counts[:, None], past)
    return Call("top_k", {"scores": scores, "k": k}, {"lengths": counts.int()})


def ladder(vocabulary: int, k: int) -> Tensor:
    """Logits from the best down. A few more than k are nearly equal, and the rest have up to half the mass.

    So the token on either side of an edge comes often, and so does the tail.
    """
    count = k + 3 if 9 < k < vocabulary else 12
    head = torch.linspace(0, -1, min(count, vocabulary), dtype=torch.float64)
    tail = torch.linspace(-1.1, -2.1, vocabulary - len(head), dtype=torch.float64)
    excess = (tail.logsumexp(0) - head.logsumexp(0)).clamp(min=0)
    return torch.cat([head, tail - excess])


def ranked_logits(recipe: str, vocabulary: int, k: int, turn: int) -> Tensor:
    """One row, from the best down."""
    check_recipe(recipe, "ladder", "ties", "masked", "high", "low", "steep", "rare")
    logits = ladder(vocabulary, k)
    if recipe == "ties":
        return (logits * 2).round() / 2
    if recipe == "masked":
        logits[1 + turn % 5 :] = -math.inf
    elif recipe == "steep":  # As at a temperature near 0.
        logits[2:] *= 1e4
    elif recipe == "rare":
        logits[1:] -= 8
    return logits + {"high": 1e4, "low": -1e4}.get(recipe, 0.0)


def sample(
    draw: Draw,
    vocabulary: int,
    recipe: str = "ladder",
    top_k: Sequence[int] | None = None,
    top_p: Sequence[float] | None = None,
    kinds: int = 3,
) -> Call:
    """One row of each kind: so many, or one for each value of the filters."""
    if settings := top_k or top_p:
        kinds = len(settings)
    logits = torch.empty(kinds, vocabulary)
    for turn, best in enumerate(tile_ends(kinds, vocabulary).tolist()):
        tokens = (best + torch.arange(vocabulary) * STRIDE) % vocabulary
        tokens[1:] = tokens[1:].roll(draw.seed())
        logits[turn, tokens] = ranked_logits(recipe, vocabulary, top_k[turn] if top_k else 0, turn).float()
    filters = {}
    if top_k:
        filters["top_k"] = torch.tensor(top_k, dtype=torch.int32)
    if top_p:
        filters["top_p"] = torch.tensor(top_p, dtype=FP32)
    return Call("sample", {"logits": logits}, filters)


def heavy_token(vocabulary: int, mass: float) -> Call:
    """Over a flat tail, which wins only through the largest values of a sampler's noise. A table has few of those."""
    logits = torch.zeros(1, vocabulary)
    logits[0, 0] = math.log((vocabulary - 1) * mass / (1 - mass))
    return Call("sample", {"logits": logits})


def far_pair(distance: int) -> Call:
    """Two nearly equal tokens. If they get the same noise, the second never wins."""
    logits = torch.full((1, distance + 128), -math.inf)
    logits[0, 5], logits[0, 5 + distance] = 0.0, -0.01
    return Call("sample", {"logits": logits})


def with_nan_rows(call: Call) -> Call:
    """The second row is NaN, and the fourth has one."""
    logits = call["logits"].clone()
    logits[1] = math.nan
    logits[3, logits.shape[1] // 2] = math.nan
    return call.given(logits=logits)


def in_rows(call: Call, rows: int) -> Call:
    """The call's rows in turn, until there are so many."""
    (first,) = call.args.values()
    turn = torch.arange(rows) % len(first)
    return call.given(**{name: call[name][turn] for name in call.tensors})


def for_method(call: Call, method: str) -> Call:
    if method == "sample":
        return call
    return Call("multinomial", {"probs": call["logits"].double().softmax(1).float()})
