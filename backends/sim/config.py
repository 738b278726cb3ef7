"""The simulated machine, as `CONFORMANCE_SIM` describes it: `cards=2,delay=0.5,fault=no-device-generator`."""

import os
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


@cache
def parse(text: str) -> Machine:
    """A mistake is the user's, and so a usage error rather than a broken backend."""
    given: dict[str, Any] = {}
    for item in filter(str.strip, text.lower().split(",")):
        name, _, value = (part.strip() for part in item.partition("="))
        if name in CHOICES:
            given[name] = (*given.get(name, ()), *(part.strip() for part in value.split("+")))
            valid, wanted = set(given[name]) <= set(CHOICES[name]), f"{name} is one of {', '.join(CHOICES[name])}"
        elif name in NUMBERS:
            kind, least, most = NUMBERS[name]
            wanted = f"{name} is a {'whole ' * (kind is int)}number from {least} to {most}"
            try:
                given[name] = kind(value)
                valid = least <= given[name] <= most
            except ValueError:
                valid = False
        else:
            valid, wanted = False, f"the switches are {', '.join([*NUMBERS, *CHOICES])}"
        if not valid:
            raise UnknownBackend(f"CONFORMANCE_SIM has {item.strip()[:80]!r}, but {wanted}")
    return Machine(**given)
