"""What `--model` asks of a device besides the contract's kernels."""

from typing import Any

import torch
from torch import Tensor

from backends.spec import Traits
from conformance.programs.kernels import fetch


def card(backend: Any) -> tuple[Traits, bool]:
    """What the card offers, and whether it is the host."""
    return backend.traits(), backend.is_host


def quantize(backend: Any, t: Tensor) -> tuple[Tensor, Tensor]:
    """Activations to int8 with a scale per token, in plain torch ops."""
    wide = backend.cast(backend.to_device(t), torch.float32)
    scale = wide.abs().amax(-1, keepdim=True) / 127
    return fetch(backend, (wide / scale).round().clamp(-127, 127).to(torch.int8)), fetch(backend, scale)
