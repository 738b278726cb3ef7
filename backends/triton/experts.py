"""Experts through vLLM's `TritonExperts`, or for int4 its `TritonWNA16Experts`."""

from typing import Any

import torch
from torch import Tensor

from backends.kernels.common import nibbles
from backends.kernels.moe import BLOCK
from backends.preconditions import require
from backends.spec import Unsupported
from backends.triton import work
from backends.triton.common import TritonKernels

ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_tanh", "relu2": "relu2_no_mul"}
#: With this many experts for each choice in the batch, vLLM leaves the tokens unsorted.
SPARSE = 4


def with_remote_expert(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """vLLM names every rank's experts, and has a map from those ids to this rank's. One more stands for all others."""
    expert_map = torch.arange(count + 1, dtype=ids.dtype, device=ids.device)
    expert_map[count:].fill_(-1)
    return ids.masked_fill(ids < 0, count).contiguous(), expert_map


class TritonMoe(TritonKernels):
    #: What runs around the two products.
    around_products = "vLLM's compiled sort, activation and sum"

    def experts(  # type: ignore[override]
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
    ) -> Tensor:
        require("TritonExperts", x, weights, ids, contiguous=True)
        require("TritonExperts", w_in, w_out, unit_stride=True)
        count, hidden, width = w_out.shape
        gate = self.gate(activation, limit, alpha, beta)
        options = {"w1_bias": b_in, "w2_bias": b_out, "w1_scale": s_in, "w2_scale": s_out}
        quantization = self.quantization(format, w_out, options, zeros)
        self.afford(work.experts, ids, w_in, w_out, format)
        self.ran(self.around_products, fused=False)
        out = x.new_empty(x.shape)
        if not len(x):
            return out  # So does the engine, before it comes to a kernel.

        configs = self.vllm.moe_config
        config = configs.FusedMoEConfig(
            num_experts=count,
            experts_per_token=ids.shape[1],
            hidden_dim=hidden,
            intermediate_size=width,
            num_local_experts=count,
            num_logical_experts=count,
            activation=gate,
            device=x.device,
            routing_method=configs.RoutingMethodType.Default,
            moe_parallel_config=configs.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=x.dtype,
            swiglu_limit=limit,
            swiglu_alpha=alpha,
            swiglu_beta=beta,
        )
        kernel_class = self.vllm.TritonWNA16Experts if format == "int4" else self.vllm.TritonExperts
        kernel = kernel_class(config, quantization)
        named, expert_map = count, None
        # Unsorted, the kernel itself writes zeros for an id of -1. A map would keep it from that path.
        if format == "int4" or SPARSE * ids.numel() > count:
            ids, expert_map = with_remote_expert(ids, count)
            named = count + 1
        if format == "int4":
            w_in, w_out = nibbles(w_in), nibbles(w_out)
        prepare = self.vllm.MoEPrepareAndFinalizeNoDPEPModular().prepare
        codes, scales, *_ = prepare(x, weights, ids, named, expert_map, weight_input, quantization)
        shapes = kernel.workspace_shapes(len(x), w_in.shape[1], hidden, ids.shape[1], named, count, None, gate)
        kernel.apply(
            output=out,
            hidden_states=codes,
            w1=w_in,
            w2=w_out,
            topk_weights=weights,
            topk_ids=ids,
            activation=gate,
            global_num_experts=named,
            expert_map=expert_map,
            a1q_scale=scales,
            a2_scale=None,
            workspace13=x.new_empty(shapes[0]),
            workspace2=x.new_empty(shapes[1]),
            expert_tokens_meta=None,
            apply_router_weight_on_input=weight_input,
        )
        return out

    def gate(self, activation: str, limit: float | None, alpha: float, beta: float) -> Any:
        if alpha == 1 and beta == 0:
            return self.vllm.MoEActivation(ACTIVATIONS[activation])
        if limit is None:
            raise Unsupported("vLLM's SwiGLU takes alpha and beta only with a limit")
        return self.vllm.MoEActivation.SWIGLUOAI_UNINTERLEAVE

    def quantization(
        self, format: str | None, w_out: Tensor, options: dict[str, Any], zeros: tuple[Tensor, Tensor] | None
    ) -> Any:
        configs, scales = self.vllm.moe_config, options["w2_scale"]
        make = configs.FusedMoEQuantConfig.make
        if format is None:
            return make(**options)
        if format == "int4":
            if options["w1_bias"] is not None or options["w2_bias"] is not None:
                raise Unsupported("vLLM chooses its Triton int4 experts only for a layer without biases")
            if zeros is not None:
                options = options | {"w1_zp": nibbles(zeros[0].mT).mT, "w2_zp": nibbles(zeros[1].mT).mT}
            return configs.int4_w4a16_moe_quant_config(block_shape=[0, w_out.shape[2] // scales.shape[2]], **options)
        if format not in ("int8", "fp8"):
            raise Unsupported(f"vLLM's Triton experts take no {format}")
        if format == "fp8":
            self.require_fp8(w_out.dtype)
        if scales.shape[1] == w_out.shape[1]:
            return make(w_out.dtype, per_act_token_quant=True, **options)
        if format == "int8":
            raise Unsupported("vLLM's Triton experts take int8 only with a scale for each channel")
        if w_out.shape[1] % BLOCK or w_out.shape[2] % BLOCK:
            raise Unsupported(f"vLLM needs whole blocks of {BLOCK} for fp8 experts")
        return make(w_out.dtype, block_shape=[BLOCK, BLOCK], **options)
