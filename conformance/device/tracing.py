"""Write down, as Python, the torch ops that a backend's method sends to the device."""

import contextlib
import io
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.device.calling import PlacedCall
from conformance.device.watched import Watched
from conformance.ops import steps
from conformance.ops.declaration import Call
from conformance.oracle.tensors import Sparse, dense

#: A tensor; or for one that is only reserved, its `shape`, its live `blocks` and their `content`.
Saved = Tensor | dict[str, Any]


def saved(t: Tensor | Sparse) -> Saved:
    if isinstance(t, Sparse) and t.fill is None:
        return {"shape": list(t.shape), "blocks": t.ids.clone(), "content": t.content.clone()}
    return dense(t).clone()


@dataclass
class Trace:
    device: str
    plugins: tuple[str, ...]
    inputs: dict[str, Saved]  #: Whole buffers, on the host.
    constants: list[Tensor] = field(default_factory=list)
    views: list[str] = field(default_factory=list)  #: The lines that make the kernel's arguments.
    arguments: str = ""
    lines: list[str] = field(default_factory=list)
    #: The variable that holds each output. One that no traced op made has none.
    outputs: dict[str, str] = field(default_factory=dict)
    #: What the call gave, for an op that has several right results.
    results: dict[str, Tensor] = field(default_factory=dict)
    #: For a graph: the buffers that hold something else while it is captured, each with the index of that constant.
    dummies: dict[str, int] = field(default_factory=dict)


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
        by_text = {name: result}
        if isinstance(result, list | tuple):
            by_text = {f"{name}[{number}]": item for number, item in enumerate(result)}
        for text, value in by_text.items():
            if isinstance(value, Tensor):
                self.names[id(value)] = text, value
        return result


def record(backend: Watched, call: Call, run: bool, dummy: steps.Dummy) -> bytes:
    """A saved `Trace`, since code must not be masked as text is.

    Without `run`, for a call that takes its process down, only the arguments are traced. So it is in a mode other
    than eager, which only the adapter can enter.
    """
    kernel = PlacedCall(backend, call)
    inputs = {name: saved(placed.sent) for name, placed in kernel.placed.items()}
    trace = Trace(str(backend.device), backend.plugins, inputs)
    with Recorder(trace, {name: placed.buffer for name, placed in kernel.placed.items()}) as recorder:
        viewed = call.given(**{name: placed.view(placed.buffer) for name, placed in kernel.placed.items()})
        trace.arguments = recorder.call(viewed.args.values(), viewed.kwargs)
        outputs = {name: viewed[name] for name in call.op.in_place}
        kernel.on_device, recorder.lines = viewed, trace.lines
        try:
            if run and backend.mode == "eager":
                outputs |= kernel.launch(watched=False)
        except Exception as error:
            trace.lines.append(f"# The call raised {type(error).__name__!a} here.")
    if backend.mode == "graph":
        for name, t in steps.dummies(call, dummy).items():
            trace.dummies[name] = len(trace.constants)
            trace.constants.append(kernel.placed[name].as_buffer(t).clone())
    trace.outputs = {name: recorder.names[id(t)][0] for name, t in outputs.items() if id(t) in recorder.names}
    if call.op.for_choice:
        if run and backend.mode != "eager":
            with contextlib.suppress(Exception):
                outputs |= kernel.take(kernel.prepare(dummy))
        trace.results = {name: backend.to_host(t) for name, t in outputs.items() if isinstance(t, Tensor)}
    file = io.BytesIO()
    torch.save(trace, file)  # Plain pickle cannot restore fp8.
    return file.getvalue()
