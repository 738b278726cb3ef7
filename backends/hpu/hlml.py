"""Gaudi's management library, through `pyhlml`. Asking it takes no card."""

import contextlib
import sys
from functools import cache
from typing import Any

from backends.spec import Reading, Unsupported

#: The sensor, the kinds of memory error and the counter that are asked for.
CHIP_SENSOR = 0
CORRECTED, UNCORRECTED = 0, 1
VOLATILE = 0
#: The status of a card that no longer answers.
CARD_LOST = 15


@cache
def library() -> Any:
    """pyhlml, started."""
    try:
        import pyhlml

        # It reports a missing library on stdout, where JSON may be going.
        with contextlib.redirect_stdout(sys.stderr):
            pyhlml.hlmlInit()
    except Exception as error:
        raise Unsupported(f"Gaudi telemetry needs habana-pyhlml and the driver's libhlml.so: {error}") from error
    return pyhlml


def ask(query: str, *arguments: object) -> Any:
    """An hlmlDevice answer, or None where the card, the release or this user's rights give none."""
    pyhlml = library()
    function = getattr(pyhlml, f"hlmlDevice{query}", None)
    if function is None:
        return None
    try:
        return function(*arguments)
    except pyhlml.HLMLError as error:
        if error.value == CARD_LOST:
            raise RuntimeError(f"a Gaudi card no longer answers (hlmlDevice{query}: {error})") from error
        return None


def handles() -> list[Any]:
    found = (ask("GetHandleByIndex", index) for index in range(ask("GetCount") or 0))
    return [handle for handle in found if handle is not None]


def module_id(node_name: str) -> str | None:
    """That of the card behind a compute node such as `accel0`."""
    for handle in handles():
        if f"accel{ask('GetMinorNumber', handle)}" == node_name:
            module = ask("GetModuleID", handle)
            if module is not None:
                return str(module)
    return None


def watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def telemetry(card_id: str) -> Reading:
    """Gaudi reports its own power cap but no outside brake. `errors` counts PCIe replays."""
    card = next((handle for handle in handles() if str(ask("GetModuleID", handle)) == card_id), None)
    if card is None:
        raise Unsupported(f"hlml lists no card with module id {card_id}")
    power = ask("GetPowerUsage", card)
    limit = ask("GetPowerManagementLimit", card)
    memory = ask("GetMemoryInfo", card)
    return Reading(
        watts=watts(power),
        limit_watts=watts(limit),
        celsius=ask("GetTemperature", card, CHIP_SENSOR),
        memory_used=None if memory is None else memory.used,
        memory_total=None if memory is None else memory.total,
        ecc_corrected=ask("GetTotalECCErrors", card, CORRECTED, VOLATILE),
        ecc_uncorrected=ask("GetTotalECCErrors", card, UNCORRECTED, VOLATILE),
        errors=ask("GetPCIEReplayCounter", card),
    )
