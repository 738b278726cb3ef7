"""The sweep on each chip and in each mode. test_chips.py runs this file inside the stand-in, once for each release."""

import re
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from habana_frameworks.torch._stand_in import card

from backends import Unsupported
from backends.hpu import HpuBackend
from benchmarks.direct import Direct
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Violation
from tests.standins import sent
from tests.standins.sweep import Target, default_cases, problems, summary, sweep

#: In bytes. Larger tensors of floats have no values, so that little is computed.
HOLLOW_OVER = 1 << 19
#: By name: whether the bridge is lazy, and the suite's mode.
MODES = {"lazy": (True, "eager"), "graph": (True, "graph"), "eager": (False, "eager"), "compiled": (False, "compiled")}
#: To the host, or out of compiled code.
FALLBACK = re.compile(r"(?:aten::|Node: )(\w+)\S* (?:is not yet supported on HPU|requires fallback)")
#: The op under test, its dtype, and the kernel that Gaudi lacks for it. Any other fallback is of our own making.
LIMITS = {("swiglu", "float16", "silu"), ("exponential_", "float16", "exponential_")}


@contextmanager
def on(chip, is_lazy, is_compiled=False):
    with (
        patch.multiple(card, NAME=chip, LAZY=is_lazy),
        patch.object(card.state, "compiling", is_compiled),
        patch.object(torch.compiler, "is_compiling", lambda: is_compiled),
    ):
        yield


def target(chip, name):
    is_lazy, mode = MODES[name]
    adapter = HpuBackend()
    with on(chip, is_lazy):
        adapter.load()
        adapter.acquire(0)
    return Target(f"{chip}, {name}", adapter, partial(on, chip, is_lazy, mode == "compiled"), mode)


def faults(swept):
    found, others = [], []
    for case in swept:
        fallback = FALLBACK.search(case.reason)
        if not fallback:
            others.append(case)
        elif (case.spec.op, case.spec.dtype, fallback[1]) in LIMITS:
            others.append(case._replace(status="declined"))
        else:
            found.append(f"{case.spec.id} falls back in {fallback[1]}")
    return found + problems(others)


class Here(Direct):
    def run(self, program, *args, **kwargs):
        return program(self.backend, *args, **kwargs)


def programs_that_fall_back(chip, name):
    """The sweep sends only kernel calls. This runs the suite's own device programs too, in each test's first case."""
    chosen, found = target(chip, name), []
    firsts = {spec.test: spec for spec in reversed(default_cases()) if spec.dtype != "float16"}
    for spec in firsts.values():
        device = Here(lambda: target(chip, name).adapter)
        fixtures = {"device": device, "draw": Draw(0, spec.id)}
        with chosen.around(), patch.object(card.state, "hollow_over", sent.HOLLOW_OVER):
            try:
                spec.test(**{fixture: fixtures[fixture] for fixture in spec.fixtures}, **spec.arguments)
            except (Unsupported, Violation):
                pass  # A tensor without values gives wrong results.
            except RuntimeError as error:
                found.append(f"{chosen.name}: {spec.id} raised {error}")
    return found


def main(chips):
    card.state.hollow_over = HOLLOW_OVER
    found = []
    for name, swept in sweep([target(chip, mode) for chip in chips for mode in MODES]).items():
        print(f"{name}: {summary(swept)}\n")
        found += [f"{name}: {fault}" for fault in faults(swept)]
    for mode in "lazy", "eager":
        found += programs_that_fall_back(chips[-1], mode)
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main(sys.argv[1:])
