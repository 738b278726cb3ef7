"""torch-xla on its CPU runtime: a lazy device that nobody here wrote. docs/findings.md reproduces each defect."""

import os
import subprocess
import sys

import pytest

from backends.xla import XlaBackend

pytestmark = pytest.mark.heavy("xla")

MUST_FIND = {
    ("uniform_", "random.high"),
    ("exponential_", "random.exponential-ends"),
    ("exponential_", "form.result"),
    ("stock_generator", "random.stock"),
    ("swiglu", "precision.float32"),
    ("swiglu", "range.serving"),
    ("geglu", "precision.float32"),
    ("quantize", "range.nan"),
    ("swiglu", "range.nan"),
    ("to_device", "copy.exact"),
    ("linear", "precision.bound"),
    ("cast", "precision.float32"),
    ("", "sharing.out-of-memory"),
    ("exponential_", "random.resolution"),
}
#: The same defects, as other cases meet them.
MAY_FIND = {("swiglu", "range.float32"), ("linear", "precision.float32")}
DEFECTIVE = ["generator/*exponential_*", "generator/never_high/*", "swiglu/e*", "matmul/linear/dtype=float16,*k=53248"]
DEFECTIVE += ["matmul/cast/dtype=float32,to=float8_e4m3fn", "matmul/core_linear/*", "sharing/out_of_memory"]
DEFECTIVE += ["attention/nan*/dtype=bfloat16,op=write_kv_cache"]  # Its write changes the bits of a NaN, as it may.
DEFECTIVE += ["swiglu/steps/*limit=7.0*"]
#: The inherited kernels must keep these on the device, and their graphs small.
SOUND = ["matmul/quantize/*power_of_two=true,recipe=wide", "matmul/dequant/*recipe=exact,scheme=mxfp4,*"]
SOUND += ["moe/empty/*op=route", "sampling/*empty/*", "recurrent/*lengths=32769"]


def test_the_suite_finds_the_known_defects_and_no_others(cli):
    # Compiling each shape is slow, so the default depth runs only where the defects are.
    depths = [["--depth", "smoke"], [word for case in DEFECTIVE + SOUND for word in ("--case", case)]]
    runs = [cli.run("--backend", "xla", *words, PJRT_DEVICE="CPU") for words in depths]
    cases = [case for run in runs for case in run.cases]
    found = {(case.op, case.rule) for case in cases if case.status not in ("passed", "unsupported")}
    assert [run.status for run in runs] == [1, 1]
    assert {case.status for case in cases} == {"passed", "degraded", "failed", "unsupported"}
    assert MUST_FIND <= found <= MUST_FIND | MAY_FIND
    assert {case.dtype for case in cases if case.op in ("swiglu", "linear") and case.status == "failed"} == {"float16"}


MANY_SHAPES = """
import torch, torch_xla
for size in range(1, 401):
    result = torch.ones(size).to("xla").softmax(0)
    torch_xla.sync(wait=True)
    if size in (1, 100, 300, 400):
        print(len(open("/proc/self/maps").readlines()))
"""


def test_compiled_shapes_do_not_use_up_the_memory_mappings():
    environment = os.environ | XlaBackend.environment() | {"PJRT_DEVICE": "CPU"}
    counts = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=environment).split()
    start, early, late, end = map(int, counts)
    assert end - late < (early - start) / 4
