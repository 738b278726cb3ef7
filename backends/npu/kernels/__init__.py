"""The contract's kernels as vLLM-Ascend calls them."""

from backends.npu.kernels.attention import NpuAttention
from backends.npu.kernels.elementwise import NpuElementwise
from backends.npu.kernels.latent import NpuLatent
from backends.npu.kernels.matmul import NpuMatmul
from backends.npu.kernels.moe import NpuMoe
from backends.npu.kernels.paged import NpuPaged
from backends.npu.kernels.sampling import NpuSampling


class NpuKernels(NpuLatent, NpuPaged, NpuAttention, NpuMoe, NpuElementwise, NpuMatmul, NpuSampling):
    """The compute half of `NpuBackend`. What it leaves to the base, the engine runs in torch or in its own kernels."""
