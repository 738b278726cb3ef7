"""The methods of docs/specification.md in plain torch ops, which run on any device. Adapters override them.

No public method calls another, so overriding one changes exactly what is tested.
"""

from backends.kernels.attention import NATIVE_GQA, AttentionKernels, visible_keys
from backends.kernels.batching import heads_first, spans
from backends.kernels.elementwise import ElementwiseKernels
from backends.kernels.generator import GeneratorKernels
from backends.kernels.latent import LatentKernels
from backends.kernels.matmul import MatmulKernels
from backends.kernels.moe import MoeKernels
from backends.kernels.recurrent import RecurrentKernels
from backends.kernels.sampling import SamplingKernels

__all__ = ["NATIVE_GQA", "TorchKernels", "heads_first", "spans", "visible_keys"]


class TorchKernels(
    AttentionKernels,
    ElementwiseKernels,
    GeneratorKernels,
    LatentKernels,
    MatmulKernels,
    MoeKernels,
    RecurrentKernels,
    SamplingKernels,
):
    """The compute half of `Backend`."""
