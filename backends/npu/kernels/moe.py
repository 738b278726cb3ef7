"""Routing and experts."""

import math
from typing import Any

import torch
from torch import Tensor

from backends.kernels.moe import activated
from backends.npu.kernels.common import HALF, is_copyable, require_copyable
from backends.npu.kernels.elementwise import NpuElementwise
from backends.spec import Unsupported

NORM_TYPES = {"softmax": 0, "sigmoid": 1}
#: Values of `group_select_mode`.
BEST, BEST_TWO = 0, 1
#: Values of `group_list_type`. `expert_tokens_num_type` has the same.
TOTALS, COUNTS = 0, 1
#: Added to the sum of a token's routing weights, before they are divided by it.
NUDGE = 1e-20


def gating_takes(experts: int, groups: int) -> bool:
    """The kernel pads each group to a multiple of 32 experts, and holds 2048 in all."""
    size = experts // groups
    padded = math.ceil(size / 32) * 32
    return size > 2 and padded * groups <= 2048


def grouped_matmul_takes(
    dtype: torch.dtype, format: str | None, weight: Tensor, scales: Tensor | None, bias: Tensor | None
) -> bool:
    if scales is None:
        return True
    _, height, depth = weight.shape
    if format == "int8":
        return dtype in HALF and scales.shape[1:] == (height, 1) and bias is None
    if format == "int4":
        group = depth // scales.shape[2]
        return dtype in HALF and height % 8 == 0 and group % 32 == 0
    return False


