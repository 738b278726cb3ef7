"""Tensors whose device is hpu and whose values lie in host memory."""

import math
import warnings
from functools import cache

import torch
import torch.nn.attention
from torch.utils._python_dispatch import return_and_correct_aliasing

from . import card, generator, kernels

aten = torch.ops.aten
DEVICE = torch.device("hpu", 0)
WIDE = {torch.float32, torch.bfloat16}
FLOATS = WIDE | {torch.float16}
#: The dtypes that have a device kernel. Any other falls back to the CPU.
KERNEL_DTYPES = {
    **dict.fromkeys(("silu", "exponential"), WIDE),
    **dict.fromkeys(("mm", "bmm", "addmm", "linear", "matmul", "uniform", "normal"), FLOATS),
    "_int_mm": set(),
}


class HpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        card.acquire()
        card.charge(host.untyped_storage())
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=DEVICE, **layout)
        self.host = host
        return self

    def __repr__(self):
        return f"hpu:{self.host!r}"

    def tolist(self):
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, is_random, target = facts(op)
        check_operands(op, name, args, kwargs)
        options = {key: on_host(value) for key, value in kwargs.items()}
        leaves = op.namespace == "c10d" or (options.get("device") and not on_device(options["device"]))
        if "device" in options:
            options["device"] = "cpu"
        if is_random:
            options["generator"] = generator.for_one_op(options.get("generator"))
        result = kernels.KERNELS.get(op, op)(*on_host(args), **options)
        if leaves or (name == "copy" and not isinstance(args[0], cls)):
            return result
        # A view may reinterpret bits; anything else stores values.
        result = each(cls if op.is_view else lambda host: cls(narrowed(host)), result)
        if target is None:
            return result
        return args[0] if target == "self" else return_and_correct_aliasing(op, args, kwargs, result)


@cache
def facts(op):
    """An op's name, whether it draws random numbers, and whether it writes to its first argument or in other ways."""
    arguments = op._schema.arguments
    plain = op._schema.name.endswith("_") and torch.Tag.inplace_view not in op.tags
    target = ("self" if plain else "other") if op._schema.is_mutable else None
    return op.overloadpacket.__name__.rstrip("_"), any(argument.name == "generator" for argument in arguments), target


def each(change, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(each(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def on_host(value):
    return each(lambda tensor: getattr(tensor, "host", tensor), value)


def on_device(device):
    device = torch.device(device)
    if device.type == "hpu" and device.index:
        warnings.warn('"hpu:X" notation is not supported: the index is ignored', stacklevel=1)
    return device.type == "hpu"


def narrowed(host):
    """float64 is silently held as float32, and int64 as int32 in lazy mode."""
    if host.dtype == torch.float64 or (host.dtype == torch.int64 and not card.INT64):
        held = host.to(torch.float32 if host.is_floating_point() else torch.int32)
        if not torch.equal(held.to(host.dtype), host):
            host.copy_(held)
    return host


def check_operands(op, name, args, kwargs):
    tensors = []
    each(tensors.append, [*args, *kwargs.values()])
    if name in KERNEL_DTYPES and tensors[0].dtype not in KERNEL_DTYPES[name]:
        card.fall_back(name)
    if name == "copy":
        return
    # As on any device, indices and scalars may stay on the host.
    operands = [args[0], *args[2:3]] if name in ("index", "index_put", "_index_put_impl") else tensors
    if any(isinstance(t, torch.Tensor) and not isinstance(t, HpuTensor) and t.dim() for t in operands):
        raise RuntimeError(f"Expected all tensors to be on the HPU device, but found one on the cpu in {op}")


def factory(op):
    def create(*args, **kwargs):
        on_device(kwargs["device"])
        card.acquire()
        if op.overloadpacket is not aten.arange:
            card.check_room(math.prod(args[0]) * (kwargs.get("dtype") or torch.float32).itemsize)
        return HpuTensor(op(*args, **kwargs | {"device": "cpu"}))

    return create


def copy_from(source, target, non_blocking=False):
    """Reached where torch.tensor has switched Python dispatch off."""
    into, values = on_host((target, source))
    narrowed(into.copy_(values))
    return target


# Module.to would otherwise put a wrapper's empty storage into the host parameter.
torch.__future__.set_overwrite_module_params_on_conversion(True)
library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "HPU")
library.impl("_fused_sdp_choice", lambda *args, **kwargs: int(torch.nn.attention.SDPBackend.MATH), "HPU")
for overload in (
    *(aten.empty.memory_format, aten.empty_strided.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    library.impl(overload, factory(overload), "HPU")
