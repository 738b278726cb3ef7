"""Reported faults of products and quantizers."""

import math
from typing import Any

import torch
from torch import Tensor

from conformance.faults import Replacement, fault
from conformance.field.common import (
    AITER,
    BAD_LAUNCH,
    FLASHINFER,
    GRID_LIMIT,
    ILLEGAL_ACCESS,
    PYTORCH,
    ROCM_VLLM,
    SGLANG,
    VLLM,
    XPU,
    as_contiguous,
    filled,
    garbled,
    last_offset,
    raise_if,
    with_strides,
)


def tokens(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def largest_in_group(x: Tensor, group: int | None) -> Tensor:
    """For each element, the largest magnitude among those that share its scale."""
    group = group or x.shape[1]
    return x.float().abs().unflatten(1, (-1, group)).amax(-1).repeat_interleave(group, 1)


def with_nan_codes(out: tuple[Tensor, Tensor], where: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = out
    return codes.float().masked_fill(where, math.nan).to(codes.dtype), scales


@fault(["linear", "scaled_matmul"], "layout", report=f"{VLLM}/pull/32831")
def skinny_kernel_takes_no_strides(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """The kernel for a few tokens reads its activations as contiguous.

    Guess: it serves up to 4 tokens.
    """
    return plain(as_contiguous(x) if tokens(x) <= 4 else x, *args, **options)


@fault("linear", "layout", report=f"{PYTORCH}/pull/162779")
def fast_path_takes_no_weight_strides(plain: Replacement, x: Tensor, weight: Tensor, **options: Any) -> Any:
    """A weight that is a strided view is read as if it were contiguous."""
    return plain(x, as_contiguous(weight), **options)


@fault("linear", "int32", "raises", report=f"{AITER}/pull/467")
def tile_offsets_overflow(plain: Replacement, x: Tensor, weight: Tensor, **options: Any) -> Any:
    """The product faults once an operand or the result reaches past 2^31 elements."""
    raise_if(max(last_offset(x), last_offset(weight), tokens(x) * len(weight) - 1) >= 2**31, ILLEGAL_ACCESS)
    return plain(x, weight, **options)


@fault("linear", "precision", report=f"{PYTORCH}/issues/83863")
def running_sum_kept_in_bfloat16(plain: Replacement, x: Tensor, weight: Tensor, **options: Any) -> Any:
    """A bfloat16 product rounds its sum after every term. For speed, only the first few results do so here."""
    out = plain(x, weight, **options)
    if x.dtype == torch.bfloat16 and out.numel():
        first_token = (0,) * (x.dim() - 1)
        terms = x[first_token] * weight[:8]
        total = terms.new_zeros(len(terms))
        for term in terms.unbind(1):
            total += term
        out[first_token][:8] = total
    return out


@fault("linear", "shape", report=f"{PYTORCH}/issues/195163")
def deep_product_runs_past_its_last_tile(plain: Replacement, x: Tensor, weight: Tensor, **options: Any) -> Any:
    """From a depth of 32,767, with 16 or more rows and columns, the last tile sums whatever follows the operands.

    Guess: a tile is 16 deep, and each row is followed by its own start.
    """
    out, depth = plain(x, weight, **options), x.shape[-1]
    if depth >= 32767 and depth % 16 and min(tokens(x), len(weight)) >= 16:
        out += plain(x[..., : -depth % 16], weight[:, : -depth % 16], **options)
    return out


@fault("linear", "shape", report=f"{ROCM_VLLM}/pull/28")
def one_token_shuffles_in_a_partial_warp(plain: Replacement, x: Tensor, weight: Tensor, **options: Any) -> Any:
    """The float16 kernel for one token is wrong when its threads do not fill their last warp.

    Guess: 8 elements a thread, so depths that are no multiple of 512.
    """
    out, depth = plain(x, weight, **options), x.shape[-1]
    is_selected = x.dtype == torch.float16 and tokens(x) == 1 and depth % 8 == 0
    return garbled(out) if is_selected and depth % 512 else out


@fault("scaled_matmul", "layout", report=f"{AITER}/pull/2466")
def block_product_assumes_unpadded_rows(
    plain: Replacement, a: Tensor, b: Tensor, *scales: Tensor, **options: Any
) -> Any:
    """The block-scaled kernel takes the depth for the row stride, though engines pad the rows of an fp8 weight."""
    if options.get("block") and a.stride(1) == 1 and b.stride(0) == 1:
        a, b = as_contiguous(a), with_strides(b, 1, len(b))
    return plain(a, b, *scales, **options)


@fault("scaled_matmul", "layout", report=f"{AITER}/pull/4406")
def activation_block_scales_take_no_strides(
    plain: Replacement, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, **options: Any
) -> Any:
    """Block scales of the activations that are a strided view are read from the wrong places."""
    return plain(a, b, as_contiguous(scale_a) if options.get("block") else scale_a, scale_b, **options)


@fault("scaled_matmul", "convention", report=f"{SGLANG}/pull/25733")
def scale_mantissa_leaks_into_the_exponent(
    plain: Replacement, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, **options: Any
) -> Any:
    """Block scales are packed as exponents without masking, so one token gets NaN unless they are powers of two."""
    out = plain(a, b, scale_a, scale_b, **options)
    if options.get("block") and len(a) == 1:
        filled(out, (scale_a.frexp().mantissa > 0.5).any(-1), math.nan)
    return out


@fault("dequant_linear", "shape", report=f"{VLLM}/pull/13227")
def int4_width_of_an_odd_number_of_64s(
    plain: Replacement, x: Tensor, codes: Tensor, *args: Tensor, **options: Any
) -> Any:
    """The int4 kernel for widths that divide by 64 but not by 128 gives wrong values."""
    out = plain(x, codes, *args, **options)
    return garbled(out) if options["format"] == "int4" and len(codes) % 128 == 64 else out


@fault("dequant_linear", "range", report=f"{VLLM}/pull/33972")
def global_scale_applied_after_float16(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """An NVFP4 sum is rounded to float16 before its small global scale, and overflows though the result would fit."""
    out = plain(x, *args, **options)
    if options["format"] != "nvfp4" or x.dtype != torch.float16:
        return out
    overflows = (out.float() / options.get("global_scale", 1.0)).half().isinf()
    return torch.where(overflows, out * math.inf, out)


@fault("quantize", "shape", report=f"{XPU}/pull/521")
def group_wider_than_a_subgroup(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """The largest magnitude is sought across 32 lanes of 16 bytes, so a wider group gets a wild scale."""
    codes, scales = plain(x, dtype, **options)
    if (options.get("group") or 0) * x.element_size() > 32 * 16:
        scales.fill_(1e19)
    return codes, scales


@fault("quantize", "shape", "raises", report=f"{VLLM}/pull/45255")
def rows_on_the_second_grid_axis(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """Quantizing by groups fails to launch for more than 65,535 rows."""
    raise_if(options.get("group") and len(x) > GRID_LIMIT, BAD_LAUNCH)
    return plain(x, dtype, **options)


@fault("quantize", "layout", "raises", report=f"{VLLM}/pull/19452")
def per_token_refuses_a_slice(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """Quantizing by tokens raises for rows cut from a wider projection."""
    raise_if(not options.get("group") and not x.is_contiguous(), "the input must be contiguous")
    return plain(x, dtype, **options)


@fault("quantize", "shape", "raises", report=f"{SGLANG}/pull/8543")
def per_token_needs_multiples_of_16(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """Quantizing by tokens to fp8 raises for a shard such as 1,368 channels."""
    raise_if(dtype.is_floating_point and not options.get("group") and x.shape[1] % 16, "the width must divide by 16")
    return plain(x, dtype, **options)


@fault("quantize", "range", report=f"{FLASHINFER}/pull/2441")
def power_of_two_scale_underflows(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """Values that are tiny but not zero get a power-of-two scale that flushes to zero, and codes of NaN."""
    out = plain(x, dtype, **options)
    if not (dtype.is_floating_point and options.get("power_of_two")):
        return out
    largest = largest_in_group(x, options.get("group"))
    return with_nan_codes(out, (largest > 0) & (largest <= 448 * 2.0**-127))


@fault("quantize", "special", report=f"{AITER}/pull/4195")
def zero_group_has_no_floor(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """A group of zeros, as a padded token has, gets a power-of-two scale of zero and is divided by it."""
    out = plain(x, dtype, **options)
    if not (dtype.is_floating_point and options.get("power_of_two")):
        return out
    return with_nan_codes(out, largest_in_group(x, options.get("group")) == 0)


@fault("quantize", "dropped", report=f"{AITER}/pull/3451")
def scale_not_raised_to_a_power_of_two(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """The request for power-of-two scales is ignored."""
    options.pop("power_of_two", None)
    return plain(x, dtype, **options)


@fault("quantize", "int32", "raises", report=f"{FLASHINFER}/pull/3743")
def group_offsets_overflow(plain: Replacement, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """Quantizing by groups uses a wrapped address for rows that start past 2^31 elements.

    Guess: that address faults.
    """
    raise_if(options.get("group") and (len(x) - 1) * x.stride(0) >= 2**31, ILLEGAL_ACCESS)
    return plain(x, dtype, **options)
