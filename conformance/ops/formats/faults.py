"""Faults and correct variants of `dequant_linear`, and the misreadings of a format that `experts` can share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from backends.kernels.moe import dequantized, pick, repeated
from conformance.faults import Deserves, Replacement, add, bfloat, fault, through, variant
from conformance.ops.faults import EXCEPTIONS, last_vector_dropped
from conformance.ops.formats.weight import Weight
from conformance.ops.matmul.faults import OF_ANY_PRODUCT, as_row_major, flushed, in_tiles, whole_tiles
from conformance.oracle.grids import E4M3
from conformance.oracle.tensors import bits

#: The activations have 16 bits.
EXCEPTIONS["dequant_linear", "float32_through_bfloat16"] = None
fault("dequant_linear", "shape")(last_vector_dropped)

#: What a faulty kernel takes a weight to be.
Misread = Callable[[Weight], Weight]

FP4 = ("mxfp4", "nvfp4")
FOUR_BIT = ("int4", *FP4)


def reordered(t: Tensor, order: list[int]) -> Tensor:
    """Each run of the last axis in this order."""
    return t.unflatten(-1, (-1, len(order)))[..., order].flatten(-2)


def with_codes(change: Callable[[Tensor], Tensor]) -> Misread:
    return lambda weight: replace(weight, codes=change(weight.codes))


def with_scales(change: Callable[[Tensor], Tensor]) -> Misread:
    def misread(weight: Weight) -> Weight:
        assert weight.scales is not None
        return replace(weight, scales=change(weight.scales.float()))

    return misread


def with_zeros(change: Callable[[Tensor], Tensor | None]) -> Misread:
    return lambda weight: weight if weight.zeros is None else replace(weight, zeros=change(weight.zeros))


def last_from_neighbour(scales: Tensor) -> Tensor:
    return torch.cat([scales[..., :-1], scales[..., -2:-1]], -1) if scales.shape[-1] > 1 else scales


def every_second(scales: Tensor) -> Tensor:
    return scales[..., torch.arange(scales.shape[-1]) // 2 * 2]


def groups_of_128(weight: Weight) -> Weight:
    assert weight.scales is not None
    groups = torch.arange(weight.scales.shape[-1]) * min(weight.group, 128) // 128
    return replace(weight, scales=weight.scales[..., groups])


#: By name: the kind of fault, the formats that it is in, and what it takes a weight to be.
MISREADINGS: dict[str, tuple[str, tuple[str, ...], Misread]] = {
    "nibbles_swapped": ("convention", FOUR_BIT, with_codes(lambda t: reordered(t, [1, 0]))),
    "awq_order": ("convention", ("int4",), with_codes(lambda t: reordered(t, [0, 2, 4, 6, 1, 3, 5, 7]))),
    "int4_is_signed": ("convention", ("int4",), with_codes(lambda t: t ^ 8)),
    "zeros_ignored": ("dropped", ("int4",), with_zeros(lambda t: None)),
    "zeros_off_by_one": ("convention", ("int4",), with_zeros(lambda t: t + 1)),
    "zero_of_0_wraps": ("special", ("int4",), with_zeros(lambda t: (t - 1) % 16 + 1)),
    "zeros_of_first_group": ("dropped", ("int4",), with_zeros(lambda t: t[..., :1].expand_as(t))),
    "groups_always_128": ("shape", ("int4",), groups_of_128),
    "last_group_has_its_neighbours_scale": ("shape", FOUR_BIT, with_scales(last_from_neighbour)),
    "half_flushed": ("special", FP4, with_codes(lambda t: t * (t & 7 != 1))),
    "six_read_as_four": ("special", FP4, with_codes(lambda t: t - (t & 7 == 7).byte())),
    "exponent_bias_128": ("convention", ("mxfp4",), with_scales(lambda t: t - 1)),
    "nvfp4_in_groups_of_32": ("convention", ("nvfp4",), with_scales(every_second)),
}
#: Only weights of very different sizes show these.
OF_RANGE: dict[str, tuple[str, tuple[str, ...], Misread]] = {
    "exponents_of_float16": ("range", ("mxfp4",), with_scales(lambda t: t.clamp(113, 142))),
    "subnormal_scales_flushed": ("special", ("nvfp4",), with_scales(lambda t: flushed(t, E4M3))),
    "scales_end_at_240": ("range", ("nvfp4",), with_scales(lambda t: t.clamp(max=240))),
    "sign_of_scale_dropped": ("special", ("int4",), with_scales(torch.abs)),
}


def misreading(formats: tuple[str, ...], misread: Misread) -> Replacement:
    def kernel(plain: Replacement, x: Tensor, codes: Tensor, scales: Tensor, **options: Any) -> Any:
        if options["format"] not in formats:
            return plain(x, codes, scales, **options)
        read = misread(Weight.lone(codes, options["format"], scales, options.pop("zeros", None)))
        return plain(x, read.codes[0], pick(read.scales, 0), zeros=pick(read.zeros, 0), **options)

    return kernel


for name, (kind, formats, misread) in (MISREADINGS | OF_RANGE).items():
    add(name, kind, "failed", {"dequant_linear": misreading(formats, misread)})


def requantized(x: Tensor, dtype: torch.dtype, top: float, group: int = 0, power_of_two: bool = False) -> Tensor:
    """float32 that has been quantized with one scale for each row, or for each `group` of its channels."""
    if 0 < group < x.shape[-1]:
        return torch.cat([requantized(part, dtype, top, 0, power_of_two) for part in x.split(group, -1)], -1)
    scale = (x.abs().amax(-1, keepdim=True) / top).clamp(min=2.0**-20)
    if power_of_two:
        scale = scale.log2().ceil().exp2()
    codes = (x / scale).clamp(-top, top)
    return (through(codes, dtype) if dtype.is_floating_point else codes.round()) * scale


def linear(name: str, kind: str, deserves: Deserves, formula: Callable[..., Tensor]) -> None:
    """`formula(a, b, stored)` is `a @ b` in float32, where `stored` rounds to x's dtype."""

    def kernel(
        _: Replacement,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        *,
        format: str,
        zeros: Any = None,
        global_scale: float = 1.0,
    ) -> Tensor:
        weight = dequantized(codes, format, scales, zeros) * global_scale
        return formula(x.float(), weight.T, partial(through, dtype=x.dtype)).to(x.dtype)

    add(name, kind, deserves, {"dequant_linear": kernel})


