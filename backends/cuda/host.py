"""NVIDIA cards as the host sees them, through NVML. Nothing here imports torch or creates a context."""

import os
from functools import cache
from typing import Any

import pynvml as nvml

from backends import machine
from backends.cuda import signatures
from backends.rocm.build import torch_built_with
from backends.spec import Card, Finding, Reading, Unsupported

# Numbers from nvml.h: older bindings lack the names.
POWER_INSTANT = 186
#: The field for the time spent braked, from each driver on. It has moved, and the other number is a power setting.
BRAKE_TIME = {(580, 82): 271, (575,): 253}
POWER_BRAKE = 0x80
#: The member of an NVML value that each value type selects.
VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")
START_ERRORS = {
    nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: signatures.DRIVER_MISMATCH,
    nvml.NVML_ERROR_UNKNOWN: signatures.ACCESS_LOST,
    nvml.NVML_ERROR_GPU_IS_LOST: signatures.OFF_THE_BUS,
}


def traces() -> list[str]:
    if torch_built_with("hip"):
        return []  # Its `cuda` device is AMD's, whatever else the machine has.
    files = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/nvgpu", "/usr/lib/wsl/lib/libcuda.so.1")
    return machine.traces(machine.pci_devices("0x10de", ("0x0300", "0x0302")), files)


@cache
def start() -> None:
    nvml.nvmlInit()


def optional(query: Any, *arguments: object) -> Any:
    """An NVML answer, or None where the card or driver has none."""
    try:
        return query(*arguments)
    except nvml.NVMLError:
        return None


def handle(card_id: str) -> Any:
    start()
    return nvml.nvmlDeviceGetHandleByUUID(card_id)


