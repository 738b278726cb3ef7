"""The simulated machine, as `CONFORMANCE_SIM` describes it: `cards=2,memory=1024`."""

import os
from dataclasses import dataclass

#: Like Gaudi's module ids, none equals its index.
IDS = ("5", "3", "7", "6", "1", "0", "2", "4")


@dataclass(frozen=True)
class Machine:
    cards: int = 4
    memory: int = 8192  #: MiB on each card.

    @classmethod
    def read(cls) -> "Machine":
        text = os.environ.get("CONFORMANCE_SIM", "")
        try:
            pairs = [item.strip().lower().split("=") for item in text.split(",") if item.strip()]
            machine = cls(**{name: int(value) for name, value in pairs})
        except (TypeError, ValueError):
            raise ValueError(f"CONFORMANCE_SIM={text!r} is not a list such as cards=2,memory=1024") from None
        if not 0 <= machine.cards <= len(IDS):
            raise ValueError(f"CONFORMANCE_SIM: cards must be 0 to {len(IDS)}")
        return machine