class NpuMoe(NpuElementwise):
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
        # The kernel always renormalizes sigmoid scores, and never softmax ones.
        has_scoring = scoring == "softmax" or (scoring == "sigmoid" and renormalize)
        has_sizes = len(logits) and gating_takes(logits.shape[1], groups or 1)
        if not (has_scoring and has_sizes and self.has("npu_moe_gating_top_k")):
            return super().route(
                logits,
                top_k=top_k,
                scoring=scoring,
                renormalize=renormalize,
                bias=bias,
                groups=groups,
                top_groups=top_groups,
                scale=scale,
            )
        divides_later = scoring == "softmax" and renormalize
        weights, ids, _ = self.fused(
            "npu_moe_gating_top_k",
            logits,
            top_k,
            bias=None if bias is None else bias.to(logits.dtype),
            k_group=top_groups or 1,
            group_count=groups or 1,
            group_select_mode=BEST if bias is None else BEST_TWO,
            norm_type=NORM_TYPES[scoring],
            routed_scaling_factor=1.0 if divides_later else scale,
            eps=NUDGE,
        )
        weights = weights.float()
        if divides_later:
            self.ran("sum, div", fused=False)
            weights = weights / (weights.sum(1, keepdim=True) + NUDGE) * scale
        return weights, ids

    def _int4_arguments(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> dict[str, Any]:
        """The kernel's values are signed, packed along the output axis, and have their offset added."""
        require_copyable("npu_grouped_matmul", codes)
        signed = codes.mT.contiguous().int() - 8
        packed = self.ops.npu_convert_weight_to_int4pack(signed.flatten(0, 1))
        offsets = torch.zeros_like(scales) if zeros is None else 8 - zeros.to(scales.dtype)
        return {
            "weight": [packed.unflatten(0, signed.shape[:2])],
            "antiquant_scale": [scales.mT.contiguous()],
            "antiquant_offset": [offsets.mT.contiguous()],
        }

    def _as_served(self, weight: Tensor) -> Tensor:
        """`[E, K, N]`, as the engine stores experts: in NZ if they are int8 or on the 310P, given whole tiles."""
        _, height, depth = weight.shape
        has_tiles = depth % 16 == 0 and height * weight.element_size() % 32 == 0
        if (weight.dtype == torch.int8 or self.is_310p) and has_tiles and self.tiles_weight(weight):
            return self.tiled(weight.mT)
        return weight.mT.contiguous() if is_copyable(weight) else weight.contiguous().mT

    def _has_expert_kernels(self, x: Tensor, w_out: Tensor, format: str | None) -> bool:
        if self.is_310p:
            has_sizes = x.shape[1] in range(128, 10241, 128) and w_out.shape[2] % 16 == 0 and is_copyable(w_out)
            return format is None and x.dtype == torch.float16 and has_sizes and self.has_cann((9, 1))
        # The op that packs int4 weights works on the host, and the 950 takes no scales for groups of them.
        has_format = format != "int4" or (self.is_a2_or_a3 and not self.static)
        return has_format and self.has("npu_moe_token_unpermute")

    def _sort_by_expert(self, x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        """A row of x for each choice, the place of each choice among those rows, and each expert's count."""
        rows, places, counts, _ = self.fused(
            "npu_moe_init_routing_v2",
            x.contiguous(),
            ids.clamp(min=0).contiguous(),
            active_num=ids.numel(),
            expert_num=experts,
            active_expert_range=[0, experts],
            expert_tokens_num_type=COUNTS,
            expert_tokens_num_flag=True,
            quant_mode=-1,
        )
        return rows, places, counts

    def _project(
        self,
        rows: Tensor,
        counts: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scales: Tensor | None,
        zeros: Tensor | None,
    ) -> Tensor:
        """One product for all experts, over rows that are sorted by expert."""
        dtype = rows.dtype
        options: dict[str, Any]
        if scales is None:
            options = {"weight": [self._as_served(weight)]}
        elif weight.dtype == torch.int8:
            rows, row_scales = self.fused("npu_dynamic_quant", rows)
            scale_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
            options = {
                "weight": [self._as_served(weight)],
                "scale": [scales[..., 0].to(scale_dtype).contiguous()],
                "per_token_scale": [row_scales],
                "output_dtype": dtype,
            }
        else:
            options = self._int4_arguments(weight, scales, zeros)
        if bias is not None:
            bias_dtype = torch.float32 if dtype == torch.bfloat16 else dtype
            options["bias"] = [bias.to(bias_dtype).contiguous()]
        # A list of counts may not have one entry, and the 310P gives running totals whatever it is asked.
        kind = TOTALS if len(counts) == 1 or self.is_310p else COUNTS
        out: Tensor = self.fused(
            "npu_grouped_matmul",
            x=[rows],
            group_list=counts.long(),
            group_list_type=kind,
            group_type=0,
            split_item=2,
            **options,
        )[0]
        return out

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
        has_format = (
            global_scales is None
            and grouped_matmul_takes(x.dtype, format, w_in, s_in, b_in)
            and grouped_matmul_takes(x.dtype, format, w_out, s_out, b_out)
        )
        if not (len(x) and has_format and self._has_expert_kernels(x, w_out, format)):
            return super().experts(
                x,
                w_in,
                w_out,
                weights,
                ids,
                activation=activation,
                limit=limit,
                alpha=alpha,
                beta=beta,
                b_in=b_in,
                b_out=b_out,
                weight_input=weight_input,
                format=format,
                s_in=s_in,
                s_out=s_out,
                zeros=zeros,
                global_scales=global_scales,
            )
        if len(w_in) > 1024 or max(w_in.shape[1:]) >= 65536:
            raise Unsupported("npu_grouped_matmul takes up to 1024 experts, and sizes up to 65535")
        self.ran("permute, two grouped products, unpermute", fused=False)
        shares = weights.to(x.dtype)
        if weight_input:
            x, shares = x * shares, torch.ones_like(shares)
        # The kernels document a row for every choice, so another rank's goes to expert 0 with no weight.
        shares = shares.masked_fill(ids < 0, 0)
        rows, places, counts = self._sort_by_expert(x, ids, len(w_in))
        zeros_in, zeros_out = zeros or (None, None)
        hidden = self._project(rows, counts, w_in, b_in, s_in, zeros_in)
        if activation == "silu":
            hidden = self._swiglu(hidden, limit, alpha, beta)
        else:
            hidden = activated(hidden, activation, limit, alpha, beta)
        rows = self._project(hidden, counts, w_out, b_out, s_out, zeros_out)
        out: Tensor = self.fused("npu_moe_token_unpermute", rows, places, probs=shares)
        return out
