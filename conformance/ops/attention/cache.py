"""The cache write: its calls and its reference. Without scales it is a copy, and so has no bound.

With scales, SHOULD is a code that is nearest to some value within 4ε of the quotient. MUST is either neighbour of some
value within 3c of it, for the rounding of the scale, its reciprocal and the product. Beyond the largest code, and in
every other slot, there is no allowance.

docs/bounds.md defines c and ε.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.device.calling import Outcome, PlacedCall
from conformance.device.watched import Watched
from conformance.ops.attention import far
from conformance.ops.attention.features import as_float32, largest_code
from conformance.ops.attention.pages import SPARSE_FROM, spread
from conformance.ops.declaration import Answer, Call, check_recipe
from conformance.oracle.draw import Draw
from conformance.oracle.grids import FP32
from conformance.oracle.rounding import SERVING_RANGE, U32, Expected, Part, coarse_roundoff
from conformance.oracle.tensors import Sparse, bits


def with_tokens(blocks: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
    by_slot = bits(blocks).flatten(0, 1).index_copy(0, slots, bits(tokens))
    return by_slot.view(blocks.shape).view(blocks.dtype)


def written(cache: Tensor | Sparse, tokens: Tensor, slots: Tensor) -> Tensor | Sparse:
    if isinstance(cache, Tensor):
        return with_tokens(cache, tokens, slots)
    size = cache.shape[1]
    blocks, offsets = slots // size, slots % size
    cache = cache.holding(blocks)
    held_slots = torch.searchsorted(cache.ids, blocks) * size + offsets
    return replace(cache, content=with_tokens(cache.content, tokens, held_slots))


def spacing(size: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the codes around this magnitude."""
    if dtype == torch.int8:
        return torch.ones_like(size)
    info = torch.finfo(dtype)
    exponent = torch.frexp(size.clamp(min=info.smallest_normal)).exponent - 1
    return torch.exp2(exponent.double()) * info.eps


def rounded(tokens: Tensor, scale: float, dtype: torch.dtype, slots: Tensor) -> Part:
    """SHOULD is the code nearest to a float32 quotient. MUST is either neighbour of one rounded three times."""
    quotient = tokens.double() / scale
    size = quotient.abs()
    largest, c = largest_code(dtype), coarse_roundoff(tokens.dtype)
    # int8 may saturate at -127 or -128, so the answer there lies between the two.
    outermost = largest + (quotient < 0) * float(dtype == torch.int8)
    want = torch.minimum(size, (largest + outermost) / 2)

    def furthest(slack: float, to_nearest: bool) -> Tensor:
        """From the answer to the furthest code that a quotient within this relative error may round to."""
        inward = 0.5 if to_nearest else 0.0
        high, low = size * (1 + slack), size * (1 - slack)
        high_step, low_step = spacing(high, dtype), spacing(low, dtype)
        high_code = ((high / high_step - inward).ceil() * high_step).minimum(outermost)
        low_code = ((low / low_step + inward).floor() * low_step).clamp(max=largest)
        return torch.maximum((high_code - want).abs(), (low_code - want).abs())

    bound = furthest(4 * U32, to_nearest=True)

    def coarse() -> Tensor:
        # Both are distances to codes. U32 keeps the rounding of their difference from cutting one off.
        return furthest(3 * c, to_nearest=False) * (1 + U32) - bound

    has_no_code = quotient.isnan() if dtype == torch.int8 else None
    return Part((slots,), want.copysign(quotient), bound, coarse, unjudged=has_no_code)


def quantized(cache: Tensor | Sparse, tokens: Tensor, slots: Tensor, scale: float) -> Answer:
    if isinstance(cache, Sparse):
        codes = (tokens.double() / scale).to(cache.dtype)
        assert torch.equal(codes.double() * scale, tokens.double()), "a large cache is compared bit for bit"
        return written(cache, codes, slots)
    before = cache.flatten(0, 1).double()
    others = torch.ones(len(before), dtype=torch.bool).index_fill_(0, slots, False).nonzero()[:, 0]
    nothing = torch.zeros((), dtype=torch.float64)
    untouched = Part((others,), before[others], nothing, lambda: nothing)
    parts = [part for part in (rounded(tokens, scale, cache.dtype, slots), untouched) if part.want.numel()]
    return Expected(tuple(cache.shape), cache.dtype, tuple(before.shape), parts)