def cards() -> list[Card]:
    """Every GPU that answers, in PCI order, whatever CUDA_VISIBLE_DEVICES says."""
    start()
    handles = (optional(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(nvml.nvmlDeviceGetCount()))
    return [
        Card(index, nvml.nvmlDeviceGetUUID(gpu), nvml.nvmlDeviceGetName(gpu))
        for index, gpu in enumerate(handles)
        if gpu is not None
    ]


def exclusive(card_id: str) -> bool:
    """Whether the card's compute mode admits one process only."""
    gpu = optional(handle, card_id)
    return gpu is not None and optional(nvml.nvmlDeviceGetComputeMode, gpu) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS


def toolkit() -> str:
    """The CUDA version of the installed torch, read without importing it."""
    return torch_built_with("cuda")


def versions() -> dict[str, str]:
    gpus = [handle(card.id) for card in optional(cards) or []]
    firmware = {optional(nvml.nvmlDeviceGetVbiosVersion, gpu) for gpu in gpus} - {None}
    built = toolkit()
    cudnn = built and machine.package_version(f"nvidia-cudnn-cu{built.partition('.')[0]}")
    return machine.known(
        driver=optional(nvml.nvmlSystemGetDriverVersion) or machine.read("/sys/module/nvidia/version"),
        firmware=", ".join(sorted(firmware)),
        toolkit=built,
        kernels=cudnn and f"cuDNN {cudnn}",
    )


def field(gpu: Any, field_id: int) -> Any:
    values = optional(nvml.nvmlDeviceGetFieldValues, gpu, [field_id])
    if values is None or values[0].nvmlReturn != nvml.NVML_SUCCESS:
        return None
    return getattr(values[0].value, VALUE_MEMBERS[values[0].valueType])


def brake_time(gpu: Any) -> Any:
    driver = machine.release(optional(nvml.nvmlSystemGetDriverVersion) or "")
    return next((field(gpu, number) for first, number in BRAKE_TIME.items() if driver >= first), None)


def telemetry(card_id: str) -> Reading:
    """`brake_count` is the time spent braked, in nanoseconds; `errors` counts PCIe replays."""
    try:
        gpu = handle(card_id)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
            raise RuntimeError(f"{card_id}: the GPU has fallen off the bus") from error
        raise Unsupported(f"NVML cannot read {card_id}: {error}") from error
    # The plain reading is a one-second average on recent cards, which hides bursts.
    power = field(gpu, POWER_INSTANT) or optional(nvml.nvmlDeviceGetPowerUsage, gpu)
    limit = optional(nvml.nvmlDeviceGetEnforcedPowerLimit, gpu)
    memory = optional(nvml.nvmlDeviceGetMemoryInfo, gpu)
    reasons = optional(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, gpu)
    corrected, uncorrected = (
        optional(nvml.nvmlDeviceGetTotalEccErrors, gpu, kind, nvml.NVML_VOLATILE_ECC)
        for kind in (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
    )
    return Reading(
        watts=None if power is None else power / 1000,
        limit_watts=None if limit is None else limit / 1000,
        celsius=optional(nvml.nvmlDeviceGetTemperature, gpu, nvml.NVML_TEMPERATURE_GPU),
        memory_used=None if memory is None else memory.used,
        memory_total=None if memory is None else memory.total,
        brake=None if reasons is None else bool(reasons & POWER_BRAKE),
        brake_count=brake_time(gpu),
        ecc_corrected=corrected,
        ecc_uncorrected=uncorrected,
        errors=optional(nvml.nvmlDeviceGetPcieReplayCounter, gpu),
    )


def why_no_nvml(error: nvml.NVMLError) -> Finding:
    # CUDA can work without NVML, as on Jetson or in a container with the compute capability alone.
    has_node = any(map(machine.exists, ("/dev/nvidiactl", "/dev/nvgpu", "/dev/dxg")))
    if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND and has_node:
        step = "Add `utility` to NVIDIA_DRIVER_CAPABILITIES, or install the driver's NVML library."
        return Finding("cuda-no-nvml", "NVML is missing, so there is no telemetry.", step, str(error), "warning")
    return START_ERRORS.get(error.value, signatures.NO_DEVICE).finding(f"NVML: {error}")


def findings() -> list[Finding]:
    try:
        present = cards()
    except nvml.NVMLError as error:
        return [why_no_nvml(error)]
    count = nvml.nvmlDeviceGetCount()
    if not present:
        return [signatures.NO_DEVICE.finding(f"NVML counts {count} GPUs and can open none")]
    found = []
    if len(present) != count:
        found.append(signatures.OFF_THE_BUS.finding(f"{len(present)} of {count} GPUs answer", "warning"))
    users = [
        (str(card.index), process.pid)
        for card in present
        for process in optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle(card.id)) or []
    ]
    return [
        *found,
        *machine.node_access(machine.entries("/dev", r"nvidia(\d+|ctl|-uvm)")),
        *visibility(present),
        *build(),
        *(finding for card in present for finding in health(card)),
        *machine.neighbours(users),
        *machine.shared_memory(len(present)),
    ]


def names_a_gpu(entry: str, present: list[Card]) -> bool:
    if entry.isdecimal():
        return int(entry) < len(present)
    if entry.startswith("GPU-"):
        return any(card.id.startswith(entry) for card in present)
    return entry.startswith("MIG-")


def visibility(present: list[Card]) -> list[Finding]:
    """CUDA reads the list up to its first entry that names no GPU."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is None:
        return []
    valid = [names_a_gpu(entry.strip(), present) for entry in value.rstrip(", ").split(",")]
    if all(valid):
        return []
    return [
        Finding(
            "cuda-visible-devices",
            "CUDA_VISIBLE_DEVICES has an entry that names no GPU, which hides that entry and all after it.",
            "List indices counted from 0 among the GPUs mounted here, or UUIDs from `nvidia-smi -L`; or unset it.",
            f"CUDA_VISIBLE_DEVICES={value!r} with {len(present)} GPUs",
            "warning" if valid[0] else "error",
        )
    ]


def build() -> list[Finding]:
    built, offered = toolkit(), optional(nvml.nvmlSystemGetCudaDriverVersion)
    if not built and (version := machine.package_version("torch")):
        cause = "The installed torch was built without CUDA."
        return [Finding("cuda-torch-build", cause, "Install a CUDA build of torch.", f"torch {version}")]
    # Minor versions are compatible, and a compat package can bridge a major one.
    if built and offered and machine.release(built)[0] > offered // 1000:
        evidence = f"torch needs CUDA {built}; the driver offers {offered // 1000}.{offered % 1000 // 10}"
        return [signatures.DRIVER_OLD.finding(evidence, "warning")]
    return []


def health(card: Card) -> list[Finding]:
    """Warnings only: one card's trouble leaves the others worth testing."""
    reading, name, found = telemetry(card.id), f"GPU {card.index}", []
    if optional(nvml.nvmlDeviceGetComputeMode, handle(card.id)) == nvml.NVML_COMPUTEMODE_PROHIBITED:
        found.append(signatures.BUSY.finding(f"{name} is in the prohibited compute mode", "warning"))
    if reading.ecc_uncorrected:
        found.append(signatures.MEMORY_FAULT.finding(f"{name}: {reading.ecc_uncorrected} uncorrected", "warning"))
    if reading.brake:
        found.append(signatures.BRAKE.finding(f"{name}: the power brake is on"))
    return found
