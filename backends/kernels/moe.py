"""Routing, experts, and products with 4-bit weights."""

from backends.kernels.common import Kernels


class MoeKernels(Kernels):
    pass
