"""`PROCESSES AREA...`: those areas with no harness, as only inputs, kernel, reference and comparison."""

import multiprocessing
import sys

import torch

from backends.cpu import CpuBackend
from benchmarks.direct import Direct
from conformance.harness.catalogue import CaseSpec, catalogue
from conformance.harness.options import Options
from conformance.harness.runtime import reuse_memory


def take(specs: list[CaseSpec]) -> None:
    with torch.inference_mode():
        for spec in specs:
            Direct(CpuBackend).take(spec)
    print(len(specs), "cases")


if __name__ == "__main__":
    torch.set_num_threads(1)
    reuse_memory()
    count, specs = int(sys.argv[1]), catalogue(Options(area=sys.argv[2:]))
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=take, args=[specs[first::count]]) for first in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
