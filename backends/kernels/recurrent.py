"""Layers that carry a state from token to token."""

from backends.kernels.common import Kernels


class RecurrentKernels(Kernels):
    pass
