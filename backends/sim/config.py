"""The simulated machine, as `CONFORMANCE_SIM` describes it: `cards=2,delay=0.5,fault=no-device-generator`."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from backends.registry import UnknownBackend

#: Like Gaudi's module ids, none equals its index.
IDS = ("5", "3", "7", "6", "1", "0", "2", "4")
#: Each is named for the diagnosis that it must get.
FAULTS = (
    "hpu-acquire-failed",
    "no-device-generator",
    "memory-charged-to-neighbour",
    "npu-kernels-missing",
    "power-supply-trip",
)
WAYS = ("process", "spawn", "ray")
NUMBERS = {"cards": (int, 0, len(IDS)), "memory": (int, 1, 1 << 20), "delay": (float, 0, 3600)}
CHOICES = {"fault": FAULTS, "way": WAYS}


@dataclass(frozen=True)
class Machine:
    cards: int = 4
    memory: int = 8192  #: MiB on each card.
    delay: float = 0.0  #: Seconds for which a card resets once its last holder is gone.
    fault: tuple[str, ...] = ()
    way: tuple[str, ...] = ("spawn", "ray")  #: The ways of acquiring that `hpu-acquire-failed` breaks.

    @staticmethod
    def read() -> "Machine":
        return parse(os.environ.get("CONFORMANCE_SIM", ""))


def mistake(item: str, wanted: str) -> UnknownBackend:
    """It is the user's, and so a usage error rather than a broken backend."""
    return UnknownBackend(f"CONFORMANCE_SIM has {item.strip()[:80]!r}, but {wanted}")


def choices(item: str, name: str, value: str) -> tuple[str, ...]:
    chosen = tuple(part.strip() for part in value.split("+"))
    if not set(chosen) <= set(CHOICES[name]):
        raise mistake(item, f"{name} is one of {', '.join(CHOICES[name])}")
    return chosen


def number(item: str, name: str, value: str) -> Any:
    kind, least, most = NUMBERS[name]
    with suppress(ValueError):
        if least <= kind(value) <= most:
            return kind(value)
    noun = "whole number" if kind is int else "number"
    raise mistake(item, f"{name} is a {noun} from {least} to {most}")


@cache
def parse(text: str) -> Machine:
    given: dict[str, Any] = {}
    for item in filter(str.strip, text.lower().split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        if name in CHOICES:
            given[name] = given.get(name, ()) + choices(item, name, value)
        elif name in NUMBERS:
            given[name] = number(item, name, value)
        else:
            raise mistake(item, f"the switches are {', '.join([*NUMBERS, *CHOICES])}")
    return Machine(**given)
