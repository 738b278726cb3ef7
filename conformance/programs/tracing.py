"""Write down, as Python, the torch ops that a backend's method sends to the device."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.programs.kernels import Arguments, Bound
from conformance.programs.layouts import Sparse


@dataclass
class Trace:
    device: str
    plugins: tuple[str, ...]
    inputs: dict[str, Tensor]  #: Whole buffers, on the host.
    constants: list[Tensor] = field(default_factory=list)
    views: list[str] = field(default_factory=list)  #: The lines that make the kernel's arguments.
    arguments: str = ""
    lines: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


class Recorder(TorchDispatchMode):
    def __init__(self, trace: Trace, buffers: dict[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.lines = trace, trace.views
        # Holding each tensor keeps its id from being used again.
        self.names = {id(t): (name, t) for name, t in buffers.items()}

    def text(self, value: object) -> str:
        if isinstance(value, Tensor):
            if id(value) not in self.names:
                self.trace.constants.append(value.cpu().clone())
                where = "" if value.device.type == "cpu" else ".to(device)"
                number = len(self.trace.constants) - 1
                self.lines.append(f"c{number} = constants[{number}].clone(){where}")
                self.names[id(value)] = f"c{number}", value
            return self.names[id(value)][0]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, torch.device):
            return "device" if value.type == torch.device(self.trace.device).type else repr(str(value))
        return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)

    def call(self, args: Any, kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self.text, args), *(f"{name}={self.text(value)}" for name, value in kwargs.items())])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = self.call(args, kwargs or {})
        name = f"t{len(self.trace.views) + len(self.trace.lines)}"
        # Before the call, which may be the one that raises.
        self.lines.append(f"{name} = torch.ops.{func}({arguments})")
        result = func(*args, **kwargs or {})
        several = enumerate(result) if isinstance(result, list | tuple) else ()
        for text, value in [(name, result), *((f"{name}[{i}]", item) for i, item in several)]:
            if isinstance(value, Tensor):
                self.names[id(value)] = text, value
        return result


def record(backend: Any, op: str, args: Arguments, kwargs: Arguments, layouts: dict[str, str], run: bool) -> Trace:
    """Without `run`, for a call that takes its process down, only the arguments are traced."""
    raw = backend.raw
    placed = Bound(raw, op, args, kwargs, layouts).placed
    inputs = {name: p.sent.dense() if isinstance(p.sent, Sparse) else p.sent.clone() for name, p in placed.items()}
    trace = Trace(str(raw.device), raw.plugins, inputs)
    with Recorder(trace, {name: p.buffer for name, p in placed.items()}) as recorder:
        args, kwargs = (
            {n: placed[n].view(placed[n].buffer) if n in placed else v for n, v in g.items()} for g in (args, kwargs)
        )
        trace.arguments, recorder.lines, result = recorder.call(args.values(), kwargs), trace.lines, None
        caches = [recorder.text(args[name]) for name in ("k_cache", "v_cache")] if op == "write_kv_cache" else []
        try:
            result = getattr(raw, op)(*args.values(), **kwargs) if run else None
        except Exception as error:
            trace.lines.append(f"# The call raised {type(error).__name__} here.")
    # A result that no traced op made would be a copy of the wrong answer, and prove nothing.
    trace.outputs = caches or [recorder.names[id(result)][0] if id(result) in recorder.names else "None"]
    return trace
