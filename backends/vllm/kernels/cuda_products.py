"""Quantized products and experts on CUDA."""

from typing import Any

import torch
from torch import Tensor

from backends.cuda.kernels.layout import fresh, require_aligned
from backends.kernels.common import nibbles
from backends.preconditions import require
from backends.spec import Unsupported
from backends.vllm.kernels.common import NARROW, VllmKernels, contiguous, loaded, require_repackable
from backends.vllm.kernels.products import BLOCK, activation_name, in_turns, int4_layer, local_choice


def fp4_layer(dtype: torch.dtype, codes: Tensor, scales: Tensor, global_scale: float | None) -> Any:
    """For Marlin, the one kernel that leaves the activations in 16 bits."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_fp4_layer_for_marlin

    layer: Any = torch.nn.Module()
    layer.weight = loaded(nibbles(codes))
    layer.weight_scale = loaded(scales)
    layer.params_dtype = dtype
    layer.output_size_per_partition, layer.input_size_per_partition = codes.shape
    if global_scale is not None:
        layer.weight_global_scale = loaded(scales.new_full((), global_scale, dtype=torch.float32))
    prepare_fp4_layer_for_marlin(layer)
    return layer


def expert_settings(
    format: str | None, w_in: Tensor, s_in: Tensor | None, zeros: tuple[Tensor, Tensor] | None
) -> dict[str, Any]:
    """What vLLM's `FusedMoEQuantConfig` needs to know of a format, besides its scales."""
    if s_in is None:
        return {}
    if format == "int4":
        points = [None, None] if zeros is None else [nibbles(t, 1) for t in zeros]
        group = w_in.shape[2] // s_in.shape[2]
        return {"weight_dtype": "int4", "block_shape": [0, group], "w1_zp": points[0], "w2_zp": points[1]}
    if s_in.shape[1] == w_in.shape[1]:
        return {"quant_dtype": w_in.dtype, "per_act_token_quant": True, "per_out_ch_quant": True}
    return {"quant_dtype": w_in.dtype, "block_shape": BLOCK}


def require_fp8(*tensors: Tensor) -> None:
    from vllm.platforms import current_platform

    require("vLLM's fp8 product", *tensors, dtypes=[torch.float8_e4m3fn])
    if not current_platform.supports_fp8():
        raise Unsupported("vLLM multiplies fp8 by fp8 only from compute capability 8.9")


