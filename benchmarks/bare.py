"""The arithmetic of some areas with no harness: inputs, kernel, reference and comparison in one process."""

import sys

import torch

from backends.cpu import CpuBackend
from benchmarks.direct import Direct
from conformance.harness.catalogue import catalogue
from conformance.harness.options import Options
from conformance.harness.runtime import reuse_memory

if __name__ == "__main__":
    torch.set_num_threads(1)
    reuse_memory()
    with torch.inference_mode():
        for spec in catalogue(Options(area=sys.argv[1:])):
            Direct(CpuBackend).take(spec)
