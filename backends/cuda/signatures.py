"""CUDA's known errors."""

from backends.signature import Signature


def xid(*numbers: int) -> str:
    return rf"nvrm: xid \([\w:.]{{0,30}}\): ({'|'.join(map(str, numbers))})\b"


NO_DEVICE = Signature(
    "cuda-no-device",
    "No GPU is usable: the NVIDIA driver is not loaded, or the container was given no GPU.",
    "Load the driver (`nvidia-smi` must work on the host), and start the container with `--gpus` or the resource "
    "nvidia.com/gpu.",
    (r"found no nvidia driver on your system", r"no cuda gpus are available", r"no cuda-capable device is detected"),
)
DRIVER_MISMATCH = Signature(
    "cuda-driver-mismatch",
    "The driver's libraries and its kernel module may differ in version.",
    "Reboot after a driver upgrade, and take stale compat libraries off the loader path.",
    (r"unsupported display driver / cuda driver combination", r"driver/library version mismatch"),
)
DRIVER_OLD = Signature(
    "cuda-driver-too-old",
    "The driver is older than the CUDA toolkit that this software was built with.",
    "Upgrade the driver, or use a build or image for an older CUDA.",
    (
        r"forward compatibility was attempted on non supported hw",
        r"ptx was compiled with an unsupported toolchain",
        r"driver version is insufficient for cuda runtime",
        r"nvidia driver on your system is too old",
    ),
)
ACCESS_LOST = Signature(
    "cuda-access-lost",
    "NVML cannot reach the GPUs. In a container that worked before, a systemd reload has probably removed its "
    "device access.",
    "Recreate the container, and add the /dev/char links for the GPU nodes on the host.",
    (r"failed to initialize nvml: unknown error",),
)
BUSY = Signature(
    "cuda-device-busy",
    "The GPU refuses this process. Its compute mode is probably exclusive, with another process on it, or prohibited.",
    "Keep one process per GPU, or have the mode reset with `nvidia-smi -c DEFAULT`.",
    (r"cuda-capable device.{0,12}?busy or unavailable",),
)
OFF_THE_BUS = Signature(
    "cuda-gpu-lost",
    "A GPU no longer answers on the PCI bus. Power delivery, heat or the slot may be at fault.",
    "Read the kernel log and the BMC's event log, check the power cables, and power-cycle the host.",
    (r"gpu has fallen off the bus", xid(79, 54)),
)
MEMORY_FAULT = Signature(
    "cuda-memory-errors",
    "A GPU has had memory errors that it could not correct.",
    "Drain and reset the GPU; if the errors return, have it replaced.",
    (r"uncorrectable ecc error encountered", xid(48, 64, 94, 95, 140)),
)
BRAKE = Signature(
    "cuda-power-brake",
    "Something outside the GPU, such as a power supply, is holding its clocks down.",
    "Read the BMC's event log, and check the supplies and the GPU's power cables.",
    (r"hw power brake slowdown : active",),
    "warning",
)

SIGNATURES = (
    OFF_THE_BUS,
    MEMORY_FAULT,
    Signature(
        "cuda-firmware-fault",
        "A GPU's firmware or NVLink reported a fault.",
        "Reset the GPU or reboot, and keep the output of nvidia-bug-report.sh.",
        (xid(62, 74, 119, 120),),
    ),
    Signature(
        "cuda-fabric-manager",
        "The GPUs are joined by NVSwitch and Fabric Manager is not running.",
        "Install nvidia-fabricmanager at the driver's version, and start it.",
        (r"system not yet initialized",),
    ),
    DRIVER_MISMATCH,
    DRIVER_OLD,
    ACCESS_LOST,
    BUSY,
    NO_DEVICE,
    Signature(
        "cuda-no-kernel-image",
        "A library may hold no code for this GPU's compute capability.",
        "Install or build it for that capability (TORCH_CUDA_ARCH_LIST).",
        (r"no kernel image is available for execution",),
    ),
    Signature(
        "cuda-ipc-denied",
        "Sharing expandable segments between processes may need ptrace rights, which this system denies.",
        "Try without expandable_segments in PYTORCH_CUDA_ALLOC_CONF.",
        (r"pidfd_getfd: operation not permitted",),
    ),
    BRAKE,
)
