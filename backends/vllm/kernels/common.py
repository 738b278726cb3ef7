"""How tensors reach vLLM's kernels, and which kernel a layer chose.

Activations and caches are passed as they come. The engine copies weights, lengths, tables and ids into buffers of its
own, so those are made contiguous.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from backends.base import Backend
from backends.kernels.common import nibbles
from backends.spec import Unsupported, dtype_name

#: Ops that only allocate, move or convert.
BOOKKEEPING = ("empty", "new_empty", "zeros", "full", "clone", "copy_", "_to_copy", "cat", "_local", "_unsafe_view")
#: How kernels name the sizes that they are not built for.
STATED_LIMITS = ("biased_topk_cpu: unsupported", "chunk_gated_delta_rule_cpu: expect head_dim")
MISSING_OP = re.compile(r"'_OpNamespace' '_C' object has no attribute '(\w+)'")
NARROW = (torch.bfloat16, torch.float16)
CACHE_DTYPES = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}


class OpNames(TorchDispatchMode):
    """The ops that compute something while it is active. Triton's launches do not pass by it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: dict[str, None] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # What vLLM compiles would otherwise run eagerly.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace != "aten":
            self.names[f"{op.namespace}.{name}"] = None
        elif not op.is_view and not name.startswith(BOOKKEEPING):
            self.names[name] = None
        return op(*args, **(kwargs or {}))


class VllmKernels(Backend):
    """What the families of kernels share. In each, `super()` leads to the vendor's backend."""

    #: The modules of vLLM's that the family needs.
    imports: tuple[str, ...] = ()

    def documented_limit(self, error: Exception) -> str | None:
        if missing := MISSING_OP.search(str(error)):
            return f"the build that vLLM loads on this machine has no kernel _C.{missing[1]}"
        if any(words in str(error) for words in STATED_LIMITS):
            return str(error)
        return super().documented_limit(error)

    def through(self, label: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function of vLLM's that chooses its kernel, and note the ops that it really ran."""
        seen = OpNames()
        try:
            with seen:
                return function(*args, **kwargs)
        finally:
            self.ran(f"{label}: {', '.join(seen.names)}" if seen.names else label, fused=len(seen.names) < 2)

    def through_layer(self, layer: torch.nn.Module, *args: Any) -> Any:
        """The class of a layer is the plugin's, if that has one."""
        return self.through(type(layer).__name__, layer, *args)


def loaded(weight: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(weight.contiguous(), requires_grad=False)


def contiguous(t: Tensor | None) -> Tensor | None:
    """For an optional argument."""
    return None if t is None else t.contiguous()


def scratch(t: Tensor) -> Tensor:
    """A copy for a kernel that works in place, with the same strides unless elements share their memory."""
    if 0 in t.stride():
        return t.clone(memory_format=torch.contiguous_format)
    return t.new_empty_strided(t.shape, t.stride()).copy_(t)


def has_op(name: str) -> bool:
    """vLLM loads one of several builds of its kernels, by what the processor has."""
    return hasattr(torch.ops._C, name)


def cache_format(cache: Tensor, scale: float | None) -> str:
    """vLLM's `kv_cache_dtype`."""
    if scale is None:
        return "auto"
    if dtype_name(cache.dtype) not in CACHE_DTYPES:
        raise Unsupported(f"vLLM has no {dtype_name(cache.dtype)} cache with one scale for a layer")
    return CACHE_DTYPES[dtype_name(cache.dtype)]


def stored(cache: Tensor) -> Tensor:
    """vLLM holds an fp8 cache as bytes."""
    return cache.view(torch.uint8) if cache.element_size() == 1 else cache


def require_repackable(*tensors: Tensor) -> None:
    if any(t.numel() >= 2**31 for t in tensors):
        raise Unsupported("vLLM's kernel has a layout of its own, and 2^31 elements are too many to repack")


def require_latent(q: Tensor, value_size: int) -> None:
    if (q.shape[2], value_size) != (576, 512):
        raise Unsupported("vLLM's kernels for latent attention take keys of 576 and values of 512")


def words(codes: Tensor) -> Tensor:
    """4-bit codes in eights along the last axis, as checkpoints hold them."""
    return nibbles(codes).view(torch.int32)
