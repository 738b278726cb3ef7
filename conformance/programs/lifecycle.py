"""Asking a process about its card and its memory."""

import os
import tempfile
from typing import Any

import torch
from torch import Tensor

from backends.spec import Card, Memory
from conformance.programs.kernels import fetch


def held(backend: Any) -> str:
    return str(backend.held())


def cards(backend: Any) -> list[Card]:
    return list(backend.cards())


def pin(backend: Any, chosen: list[Card]) -> dict[str, str]:
    return dict(backend.pin(chosen))


def memory(backend: Any) -> Memory:
    backend.release_cache()
    reading: Memory = backend.memory()
    return reading


def allocate(backend: Any, size: int) -> list[Any]:
    """A list, so that `free` can empty it."""
    return [backend.to_device(torch.ones(1).expand(size // 4))]


def free(_: Any, allocation: list[Any]) -> None:
    allocation.clear()


def overreach(backend: Any, size: int) -> str | None:
    """Ask at once for more than there is, so that nothing fills. Gives the error, which an engine survives."""
    try:
        held = backend.reserve(size)
        backend.synchronize()
        del held
    except (RuntimeError, MemoryError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def short_path(folder: str) -> str:
    """Another name for a folder, valid while this process lives, that leaves room for a socket's 107 bytes."""
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}" if os.path.isdir("/proc/self/fd") else folder


def place(backend: Any, t: Tensor) -> list[Tensor]:
    return [backend.to_device(t)]


def share(backend: Any, allocation: list[Tensor], scratch: str) -> bytes:
    # multiprocessing hands host memory over through a socket in a temporary folder, which a kill would leave behind.
    tempfile.tempdir = short_path(scratch)
    return bytes(backend.share(allocation[0]))


def attach(backend: Any, handle: bytes) -> list[Tensor]:
    return [backend.attach(handle)]


def read(backend: Any, allocation: list[Tensor]) -> Tensor:
    return fetch(backend, allocation[0])


def write(backend: Any, allocation: list[Tensor], t: Tensor) -> None:
    allocation[0].copy_(backend.to_device(t))
    backend.synchronize()
