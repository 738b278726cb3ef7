"""Card identity from the CUDA driver, which alone knows how it orders and filters cards for this process."""

import ctypes
from functools import cache
from typing import Any
from uuid import UUID

MPS_ENABLED = 133  #: A device attribute, from cuda.h.


@cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if code := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {code}")


def identity(device: ctypes.c_int) -> str:
    """The id that NVML prints and CUDA_VISIBLE_DEVICES takes."""
    board, instance = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid", board, device)
    # The second form differs from the first only on a MIG instance, which it names in place of its board.
    call("cuDeviceGetUuid_v2", instance, device)
    return f"{'GPU' if instance.raw == board.raw else 'MIG'}-{UUID(bytes=instance.raw)}"


def card_id(index: int) -> str:
    """The id of a visible card. No context is made, so the card stays free."""
    device = ctypes.c_int()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), index)
    return identity(device)


def current_device() -> ctypes.c_int:
    """The card on which this thread's context lives."""
    device = ctypes.c_int()
    call("cuCtxGetDevice", ctypes.byref(device))
    return device


def current_card_id() -> str:
    return identity(current_device())


def under_mps() -> bool:
    """Whether this process reaches its card through the Multi-Process Service. Older drivers do not say."""
    enabled = ctypes.c_int()
    failed = library().cuDeviceGetAttribute(ctypes.byref(enabled), MPS_ENABLED, current_device())
    return not failed and bool(enabled.value)