def reference(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor | Sparse,
    v_cache: Tensor | Sparse,
    slots: Tensor,
    *,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> tuple[Answer, ...]:
    live = (slots >= 0).nonzero()[:, 0]
    k, v = k.index_select(0, live), v.index_select(0, live)
    targets = slots[live].long()
    if k_scale is None or v_scale is None:
        return written(k_cache, k, targets), written(v_cache, v, targets)
    return quantized(k_cache, k, targets, k_scale), quantized(v_cache, v, targets, v_scale)


def choose_slots(draw: Draw, order: str, tokens: int, block: int, count: int, has_padding: bool) -> Tensor:
    """Among `count` slots. With padding, the first and last stay free, since that is where it tends to land."""
    check_recipe(order, "scattered", "run")
    if order == "run":
        return torch.arange(tokens) + block // 2
    if has_padding:
        return 1 + draw.permutation(count - 2)[:tokens]
    # Otherwise both are written.
    chosen = spread(draw, tokens, count)
    if 0 not in chosen and count - 1 not in chosen[:1]:
        chosen[:1] = 0
    return chosen


def write(
    draw: Draw,
    dtype: torch.dtype,
    tokens: int = 37,
    kv_heads: int = 2,
    head: int = 128,
    block: int = 128,
    blocks: int | None = None,
    slots: str = "scattered",
    padding: str = "none",
) -> Call:
    """Padding rows hold NaN."""
    blocks = blocks or tokens // block + 3
    shape = blocks, block, kv_heads, head
    chosen = choose_slots(draw, slots, tokens, block, blocks * block, has_padding=padding != "none")
    k = draw.normal((tokens, kv_heads, head), dtype)
    v = draw.normal((tokens, kv_heads, head), dtype)
    # Values that only a true copy keeps.
    k[:, :, 1] = -0.0
    v[:, :, 1] = torch.finfo(dtype).max
    index = torch.arange(tokens)
    is_padding = {"none": index < 0, "mixed": index % 3 == 0, "end": index >= tokens - 5, "all": index >= 0}[padding]
    chosen[is_padding] = -1
    k[is_padding] = v[is_padding] = math.nan

    def cache(fill: float) -> Tensor | Sparse:
        if math.prod(shape) <= SPARSE_FROM:
            return draw.signed(shape, dtype, 8, 16)
        no_ids = torch.zeros(0, dtype=torch.int64)
        return Sparse(blocks, no_ids, torch.zeros(0, *shape[1:], dtype=dtype), fill)

    args = {"k": k, "v": v, "k_cache": cache(7.0), "v_cache": cache(-9.0), "slots": chosen.int()}
    return Call("write_kv_cache", args)


def scaled_write(
    draw: Draw, dtype: torch.dtype, cache: torch.dtype, scale: float = 0.03, saturating: bool = False, **shape: Any
) -> Call:
    """Quotients of every magnitude from below the smallest code to 128, or with `saturating` far past the largest.

    The two scales differ, unless they are 1 as without calibration.
    """
    call = write(draw, dtype, **shape)
    # The quotients' exponents. No float8 has more than three bits of subnormals.
    lowest = -2 if cache == torch.int8 else int(math.log2(torch.finfo(cache).smallest_normal)) - 5
    highest = 17 if saturating else 6
    for name, factor in ("k", 1.0), ("v", 1.6):
        own_scale = 1.0 if scale == 1 else as_float32(scale * factor * draw.uniform([1], FP32, 1.0, 1.25)[0])
        exponents = lowest + draw.integers(call[name].shape, highest + 1 - lowest)
        tokens = torch.ldexp(draw.signed(exponents.shape, FP32) * own_scale, exponents)
        tokens.clamp_(-SERVING_RANGE, SERVING_RANGE)
        tokens[:, :, 1] = 0.0
        tokens[call["slots"] < 0] = math.nan
        stored = call[f"{name}_cache"].to(cache)
        call = call.given(**{name: tokens.to(dtype), f"{name}_cache": stored, f"{name}_scale": own_scale})
    return call


def sample(draw: Draw, dtype: torch.dtype, cache: torch.dtype | None = None, **shape: Any) -> Call:
    small: dict[str, Any] = {"tokens": 9, "block": 16, "padding": "mixed"}
    shape = small | shape
    return scaled_write(draw, dtype, cache, **shape) if cache else write(draw, dtype, **shape)


def far_write(
    draw: Draw,
    dtype: torch.dtype,
    bits: int,
    cache: torch.dtype | None = None,
    kv_heads: int = 8,
    head: int = 128,
    block: int = 16,
) -> Call:
    """Into caches of more than `2^bits` elements. Tokens are whole codes times their scale, so nothing is rounded."""
    tokens = 16
    stored = cache or dtype
    block_elements = block * kv_heads * head
    ids = far.blocks(draw, tokens, bits, block_elements)
    offsets = draw.integers([tokens], block)
    # The very last slot, and those on either side of the limit.
    offsets[:3] = torch.tensor([block - 1, block - 1, 0])
    held = far.with_landings(ids, block_elements, stored)
    scales = {"k_scale": 0.25, "v_scale": 2.0} if cache else {}

    args: dict[str, Tensor | Sparse] = {}
    for name in "k", "v":
        codes = draw.signed((tokens, kv_heads, head), stored, 16, 120)
        args[name] = codes.to(dtype) * scales.get(f"{name}_scale", 1.0)
    for name in "k_cache", "v_cache":
        content = draw.signed((len(held), block, kv_heads, head), stored, 2, 8)
        args[name] = Sparse(far.elements(bits) // block_elements, held, content, None)
    args["slots"] = (ids * block + offsets).int()
    return Call("write_kv_cache", args, scales)


def write_in_pairs(backend: Watched, call: Call) -> Outcome:
    """In a device process: the write as a decode makes it, two tokens at a time."""
    backend.expect_repeats(call.method)
    kernel = PlacedCall(backend, call)
    for start in range(0, len(call["slots"]), 2):
        k, v, slots = (backend.to_device(call[name][start : start + 2]) for name in ("k", "v", "slots"))
        backend.write_kv_cache(k, v, kernel.on_device["k_cache"], kernel.on_device["v_cache"], slots)
    return Outcome([kernel.read({})], kernel.changed())
