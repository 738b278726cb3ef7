"""Backends whose driver, named by `LAB_DRIVER`, can be upgraded to a bad one."""

import os
import time
from pathlib import Path

import torch

from backends.cpu import CpuBackend
from backends.sim.adapter import SimBackend


class Upgradable:
    def stack(self):
        return {"driver": os.environ["LAB_DRIVER"]}

    def swiglu(self, x):
        if os.environ["LAB_DRIVER"] == "hung":
            Path(os.environ["LAB_HUNG"]).touch()
            time.sleep(600)
        out = super().swiglu(x)
        if os.environ["LAB_DRIVER"] == "2.1" and x.dtype == torch.float32:
            return out * 1.1
        return out * 1.1 if os.environ["LAB_DRIVER"] == "2.0" else out


class Simulated(Upgradable, SimBackend):
    pass


class Host(Upgradable, CpuBackend):
    pass
