"""`[AREA...]`: count each op's distinct shapes and dtypes at the default depth, which a compiler pays for."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Hashable

import torch

from backends.cpu import CpuBackend
from backends.spec import Unsupported
from benchmarks.direct import Direct
from conformance.harness.catalogue import catalogue
from conformance.harness.options import Options
from conformance.ops.declaration import declared

if __name__ == "__main__":
    torch.set_num_threads(1)
    every: dict[str, set[Hashable]] = defaultdict(set)
    serving: dict[str, set[Hashable]] = defaultdict(set)
    for spec in catalogue(Options(area=sys.argv[1:])):
        if spec.op not in declared() or not {"device", "draw"}.issuperset(spec.fixtures):
            continue
        device = Direct(CpuBackend)
        with torch.inference_mode(), contextlib.suppress(Unsupported):
            device.take(spec)
        for call, _ in device.judged:
            form = tuple((name, t.shape, t.dtype) for name, t in call.tensors.items())
            every[call.method].add(form)
            if spec.reach == "serving":
                serving[call.method].add(form)
    print("| Op | Serving | All |\n|---|---|---|")
    for op in sorted(every, key=lambda op: -len(serving[op])):
        print(f"| `{op}` | {len(serving[op]):,} | {len(every[op]):,} |")
    print(f"| Total | {sum(map(len, serving.values())):,} | {sum(map(len, every.values())):,} |")
