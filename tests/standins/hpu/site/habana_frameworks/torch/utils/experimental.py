from enum import IntEnum

from .._stand_in import card


class synDeviceType(IntEnum):
    synDeviceGaudi = 2
    synDeviceGaudi2 = 4
    synDeviceGaudi3 = 5


def _get_device_type():
    return synDeviceType[f"synDevice{card.NAME.title()}"].value
