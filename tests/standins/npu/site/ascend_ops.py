"""CANN's and ATB's kernels behind the wheel's real schemas, written from the vendor's op reference.

The wheel itself checks little more than argument names. Each kernel here refuses what the reference rules out, and
gives every argument its documented meaning, so a caller with another convention gets an error or another answer.
"""

import os
from pathlib import Path

import ascend_attention  # noqa: F401
import ascend_moe  # noqa: F401
import torch
from ascend_aten import alias, replace, upload
from ascend_checks import A2, FLOAT, FOLDERS, HALF, KERNELS, SCALAR_TYPES, SOC, contiguous, kernel, need, same_dtype

SECTIONS = [[16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16]]


@kernel("npu::npu_swiglu", on_a2_only=False)
def swiglu(a):
    same_dtype(FLOAT, a.input)
    contiguous(a.input)
    need(a.input.numel() and a.input.dim() <= 8 and a.input.shape[a.dim] % 2 == 0, "an even, non-empty axis is needed")
    gate, up = a.input.float().chunk(2, a.dim)
    return (torch.nn.functional.silu(gate) * up).to(a.input.dtype)


@kernel("npu::npu_clipped_swiglu", since=(8, 5))
def clipped_swiglu(a):
    same_dtype(FLOAT, a.x)
    contiguous(a.x)
    need(a.x.dim() > 1 and a.x.shape[a.dim] % 2 == 0, "x has 2 or more axes, and an even one to split")
    need(a.group_index is None and a.dim == -1, "only whole rows are stood in for")
    x = a.x.float()
    first, second = (x[..., ::2], x[..., 1::2]) if a.interleaved else x.chunk(2, -1)
    first, second = first.clamp(max=a.limit), second.clamp(-a.limit, a.limit)
    return (first * torch.sigmoid(a.alpha * first) * (second + a.bias)).to(a.x.dtype)


def normalize(x, gamma, epsilon):
    axes = tuple(range(-gamma.dim(), 0))
    need(x.dim() <= 8 and x.shape[axes[0] :] == gamma.shape, "gamma must match the last axes of up to 8")
    rstd = torch.rsqrt(x.float().square().mean(axes, keepdim=True) + epsilon)
    return (x.float() * rstd * gamma.float()).to(x.dtype), rstd


@kernel("npu::npu_rms_norm", on_a2_only=False)
def rms_norm(a):
    x = a.input
    need(x.dtype in FLOAT and (a.gamma.dtype == x.dtype or (A2 and a.gamma.dtype == torch.float32)), "gamma's dtype")
    need(x.dim() >= 2, "x has 2 or more axes")
    return normalize(x, a.gamma, a.epsilon)


@kernel("npu::npu_gemma_rms_norm")
def gemma_rms_norm(a):
    same_dtype(FLOAT, a.input, a.gamma)
    contiguous(a.input, a.gamma)
    need(a.input.numel(), "no tensor is empty")
    return normalize(a.input, 1 + a.gamma.float(), a.epsilon)


@kernel("npu::npu_add_rms_norm", on_a2_only=False)
def add_rms_norm(a):
    need(FOLDERS[SOC] != "ascend910", f"npu_add_rms_norm is not supported on {SOC}")
    same_dtype(FLOAT, a.x1, a.x2, a.gamma)
    need(a.x1.numel() and a.x1.shape == a.x2.shape, "x1 and x2 have one shape, and are not empty")
    total = a.x1 + a.x2
    return *normalize(total, a.gamma, a.epsilon), total


