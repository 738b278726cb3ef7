"""The folder for the vendor: inputs, expected values, the stack, and a script."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

import msgspec
import torch
from torch import Tensor

import backends
from conformance.checks.kernel import BIAS_LIMIT, REPEATS
from conformance.harness.runtime import die_with_parent
from conformance.inputs.call import Call
from conformance.programs.tracing import Trace
from reports.record import Case, Stack

SCRIPT = "repro.py"


def expected_values(call: Call, case: Case) -> dict[str, Tensor]:
    """With the bound that the case broke."""
    expected = call.expected()
    want, bound = (torch.zeros(expected.grouped, dtype=torch.float64) for _ in range(2))
    for part in expected.parts:
        limit = part.bound + (0 if case.status == "degraded" else part.coarse())
        if part.keyless is not None and case.rule != "edges.no-key":
            limit = limit.masked_fill(part.keyless, torch.inf)
        want[part.where], bound[part.where] = part.want, limit
    return {
        "want": want.view(expected.shape),
        "bound": bound.view(expected.shape),
        "like": torch.zeros(0, dtype=expected.dtype),
    }


def kernel_source(number: int, call: Call, trace: Trace, through_adapter: bool) -> str:
    direct = f"result = backend.{call.op}({trace.arguments})"
    outputs = "result" if through_adapter else trace.outputs[0]
    if len(trace.outputs) > 1:
        outputs = f"torch.stack([{', '.join(trace.outputs)}])"
    body = [*trace.views, *([direct] if through_adapter else trace.lines), f"return {outputs}"]
    return "\n    ".join([f"def call_{number}(constants, {', '.join(trace.inputs)}):", *body])


def script(
    case: Case, calls: Sequence[Call], traces: Sequence[Trace], environment: dict[str, str], through_adapter: bool
) -> str:
    setup = f"device = torch.device({traces[0].device!r})"
    if through_adapter:
        setup = f"backend = load({case.backend!a})()\nbackend.load()\nbackend.acquire(0)\ndevice = backend.device"
    kernels = [kernel_source(n, *pair, through_adapter) for n, pair in enumerate(zip(calls, traces, strict=True))]
    return Template(Path(__file__).with_name("script.txt").read_text()).substitute(
        environment=ascii(environment),
        imports="from backends.registry import load"
        if through_adapter
        else "\n".join(f"import {p}" for p in traces[0].plugins),
        setup=setup,
        bias_limit=BIAS_LIMIT if case.rule == "precision.bias" else None,
        kernels="\n\n\n".join([*kernels, f"KERNELS = [{', '.join(f'call_{n}' for n in range(len(calls)))}]"]),
        turns=REPEATS if len(calls) > 1 or case.rule in ("effects.history", "effects.repeat") else 1,
        written=("k_cache", "v_cache") if calls[0].op == "write_kv_cache" else (),
    )


@dataclass(frozen=True)
class Runner:
    """Runs the script as the vendor will."""

    environment: dict[str, str]
    seconds: float

    def __call__(self, folder: Path) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-B", str(folder / SCRIPT)]
        # The user's own adapter is found where `conformance run` found it.
        path = os.pathsep.join(filter(None, [self.environment.get("PYTHONPATH"), os.getcwd()]))
        environment = self.environment | {"PYTHONPATH": path}
        return subprocess.run(
            command,
            env=environment,
            timeout=self.seconds,
            capture_output=True,
            errors="replace",
            preexec_fn=die_with_parent,
        )


def shows_fault(folder: Path, case: Case, runner: Runner) -> bool:
    """Whether the script goes wrong in the way that the case did."""
    try:
        done = runner(folder)
    except subprocess.TimeoutExpired:
        return case.status == "timeout"
    if case.status == "crashed":
        return done.returncode < 0 or not (done.returncode or done.stdout.endswith("right\n"))
    raised = case.message.removeprefix("the device raised ").partition("\n")[0]
    return "WRONG" in done.stdout or (done.returncode != 0 and raised[:40] in done.stderr)


def write(
    folder: Path,
    case: Case,
    stack: Stack,
    calls: Sequence[Call],
    traces: Sequence[Trace],
    environment: dict[str, str],
    runner: Runner,
) -> str:
    """Gives a line on what the script needs and whether it showed the fault."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save([{"inputs": trace.inputs, "constants": trace.constants} for trace in traces], folder / "inputs.pt")
    torch.save([expected_values(call, case) for call in calls], folder / "expected.pt")
    (folder / "stack.json").write_bytes(msgspec.json.format(msgspec.json.encode(stack)))
    (folder / SCRIPT).write_text(script(case, calls, traces, environment, False))
    state = f"{SCRIPT} shows the fault with only torch and the vendor's package."
    # Values that no traced op made, such as a result from outside torch, would only be a copy of the wrong answer.
    opaque = any(t.is_floating_point() and t.dim() for trace in traces for t in trace.constants)
    if opaque or not shows_fault(folder, case, runner):
        # The fault is in code that does not go through torch's dispatcher, such as a Triton kernel or the adapter.
        shutil.copytree(
            Path(backends.__file__).parent, folder / "backends", ignore=shutil.ignore_patterns("__pycache__")
        )
        (folder / SCRIPT).write_text(script(case, calls, traces, environment, True))
        shown = "shows" if shows_fault(folder, case, runner) else "did NOT show"
        state = f"torch's ops alone did not show the fault. Through the adapter {case.backend}, {SCRIPT} {shown} it."
    shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in traces[0].inputs.items())
    lines = [
        f"{case.id} is {case.status} on {case.backend}: {case.cause}",
        "",
        case.message,
        "",
        f"Inputs: {shapes}",
        state,
    ]
    lines += [
        f"Run it with: python {SCRIPT}",
        "expected.pt holds float64 values with a bound for each; stack.json, the versions.",
    ]
    (folder / "README.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return f"Inputs: {shapes}\n{state}"
