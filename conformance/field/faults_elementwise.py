"""Reported faults of activations, norms and rope."""

import math
from typing import Any

from torch import Tensor

from conformance.faults import Replacement, fault
from conformance.field.common import (
    ASCEND,
    FLASHINFER,
    GAUDI,
    ILLEGAL_ACCESS,
    MISALIGNED,
    VLLM,
    as_contiguous,
    garbled,
    raise_if,
    with_strides,
)

NORMS = ["rms_norm", "add_rms_norm"]


@fault("swiglu", "convention", report=f"{ASCEND}/pull/9600")
def clamp_brings_the_gpt_oss_defaults(plain: Replacement, x: Tensor, **options: Any) -> Any:
    """With a limit, alpha and beta default to 1.702 and 1, which is wrong for a model that only clamps."""
    defaults = {} if options.get("limit") is None else {"alpha": 1.702, "beta": 1.0}
    return plain(x, **defaults | options)


@fault(NORMS, "int32", "raises", report=f"{FLASHINFER}/pull/3392", depth="full")
def contiguous_rows_overflow(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """A contiguous input faults once its last row starts past 2^31 elements. A strided one is right."""
    raise_if(x.is_contiguous() and x.numel() - x.shape[-1] >= 2**31, ILLEGAL_ACCESS)
    return plain(x, *args, **options)


@fault(NORMS, "int32", "raises", report=f"{FLASHINFER}/pull/3007")
def stride_passed_as_int32(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """A view with a stride of 2^31 or more, as the batch axis of a long fused projection has, is refused."""
    raise_if(max(x.stride()) >= 2**31, "a stride does not fit its argument")
    return plain(x, *args, **options)


@fault("add_rms_norm", "shape", "raises", report=f"{FLASHINFER}/pull/636")
def row_buffer_follows_the_warp_sums(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """The row is kept behind one float for each warp, which misaligns it unless the warps come in fours."""
    vector = math.gcd(16 // x.element_size(), x.shape[-1])
    warps = math.ceil(min(1024, x.shape[-1] // vector) / 32)
    raise_if(x.numel() and warps % min(vector, 4), MISALIGNED)
    return plain(x, *args, **options)


@fault("rope", "layout", report=f"{VLLM}/pull/17091")
def heads_taken_to_be_adjacent(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """Only the stride of tokens is used, so the rotary slice of a wider head, as in latent attention, is misread."""
    return plain(with_strides(x, x.stride(0), x.shape[2], 1), *args, **options)


@fault("rope", "int32", "raises", report=f"{VLLM}/pull/2164")
def token_offset_overflows(plain: Replacement, x: Tensor, *args: Tensor, **options: Any) -> Any:
    """A prompt of 256k tokens, cut from a fused projection, fails.

    Guess: the token's number times its stride is an int32, and the address faults.
    """
    raise_if((len(x) - 1) * x.stride(0) >= 2**31, ILLEGAL_ACCESS)
    return plain(x, *args, **options)


@fault("rope", "dropped", report=f"{GAUDI}/pull/1437")
def interleaved_sections_taken_as_runs(plain: Replacement, *args: Tensor, **options: Any) -> Any:
    """Interleaved mrope gives its frequencies to the three axes in consecutive runs."""
    options.pop("sections_interleaved", None)
    return plain(*args, **options)


@fault("rope", "layout", report=f"{ASCEND}/pull/4484")
def mrope_positions_take_no_strides(
    plain: Replacement, x: Tensor, positions: Tensor, *args: Tensor, **options: Any
) -> Any:
    """Positions `[3,T]` that are cut from a longer buffer are read as contiguous."""
    return plain(x, as_contiguous(positions) if options.get("sections") else positions, *args, **options)


@fault("rope", "unwritten", report=f"{ASCEND}/pull/7082")
def second_half_never_stored(
    plain: Replacement, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, **options: Any
) -> Any:
    """When channels pair as halves, the second half keeps its input."""
    out, half = plain(x, positions, cos, sin, **options), cos.shape[1]
    if not options.get("interleaved"):
        out[..., half : 2 * half] = x[..., half : 2 * half]
    return out


@fault("rope", "shape", report=f"{ASCEND}/pull/2601")
def partial_rotation_given_whole_heads(
    plain: Replacement, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, **options: Any
) -> Any:
    """Whole heads go to a kernel that cannot leave part of one alone, and long answers start to repeat.

    Guess: the channels that should pass through are changed.
    """
    out = plain(x, positions, cos, sin, **options)
    garbled(out[..., 2 * cos.shape[1] :])
    return out
