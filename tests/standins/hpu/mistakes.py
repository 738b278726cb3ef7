"""Adapters that each get one of Gaudi's conventions wrong. `Plain` is the same code with nothing wrong."""

from backends.hpu.adapter import HpuEagerBackend
from backends.kernels import visible_keys


def kernels():
    from habana_frameworks.torch.hpex import kernels

    return kernels


class Impatient(HpuEagerBackend):
    """No mistake: the adapter, less the minute that it allows for a card to reset."""

    release_seconds = 1.0


class Plain(HpuEagerBackend):
    def attention(self, q, k, v, *, scale, causal=False, window=None, mask=None):
        return self.call(q, k, v, visible_keys(q.shape[2], k.shape[2], causal, window, mask, q.device), scale)

    def call(self, q, k, v, visible, scale):
        return kernels().FusedSDPA.apply(q, k, v, visible, 0.0, False, scale)


class TrueHides(Plain):
    def call(self, q, k, v, visible, scale):
        return super().call(q, k, v, ~visible, scale)


class TrustsTheTriangle(Plain):
    def call(self, q, k, v, visible, scale):
        return kernels().FusedSDPA.apply(q, k, v, None, 0.0, True, scale)


class ScaleBeforeCausal(Plain):
    def call(self, q, k, v, visible, scale):
        return kernels().FusedSDPA.apply(q, k, v, visible, 0.0, scale, False)


class SinBeforeCos(Plain):
    def rope(self, x, positions, cos, sin, **options):
        return super().rope(x, positions, sin, cos, **options)
