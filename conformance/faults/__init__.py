"""Planted faults and correct variants. Each is a backend: `--backend conformance.faults:NAME`."""

from typing import Any


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and "__" in name:
        from conformance.faults.specimen import specimens

        if name in specimens():
            return specimens()[name].backend()
    raise AttributeError(name)
