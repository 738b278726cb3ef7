"""Gaudi cards as the host sees them. Nothing here imports torch or opens a compute node, which would take the card."""

import contextlib
import os
import re
from pathlib import Path

from backends import machine
from backends.hpu import hlml, signatures
from backends.spec import Card, Finding, Unsupported

VENDOR = "0x1da3"
DRIVER = "/sys/module/habanalabs"
NETWORK_MODULES = ("habanalabs_cn", "habanalabs_en", "habanalabs_ib")
MODULES = "HABANA_VISIBLE_MODULES"
MODULE = "HLS_MODULE_ID"
#: In a card's status. It resets after each release, so being in reset is no fault.
NOT_OPERATIONAL = re.compile("malfunction|disabled|needs", re.IGNORECASE)


def traces() -> list[str]:
    files: list[str | Path] = [DRIVER, *nodes()[:1]]
    return machine.traces(machine.pci_devices(VENDOR, ("0x",)), files, "habana_frameworks")


def attribute(node: Path, name: str) -> str:
    return machine.read(f"/sys/class/accel/{node.name}/device/{name}")


def control_node(node: Path) -> Path:
    return node.with_name(node.name.replace("accel", "accel_controlD"))


def nodes() -> list[Path]:
    """The mounted compute nodes. Other accelerators, such as a laptop's NPU, use the same folder."""
    return [
        node
        for node in machine.entries("/dev/accel", r"accel\d+")
        if attribute(node, "vendor") == VENDOR or machine.exists(control_node(node))
    ]


def module_id(node: Path) -> str | None:
    """Older drivers do not publish it in sysfs."""
    if module := attribute(node, "module_id"):
        return module
    with contextlib.suppress(Unsupported):
        return hlml.module_id(node.name)
    return None


def modules() -> dict[str, Path]:
    """Each mounted card's compute node, in order of module id."""
    found = {module: node for node in nodes() if (module := module_id(node)) is not None}
    return {module: found[module] for module in sorted(found, key=int)}


def cards() -> list[Card]:
    """Every mounted card, busy ones included, whatever HABANA_VISIBLE_MODULES says."""
    return [
        Card(index, module, attribute(node, "device_type") or "Gaudi")
        for index, (module, node) in enumerate(modules().items())
    ]


def held_module() -> str | None:
    """The module that this process holds. The runtime itself calls every card 0."""
    opened = machine.open_files()
    return next((module for module, node in modules().items() if node in opened), None)


def driver_version(mounted: list[Path]) -> str:
    version = machine.read(f"{DRIVER}/version")
    if not version and mounted:
        return attribute(mounted[0], "driver_ver")
    return version


def toolkit_version() -> str:
    """That of the graph compiler's Debian package."""
    packages = machine.read("/var/lib/dpkg/status")
    found = re.search(r"^Package: habanalabs-graph\n(?:.+\n)*?Version: (.+)", packages, re.MULTILINE)
    return found[1] if found else ""


def versions() -> dict[str, str]:
    mounted = nodes()
    firmware = {attribute(node, "cpucp_ver") for node in mounted} - {""}
    return machine.known(
        driver=driver_version(mounted),
        firmware=", ".join(sorted(firmware)),
        toolkit=toolkit_version(),
        plugin=machine.package_version("habana-torch-plugin"),
    )


def findings() -> list[Finding]:
    mounted = nodes()
    found = [*container_runtime(), *software()]
    if not mounted:
        driver = "loaded" if machine.exists(DRIVER) else "not loaded"
        return [signatures.NO_DEVICE.finding(f"no card in /dev/accel; the habanalabs module is {driver}"), *found]
    by_module = modules()
    return [
        *device_nodes(mounted),
        *visibility(list(by_module)),
        *found,
        *network(mounted),
        *held_cards(by_module),
        *broken_cards(by_module),
        *machine.shared_memory(len(mounted)),
    ]


def container_runtime() -> list[Finding]:
    if not (error := os.environ.get("HABANA_RUNTIME_ERROR")):
        return []
    cause = "The Habana container runtime met an error and started the container anyway."
    step = "Fix that error on the node, and recreate the container."
    return [Finding("hpu-container-runtime", cause, step, f"HABANA_RUNTIME_ERROR={error}", "warning")]


