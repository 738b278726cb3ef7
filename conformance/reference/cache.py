"""The cache write in full, for a reproduction. The suites compare only the slots that changed."""

import torch
from torch import Tensor

from conformance.programs.layouts import Sparse
from conformance.reference.rounding import Expected, Part


def write_kv_cache(k: Tensor, v: Tensor, k_cache: Tensor | Sparse, v_cache: Tensor | Sparse, slots: Tensor) -> Expected:
    """Both caches, stacked."""
    want = torch.stack([c.dense() if isinstance(c, Sparse) else c for c in (k_cache, v_cache)]).double()
    want.flatten(1, 2)[:, slots[slots >= 0].long()] = torch.stack([k, v])[:, slots >= 0].double()
    exact = torch.zeros(()).double()
    return Expected(tuple(want.shape), k.dtype, tuple(want.shape), [Part((), want, exact, lambda: exact)])
