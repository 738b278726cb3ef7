"""The source of the vendor's script: script.txt, filled in with the traced calls."""

from pathlib import Path
from string import Template

from torch import Tensor

from backends import registry
from conformance.commands.repro.reproduction import Reproduction
from conformance.device.tracing import Trace
from conformance.ops.declaration import Call
from conformance.ops.judge import BIAS_LIMIT, REPEATS
from reports.record import Mode

#: The script's exit status when it could not make the call.
CANNOT_RUN = 3
NOT_AS_RECORDED = "not the wrong result that was recorded; several are right, so let the suite judge this one"


def adapter_lines(call: Call, trace: Trace, mode: Mode, result: str) -> list[str]:
    if mode != "graph":
        function = "compiled" if mode == "compiled" else f"backend.{call.method}"
        return [f"{result} = {function}({trace.arguments})"]
    states = [name for name in call.op.in_place if isinstance(call[name], Tensor)]
    changed = f"[{', '.join([*trace.dummies, *states])}]"
    return [
        "# The graph is captured on other contents than it is replayed on.",
        f"kept = [t.clone() for t in {changed}]",
        *(f"{name}.copy_(constants[{number}])" for name, number in trace.dummies.items()),
        f"step = backend.statically(lambda: backend.{call.method}({trace.arguments}))",
        "step()",
        "replay = backend.capture(step)",
        f"for t, contents in zip({changed}, kept):",
        "    t.copy_(contents)",
        f"{result} = replay()",
    ]


def kernel_source(number: int, call: Call, trace: Trace, through_adapter: bool, mode: Mode) -> str:
    lines, variables = trace.lines, trace.outputs
    if through_adapter:
        returned = {name: f"returned_{name}" for name in call.returned}
        lines = adapter_lines(call, trace, mode, ", ".join(returned.values()) or "_")
        variables = variables | returned
    outputs = ", ".join(f"{name!r}: {variables.get(name)}" for name in call.outputs)
    head = f"def call_{number}(constants, {', '.join(trace.inputs)}):"
    return "\n    ".join([head, *trace.views, *lines, f"return {{{outputs}}}"])


def setup_lines(repro: Reproduction, through_adapter: bool) -> list[str]:
    if not through_adapter:
        first = repro.traces[0]
        imports = [f"__import__({plugin!a})" for plugin in first.plugins]
        return [*imports, f"device = torch.device({first.device!a})"]
    lines = [
        "from backends.registry import load",
        "",
        f"backend = load({registry.locate(repro.case.backend)!a})()",
        "backend.load()",
        "backend.acquire(0)",
        "device = backend.device",
    ]
    if repro.mode == "compiled":
        lines.append(f"compiled = backend.statically(backend.compile(backend.{repro.calls[0].method}))")
    return lines


def script(repro: Reproduction, through_adapter: bool) -> str:
    pairs = enumerate(zip(repro.calls, repro.traces, strict=True))
    kernels = [kernel_source(number, call, trace, through_adapter, repro.mode) for number, (call, trace) in pairs]
    names = ", ".join(f"call_{number}" for number in range(len(kernels)))
    needs_history = len(kernels) > 1 or repro.case.rule in ("effects.history", "effects.repeat")
    environment = {name: value for name, value in repro.variables.items() if name not in repro.secret_variables}
    return Template(Path(__file__).with_name("script.txt").read_text()).substitute(
        environment=ascii(environment),
        setup="\n    ".join(setup_lines(repro, through_adapter)),
        bias_limit=BIAS_LIMIT if repro.case.rule == "precision.bias" else None,
        raises=ascii(repro.exception),
        kernels="\n\n\n".join([*kernels, f"KERNELS = [{names}]"]),
        clear=ascii(NOT_AS_RECORDED if repro.is_a_choice else "right"),
        turns=REPEATS if needs_history else 1,
    )
