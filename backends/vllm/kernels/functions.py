"""Routing, sampling and the merge, which vLLM dispatches for its own platforms. Plugins replace their callers."""

from typing import Any

import torch
from torch import Tensor

from backends.spec import Unsupported
from backends.vllm.kernels.common import VllmKernels, contiguous, scratch


class Functions(VllmKernels):
    imports = (
        "vllm.model_executor.layers.fused_moe.router.router_factory",
        "vllm.v1.attention.ops.merge_attn_states",
        "vllm.v1.sample.sampler",
    )

    def route(
        self,
        logits: Tensor,
        *,
        top_k: int,
        scoring: str = "softmax",
        renormalize: bool = False,
        bias: Tensor | None = None,
        groups: int | None = None,
        top_groups: int | None = None,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

        if scoring == "sqrt_softplus":
            if groups or bias is None or not renormalize:
                raise Unsupported("vLLM has sqrt_softplus only for DeepSeek V4: biased, renormalized and ungrouped")
        elif not groups and (scoring == "sigmoid" or scale != 1):
            # As Kimi, GLM and DeepSeek V2 Lite ask for these. The plain router has no scale, and on a CPU no sigmoid.
            groups, top_groups = 1, 1
        router = create_fused_moe_router(
            top_k,
            logits.shape[1],
            renormalize=renormalize,
            use_grouped_topk=bool(groups),
            num_expert_group=groups,
            topk_group=top_groups,
            scoring_func=scoring.replace("_", ""),
            routed_scaling_factor=scale,
            e_score_correction_bias=contiguous(bias),
        )
        # Of the hidden states, a router reads only how many there are.
        return self.through(type(router).__name__, router.select_experts, logits, logits)

    def merge_attention(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

        if out_a.stride(1) != out_b.stride(1):
            raise Unsupported("merge_attn_states needs the heads of both parts equally far apart")
        out, lse = out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.T.shape)
        parts = out_a, lse_a.T.contiguous(), out_b, lse_b.T.contiguous()
        self.through("merge_attn_states", merge_attn_states, out, *parts, lse)
        return out, lse.T

    def argmax(self, logits: Tensor) -> Tensor:
        from vllm.v1.sample.sampler import Sampler

        return self.through("Sampler.greedy_sample", Sampler.greedy_sample, logits.float())

    def sample(
        self, logits: Tensor, *, generator: Any, top_k: Tensor | None = None, top_p: Tensor | None = None
    ) -> Tensor:
        from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler

        vocabulary = logits.shape[1]
        if top_k is not None:
            top_k = top_k.masked_fill(top_k == 0, vocabulary).clamp(max=vocabulary)
        # Each seeded request has a generator, and here all rows share one.
        generators = {} if generator is None else dict.fromkeys(range(len(logits)), generator)
        tokens, _ = self.through_layer(TopKTopPSampler(), scratch(logits), generators, top_k, contiguous(top_p))
        return tokens.to(torch.int64)