class CudaProducts(VllmKernels):
    imports = ("vllm.model_executor.kernels.linear", "vllm.model_executor.layers.fused_moe.fused_moe")

    def quantize(
        self, x: Tensor, dtype: torch.dtype, *, group: int | None = None, power_of_two: bool = False
    ) -> tuple[Tensor, Tensor]:
        from vllm import _custom_ops as ops

        if dtype != torch.int8 or group or power_of_two:
            return super().quantize(x, dtype, group=group, power_of_two=power_of_two)
        self.ran("_C.dynamic_scaled_int8_quant", fused=True)
        # It stores 16 codes at a time from wherever its input is aligned, so both must start alike.
        codes, scales, _ = ops.scaled_int8_quant(fresh(x) if x.storage_offset() else x.contiguous())
        return codes, scales

    def scaled_matmul(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        *,
        out_dtype: torch.dtype,
        block: int | None = None,
    ) -> Tensor:
        from vllm import _custom_ops as ops
        from vllm.model_executor.layers.quantization.utils import fp8_utils, w8a8_utils
        from vllm.platforms import current_platform

        if out_dtype not in NARROW:
            raise Unsupported("vLLM's quantized products on CUDA give bfloat16 or float16")
        if a.dtype != torch.int8 or block:
            require_fp8(a, b)
        elif current_platform.has_device_capability(100):
            raise Unsupported("vLLM's CUTLASS kernel takes no int8 from Blackwell on")
        weight, scales = b.T.contiguous(), scale_b.T.contiguous()
        require_aligned("vLLM's CUTLASS kernel", a, weight)
        if block is None:
            operands = a, weight.T, scale_a.contiguous(), scales
            # For a size that is no multiple of 16 this function launches a Triton kernel.
            return self.through("cutlass_scaled_mm", ops.cutlass_scaled_mm, *operands, out_dtype)
        is_whole = [block, block] == BLOCK and not any(size % block for size in b.shape)
        if is_whole and w8a8_utils.cutlass_block_fp8_supported():
            self.ran("_C.cutlass_scaled_mm (blocks)", fused=True)
            # The engine has its activations' scales written column by column.
            return ops.cutlass_scaled_mm(a, weight.T, scale_a.T.contiguous().T, scales.T, out_dtype)
        self.ran("w8a8_triton_block_scaled_mm", fused=True)
        return fp8_utils.w8a8_triton_block_scaled_mm(a, weight, scale_a.contiguous(), scales, [block, block], out_dtype)

    def dequant_linear(
        self,
        x: Tensor,
        codes: Tensor,
        scales: Tensor,
        *,
        format: str,
        zeros: Tensor | None = None,
        global_scale: float = 1.0,
    ) -> Tensor:
        from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import apply_fp4_marlin_linear

        require_aligned("Marlin", x)
        if format == "int4":
            kernel, layer = int4_layer(x.dtype, codes, scales, zeros)
            return self.through(type(kernel).__name__, kernel.apply_weights, layer, x)
        if format == "mxfp4":
            require("Marlin's mxfp4 kernel", x, dtypes=[torch.bfloat16])
        layer = fp4_layer(x.dtype, codes, scales, global_scale if format == "nvfp4" else None)
        return self.through(
            "apply_fp4_marlin_linear",
            apply_fp4_marlin_linear,
            input=x,
            weight=layer.weight,
            weight_scale=layer.weight_scale,
            weight_global_scale=getattr(layer, "weight_global_scale", None),
            workspace=None,
            size_n=codes.shape[0],
            size_k=codes.shape[1],
        )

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
        from vllm.model_executor.layers.fused_moe.activation import MoEActivation
        from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        name = activation_name(activation, limit, alpha, beta)
        has_bias = b_in is not None or b_out is not None
        if name is None or format in ("mxfp4", "nvfp4") or (format and (has_bias or name == "swigluoai")):
            # The engine has these only in classes that need a whole layer and a process group.
            gate: dict[str, Any] = {"activation": activation, "limit": limit, "alpha": alpha, "beta": beta}
            codes: dict[str, Any] = {"s_in": s_in, "s_out": s_out, "zeros": zeros, "global_scales": global_scales}
            rest: dict[str, Any] = {"b_in": b_in, "b_out": b_out, "weight_input": weight_input, "format": format}
            return super().experts(x, w_in, w_out, weights, ids, **gate, **codes, **rest)
        if format == "fp8":
            require_fp8(w_in)
        if name == "swigluoai" or format == "int4":
            require_repackable(w_in)
        settings = expert_settings(format, w_in, s_in, zeros)
        if name == "swigluoai":
            w_in, b_in = in_turns(w_in), in_turns(b_in)
        if format == "int4":
            w_in, w_out = nibbles(w_in), nibbles(w_out)
        config = FusedMoEQuantConfig.make(
            **settings,
            w1_scale=contiguous(s_in),
            w2_scale=contiguous(s_out),
            w1_bias=contiguous(b_in),
            w2_bias=contiguous(b_out),
        )
        weights, ids = local_choice(weights, ids)
        # Two Triton products, the activation between them, and a sum.
        self.ran("fused_experts (Triton)", fused=False)
        return fused_experts(
            hidden_states=x.contiguous(),
            w1=w_in.contiguous(),
            w2=w_out.contiguous(),
            topk_weights=weights,
            topk_ids=ids,
            activation=MoEActivation(name),
            apply_router_weight_on_input=weight_input,
            quant_config=config,
        )