@kernel("npu::npu_mrope")
def mrope(a):
    same_dtype(FLOAT, a.query, a.key, a.cos_sin_cache)
    width, multiple = a.cos_sin_cache.shape[1], 16 if a.query.dtype == torch.float32 else 32
    need(width <= a.head_size and not width % multiple and not a.head_size % multiple, f"sizes divide by {multiple}")
    need(a.cache_mode == "default", "only consecutive sections are stood in for")
    # The wheel's own check. The reference spells it "interleaved".
    need(a.rotary_mode in ("half", "interleave"), "rotary_mode only support half or interleave")
    # The real kernel checks none of these, and reads the wrong memory.
    need(a.positions.dtype == torch.int64 and a.positions.is_contiguous(), "positions are contiguous int64")
    for t in a.query, a.key:
        gap = (t.stride(0) - t.shape[1]) * t.element_size() if len(t) > 1 else 0
        need(t.stride(1) == 1 and gap in range(0, 32 << 16, 32), "rows are dense, and whole 32-byte blocks apart")
    angles = a.cos_sin_cache[a.positions].float().unflatten(-1, (2, -1))
    if a.mrope_section in (None, [0, 0, 0]):
        need(a.positions.dim() == 1, "plain RoPE has 1-D positions")
    else:
        need(a.mrope_section in SECTIONS and sum(a.mrope_section) == width // 2, f"sections are one of {SECTIONS}")
        need(a.positions.shape[:-1] == (len(a.mrope_section),), "positions have a row for each section")
        angles = torch.cat([part[axis] for axis, part in enumerate(angles.split(a.mrope_section, -1))], -1)
    cos, sin = angles.chunk(2, 1)
    first, second = slice(0, width // 2), slice(width // 2, width)
    if a.rotary_mode == "interleave":
        first, second = slice(0, width, 2), slice(1, width, 2)

    def turn(t):
        need(t.dim() == 2 and len(t) == len(angles), "query and key are [tokens, heads * head_size]")
        x = t.unflatten(1, (-1, a.head_size)).float()
        out = x.clone()
        out[..., first] = x[..., first] * cos - x[..., second] * sin
        out[..., second] = x[..., second] * cos + x[..., first] * sin
        return out.flatten(1).to(t.dtype)

    return turn(a.query), turn(a.key)


@kernel("npu::npu_dynamic_quant")
def dynamic_quant(a):
    same_dtype(HALF, a.input)
    need(a.input.dim() > 1, "x has 2 or more axes")
    need(a.smooth_scales is None and a.dst_type in (None, 1), "only plain int8 is stood in for")
    scale = a.input.float().abs().amax(-1) / 127
    return (a.input.float() / scale[..., None]).nan_to_num(0).round().clamp(-128, 127).char(), scale


@kernel("npu::npu_top_k_top_p", since=(8, 2))
def top_k_top_p(a):
    need(a.logits.dim() == 2 and (a.p is not None or a.k is not None), "logits are 2-D, with p or k")
    rising, tokens = a.logits.sort(stable=True)
    if a.k is not None:
        need(a.k.dtype == torch.int32 and a.k.shape == a.logits.shape[:1], "k is int32, one a row")
        need(a.k.min() >= 1 and a.k.max() <= min(1024, rising.shape[1]), "k is 1 to 1024, within the row")
        threshold = rising.gather(1, rising.shape[1] - a.k.long()[:, None])
        rising = rising.masked_fill(rising < threshold, -torch.inf)
    if a.p is not None:
        same_dtype(FLOAT, a.logits, a.p)
        need(a.p.shape == a.logits.shape[:1] and a.p.min() >= 0 and a.p.max() <= 1, "p is 0 to 1, one a row")
        dropped = rising.softmax(1).cumsum(1) <= 1 - a.p[:, None]
        dropped[:, -1] = False
        rising = rising.masked_fill(dropped, -torch.inf)
    return torch.empty_like(rising).scatter(1, tokens, rising)


@kernel("npu::npu_quant_matmul", on_a2_only=False)
def quant_matmul(a):
    need(FOLDERS[SOC] != "ascend910" and (A2 or a.pertoken_scale is None), f"this form is not supported on {SOC}")
    same_dtype([torch.int8], a.x1, a.x2)
    need(a.x1.numel() and a.x2.numel() and max(a.x1.shape[-1], a.x2.shape[-1]) <= 65535, "sizes are 1 to 65535")
    need(a.x1.shape[1] == a.x2.shape[0], "x1 is [M, K] and x2 is [K, N]")
    need(a.scale.dtype == torch.float32 and a.scale.shape in ((1,), a.x2.shape[1:]), "scale is float32 [1] or [N]")
    dtype = SCALAR_TYPES.get(a.output_dtype or 1)
    need(dtype is not None, "output_dtype is int8, int32, float16 or bfloat16")
    out = (a.x1.double() @ a.x2.double()).float() * a.scale  # Exact, like an int32 sum.
    if a.pertoken_scale is not None:
        need(a.pertoken_scale.dtype == torch.float32 and a.pertoken_scale.shape == a.x1.shape[:1], "one scale a token")
        out *= a.pertoken_scale[:, None]
    return out.to(dtype)


def register():
    config = Path(os.environ["ASCEND_OPP_PATH"], "built-in/op_impl/ai_core/tbe/kernel/config", FOLDERS[SOC])
    if not any(config.glob("**/binary_info_config.json")):
        # The wheel's own code stays, and its launch fails in runtime.c, as in the field.
        del KERNELS["npu::npu_swiglu"]
        # The wheel waits for the first task that it ever queues. With that one gone, errors arrive late.
        torch.npu._lazy_call(lambda: torch.npu.Event().record())
    for name, call in KERNELS.items():
        replace(name, call)
    for name in ("npu::npu_dtype_cast", "npu::_npu_dtype_cast"):
        replace(name, lambda t, dtype, *_: upload(alias(t).to(SCALAR_TYPES.get(dtype, dtype))))
