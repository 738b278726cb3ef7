"""Ascend devices as the host sees them. Nothing here imports torch or starts the runtime."""

import os
import re
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from backends import machine
from backends.diagnosis import diagnose
from backends.npu import cann, signatures, smi
from backends.spec import Finding, Reading, Unsupported

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"
DRIVER_INFO = "/usr/local/Ascend/driver/version.info"
MANAGER = "/dev/davinci_manager"
HELPER_NODES = ("/dev/devmm_svm", "/dev/hisi_hdc")


def nodes() -> list[Path]:
    return machine.entries("/dev", r"davinci\d+")


def traces() -> list[str]:
    files: list[str | Path] = [DRIVER_INFO, MANAGER, *nodes()[:1]]
    return machine.traces(machine.pci_devices("0x19e5", ("0x1200",)), files, "torch_npu")


def versions() -> dict[str, str]:
    return machine.known(
        driver=machine.setting(DRIVER_INFO, "version"),
        firmware=machine.setting("/usr/local/Ascend/firmware/version.info", "version"),
        toolkit=cann.package_release("toolkit"),
        kernels=cann.package_release("ops") or cann.component_release("opp_kernel"),
        plugin=machine.package_version("torch-npu"),
    )


@cache
def logical_ids(root: Path) -> dict[tuple[int, int], int]:
    """Each call of npu-smi is slow, so the answer is kept for the machine at `root`."""
    return smi.logical_ids(machine.tool("npu-smi", "info", "-m") or "")


def telemetry(card_id: str) -> Reading:
    """By logical id. Where two chips share a card, the first reports the power of both and the second none."""
    text = machine.tool("npu-smi", "info")
    if text is None:
        raise Unsupported("Ascend telemetry needs npu-smi: mount /usr/local/bin/npu-smi into the container")
    ids = logical_ids(machine.root())
    # The runtime counts the mounted chips from 0, whatever their card ids.
    chips = sorted(smi.chips(text), key=lambda chip: ids.get((chip.card, chip.chip), 0))
    if not card_id.isdecimal() or int(card_id) >= len(chips):
        raise Unsupported(f"npu-smi lists {len(chips)} devices, so none with the logical id {card_id}")
    return chips[int(card_id)].reading


def findings(soc: str | None = None) -> list[Finding]:
    """`soc` is the runtime's name for the chip. Without it, the names that npu-smi prints are used."""
    text = machine.tool("npu-smi", "info") or ""
    chips = smi.chips(text)
    mounted = nodes()
    names = [soc] if soc else sorted({chip.name for chip in chips})
    # With no table, npu-smi has printed its own error. The runtime may work all the same.
    complaints = [] if chips else [replace(finding, severity="warning") for finding in diagnose(text)]
    return [
        *device_nodes(mounted),
        *(finding for name in names for finding in cann.kernels(name)),
        *cann.software(),
        *visibility(len(mounted)),
        *complaints,
        *health(chips),
        *machine.neighbours(smi.processes(text)),
        *machine.shared_memory(len(mounted)),
    ]


def device_nodes(mounted: list[Path]) -> list[Finding]:
    missing = [] if mounted else ["/dev/davinciN"]
    missing += [node for node in (MANAGER, *HELPER_NODES) if not machine.exists(node)]
    if not missing:
        return machine.node_access(mounted)
    # Not every chip has the helper nodes.
    severity = machine.severity(not mounted or MANAGER in missing)
    return [signatures.NO_DEVICE.finding(f"missing: {', '.join(missing)}", severity)]


def visibility(count: int) -> list[Finding]:
    value = os.environ.get(VISIBLE)
    if value is None or not count:
        return []
    # The runtime reads the list up to the first stray character or unknown id. What it has read must ascend.
    match = re.match(r"\d+(,\d+)*", value)
    readable = match[0] if match else ""
    listed = [int(entry) for entry in readable.split(",") if entry]
    taken = list(takewhile(lambda id: id < count, listed))
    none_left = not taken or taken != sorted(set(taken))
    some_lost = taken != listed or readable != value.rstrip(", ")
    if not (none_left or some_lost):
        return []
    evidence = f"{VISIBLE}={value!r} with {count} devices"
    return [signatures.VISIBILITY.finding(evidence, machine.severity(none_left))]


def health(chips: list[smi.Chip]) -> list[Finding]:
    unwell = [f"card {chip.card} chip {chip.chip}: {chip.health}" for chip in chips if chip.health != "OK"]
    if not unwell:
        return []
    step = "Read the error codes with `npu-smi info -t health -i CARD`."
    return [Finding("npu-unhealthy", "npu-smi reports chips that are not healthy.", step, "; ".join(unwell), "warning")]
