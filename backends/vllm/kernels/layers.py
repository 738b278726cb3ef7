"""vLLM's `CustomOp` layers, which every platform and plugin dispatches for itself."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backends.spec import Unsupported, dtype_name
from backends.vllm.kernels.common import VllmKernels, loaded, scratch


def swiglu_layer(limit: float | None, alpha: float, beta: float, interleaved: bool) -> Any:
    from vllm.model_executor.layers import activation

    if limit is None and (alpha, beta, interleaved) == (1, 0, False):
        return activation.SiluAndMul()
    limit = math.inf if limit is None else limit
    if not interleaved:
        return activation.SiluAndMulWithClamp(limit, alpha, beta)
    if beta != 1:
        raise Unsupported("vLLM interleaves gate and up only for gpt-oss, whose beta is 1")
    return activation.SwigluOAIAndMul(alpha, limit)


def norm_layer(weight: Tensor, eps: float, offset: float) -> Any:
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

    if offset not in (0, 1):
        raise Unsupported("vLLM's norms add 0 or 1 to the weight")
    layer = (GemmaRMSNorm if offset else RMSNorm)(len(weight), eps)
    layer.weight = loaded(weight)
    return layer


def rope_layer(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sections: Sequence[int] | None, take_turns: bool
) -> Any:
    from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

    # The layer's own table, for one position, gives way to the case's.
    head_size, rotary, positions, base = x.shape[2], 2 * cos.shape[1], 1, 10000.0
    settings = head_size, rotary, positions, base, not interleaved, x.dtype
    layer = RotaryEmbedding(*settings) if sections is None else MRotaryEmbedding(*settings, list(sections), take_turns)
    layer.cos_sin_cache = torch.cat([cos, sin], 1).contiguous()
    return layer


class Layers(VllmKernels):
    imports = (
        "vllm.model_executor.layers.activation",
        "vllm.model_executor.layers.layernorm",
        "vllm.model_executor.layers.rotary_embedding",
        "vllm.model_executor.layers.quantization.input_quant_fp8",
    )

    def swiglu(
        self, x: Tensor, *, limit: float | None = None, alpha: float = 1.0, beta: float = 0.0, interleaved: bool = False
    ) -> Tensor:
        return self.through_layer(swiglu_layer(limit, alpha, beta, interleaved), x)

    def geglu(self, x: Tensor, *, tanh: bool = False) -> Tensor:
        from vllm.model_executor.layers.activation import GeluAndMul

        return self.through_layer(GeluAndMul("tanh" if tanh else "none"), x)

    def relu2(self, x: Tensor) -> Tensor:
        from vllm.model_executor.layers.activation import ReLUSquaredActivation

        return self.through_layer(ReLUSquaredActivation(), x)

    def rms_norm(self, x: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0) -> Tensor:
        return self.through_layer(norm_layer(weight, eps, offset), x)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, *, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        return self.through_layer(norm_layer(weight, eps, offset), scratch(x), scratch(residual))

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, *, eps: float, gate_first: bool = False, group: int | None = None
    ) -> Tensor:
        from vllm.model_executor.layers.layernorm import RMSNormGated

        layer = RMSNormGated(len(weight), eps, group, norm_before_gate=not gate_first)
        layer.weight = loaded(weight)
        return self.through_layer(layer, x, gate)

    def rope(
        self,
        x: Tensor,
        positions: Tensor,
        cos: Tensor,
        sin: Tensor,
        *,
        interleaved: bool = False,
        sections: Sequence[int] | None = None,
        sections_interleaved: bool = False,
    ) -> Tensor:
        layer = rope_layer(x, cos, sin, interleaved, sections, sections_interleaved)
        # The last head goes in as the key, so that both halves of the kernel are judged.
        query, key = scratch(x).tensor_split([-1], 1) if x.shape[1] > 1 else (scratch(x), scratch(x))
        # Models pass a row for each token. Only latent attention passes heads, each cut from a wider one.
        is_cut_from_heads = x.stride(2) == 1 and x.shape[2] < x.stride(1) < x.stride(0)
        if sections or not is_cut_from_heads:
            query, key = query.flatten(1), key.flatten(1)
        turned = self.through_layer(layer, positions.contiguous(), query, key)
        heads = torch.cat([t.flatten(1) for t in turned], 1).unflatten(1, (-1, x.shape[2]))
        return heads[:, : x.shape[1]]

    def quantize(
        self, x: Tensor, dtype: torch.dtype, *, group: int | None = None, power_of_two: bool = False
    ) -> tuple[Tensor, Tensor]:
        from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
        from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
        from vllm.platforms import current_platform

        if dtype == torch.int8:
            return super().quantize(x, dtype, group=group, power_of_two=power_of_two)
        if dtype != current_platform.fp8_dtype():
            raise Unsupported(f"on this device vLLM's fp8 is {dtype_name(current_platform.fp8_dtype())}")
        if power_of_two and not group:
            raise Unsupported("vLLM raises only the scales of groups to a power of two")
        shape = GroupShape(1, group) if group else GroupShape.PER_TOKEN
        codes, scales = self.through_layer(QuantFP8(static=False, group_shape=shape, use_ue8m0=power_of_two), x)
        if scales.dtype == torch.int32:
            raise Unsupported("on this card vLLM packs such scales for DeepGEMM, in a layout of its own")
        return codes, scales
