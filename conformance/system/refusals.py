"""Telling a call that was turned down from a device that has gone wrong. Nothing here imports torch."""

from backends.diagnosis import FAULTS, diagnose
from reports.faults import tells_of_device_fault


def is_device_fault(error: str) -> bool:
    """Whether an error says that the device cannot be trusted: in general words, or in a vendor's known ones."""
    return tells_of_device_fault(error) or any(found.id in FAULTS for found in diagnose(error))
