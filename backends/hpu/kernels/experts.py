"""Experts, on `mixture_of_experts`. The op takes lists with one tensor for each expert."""

from typing import Any

import torch
from torch import Tensor

from backends.hpu.kernels.matmul import HpuMatmul, dequantized_blocks, require_copyable
from backends.kernels.moe import BLOCK, dequantized, pick
from backends.spec import Unsupported

#: The fused kernel's GELU is the tanh form.
ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu"}
#: The op's overloads.
PLAIN, FP8_DYNAMIC, GPT_OSS = "fused_weights", "fp8_fused_weights_dynamic", "bias_fused_weights"
#: The formats that each of them serves, some after they are converted to bfloat16.
FORMATS = {PLAIN: (None, "int4", "mxfp4"), FP8_DYNAMIC: ("fp8",), GPT_OSS: (None, "mxfp4")}
#: Before release 1.21, the fused kernel takes no more experts than this.
EARLY_EXPERTS = 64


def has_overload(name: str) -> bool:
    op = getattr(torch.ops.hpu, "mixture_of_experts", None)
    return op is not None and name in op.overloads()


def overload_for(
    format: str | None, activation: str, limit: float | None, alpha: float, beta: float, biases: int
) -> str | None:
    """The overload that computes this function, if the release has one."""
    if activation == "silu" and limit is not None and beta == 1 and biases == 2:
        wanted = GPT_OSS
    elif activation in ACTIVATIONS and limit is None and alpha == 1 and beta == 0 and biases == 0:
        wanted = FP8_DYNAMIC if format == "fp8" else PLAIN
    else:
        return None
    return wanted if has_overload(wanted) and format in FORMATS[wanted] else None


def alternating(t: Tensor) -> Tensor:
    """Gate rows and then up rows, as gate and up by turns."""
    return torch.stack(t.chunk(2), 1).flatten(0, 1)


class HpuExperts(HpuMatmul):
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
        biases = (b_in is not None) + (b_out is not None)
        overload = overload_for(format, activation, limit, alpha, beta, biases)
        # vLLM's calls are in bfloat16, never empty, and weigh the experts' outputs.
        is_served = x.dtype == torch.bfloat16 and len(x) > 0 and not weight_input and self.chip != "GAUDI"
        if format == "int4":
            is_served &= all(s is not None and self.converts_int4(s) for s in (s_in, s_out))
        if overload is None or not is_served:
            # The form with masks, as in the bridge's own loop. The other needs `index_add_`, which eager mode lacks.
            return self.statically(super().experts)(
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
        self.check_experts(w_in, is_repacked=format is not None or overload == GPT_OSS)

        # int4 weights come out of their conversion transposed.
        arguments: dict[str, Any] = {"hidden_states": x, "permuted_weights": format != "int4"}
        z_in, z_out = zeros or (None, None)
        lists = self.projection("w12", w_in, format, s_in, z_in)
        lists |= self.projection("w3", w_out, format, s_out, z_out)
        if overload == GPT_OSS:
            assert b_in is not None
            assert b_out is not None
            lists["w12"] = [alternating(weight) for weight in lists["w12"]]
            lists |= {"w12_bias": [alternating(bias) for bias in b_in], "w3_bias": list(b_out)}
            arguments |= {"alpha": alpha, "limit": limit}
        else:
            arguments["activation"] = ACTIVATIONS[activation]
        if overload == FP8_DYNAMIC:
            arguments["hidden_states"], arguments["d_scale_hidden_states"] = self.quantize_rows(x)
        return self.mix(overload, ids, weights.to(x.dtype), lists, arguments)

    def check_experts(self, w_in: Tensor, *, is_repacked: bool) -> None:
        if is_repacked:
            require_copyable(w_in)
        if not self.builds_graphs and w_in.numel() >= 2**31:
            raise Unsupported("in eager mode, mixture_of_experts reads every expert, and most of these are unwritten")
        if self.serves_by_graph and self.release < (1, 21) and len(w_in) > EARLY_EXPERTS:
            raise Unsupported(f"before release 1.21, mixture_of_experts takes at most {EARLY_EXPERTS} experts")

    def projection(
        self, name: str, codes: Tensor, format: str | None, scales: Tensor | None, zeros: Tensor | None
    ) -> dict[str, list[Tensor]]:
        """The experts' matrices and scales as vLLM prepares them, under the op's names."""
        if scales is None:
            return {name: list(codes)}
        experts = range(len(codes))
        if format == "int4":
            return {name: [self.from_int4(codes[e], scales[e], pick(zeros, e)) for e in experts]}
        if format == "mxfp4":
            self.ran("dequantize to bfloat16", fused=False)
            return {name: [dequantized(codes[e], format, scales[e], None).bfloat16() for e in experts]}
        channels = list(zip(codes, scales, strict=True))
        if scales.shape[1:] != (codes.shape[1], 1):
            self.ran("requantize the blocks per channel", fused=False)
            channels = [
                self.quantize_rows(dequantized_blocks(weight, scale, BLOCK, torch.bfloat16))
                for weight, scale in channels
            ]
        return {name: [weight for weight, _ in channels], f"d_scale_{name}": [scale[:, 0] for _, scale in channels]}

    def mix(
        self, overload: str, ids: Tensor, weights: Tensor, lists: dict[str, list[Tensor]], arguments: dict[str, Any]
    ) -> Tensor:
        """Call the op. An id of -1 stands for an expert of another rank."""
        count = len(lists["w12"])
        is_remote = ids < 0
        if self.serves_by_graph:
            self.ran(f"mixture_of_experts.{overload}", fused=True)
        else:
            self.ran(f"mixture_of_experts.{overload}, as the bridge's eager loop", fused=False)
        if self.builds_graphs:
            # The kernel leaves an id past `experts_max` to another rank. A token's ids stay distinct.
            beyond = torch.arange(count, count + ids.shape[1], dtype=ids.dtype, device=ids.device)
            ids = ids + is_remote * (beyond + 1)  # Compiled, `where` on integers can be wrong.
        else:
            # The loop knows no other ranks and keeps one weight for each id, so remote ids share a spare expert.
            ids, weights = ids.masked_fill(is_remote, count), weights.masked_fill(is_remote, 0)
            lists = {name: [*tensors, tensors[0]] for name, tensors in lists.items()}
        out: Tensor = getattr(torch.ops.hpu.mixture_of_experts, overload)(
            expert_routing_table=ids.long(),
            router_weights=weights,
            experts_min=0,
            experts_max=len(lists["w12"]) - 1,
            **lists,
            **arguments,
        )
        return out
