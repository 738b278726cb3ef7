"""The contract's kernels as vLLM calls them on Gaudi.

None of this has run on a card. `linear` and the random ops are torch's own, as engines call them. A method that is not
named here is inherited as plain torch ops.

- `attention`: `FusedSDPA`, with vLLM's `fast` softmax in bfloat16 and sinks in q's dtype. Masks, windows and
  bottom-right causal become an additive mask. Narrower values are padded with zeros.
- `varlen_attention`: Causal prompts are padded on the right into one `FusedSDPA` call with `valid_seq_len`. Other
  batches, and very uneven ones, take one call per length.
- `paged_attention`: With up to 8 new tokens a sequence, vLLM's decode in q's dtype: a softmax in each block, merged by
  one-hot matmuls after `index_reduce_` or, on Gaudi 3 from 1.22, `block_softmax_adjustment`. Unlike vLLM's, it counts a
  sink once, keeps NaN in its row, and multiplies an fp8 cache in q's dtype, after `cast_from_fp8`. With more tokens, a
  gather and `FusedSDPA`.
- `latent_attention`: The same decode by block.
- `write_kv_cache`: `index_copy_`, in which padding repeats a live row; after `cast_to_fp8_v2` for an fp8 cache.
- `rms_norm`, `add_rms_norm`: `FusedRMSNorm`. The residual and the weight's offset are added first, each in its own
  dtype.
- `rope`: `apply_rotary_pos_emb`, on tables gathered by position and section.
- `cast`: `cast_to_fp8_v2` and `cast_from_fp8` between fp8 and float32 or bfloat16; otherwise `to`.
- `quantize`: To e4m3 per token: `amax`, then `cast_to_fp8_v2`.
- `scaled_matmul`: `fp8_gemm_v2`. With `block`, both operands are dequantized for `matmul`.
- `dequant_linear`: int4 in bfloat16: `convert_from_uint4`, then `matmul`.
- `experts`: `mixture_of_experts` in bfloat16, for SiLU, GELU, and gpt-oss's activation with both biases. fp8 takes its
  dynamic form, with blocks requantized per channel. int4 goes through `convert_from_uint4` first, and MXFP4 through
  plain ops.
- `sample`: The `argmax` of the probabilities over `exponential_` noise.
- `generator`: `torch.Generator(device="hpu")`; on releases that refuse it, a host generator, from which the device's
  ops draw their seed.

Inherited as plain ops:

- Activations, `gated_rms_norm`, `route`, `merge_attention`, `argmax` and `top_k` are plain torch ops in vLLM too.
- vLLM's `causal_conv`, `delta_rule` and `ssm_scan` are torch code in `vllm_gaudi`, which the adapter does not load.
- vLLM calls no kernel of the bridge for `lse`, values wider than keys, latent prefill, sparse attention,
  `index_scores`, or the other forms of `quantize`, `dequant_linear` and `experts`.
- Eager mode has no int4 kernel, and that kernel needs N to be a multiple of 8. A release may lack an overload of
  `mixture_of_experts`. First-generation Gaudi has neither kernel.

Limits:

- Attention and fp8 matmul give float32 or bfloat16. There is no soft cap, int8 matmul or int8 cache.
- Sinks in a prefill need a `FusedSDPA` that takes them.
- The blocks of a KV cache must be adjacent to be written.
- Before release 1.21, the fused experts take at most 64 experts.
- Weights of 2^31 elements are declined if they need repacking, and in eager mode.
- On Gaudi 2, `float8_e4m3fn` ends at 240.
- Where the bridge holds int64 as int32, values must fit 32 bits.

vLLM's variables for each mode are set, and HCCL is kept on loopback, unless you set them yourself. For the softmax that
vLLM gives Qwen2, set `VLLM_FP32_SOFTMAX=true`.

An eager call of `mixture_of_experts` is the bridge's loop over all experts, with the exact GELU; lazy and compiled
calls reach the kernel. The loop's fp8 form multiplies by a scale that it should divide by, so those cases may fail.
Weights are repacked at every call, and timings include that.

Expect `degraded` where vLLM's design loses precision: a decode's scores, a prefill's sinks and block scales are rounded
to bfloat16, and a NaN in an unused slot of a used block reaches the output.

In a graph or in compiled code a route must suit any lengths, so some differ. A decode reads each token's whole table,
and treats the unused blocks as padding.
"""

from typing import Any

import torch
from torch import Tensor

from backends.hpu.kernels.elementwise import HpuElementwise
from backends.hpu.kernels.experts import HpuExperts
from backends.hpu.kernels.paged import HpuPaged
from backends.kernels.sampling import filtered


class HpuKernels(HpuElementwise, HpuExperts, HpuPaged):
    """The compute half of `HpuBackend`. What it inherits is plain torch ops in vLLM too."""

    def generator(self) -> Any:
        try:
            return torch.Generator(device=self.device)
        except RuntimeError:
            # Older releases have none for the device. Their ops take a host generator, and draw only a seed from it.
            return torch.Generator()

    def sample(
        self, logits: Tensor, *, generator: Any, top_k: Tensor | None = None, top_p: Tensor | None = None
    ) -> Tensor:
        self.ran("softmax, exponential_ and argmax", fused=False)

        def draw(probs: Tensor) -> Tensor:
            noise = torch.empty_like(probs).exponential_(generator=generator)
            return (probs / noise).argmax(1, keepdim=True)

        if top_k is None and top_p is None:
            return draw(logits.softmax(1))[:, 0]
        probs, tokens = filtered(logits, top_k, top_p, self.static)
        return tokens.gather(1, draw(probs))[:, 0]
