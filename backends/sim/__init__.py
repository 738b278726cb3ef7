"""A simulated accelerator: the CPU's kernels behind cards that real processes own and fill."""

from backends.registry import lazy_exports

__getattr__ = lazy_exports("backends.sim.adapter", "SimBackend", "ExclusiveSimBackend")
