"""Latent and sparse attention, and its indexer."""

from backends.kernels.common import Kernels


class LatentKernels(Kernels):
    pass
