"""Check the type of what an adapter says of a machine.

A wrong answer, or a missing `device_type`, stops the run with one line that names it. During a case, that case is
`not-run`.
"""

from dataclasses import asdict, is_dataclass
from typing import Any

import msgspec

from backends.spec import Card, Finding, Memory, Reading, Traits
from reports.record import Mode

#: What each member that describes a machine has to give.
ANSWERS: dict[str, Any] = {
    "device_type": str,
    "revision": int,
    "plugins": tuple[str, ...],
    "serving_modes": tuple[Mode, ...],
    **dict.fromkeys(["simulated", "is_host", "forkable", "group_times_out"], bool),
    **dict.fromkeys(["acquire_seconds", "release_seconds"], float),
    **dict.fromkeys(["traces", "modes", "host_fallbacks"], list[str]),
    **dict.fromkeys(["environment", "pin", "rank_environment"], dict[str, str]),
    "cards": list[Card],
    "stack": dict[str, Any],
    "preflight": list[Finding],
    "held": str,
    "traits": Traits,
    "memory": Memory,
    "telemetry": Reading,
    "documented_limit": str | None,
}


class AdapterSlip(Exception):
    """The adapter does not keep to the interface. That says nothing of the card."""


def unpacked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [unpacked(item) for item in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


def checked(name: str, value: object) -> Any:
    try:
        answer = msgspec.convert(unpacked(value), ANSWERS[name])
    except msgspec.ValidationError as error:
        raise AdapterSlip(f"the adapter's `{name}` is wrong: {error}") from None
    # Ids reach the record as they are.
    if name in ("cards", "preflight", "held", "modes", "device_type"):
        for item in answer if isinstance(answer, list) else [answer]:
            if not str(getattr(item, "id", item)).isprintable():
                raise AdapterSlip(f"the adapter's `{name}` is wrong: an id has a control character")
    return answer


def ask(adapter: object, name: str) -> Any:
    """A member of an adapter, or of its class, that gives only what `ANSWERS` allows."""
    member = getattr(adapter, name)
    if callable(member):
        return lambda *args: checked(name, member(*args))
    return checked(name, member)