for name, (kind, formula) in OF_ANY_PRODUCT.items():
    linear(name, kind, "failed", formula)
linear("ragged_depth_dropped", "shape", "failed", lambda a, b, _: whole_tiles(a, b, 64))
linear("lone_row_loses_last_term", "shape", "failed", lambda a, b, _: a[..., :-1] @ b[:-1] if len(a) == 1 else a @ b)
linear("weights_in_bfloat16", "precision", "failed", lambda a, b, _: a @ bfloat(b))
linear("weights_in_fp8", "precision", "failed", lambda a, b, _: a @ requantized(b.T, E4M3, 448).T)
linear("activations_in_4_bits", "precision", "failed", lambda a, b, _: requantized(a, torch.int8, 7) @ b)
linear("activations_in_fp8", "precision", "degraded", lambda a, b, _: requantized(a, E4M3, 448) @ b)
linear("dequantized_to_storage", "exact", "passed", lambda a, b, stored: in_tiles(a.flip(-1), stored(b).flip(0), 512))
linear("w4a8_int8", "MUST only", "passed-or-degraded", lambda a, b, _: requantized(a, torch.int8, 127) @ b)
linear("w4a8_mxfp8", "MUST only", "passed-or-degraded", lambda a, b, _: requantized(a, E4M3, 448, 1024, True) @ b)


@fault("dequant_linear", "convention")
def divides_by_global_scale(plain: Replacement, *args: Any, global_scale: float = 1.0, **options: Any) -> Any:
    return plain(*args, global_scale=1 / global_scale, **options)


@fault("dequant_linear", "layout")
def assumes_rows_of_scales(plain: Replacement, x: Tensor, codes: Tensor, scales: Tensor, **options: Any) -> Any:
    if scales.stride(0) == 1:
        scales = as_row_major(bits(scales)).view(scales.dtype)
    return plain(x, codes, scales, **options)


@variant("dequant_linear", only_must=True)
def zeros_as_rounded_offsets(plain: Replacement, x: Tensor, codes: Tensor, scales: Tensor, **options: Any) -> Any:
    if options["format"] != "int4":
        return plain(x, codes, scales, **options)
    group = codes.shape[1] // scales.shape[1]
    weight = codes * repeated(scales, group) - repeated(options.get("zeros", 8) * scales, group)
    return (x.float() @ weight.float().T).to(x.dtype)
