"""The convolution, the delta rule and Mamba-2's scan, on a CPU and on CUDA."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from backends.preconditions import require
from backends.spec import Unsupported
from backends.vllm.kernels.batches import Batch, over_batch
from backends.vllm.kernels.common import NARROW, VllmKernels, contiguous, has_op, scratch

#: vLLM's own is slot 0, but these kernels let the caller choose.
PADDING = -1
#: Nemotron's, for Mamba-2's scan.
CHUNK = 128
#: Takes any decay that matters to where softplus is the identity. float16 cannot hold the result.
STRETCH = 2.0**40


def raw_gates(g: Tensor, beta: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """A decode kernel makes `g = -exp(A_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)` itself."""
    return {
        "A_log": g.new_full(g.shape[1:], -math.log(STRETCH)),
        "dt_bias": g.new_zeros(g.shape[1:], dtype=dtype),
        "a": (g * -STRETCH).to(dtype).contiguous(),
        "b": beta.logit().to(dtype).contiguous(),
    }


class Mamba(VllmKernels):
    """vLLM swaps these functions for the CPU's own."""

    imports = (
        "vllm.model_executor.layers.mamba.ops.causal_conv1d",
        "vllm.model_executor.layers.mamba.ops.mamba_ssm",
        "vllm.model_executor.layers.mamba.ops.ssd_combined",
        "vllm.v1.attention.backends.mamba2_attn",
    )

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        states: Tensor,
        slots: Tensor,
        cu_seqlens: Tensor,
        has_state: Tensor,
        *,
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        kernel = partial(self._convolve, weight.contiguous(), contiguous(bias), silu)
        return over_batch(kernel, [x], states, slots, cu_seqlens, has_state)

    def _convolve(self, weight: Tensor, bias: Tensor | None, silu: bool, batch: Batch, x: Tensor) -> Tensor:
        from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

        if x.is_cuda:
            require("vLLM's Triton convolution", weight, sizes=[2, 3, 4])
        activation, states = "silu" if silu else None, batch.states.mT
        if batch.is_decode:
            batch.clear_fresh_slots()
            self.ran("causal_conv1d_update", fused=True)
            step = scratch(x), states, weight, bias, activation, batch.slots
            return causal_conv1d_update(*step, null_block_id=PADDING)
        # On a CPU it is torch ops.
        self.ran("causal_conv1d_fn", fused=x.is_cuda)
        prompts = x.T, weight, bias, states, batch.totals, batch.slots, batch.has_state, activation
        return causal_conv1d_fn(*prompts, null_block_id=PADDING).T

    def ssm_scan(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        states: Tensor,
        slots: Tensor,
        cu_seqlens: Tensor,
        has_state: Tensor,
        *,
        D: Tensor | None = None,
    ) -> Tensor:
        kernel = partial(self._scan, A.contiguous(), contiguous(D))
        return over_batch(kernel, [x, dt, B, C], states, slots, cu_seqlens, has_state)

    def _scan(self, A: Tensor, D: Tensor | None, batch: Batch, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Tensor:
        from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
        from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen
        from vllm.v1.attention.backends.mamba2_attn import compute_varlen_chunk_metadata

        out = x.new_empty(x.shape)
        if batch.is_decode:
            batch.clear_fresh_slots()
            self.ran("selective_state_update", fused=True)
            # The engine repeats each head's numbers with strides of 0, and always has a D and a bias of dt.
            zeros = torch.zeros_like(A)
            skip, dt_bias = (t[:, None].expand(x.shape[1:]) for t in (zeros if D is None else D, zeros))
            selective_state_update(
                batch.states,
                x,
                dt[:, :, None].expand(x.shape),
                A[:, None, None].expand(batch.states.shape[1:]),
                B,
                C,
                D=skip,
                dt_bias=dt_bias,
                state_batch_indices=batch.slots,
                dst_state_batch_indices=batch.slots,
                null_block_id=PADDING,
                out=out,
            )
            return out
        # On a GPU it is five kernels in a row.
        self.ran("mamba_chunk_scan_combined_varlen", fused=not x.is_cuda)
        chunks = compute_varlen_chunk_metadata(batch.totals, CHUNK)
        start = {"initial_states": batch.initial_states(), "state_dtype": batch.states.dtype}
        batch.store(mamba_chunk_scan_combined_varlen(x, dt, A, B, C, CHUNK, batch.totals, *chunks, out, D=D, **start))
        return out


class CpuRecurrent(Mamba):
    def _convolve(self, weight: Tensor, bias: Tensor | None, silu: bool, batch: Batch, x: Tensor) -> Tensor:
        """Qwen's delta layers have kernels of their own, and every other call is as Mamba-2's."""
        from vllm import _custom_ops as ops

        is_qwens = {x.dtype, weight.dtype} == {torch.bfloat16} and weight.shape[1] == 4 and len(weight) % 32 == 0
        if not (is_qwens and has_op("causal_conv1d_fwd_cpu")):
            return super()._convolve(weight, bias, silu, batch, x)
        if batch.states.stride(1) == 1:
            # The engine copies states that have their channels first into a pool of the other order, and back.
            places = torch.arange(len(batch.slots), dtype=torch.int32)
            staged = replace(batch, states=batch.initial_states(), slots=places)
            out = self._convolve(weight, bias, silu, staged, x)
            batch.store(staged.states)
            return out
        x, states, packed = x.contiguous(), batch.states.mT, ops.causal_conv1d_weight_pack(weight)
        if batch.is_decode:
            batch.clear_fresh_slots()
            self.ran("_C.causal_conv1d_update_cpu", fused=True)
            return ops.causal_conv1d_update_cpu(x, states, packed, bias, silu, batch.slots, True)
        self.ran("_C.causal_conv1d_fwd_cpu", fused=True)
        prompts = batch.totals, batch.slots, batch.has_state
        return ops.causal_conv1d_fwd_cpu(x.T, packed, bias, states, *prompts, silu, True).T

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        states: Tensor,
        slots: Tensor,
        cu_seqlens: Tensor,
        has_state: Tensor,
        *,
        scale: float,
    ) -> Tensor:
        kernel = "vLLM's delta rule on a CPU"
        require(kernel, q, dtypes=[torch.bfloat16])
        if g.dim() == 3:
            raise Unsupported(f"{kernel} has no decay for each channel")
        if not math.isclose(scale, q.shape[2] ** -0.5):
            raise Unsupported(f"{kernel} has only the scale Dk^-0.5")
        return over_batch(self._delta, [v, q, k, g, beta], states, slots, cu_seqlens, has_state)

    def _delta(self, batch: Batch, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        from vllm import _custom_ops as ops

        q, k, v = (t.contiguous()[None] for t in (q, k, v))
        # The kernels hold a state as [Dk,Dv].
        pool = batch.initial_states().mT.contiguous()
        places = torch.arange(len(pool), dtype=torch.int32)
        common = {"cu_seqlens": batch.totals, "initial_state_indices": places, "use_qk_l2norm_in_kernel": True}
        if batch.is_decode:
            self.ran("_C.fused_sigmoid_gating_delta_rule_update_cpu", fused=True)
            step = raw_gates(g, beta, q.dtype) | common
            out = ops.fused_sigmoid_gating_delta_rule_update_cpu(q=q, k=k, v=v, initial_state_source=pool, **step)
        else:
            self.ran("_C.chunk_gated_delta_rule_cpu", fused=True)
            gates = g.contiguous()[None], beta.to(q.dtype).contiguous()[None]
            out, _ = ops.chunk_gated_delta_rule_cpu(q, k, v, *gates, pool, True, head_first=False, **common)
        batch.store(pool.mT)
        return out.flatten(0, 1)


class CudaRecurrent(Mamba):
    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        states: Tensor,
        slots: Tensor,
        cu_seqlens: Tensor,
        has_state: Tensor,
        *,
        scale: float,
    ) -> Tensor:
        if g.dim() == 3:
            # Kimi's and GLM's kernels are private to those models.
            return super().delta_rule(q, k, v, g, beta, states, slots, cu_seqlens, has_state, scale=scale)
        require("vLLM's delta rule", q, dtypes=NARROW)
        return over_batch(partial(self._delta, scale), [v, q, k, g, beta], states, slots, cu_seqlens, has_state)

    def _delta(self, scale: float, batch: Batch, v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        from vllm.third_party.flash_linear_attention.ops import chunk, fused_sigmoid_gating

        q, k, v = (t.contiguous()[None] for t in (q, k, v))
        initial = batch.initial_states()
        if not batch.is_decode:
            self.ran("chunk_gated_delta_rule (Triton)", fused=False)
            gates = g.contiguous()[None], beta.contiguous()[None]
            out, final = chunk.chunk_gated_delta_rule(q, k, v, *gates, scale, initial, True, batch.totals)
            batch.store(final)
            return out[0]
        self.ran("fused_sigmoid_gating_delta_rule_update (Triton)", fused=True)
        # This kernel takes slot 0 for padding, so it gets a pool in which the states start at 1.
        pool = torch.cat([initial[:1], initial])
        places = torch.arange(1, len(pool), dtype=torch.int32, device=pool.device).masked_fill(batch.slots < 0, 0)
        out, _ = fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update(
            **raw_gates(g, beta, torch.float32),
            q=q,
            k=k,
            v=v,
            scale=scale,
            initial_state=pool,
            cu_seqlens=batch.totals,
            ssm_state_indices=places,
            use_qk_l2norm_in_kernel=True,
        )
        batch.store(pool[1:])
        return out[0]
