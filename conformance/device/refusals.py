"""Telling a call that was turned down from a device that has gone wrong. Nothing here imports torch."""

from backends.diagnosis import FAULTS, diagnose
from reports.faults import tells_of_device_fault


def is_device_fault(error: str, output: str = "") -> bool:
    """Whether the device cannot be trusted: an error says so in general words, or either text in a vendor's."""
    known = diagnose(f"{error}\n{output}")
    return tells_of_device_fault(error) or any(finding.id in FAULTS for finding in known)
