"""What a case needs of a machine, as pytest markers, and the auto-skip that compares the two.

Only absent hardware gives `skipped`. Present hardware that lacks something gives `unsupported`.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import pytest

from backends.spec import CAPABILITIES, Traits
from backends.spec import GiB as GiB
from backends.spec import MiB as MiB

DESCRIPTIONS = {
    "backend": "(*types): only for these device types, such as 'cuda' or 'rocm'",
    "devices": "(least): takes all the cards of the run at once, and needs this many",
    "dtype": "(*names): needs these dtypes; a parameter that holds a dtype adds this by itself",
    "memory": "(size): needs this many bytes on the card",
    "reserves": "(size): needs this many bytes on the card, of which it touches few and the host holds none",
    "capability": f"(*names): needs these of {', '.join(CAPABILITIES)}",
}

#: Most sweeps are in one dtype of each width. A card without it gets them in the one that it serves in instead.
SUBSTITUTES = {"bfloat16": "float16", "float8_e4m3fn": "float8_e4m3fnuz"}

#: No case takes more than this share of a card's memory.
MEMORY_SHARE = 0.5


def backend(*types: str) -> pytest.MarkDecorator:
    return pytest.mark.backend(*types)


def devices(least: int) -> pytest.MarkDecorator:
    return pytest.mark.devices(least)


def dtype(*names: str) -> pytest.MarkDecorator:
    return pytest.mark.dtype(*names)


def memory(size: int) -> pytest.MarkDecorator:
    return pytest.mark.memory(size)


def reserves(size: int) -> pytest.MarkDecorator:
    return pytest.mark.reserves(size)


def capability(*names: str) -> pytest.MarkDecorator:
    return pytest.mark.capability(*names)


@dataclass(frozen=True)
class Needs:
    """The sum of a case's markers."""

    backends: tuple[str, ...] = ()
    devices: int | None = None  #: None for a case that each card runs by itself.
    dtypes: tuple[str, ...] = ()
    memory: int = 0
    capabilities: tuple[str, ...] = ()
    reserved: int = 0

    @classmethod
    def of(cls, marks: Iterable[pytest.Mark]) -> "Needs":
        found: dict[str, tuple] = dict.fromkeys(DESCRIPTIONS, ())  # type: ignore[type-arg]
        for mark in marks:
            if mark.name in found:
                found[mark.name] += mark.args
        return cls(
            backends=found["backend"],
            devices=max(found["devices"], default=None),
            dtypes=found["dtype"],
            memory=max(found["memory"], default=0),
            capabilities=found["capability"],
            reserved=max(found["reserves"], default=0),
        )

    def unmet(self, device_type: str, cards: int, traits: Traits) -> str | None:
        """Why the case is `unsupported` on present hardware, or None if it can run."""
        if self.backends and device_type not in self.backends:
            return f"this case is for {' or '.join(self.backends)} devices, not {device_type}"
        if self.devices and cards < self.devices:
            return f"needs {self.devices} cards and this run has {cards}: widen --devices, or use a larger machine"
        for name in self.dtypes:
            if name not in traits.dtypes:
                return f"{traits.name} has no {name}: serve in another dtype"
        for name in self.capabilities:
            if name not in traits.capabilities:
                return f"needs {name!r}, but on {traits.name} {CAPABILITIES[name]}"
        # What the host only reserves takes none of its memory.
        size = max(self.memory, self.reserved) if device_type == "cpu" else self.memory + self.reserved
        if size > traits.memory * MEMORY_SHARE:
            return (
                f"needs {size / GiB:.1f} GiB, and a case takes at most {MEMORY_SHARE:.0%} of "
                f"the card's {traits.memory / GiB:.1f} GiB: use a larger card"
            )
        return None


def renamed(case_id: str, dtype: str, other: str) -> str:
    """The id of the same case in another dtype."""
    return re.sub(rf"={dtype}\b", f"={other}", case_id)


def absence(name: str) -> str:
    """Why every case of a backend is `skipped`."""
    return f"no trace of {name} hardware, its driver or its torch plugin: run on a machine that has it"
