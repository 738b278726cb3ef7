"""Gaudi cards as the host sees them. Nothing here imports torch or opens a compute node, which would take the card."""

import contextlib
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from backends import machine
from backends.hpu import signatures
from backends.spec import Card, Finding, Reading, Unsupported

VENDOR = "0x1da3"
NETWORK_MODULES = ("habanalabs_cn", "habanalabs_en", "habanalabs_ib")
# Arguments of the hlml calls.
CHIP_SENSOR, CORRECTED, UNCORRECTED, VOLATILE = 0, 0, 1, 0
CARD_LOST = 15


def traces() -> list[str]:
    files: list[str | Path] = ["/sys/module/habanalabs", *nodes()[:1]]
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


@cache
def library() -> Any:
    """pyhlml, started."""
    try:
        import pyhlml

        # It reports a missing library on stdout, where JSON may be going.
        with contextlib.redirect_stdout(sys.stderr):
            pyhlml.hlmlInit()
    except Exception as error:
        raise Unsupported(f"Gaudi telemetry needs habana-pyhlml and the driver's libhlml.so: {error}") from error
    return pyhlml


def ask(query: str, *arguments: object) -> Any:
    """An hlmlDevice answer, or None where the card, the release or this user's rights give none."""
    hlml = library()
    try:
        return getattr(hlml, f"hlmlDevice{query}")(*arguments) if hasattr(hlml, f"hlmlDevice{query}") else None
    except hlml.HLMLError as error:
        if error.value == CARD_LOST:
            raise RuntimeError(f"a Gaudi card no longer answers (hlmlDevice{query}: {error})") from error
        return None


def handles() -> list[Any]:
    found = (ask("GetHandleByIndex", index) for index in range(ask("GetCount") or 0))
    return [handle for handle in found if handle is not None]


def module_id(node: Path) -> str | None:
    """Older drivers do not publish it in sysfs."""
    if module := attribute(node, "module_id"):
        return module
    with contextlib.suppress(Unsupported):
        for handle in handles():
            if (
                f"accel{ask('GetMinorNumber', handle)}" == node.name
                and (module := ask("GetModuleID", handle)) is not None
            ):
                return str(module)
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


def versions() -> dict[str, str]:
    mounted = nodes()
    graph = re.search(
        r"^Package: habanalabs-graph\n(?:.+\n)*?Version: (.+)", machine.read("/var/lib/dpkg/status"), re.M
    )
    return machine.known(
        driver=machine.read("/sys/module/habanalabs/version")
        or "".join(attribute(n, "driver_ver") for n in mounted[:1]),
        firmware=", ".join(sorted({attribute(node, "cpucp_ver") for node in mounted} - {""})),
        toolkit=graph[1] if graph else None,
        plugin=machine.package_version("habana-torch-plugin"),
    )


def telemetry(card_id: str) -> Reading:
    """Gaudi reports its own power cap but no outside brake. `errors` counts PCIe replays."""
    card = next((handle for handle in handles() if str(ask("GetModuleID", handle)) == card_id), None)
    if card is None:
        raise Unsupported(f"hlml lists no card with module id {card_id}")
    power, limit, memory = (ask(query, card) for query in ("GetPowerUsage", "GetPowerManagementLimit", "GetMemoryInfo"))
    return Reading(
        watts=None if power is None else power / 1000,
        limit_watts=None if limit is None else limit / 1000,
        celsius=ask("GetTemperature", card, CHIP_SENSOR),
        memory_used=None if memory is None else memory.used,
        memory_total=None if memory is None else memory.total,
        ecc_corrected=ask("GetTotalECCErrors", card, CORRECTED, VOLATILE),
        ecc_uncorrected=ask("GetTotalECCErrors", card, UNCORRECTED, VOLATILE),
        errors=ask("GetPCIEReplayCounter", card),
    )


def findings() -> list[Finding]:
    mounted = nodes()
    found = [*container_runtime(), *software()]
    if not mounted:
        driver = "loaded" if machine.exists("/sys/module/habanalabs") else "not loaded"
        return [signatures.NO_DEVICE.finding(f"no card in /dev/accel; the habanalabs module is {driver}"), *found]
    by_module = modules()
    return [
        *device_nodes(mounted),
        *visibility(list(by_module)),
        *found,
        *network(mounted),
        *availability(by_module),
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
    driver, container = stack.get("driver"), stack.get("plugin") or stack.get("toolkit")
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
    for name in ("HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"):
        if (value := os.environ.get(name)) is None or (name, value) == ("HLS_MODULE_ID", ""):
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
    if not machine.exists("/sys/module/habanalabs") or attribute(mounted[0], "device_type").split()[:1] == ["GAUDI"]:
        return []
    if missing := [name for name in NETWORK_MODULES if not machine.exists(f"/sys/module/{name}")]:
        cause = "Some of the driver's kernel modules are not loaded, which may make acquiring fail with status 26."
        return [
            Finding("hpu-modules-missing", cause, "Load them on the host with modprobe.", ", ".join(missing), "warning")
        ]
    if not machine.entries("/dev/infiniband", r"uverbs\d+"):
        return [signatures.NO_INFINIBAND.finding("no uverbs node in /dev/infiniband", "warning")]
    return []


def availability(by_module: dict[str, Path]) -> list[Finding]:
    found = []
    holders = machine.holders(by_module.values())
    held = [
        f"module {module}: {machine.describe(holders[node])}"
        for module, node in by_module.items()
        if node in holders and not machine.is_suite(holders[node])
    ]
    if held:
        cause = "Other processes hold cards, and a Gaudi card belongs to one process at a time."
        step = "End them, or list only free modules in HABANA_VISIBLE_MODULES."
        found.append(Finding("hpu-card-held", cause, step, "; ".join(held), "warning"))
    # A card resets after each release, so being in reset is no fault.
    states = {module: attribute(node, "status") for module, node in by_module.items()}
    if down := [
        f"module {m}: {state}" for m, state in states.items() if re.search("(?i)malfunction|disabled|needs", state)
    ]:
        cause = "The driver reports cards that are not operational."
        step = "Read the kernel log, then reload the driver or power-cycle the host."
        found.append(Finding("hpu-card-down", cause, step, "; ".join(down), "warning"))
    return found
