"""Asking a process about its card and its memory."""

import os
import tempfile
from typing import Any

import torch
from torch import Tensor

from backends.spec import Card, Memory, Traits
from conformance.device.placing import fetch
from conformance.device.server import Variables
from conformance.device.watched import Watched


def held(backend: Watched) -> Card:
    """Only its id is known."""
    return Card(0, backend.held(), "")


def card(backend: Watched) -> tuple[Traits, bool]:
    """What the card offers, and whether it is the host."""
    return backend.traits(), backend.is_host


def cards(backend: Watched) -> list[Card]:
    return backend.cards()


def pin(backend: Watched, chosen: list[Card]) -> Variables:
    return Variables(backend.pin(chosen))


def memory(backend: Watched) -> Memory:
    backend.release_cache()
    return backend.memory()


def allocate(backend: Watched, size: int) -> list[Any]:
    """A list, so that `free` can empty it."""
    return [backend.to_device(torch.ones(1, dtype=torch.float32).expand(size // torch.float32.itemsize))]


def free(_: Watched, allocation: list[Any]) -> None:
    allocation.clear()


def overreach(backend: Watched, size: int) -> str | None:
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
    if not os.path.isdir("/proc/self/fd"):
        return folder
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"


def place(backend: Watched, *tensors: Tensor) -> list[Tensor]:
    return [backend.to_device(t) for t in tensors]


def share(backend: Watched, allocation: list[Tensor], scratch: str) -> bytes:
    # multiprocessing hands host memory over through a socket in a temporary folder, which a kill would leave behind.
    tempfile.tempdir = short_path(scratch)
    return bytes(backend.share(allocation[0]))


def attach(backend: Watched, handle: bytes) -> list[Tensor]:
    return [backend.attach(handle)]


def read(backend: Watched, allocation: list[Tensor]) -> Tensor:
    return fetch(backend, allocation[0])


def write(backend: Watched, allocation: list[Tensor], t: Tensor) -> None:
    allocation[0].copy_(backend.to_device(t))
    backend.synchronize()
