"""Faults that any kernel can have, each planted in every one."""

import itertools
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.faults.arithmetic import truncated
from conformance.faults.specimen import Planted, Replacement, fault
from conformance.inputs.draw import bits

ATTENTIONS = ["attention", "varlen_attention", "paged_attention"]
FLOATING = ["swiglu", *ATTENTIONS, "rms_norm", "rope", "linear"]
KERNELS = [*FLOATING, "scaled_matmul", "cast"]
WITH_WRITE = [*KERNELS, "write_kv_cache"]

# A device process is new for each specimen, so each has these to itself.
calls = itertools.count(1)
remembered: dict[object, Any] = {}


def shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return str([(a.shape, a.dtype) if isinstance(a, Tensor) else a for a in (*args, *kwargs, *kwargs.values())])


def widened(
    plain: Replacement, args: tuple[Any, ...], kwargs: dict[str, Any], via: Callable[[Tensor], Tensor]
) -> Tensor:
    """The result in float32, from inputs that went through `via`."""
    wide = [via(a).float() if isinstance(a, Tensor) and a.is_floating_point() else a for a in args]
    return torch.as_tensor(plain(*wide, **kwargs))


def flat(t: Tensor) -> Tensor:
    return bits(t).view(-1)


@fault(FLOATING, "precision", "degraded")
def truncates_result(plain: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    return truncated(widened(plain, args, kwargs, lambda t: t), args[0].dtype)


# In attention, MUST allows six roundings to 11 bits, and one to 8 bits is hardly more.
@fault(ATTENTIONS, "precision", "degraded")
@fault(["swiglu", "rms_norm", "rope", "linear"], "precision")
def float32_through_bfloat16(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.float32:
        return plain(*args, **kwargs)
    return widened(plain, args, kwargs, Tensor.bfloat16).bfloat16().float()


@fault(["swiglu", "attention", "rms_norm", "rope", "linear"], "range", "degraded")
def bfloat16_saturates_like_float16(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    return plain(args[0].clamp(-65504, 65504), *args[1:], **kwargs)


@fault(KERNELS, "special", "degraded")
def swallows_nan(plain: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    out: Tensor = plain(*args, **kwargs)
    return out.float().nan_to_num(0.0, math.inf, -math.inf).to(out.dtype)


@fault(FLOATING, "dtype")
def returns_float32(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    return plain(*args, **kwargs).float()


@fault(KERNELS, "unwritten")
def ragged_last_row_unwritten(plain: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    out: Tensor = plain(*args, **kwargs).contiguous()
    if out.dim() > 1 and (rows := math.prod(out.shape[:-1])) > 32 and rows % 32:
        flat(out)[-out.shape[-1] :] = 0
    return out


@fault([op for op in KERNELS if op not in ("paged_attention", "cast")], "int32")
def row_index_wraps_at_16_bits(plain: Replacement, *args: Any, **kwargs: Any) -> Tensor:
    out: Tensor = plain(*args, **kwargs).contiguous()
    rows = bits(out).view(math.prod(out.shape[:-1]), out.shape[-1])
    rows[65536:131072] = rows[: max(0, min(65536, len(rows) - 65536))]
    return out


@fault(WITH_WRITE, "layout")
def ignores_strides(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    t = args[0]
    if t.stride() and min(t.stride()) > 0:
        t = t.as_strided(t.shape, torch.empty(t.shape, device="meta").stride())
    return plain(t, *args[1:], **kwargs)


@fault([*ATTENTIONS, "rms_norm", "rope", "linear", "scaled_matmul", "write_kv_cache"], "layout")
def ignores_offset_of_last_tensor(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    return plain(*args[:-1], args[-1].as_strided(args[-1].shape, args[-1].stride(), 0), **kwargs)


@fault(WITH_WRITE, "layout", "degraded")
def aligns_offset_down(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    t, step = args[0], 16 // args[0].element_size()
    return plain(t.as_strided(t.shape, t.stride(), t.storage_offset() // step * step), *args[1:], **kwargs)


@fault(WITH_WRITE, "effects")
def scribbles_on_input(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    out = plain(*args, **kwargs)
    if args[0].is_contiguous():
        flat(args[0])[-1:] ^= 1
    return out


@fault(["swiglu", "rope", "write_kv_cache"], "effects")
def writes_past_a_view(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    out, t = plain(*args, **kwargs), args[2 if len(args) == 5 else 0]
    if t.storage_offset():
        t.as_strided([1], [1], t.storage_offset() - 1).zero_()
    return out


@fault(KERNELS, "history")
def reuses_output_buffer(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    out = plain(*args, **kwargs)
    return remembered.setdefault((out.shape, out.dtype), out).copy_(out)


@fault(KERNELS, "history")
def replays_graph_by_address(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    key = args[0].data_ptr(), shapes(args, kwargs)
    if key not in remembered:
        if len(remembered) > 64:
            remembered.clear()
        remembered[key] = args, plain(*args, **kwargs)
    return remembered[key][1].clone()


@fault([*ATTENTIONS, "rms_norm", "rope", "linear", "scaled_matmul", "write_kv_cache"], "history")
def keeps_last_tensor_by_shape(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    key = shapes(args, {})
    if key not in remembered:
        remembered.clear()
    return plain(*args[:-1], remembered.setdefault(key, args[-1].clone()), **kwargs)


@fault(KERNELS, "race")
def one_call_in_1000_is_wrong(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    out = plain(*args, **kwargs).contiguous()
    if next(calls) % 1000 == 0:
        flat(out)[:64] = 0
    return out


@fault(["swiglu", "attention", "linear"], "race", "degraded")
def sums_in_any_order(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    noise = 1 + (next(calls) % 3 - 1) * 2.0**-23
    return (widened(plain, args, kwargs, lambda t: t) * noise).to(args[0].dtype)


@fault(WITH_WRITE, "shape", "raises")
def refuses_empty_batch(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    if not args[0].numel():
        raise Planted("invalid configuration argument")
    return plain(*args, **kwargs)


@fault(["swiglu", "rms_norm", "linear"], "shape", "raises")
def needs_multiples_of_8(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    if args[0].element_size() == 2 and args[0].shape[-1] % 16 in (8, 12):
        raise Planted("misaligned address")
    return plain(*args, **kwargs)


@fault("varlen_attention", "shape", "raises")
def aborts_on_empty_sequence(plain: Replacement, *args: Any, **kwargs: Any) -> Any:
    if (args[4].diff() == 0).any():
        os.write(2, b"Planted: division by a key length of 0\n")
        os.abort()
    return plain(*args, **kwargs)


@fault("attention", "shape", "raises")
def loses_device_on_one_shape(plain: Replacement, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Any:
    mask = kwargs.get("mask")
    if remembered or (
        q.shape[3] == 64 and mask is not None and mask.dim() == 4 and q.shape[2] > 16 and k.shape[2] > 128
    ):
        remembered["lost"] = True
        raise Planted("device lost")
    return plain(q, k, v, **kwargs)
