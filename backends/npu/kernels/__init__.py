"""The contract's kernels as vLLM-Ascend calls them.

None of this has run on a card. `linear` and the random ops are torch's own, as engines call them. Any call that is not
named here runs the inherited plain ops.

"Infer" is `npu_fused_infer_attention_score`, and NZ is Ascend's tiled storage. Kernels that start with `_npu` need the
NNAL package. The lists are for CANN 9.1: older releases give more calls to the next kernel that is named, or to plain
ops. As in vLLM-Ascend, the allocator has expandable segments unless `PYTORCH_NPU_ALLOC_CONF` rules them out.

On the A2, the A3 and the 950:

- `swiglu` is `npu_swiglu`, after two clamps if there is a limit. With `alpha` or `beta` too it is `npu_clipped_swiglu`.
- `attention` is infer. `npu_fusion_attention` takes float32, masks, a window on a lone query, and batches of over
  65,536 sequences.
- `varlen_attention` is infer for 16-bit heads up to 256 (512 on the 950), and for heads of 192 with values of 128.
  Sinks go to infer's `_v2`, and other heads to `npu_fusion_attention`.
- `paged_attention` is infer, also for decode over an int8 cache. What infer does not take goes to
  `_npu_paged_attention` (not on the 950), or else to a gather.
- `write_kv_cache` is `npu_scatter_pa_kv_cache`, padding included, or else `_npu_reshape_and_cache`.
- `merge_attention` is `npu_attention_update`, in float32.
- `latent_attention` is infer's `_v2`, for 16-bit keys of 512 + 64 and up to 16 queries a sequence.
- `rms_norm` and `add_rms_norm` are `npu_rms_norm` and `npu_add_rms_norm`. On A2 and A3, an offset of 1 goes to
  `npu_gemma_rms_norm`.
- `rope` is `npu_mrope`, for sizes that are multiples of 64 bytes, with no sections or with 16, 24 and 24 in a row.
- `quantize` is `npu_dynamic_quant`, for int8 per token. `scaled_matmul` is `npu_quant_matmul`, with the weight in NZ.
- `route` is `npu_moe_gating_top_k`, for softmax or renormalized sigmoid.
- `experts` is `npu_moe_init_routing_v2`, two `npu_grouped_matmul` and `npu_moe_token_unpermute`. The weights may be
  unquantized, int8 per channel (in NZ, with no bias), or int4 (not on the 950).
- `sample` is `npu_top_k_top_p` (A2 and A3), then the argmax of the softmax over `exponential_` noise.

On the 310P, in float16:

- `npu_swiglu`, `npu_rms_norm`, `npu_add_rms_norm`, `npu_dynamic_quant` and `npu_quant_matmul` serve as above. So do
  the kernels of `experts`, for unquantized weights. Those are in NZ, and so is the weight of `linear`.
- `attention` and `varlen_attention` are `_npu_flash_attention_v3`, or its first version if they are not causal. Earlier
  keys are put into pages.
- `paged_attention` is `_npu_paged_attention` or its `_splitfuse_v2`, over caches in NZ, or else a gather.
- `write_kv_cache` is `_npu_reshape_and_cache`, into NZ.
- `rope` is `npu_apply_rotary_pos_emb`, for heads of 128.
- `broadcast` is an all-gather, as in the engine.
- `latent_attention` is `unsupported`.

On the first-generation 910 and the 310B, only `swiglu` and `rms_norm` have kernels of their own.

Where the adapter differs from the engine:

- It loads neither Triton nor vLLM-Ascend's own kernels. So it tests torch-npu's ops for rope, routing, add-norm and the
  first int8 product of experts, and plain ops for `gated_rms_norm`, sparse attention, `index_scores` and the
  recurrent layers.
- The 950's fp8 and fp4 kernels, and NZ for an int8 cache, are not tested.
- Each call copies weights and caches into the engine's layout, and timings include that copy.
- Infer gets `pre_tokens=window - 1`. The engine passes `window`, which by the kernel's source shows one key more.

Limits:

- No attention kernel takes a soft cap, nor on the 310P a window. The engine drops them, so those cases are
  `unsupported`.
- Chips before the A2 compute float32 products in float16, so they decline the calls that would rest on them. On the
  first-generation 910 and the 310B that is all attention, which leaves a run incomplete.
- Attention takes at most 256 heads. A merge takes no part without keys. Infer decodes only over caches under 2^31
  elements.
- A cache must be contiguous to be written. A latent cache or int4 weight is repacked, so it must be under 2^31
  elements.
- `npu_swiglu`, `npu_rms_norm`, `npu_add_rms_norm`, `npu_fusion_attention` and `npu_quant_matmul` take no empty tensor.
- Quantized matmul is int8 with 16-bit results and no block scales. Its sizes, and those of up to 1024 experts, end at
  65535.
- Routing weights and an int8 cache's scales are rounded to the model's dtype, as in the engine, which can be
  `degraded`.

In a graph or in compiled code a route must suit any lengths, so some differ. Paged infer needs CANN 9.1. No cast to NZ
is made, so weights stay plain and the 310P's attention takes plain ops, which also replace `npu_fusion_attention`,
`npu_attention_update`, decode over an int8 cache and int4 experts. There are no graphs with `ASCEND_LAUNCH_BLOCKING=1`
or `TASK_QUEUE_ENABLE=2`, and neither mode on the first-generation 910 or the 310B.
"""

from backends.npu.kernels.attention_310p import Npu310pAttention
from backends.npu.kernels.latent import NpuLatent
from backends.npu.kernels.matmul import NpuMatmul
from backends.npu.kernels.moe import NpuMoe
from backends.npu.kernels.products import NpuProducts
from backends.npu.kernels.sampling import NpuSampling


class NpuKernels(Npu310pAttention, NpuLatent, NpuMoe, NpuMatmul, NpuSampling, NpuProducts):
    """The compute half of `NpuBackend`. What it leaves to the base, the engine runs in torch or in its own kernels."""
