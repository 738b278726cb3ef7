"""A CPU backend that writes down what it is asked, for `measure.py`."""

import os
import zlib

import torch

from backends.base import METHODS
from backends.collectives import TorchCollectives
from backends.cpu import CpuBackend

LOG = "CONFORMANCE_IDENTITY_LOG"
NOT_NOTED = {*vars(TorchCollectives), "to_device", "to_host", "generator", "stock_generator"}


def note(*words):
    with open(os.environ[LOG], "a") as log:
        log.write(f"{words}\n")


def form(value):
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.stride(), value.storage_offset(), value.dtype
    return "a generator" if isinstance(value, torch.Generator) else value


class Generator(torch.Generator):
    def manual_seed(self, seed):
        note("seed", seed)
        return super().manual_seed(seed)


class Recording(CpuBackend):
    def to_device(self, t):
        placed = super().to_device(t)
        content = placed.as_strided([placed.numel()], [1]).view(torch.uint8).numpy()
        note("content", tuple(t.shape), t.dtype, zlib.crc32(content))
        return placed

    def generator(self):
        return Generator()


def noted(name):
    def method(self, *args, **kwargs):
        note(name, *map(form, args), *sorted((key, form(value)) for key, value in kwargs.items()))
        return getattr(CpuBackend, name)(self, *args, **kwargs)

    return method


for name in METHODS - NOT_NOTED:
    setattr(Recording, name, noted(name))
