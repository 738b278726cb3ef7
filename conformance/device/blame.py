"""Whose fault it is when a call fails or falls back to the host: the vendor's, or that of an op that we chose.

The suite and its own adapters gather, pad, mask and copy on the way to a kernel. An engine may do that with other ops,
so a helper's failure says nothing of the vendor's kernel.
"""

import re
import traceback
from collections.abc import Collection, Iterable

from backends.diagnosis import diagnose
from conformance.device.watched import Watched
from reports.faults import tells_of_device_fault

#: The arithmetic that is under test wherever it runs, since an engine's composition needs it too.
ARITHMETIC = re.compile(
    r".*(mm|matmul|linear|attention|norm|softmax|conv|int4pack).*|silu|gelu|relu|sigmoid|softplus|tanh"
    r"|add|sub|mul|div|neg|abs|round|pow|square|r?sqrt|exp|log|clamp.*|mean|sum|amax"
    r"|uniform|exponential|random|multinomial"
)
COPIES = {"to", "to_copy", "copy", "copy_from"}
#: By method, the further ops that engines make it of.
ALSO_TESTED = {
    "write_kv_cache": {"index_put", "index_put_impl", "index_copy"},
    "top_k": {"topk"},
    "route": {"topk"},
    "sample": {"sort", "topk", "cumsum", "argmax"},
    **dict.fromkeys(["cast", "quantize", "to_device", "to_host"], COPIES),
}
#: How torch and its plugins name an op for which a device has no kernel.
NO_KERNEL = re.compile(r"could not run|not (yet |currently )?(implemented|supported)|fall ?back", re.IGNORECASE)
NAMED_OP = re.compile(r"aten::(\w+)|Node: (\w+?)(?:_\d+)? requires")
OWN_ADAPTERS = "backends."


def is_helper(op: str, methods: Iterable[str]) -> bool:
    """Whether this is one of torch's ops, and none that these methods are there to test."""
    import torch  # Only now: it must wait for a process's variables.

    name = op.removeprefix("aten::").partition(".")[0]
    plain = name.strip("_")
    tested = {each for method in methods for each in (method, *ALSO_TESTED.get(method, ()))}
    # The namespace also holds TorchScript's classes, such as `Generator`.
    is_an_op = name.islower() and hasattr(torch.ops.aten, name)
    return is_an_op and plain not in tested and not ARITHMETIC.fullmatch(plain)


def are_ours(backend: Watched, methods: Iterable[str]) -> bool:
    """What somebody else's override calls is that adapter's kernel, whatever the op."""
    members = [getattr(type(backend.raw), name, None) for name in (*methods, "attend")]
    return all(getattr(member, "__module__", "").startswith(OWN_ADAPTERS) for member in members)


def doubt(what: str) -> str:
    return f"the suite or its adapter may be at fault, and not the vendor's kernel: {what}"


def of_fallbacks(backend: Watched, ops: Collection[str], methods: Collection[str]) -> str | None:
    """What to say if only our helpers ran on the host."""
    tested = set(methods) - {"to_device", "to_host"} or methods
    if are_ours(backend, tested) and all(is_helper(op, tested) for op in ops):
        return doubt(f"its helper op {', '.join(ops)} ran on the host")
    return None


def of_error(backend: Watched, error: Exception) -> str | None:
    """What to say if this error is that of a helper, or of a slip in our own code."""
    text = f"{type(error).__name__}: {error}"
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    methods = backend.watched & {backend.op, *(frame.f_code.co_name for frame in frames)}
    if tells_of_device_fault(text) or not are_ours(backend, methods):
        return None
    if NO_KERNEL.search(text) and (named := NAMED_OP.search(text)):
        op = named[1] or named[2]
        return doubt(f"its helper op {op} has no kernel on this device: {text}") if is_helper(op, methods) else None
    modules = [str(frame.f_globals.get("__name__")) for frame in frames]
    # Elsewhere, as in acquiring a card, a plain op is just where the device's own trouble shows.
    is_in_a_call = backend.op or "conformance.device.placing" in modules
    # Another adapter may have handed our code something wrong, and a known error has a known cause.
    if not is_in_a_call or not type(backend.raw).__module__.startswith(OWN_ADAPTERS) or diagnose(text):
        return None
    return of_our_last_statement(error, modules, methods)


def of_our_last_statement(error: Exception, modules: list[str], methods: Collection[str]) -> str | None:
    """`modules` are those of the traceback's frames."""
    last = max(number for number, name in enumerate(modules) if name.startswith((OWN_ADAPTERS, "conformance.")))
    place = traceback.extract_tb(error.__traceback__)[last]
    statement = place.line or ""
    calls = re.findall(r"(\w+)\(", statement)
    in_a_helper = calls and "@" not in statement and all(is_helper(call, methods) for call in calls)
    lacks_a_name = last == len(modules) - 1 and isinstance(error, AttributeError | NameError | ImportError)
    if in_a_helper or lacks_a_name:
        return doubt(f"`{statement}` in {modules[last]} raised {type(error).__name__}: {error}")
    return None
