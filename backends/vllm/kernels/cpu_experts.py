"""Experts on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.kernels.common import nibbles
from backends.preconditions import require
from backends.spec import Unsupported
from backends.vllm.kernels.common import NARROW, VllmKernels, contiguous, has_op, require_repackable, words
from backends.vllm.kernels.products import BLOCK, activation_name, in_turns, local_choice

#: The kernels work on so many channels at a time.
TILE = 32
METHODS = {"int8": "INT8_W8A8", "fp8": "FP8_W8A16", "int4": "INT4_W4A8", "mxfp4": "MXFP4"}


def instruction_set(dtype: torch.dtype) -> str:
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    tuned = cpu_moe.X86CPUUnquantizedExperts, cpu_moe.ArmCPUUnquantizedExperts, cpu_moe.PowerCPUUnquantizedExperts
    usable = (kind.isa for kind in tuned if dtype == torch.bfloat16 and kind._supports_current_device())
    return next(usable, "vec")


def padded_halves(t: Tensor, missing: int) -> Tensor:
    """`[E,2I,...]` with so many rows of zeros after the gate's, and after up's."""
    halves = t.unflatten(1, (2, -1))
    return F.pad(halves, (0, 0) * (t.dim() - 2) + (0, missing)).flatten(1, 2)


def packed_plain(w_in: Tensor, w_out: Tensor, b_in: Tensor | None, activation: str, isa: str) -> tuple[Any, Any, Any]:
    from vllm import _custom_ops as ops

    if activation == "swigluoai":
        require("vLLM's kernel for gpt-oss's experts on a CPU", w_out, multiple_of=TILE)
        w_in, b_in = in_turns(w_in), in_turns(b_in)
    elif missing := -w_out.shape[2] % TILE:
        w_in, w_out = padded_halves(w_in, missing), F.pad(w_out, (0, missing))
        b_in = None if b_in is None else padded_halves(b_in, missing)
    first, second = (ops.cpu_prepack_moe_weight(weight.contiguous(), isa) for weight in (w_in, w_out))
    return first, second, contiguous(b_in)


def packed_codes(format: str, codes: list[Tensor], scales: list[Tensor], zeros: Any) -> tuple[Any, ...]:
    """The two weights, their scales and their zero points, as the engine loads them."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    if format == "int4":
        by_group = [t.mT.contiguous() for t in scales]
        if zeros is None:
            weights = [words(t).mT.contiguous() for t in codes]
            return cpu_moe.prepare_int4_moe_layer_for_cpu(*weights, *by_group)
        weights = [awq_words(t.mT) for t in codes]
        points = [awq_words(t.mT) for t in zeros]
        return cpu_moe.prepare_int4_moe_layer_for_cpu(*weights, *by_group, ops.CPUQuantAlgo.AWQ, *points)
    scales = [t.contiguous() for t in scales]
    no_points = None, None
    if format == "mxfp4":
        return *cpu_moe.prepare_mxfp4_moe_layer_for_cpu(*map(nibbles, codes), *scales), *no_points
    weights = [torch.ops._C.convert_weight_packed(t.contiguous()) for t in codes]
    return *weights, *scales, *no_points


def awq_words(codes: Tensor) -> Tensor:
    """Of each eight columns, AWQ holds the even ones first."""
    return words(codes.unflatten(-1, (-1, 4, 2)).mT.flatten(-3))


def require_quantized(x: Tensor, w_out: Tensor, s_out: Tensor, format: str) -> None:
    """The engine takes this kernel only with AMX, but it runs wherever the build has it."""
    kernel = "_C.fused_experts_cpu"
    if not has_op("fused_experts_cpu"):
        raise Unsupported("vLLM's quantized experts need a processor with AVX512-BF16")
    if format not in METHODS:
        raise Unsupported(f"vLLM has no {format} experts on a CPU")
    require(kernel, x, dtypes=NARROW)
    require(kernel, w_out, multiple_of=TILE)
    is_per_channel = s_out.shape[1] == w_out.shape[1]
    if format == "int8" and not is_per_channel:
        raise Unsupported(f"{kernel} takes int8 only with a scale for each channel")
    if format == "fp8":
        if is_per_channel or w_out.dtype != torch.float8_e4m3fn:
            raise Unsupported(f"{kernel} takes fp8 only as float8_e4m3fn in blocks")
        require(kernel, x, w_out, multiple_of=BLOCK[0])


class CpuExperts(VllmKernels):
    imports = ("vllm.model_executor.layers.fused_moe.experts.cpu_moe",)

    def experts(
        self,
        x: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        weights: Tensor,
        ids: Tensor,
        *,
        activation: str = "silu",
        limit: float | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        b_in: Tensor | None = None,
        b_out: Tensor | None = None,
        weight_input: bool = False,
        format: str | None = None,
        s_in: Tensor | None = None,
        s_out: Tensor | None = None,
        zeros: tuple[Tensor, Tensor] | None = None,
        global_scales: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        from vllm import _custom_ops as ops

        name = activation_name(activation, limit, alpha, beta)
        if name in (None, "relu2_no_mul"):
            raise Unsupported("on a CPU vLLM's experts take SiLU, GELU and gpt-oss's activation")
        require("vLLM's kernel for experts on a CPU", x, contiguous=True, multiple_of=TILE)
        require_repackable(w_in)
        out = x.new_empty(x.shape)
        weights, ids = local_choice(weights, ids)
        if weight_input:
            x = x * weights.to(x.dtype)
        if format is None or s_in is None or s_out is None:
            isa = instruction_set(x.dtype)
            self.ran(f"_C.cpu_fused_moe ({isa})", fused=True)
            w_in, w_out, b_in = packed_plain(w_in, w_out, b_in, name, isa)
            ops.cpu_fused_moe(out, x, w_in, w_out, b_in, contiguous(b_out), weights, ids, name, isa, weight_input)
            return out

        require_quantized(x, w_out, s_out, format)
        is_plain = name == "silu" and b_in is None and b_out is None
        is_gpt_oss = name == "swigluoai" and format == "mxfp4"
        if weight_input or not (is_plain or is_gpt_oss):
            raise Unsupported("on a CPU vLLM's quantized experts take plain SiLU, or with mxfp4 gpt-oss's activation")
        self.ran(f"_C.fused_experts_cpu ({METHODS[format]})", fused=True)
        if is_gpt_oss:
            w_in, s_in, b_in = in_turns(w_in), in_turns(s_in), in_turns(b_in)
        w_in, w_out, s_in, s_out, z_in, z_out = packed_codes(format, [w_in, w_out], [s_in, s_out], zeros)
        ops.fused_experts_cpu(
            out=out,
            hidden_states=x,
            w1=w_in,
            w2=w_out,
            topk_weights=weights,
            topk_ids=ids,
            moe_comp_method=ops.CPUQuantMethod[METHODS[format]],
            w1_scale=s_in,
            w2_scale=s_out,
            w1_zero=z_in,
            w2_zero=z_out,
            block_size=BLOCK if format == "fp8" else None,
            w1_bias=None if b_in is None else b_in.float().contiguous(),
            w2_bias=None if b_out is None else b_out.float().contiguous(),
            alpha=alpha if is_gpt_oss else None,
            limit=limit if is_gpt_oss else None,
        )
        return out
