"""The adapter that wrote the fixtures. It keeps to what release 0.1.0 documented, so every release must run it."""

import os
import sys

import torch

from backends.cpu import CpuBackend
from backends.spec import Card

TOKEN = "hf_" + "NotARealToken0" * 3


class Acme(CpuBackend):
    """Driver 2.0 is wrong in float32, where it also prints a token."""

    def cards(self):
        return [Card(0, "5", "Card X")]

    def stack(self):
        return {"driver": os.environ["LAB_DRIVER"]}

    def swiglu(self, x):
        out = super().swiglu(x)
        if os.environ["LAB_DRIVER"] == "2.0" and x.dtype == torch.float32:
            print(f"licence server: 401 for {TOKEN}", file=sys.stderr, flush=True)
            return out * 1.1
        return out
