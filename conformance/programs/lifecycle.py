"""Asking a process about its card and its memory."""

from typing import Any

import torch

from backends.spec import Card, Memory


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
    return [backend.to_device(torch.ones(size // 4))]


def free(_: Any, allocation: list[Any]) -> None:
    allocation.clear()