def software() -> list[Finding]:
    found = []
    stack = versions()
    driver = stack.get("driver")
    container = stack.get("plugin") or stack.get("toolkit")
    if not machine.installed("habana_frameworks"):
        step = "Use the Python of Intel's Gaudi image or installer; the bridge is not on PyPI."
        found.append(Finding("hpu-no-plugin", "This Python has no habana_frameworks package.", step))
    if driver and container and machine.release(driver) != machine.release(container):
        cause = "The Gaudi software and the driver are of different releases, which may make acquiring a card fail."
        step = "Use the container image of the driver's release."
        found.append(Finding("hpu-release-mismatch", cause, step, f"driver {driver}, software {container}", "warning"))
    wanted = machine.package_file("habana_frameworks", "torch/required_version.txt")
    torch = machine.package_version("torch")
    if wanted and torch and machine.release(wanted) != machine.release(torch):
        found.append(signatures.TORCH_MISMATCH.finding(f"the bridge needs torch {wanted}; {torch} is installed"))
    return found


def device_nodes(mounted: list[Path]) -> list[Finding]:
    missing = [machine.shown(control_node(node)) for node in mounted if not machine.exists(control_node(node))]
    found = machine.node_access(mounted)
    if missing:
        cause = "A card needs its control node as well as its compute node, and some are not mounted."
        step = "Mount both, or let the Habana container runtime do it."
        severity = machine.severity(len(missing) == len(mounted))
        found.append(Finding("hpu-control-node-missing", cause, step, ", ".join(missing), severity))
    return found


def visibility(mounted: list[str]) -> list[Finding]:
    found = []
    for name in (MODULES, MODULE):
        value = os.environ.get(name)
        if value is None or (name == MODULE and not value):
            continue
        entries = [entry.strip() for entry in value.split(",")]
        evidence = f"{name}={value!r}; mounted modules: {', '.join(mounted) or 'unknown'}"
        if not all(entry.isdecimal() for entry in entries):
            found.append(signatures.VISIBILITY.finding(evidence))
        elif mounted and {str(int(entry)) for entry in entries} - set(mounted):
            # The runtime may still fall back on any free card.
            found.append(signatures.VISIBILITY.finding(evidence, "warning"))
    return found


def network(mounted: list[Path]) -> list[Finding]:
    """First-generation Gaudi needs none of this, and a sandbox that hides /sys/module cannot be judged."""
    is_first_generation = attribute(mounted[0], "device_type").split()[:1] == ["GAUDI"]
    if is_first_generation or not machine.exists(DRIVER):
        return []
    if missing := [name for name in NETWORK_MODULES if not machine.exists(f"/sys/module/{name}")]:
        cause = "Some of the driver's kernel modules are not loaded, which may make acquiring fail with status 26."
        step = "Load them on the host with modprobe."
        return [Finding("hpu-modules-missing", cause, step, ", ".join(missing), "warning")]
    if not machine.entries("/dev/infiniband", r"uverbs\d+"):
        return [signatures.NO_INFINIBAND.finding("no uverbs node in /dev/infiniband", "warning")]
    return []


def held_cards(by_module: dict[str, Path]) -> list[Finding]:
    holders = machine.holders(by_module.values())
    held = [
        f"module {module}: {machine.describe(holders[node])}"
        for module, node in by_module.items()
        if node in holders and not machine.is_suite(holders[node])
    ]
    if not held:
        return []
    cause = "Other processes hold cards, and a Gaudi card belongs to one process at a time."
    step = "End them, or list only free modules in HABANA_VISIBLE_MODULES."
    return [Finding("hpu-card-held", cause, step, "; ".join(held), "warning")]


def broken_cards(by_module: dict[str, Path]) -> list[Finding]:
    states = {module: attribute(node, "status") for module, node in by_module.items()}
    down = [f"module {module}: {state}" for module, state in states.items() if NOT_OPERATIONAL.search(state)]
    if not down:
        return []
    cause = "The driver reports cards that are not operational."
    step = "Read the kernel log, then reload the driver or power-cycle the host."
    return [Finding("hpu-card-down", cause, step, "; ".join(down), "warning")]
