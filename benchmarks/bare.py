"""The arithmetic of the kernel areas with no harness: inputs, kernel, reference and comparison in one process."""

import sys
from typing import Any

import torch

from backends.cpu import CpuBackend
from conformance.harness.catalogue import catalogue
from conformance.harness.options import Options
from conformance.harness.runtime import reuse_memory
from conformance.harness.verdict import Verdict, Violation
from conformance.inputs.draw import Draw


class Direct(CpuBackend):
    """A `device` that calls each program on the spot."""

    def __init__(self) -> None:
        self.raw, self.verdict = self, Verdict()
        self.check = self.verdict.check
        self.judged: list[Any] = []

    def run(self, program: Any, *args: Any) -> Any:
        return program(self, *args)


def main() -> None:
    torch.set_num_threads(1)
    reuse_memory()
    shapes = set()
    for spec in catalogue(Options(area=sys.argv[1:])):
        device = Direct()
        fixtures = {"device": device, "draw": Draw(0, spec.id)}
        try:
            spec.test(**{name: fixtures[name] for name in spec.fixtures}, **spec.arguments)
        except Violation as violation:
            print(spec.id, violation)
        for call, _ in device.judged:
            tensors = (t for t in (call.args | call.kwargs).values() if isinstance(t, torch.Tensor))
            shapes.add((call.op, *((t.shape, t.dtype) for t in tensors)))
    print(len(shapes), "distinct combinations of op, shapes and dtypes")


if __name__ == "__main__":
    main()
