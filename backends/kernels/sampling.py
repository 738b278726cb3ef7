"""Choosing tokens from logits."""

from backends.kernels.common import Kernels


class SamplingKernels(Kernels):
    pass
