"""Run a program in several device processes at once, as the ranks of a group do, and blame the first to go wrong."""

import select
import time
from collections.abc import Sequence
from typing import Any

from conformance.device.server import Program
from conformance.harness.device import Device
from conformance.harness.errors import DeviceFault


def together(
    devices: Sequence[Device], program: Program, each: Sequence[Sequence[Any]], allowance: float | None = None
) -> list[Any]:
    """Run a program in every rank, each with its own arguments, and give the results in rank order."""
    for device, args in zip(devices, each, strict=True):
        device.submit(program, *args, allowance=allowance)
    return gather(devices, allowance)


def next_to_answer(waiting: list[Device], allowance: float | None) -> Device:
    """If none answers in time, the first, which then meets its time limit."""
    by_connection = {device.process.wire.connection: device for device in waiting}
    seconds = min(device.seconds_left for device in waiting) if allowance is None else allowance
    start = time.monotonic()
    ready, _, _ = select.select(list(by_connection), [], [], max(0.0, seconds))
    if allowance is None:
        for device in waiting:
            device.seconds_left -= time.monotonic() - start
    return by_connection[ready[0]] if ready else waiting[0]


def gather(devices: Sequence[Device], allowance: float | None = None) -> list[Any]:
    """The first rank to go wrong ends them all, since its peers would only wait for it and then take the blame."""
    waiting = list(devices)
    results = {}
    try:
        while waiting:
            device = next_to_answer(waiting, allowance)
            waiting.remove(device)
            results[device] = device.result()
    except Exception as ending:
        try:
            if isinstance(ending, DeviceFault) and ending.status == "error":
                # A peer's death reaches the others as a mere error, and sometimes first.
                for device in waiting:
                    if device.process.wait(0.05):
                        device.result()
        finally:
            for device in devices:
                device.process.kill()
        raise
    return [results[device] for device in devices]
