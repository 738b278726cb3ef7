"""The specification's methods on vLLM's kernels. vLLM is imported only inside them.

They are those of vLLM 0.32.x, set up as under `--enforce-eager`. Cards, collectives and the calls that the list leaves
out are those of `cpu`, `cuda`, `rocm`, `hpu`, `npu` or `xpu`, whichever vLLM serves, and count as inherited. Without
vLLM the cases are skipped. Another release or platform, or a vLLM that does not import, stops the run as a usage error.
Usage reports are off, and nothing leaves the host. It declines both other modes, since it builds a layer in each call:
the `engine` area runs vLLM's own graphs and compiled code.

Only the CPU half has run, on x86-64 without AMX. No call has run on a card. `nox -s conformance-vllm` binds the CUDA
calls to the signatures in vLLM's source.

On every device, activations, norms, `rope` and fp8 `quantize` go through vLLM's layers, or the plugin's. Except on
`hpu` and `npu`, `route`, `merge_attention`, `argmax` and `sample` go to vLLM's router, `merge_attn_states` and its
sampler. The other kernels are called only on a CPU and on CUDA:

| Methods                          | CPU                                     | CUDA                                 |
|----------------------------------|-----------------------------------------|--------------------------------------|
| Packed and paged attention       | `cpu_attention_with_kv_cache`           | vLLM's FlashAttention                |
| `write_kv_cache`                 | `cpu_attn_reshape_and_cache`            | `reshape_and_cache_flash`            |
| `latent_attention`               | `mla_decode_kvcache` for blocks of 16;  | FlashAttention 3 on Hopper;          |
|                                  | else `decode_attention_cpu`* and        | else Triton, for decode              |
|                                  | `extend_attention_cpu`*                 |                                      |
| `linear`                         | The engine's choice, such as oneDNN     | Inherited                            |
| int8 `quantize`, `scaled_matmul` | int8: oneDNN                            | CUTLASS, or Triton for other sizes   |
| `dequant_linear`                 | int4: the engine's choice               | int4: the same. fp4: Marlin          |
| `experts`                        | `cpu_fused_moe`;                        | Triton: plain, int8, fp8 and int4    |
|                                  | quantized, `fused_experts_cpu`*         |                                      |
| `causal_conv`, `ssm_scan`        | Qwen's convolution where it fits;       | Triton                               |
|                                  | else Mamba-2's kernels                  |                                      |
| `delta_rule`                     | The C++ kernels, in bfloat16            | Triton, with one decay a head        |

* The engine takes these only with AMX. The adapter runs them on any processor with AVX512-BF16.

Where a layer chooses its kernel, the result lists the ops that it ran, as in `SiluAndMul: silu, mul`. On some cards the
engine prefers FlashInfer, DeepGEMM or Marlin's experts to the kernels above, and those are not tested.

Activations reach a kernel with their strides. A view on which a GPU's kernel is known to fault is `unsupported`.
Weights, lengths and tables are made contiguous, as in the engine's own buffers. Each call packs its weights, the CPU's
KV cache and the delta rule's states, and timings include that. A call for which vLLM has no kernel is `unsupported`,
with the reason. So are a packed cache or weight of 2^31 elements, and on CUDA attention over an fp8 cache, for which
the engine also quantizes the queries.
"""

from backends.vllm.kernels.common import VllmKernels
from backends.vllm.kernels.cpu_attention import CpuAttention
from backends.vllm.kernels.cpu_experts import CpuExperts
from backends.vllm.kernels.cpu_latent import CpuLatent
from backends.vllm.kernels.cpu_products import CpuProducts
from backends.vllm.kernels.cuda_attention import CudaAttention
from backends.vllm.kernels.cuda_products import CudaProducts
from backends.vllm.kernels.functions import Functions
from backends.vllm.kernels.gpu_guards import GpuGuards
from backends.vllm.kernels.layers import Layers
from backends.vllm.kernels.recurrent import CpuRecurrent, CudaRecurrent

ON_DEVICE: dict[str, tuple[type[VllmKernels], ...]] = {
    "cpu": (CpuAttention, CpuExperts, CpuLatent, CpuProducts, CpuRecurrent, Functions, Layers),
    "cuda": (CudaAttention, CudaProducts, CudaRecurrent, GpuGuards, Functions, Layers),
    "rocm": (GpuGuards, Functions, Layers),
    "xpu": (Functions, Layers),
    "hpu": (Layers,),
    "npu": (Layers,),
}
