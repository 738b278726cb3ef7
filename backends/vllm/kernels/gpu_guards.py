"""Declines the views on which the GPU kernels behind vLLM's layers would fault.

Those kernels trust their caller: most are given no strides, and load several elements at a time from any address. A
view that they only misread still reaches them, and the case fails. The rules follow vLLM's `csrc/libtorch_stable`.

Rope needs no guard, since its kernel loads single elements and stays within its tensors.
"""

import math
from typing import Any

import torch
from torch import Tensor

from backends.cuda.kernels.layout import ALIGNMENT, dense, require_aligned
from backends.preconditions import require
from backends.spec import Unsupported
from backends.vllm.kernels.common import VllmKernels

#: From Blackwell on, an activation loads this many bytes at a time in a batch of more rows than this.
WIDE_LOAD, WIDE_LOAD_ROWS = 32, 128
#: The kernel that quantizes each token stores this many codes at a time.
CODES_PER_STORE = 16


def row_count(t: Tensor) -> int:
    return t.shape[:-1].numel()


def require_within(kernel: str, t: Tensor, pitch: int) -> None:
    """For a kernel that takes the rows to lie `pitch` elements apart, each in one piece."""
    if not t.numel():
        return
    last_read = (row_count(t) - 1) * pitch + t.shape[-1] - 1
    last_held = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    if last_read > last_held:
        raise Unsupported(f"{kernel} ignores a stride of this view, and would run past its end")


def require_loadable(kernel: str, t: Tensor, pitch: int, load: int) -> None:
    """For such a kernel that also loads `load` bytes at a time."""
    steps = [int(t.storage_offset())]
    if row_count(t) > 1:
        steps.append(pitch)
    if any(step * t.element_size() % load for step in steps):
        raise Unsupported(f"{kernel} faults on a row that starts at no multiple of {load} bytes")


def guard_activation(x: Tensor, result_width: int) -> None:
    """activation_kernels.cu: the result's width alone decides on loads of several elements."""
    kernel, pitch = "vLLM's activation kernel", x.shape[-1]
    require_within(kernel, x, pitch)
    loads = (ALIGNMENT, WIDE_LOAD) if row_count(x) > WIDE_LOAD_ROWS else (ALIGNMENT,)
    for load in loads:
        if result_width * x.element_size() % load == 0:
            require_loadable(kernel, x, pitch, load)


def widest_load(t: Tensor) -> int:
    """In bytes, for a kernel that takes the widest load which divides a row."""
    return math.gcd(ALIGNMENT, t.shape[-1] * t.element_size())


def reaches_norm_kernel(x: Tensor, weight: Tensor, offset: float) -> bool:
    """With a weight of another dtype than x's the layer runs torch ops. Gemma's layer makes the weight float32."""
    return x.dtype == (torch.float32 if offset else weight.dtype)


class GpuGuards(VllmKernels):
    """Comes before `Functions` and `Layers` among the bases."""

    def swiglu(self, x: Tensor, *, interleaved: bool = False, **options: Any) -> Tensor:
        if interleaved:  # This kernel alone looks at the address.
            require_within("vLLM's activation kernel", x, x.shape[-1])
        else:
            guard_activation(x, x.shape[-1] // 2)
        return super().swiglu(x, interleaved=interleaved, **options)

    def geglu(self, x: Tensor, **options: Any) -> Tensor:
        guard_activation(x, x.shape[-1] // 2)
        return super().geglu(x, **options)

    def relu2(self, x: Tensor) -> Tensor:
        guard_activation(x, x.shape[-1])
        return super().relu2(x)

    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Tensor:
        # layernorm_kernels.cu: it has the strides of the rows, and copies those that have gaps.
        if reaches_norm_kernel(x, weight, offset) and x.stride(-1) == 1:
            require("vLLM's norm kernel", x, aligned=widest_load(x))
        return super().rms_norm(x, dense(weight), eps=eps, offset=offset)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        # This one looks at the addresses, but takes all rows to be equally far apart. An expanded tensor is copied.
        for t in (x, residual):
            if reaches_norm_kernel(x, weight, offset) and t.dim() > 2 and 0 not in t.stride():
                require_within("vLLM's norm kernel", t, t.stride(-2))
        return super().add_rms_norm(x, residual, weight, eps=eps, offset=offset)

    def quantize(
        self, x: Tensor, dtype: torch.dtype, *, group: int | None = None, power_of_two: bool = False
    ) -> tuple[Tensor, Tensor]:
        kernel = "vLLM's fp8 quantization"
        if dtype != torch.int8 and group:
            require_aligned(kernel, x)
        elif dtype != torch.int8 and x.stride(-1) == 1:
            # vectorization_utils.cuh: it stores from wherever a row of x is aligned, so the codes' row must lie alike.
            gap = x.stride(0) - x.shape[1]
            require_loadable(kernel, x, gap, CODES_PER_STORE * x.element_size())
        return super().quantize(x, dtype, group=group, power_of_two=power_of_two)

    def route(self, logits: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        # moe/topk_softmax_kernels.cu
        kernel, pitch = "vLLM's routing kernel", logits.shape[1]
        require_within(kernel, logits, pitch)
        require_loadable(kernel, logits, pitch, widest_load(logits))
        return super().route(logits, **options)

    def merge_attention(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        # attention/merge_attn_states.cu: it has only the stride of a head. Heads of other sizes go to Triton.
        for part in (out_a, out_b):
            require_within("merge_attn_states", part, part.stride(1))
            if widest_load(part) == ALIGNMENT:
                require_loadable("merge_attn_states", part, part.stride(1), ALIGNMENT)
        return super().merge_attention(out_a, lse_a, out_b, lse_b)
