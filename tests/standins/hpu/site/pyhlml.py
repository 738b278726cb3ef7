"""Stand-in for habana-pyhlml: milliwatts, bytes, opaque handles, and errors that carry only a code."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

UNINITIALISED, INVALID_ARGUMENT, NOT_SUPPORTED = 1, 2, 3
_server = {}


class HLMLError(Exception):
    def __init__(self, value):
        super().__init__(f"HLML Error with code {value}")
        self.value = value


def hlmlInit():
    description = Path(os.environ["CONFORMANCE_STAND_IN"], "server.json")
    if not description.exists():
        print("Failed to load libhlml")
        raise HLMLError(UNINITIALISED)
    _server.update(json.loads(description.read_text()))


def hlmlDeviceGetCount():
    if not _server:
        raise HLMLError(UNINITIALISED)
    return len(_server["modules"])


def hlmlDeviceGetHandleByIndex(index):
    if not 0 <= index < hlmlDeviceGetCount():
        raise HLMLError(INVALID_ARGUMENT)
    return SimpleNamespace(index=index)


def hlmlDeviceGetModuleID(device):
    return _server["modules"][device.index]


def hlmlDeviceGetMinorNumber(device):
    return device.index


def hlmlDeviceGetPowerUsage(device):
    return 220_000 + 1500 * device.index


def hlmlDeviceGetPowerManagementLimit(device):
    return 850_000


def hlmlDeviceGetTemperature(device, sensor_type):
    return 36 + device.index + 10 * sensor_type


def hlmlDeviceGetMemoryInfo(device):
    idle = 672 * 2**20
    return SimpleNamespace(used=idle, free=_server["memory"] - idle, total=_server["memory"])


def hlmlDeviceGetTotalECCErrors(device, error_type, counter_type):
    return ((3, 40), (0, 1))[error_type][counter_type]


def hlmlDeviceGetPCIEReplayCounter(device):
    raise HLMLError(NOT_SUPPORTED)
