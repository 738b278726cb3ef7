"""What every vendor's host checks share: files, the PCI bus, processes and tools. Nothing here imports torch."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from backends.spec import Finding, MiB

#: Names a folder that stands in for `/`. Results gathered under it are labelled simulated.
STAND_IN = "CONFORMANCE_STAND_IN"
TOOL_SECONDS = 15
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
#: The `conformance` command, or one of its device processes. Arguments are separated by NUL.
SUITE_COMMAND = re.compile(r"(^|[/\0])conformance\0(run|doctor|selftest|repro)\b|from conformance\.harness\.")
DOCKER_SHARED_MEMORY = 64 * MiB


def is_stand_in() -> bool:
    return bool(os.environ.get(STAND_IN))


def root() -> Path:
    return Path(os.environ.get(STAND_IN) or "/").resolve()


def path(name: str | Path) -> Path:
    """Where an absolute name lies on the machine under test."""
    base = root()
    return Path(name) if Path(name).is_relative_to(base) else base / str(name).lstrip("/")


def shown(file: Path) -> str:
    """The inverse of `path`, for messages."""
    return str("/" / file.relative_to(root()))


def exists(name: str | Path) -> bool:
    # Unlike Path.exists, this is False where a parent folder may not be entered.
    return os.path.exists(path(name))


def read(name: str | Path) -> str:
    """A small file's text, or nothing where it is absent or unreadable."""
    try:
        return path(name).read_text("utf-8-sig", "replace").strip()
    except OSError:
        return ""


def entries(folder: str | Path, pattern: str = ".*") -> list[Path]:
    """The entries whose whole name matches, with 9 before 10."""
    try:
        found = [entry for entry in path(folder).iterdir() if re.fullmatch(pattern, entry.name)]
    except OSError:
        return []
    return sorted(found, key=lambda entry: (len(entry.name), entry.name))


def setting(name: str | Path, key: str) -> str:
    """A value from a file of `key=value` lines."""
    found = re.search(rf"^{key}=(.*)$", read(name), re.MULTILINE | re.IGNORECASE)
    return found[1].strip('" ') if found else ""


def known(**versions: str | None) -> dict[str, str]:
    return {key: version for key, version in versions.items() if version}


def release(version: str) -> tuple[int, ...]:
    """The major and minor number of a version."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def installed(package: str) -> bool:
    return find_spec(package) is not None


def package_version(distribution: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def package_file(package: str, name: str) -> str:
    """The text of a file in an installed package, which is not imported. Nothing where either is absent."""
    spec = find_spec(package)
    files = [Path(folder, name) for folder in (spec and spec.submodule_search_locations) or []]
    return next((file.read_text(errors="replace").strip() for file in files if file.is_file()), "")


def pci_devices(vendor: str, classes: tuple[str, ...]) -> list[str]:
    """Bus addresses. The class matters: the same vendors also make bridges and network cards."""
    return [
        device.name
        for device in entries("/sys/bus/pci/devices")
        if read(device / "vendor") == vendor and read(device / "class").startswith(classes)
    ]


def traces(addresses: list[str], files: Iterable[str | Path], plugin: str | None = None) -> list[str]:
    """Describe the cards on the bus, the driver files that exist, and the plugin if it is installed."""
    found = [f"a card is on the PCI bus at {', '.join(addresses)}"] if addresses else []
    found += [f"{shown(path(file))} exists" for file in files if exists(file)]
    return found + ([f"the {plugin} package is installed"] if plugin and installed(plugin) else [])


def tool(name: str, *arguments: str) -> str | None:
    """What a vendor's tool prints, whatever its exit status. None where it is not installed."""
    folders = [str(path(folder)) for folder in ("/usr/local/bin", "/usr/local/sbin", "/usr/bin")]
    if not is_stand_in():
        folders = os.get_exec_path() + folders
    program = shutil.which(name, path=os.pathsep.join(folders))
    if program is None:
        return None
    try:
        done = subprocess.run(
            [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=TOOL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (done.stdout + done.stderr).decode(errors="replace")


def open_files(process: int | str = "self") -> set[Path]:
    found = set()
    for descriptor in entries(f"/proc/{process}/fd"):
        try:
            found.add(path(os.readlink(descriptor)))
        except OSError:
            continue  # Closed since the listing.
    return found


def holders(nodes: Iterable[Path]) -> dict[Path, int]:
    """The process that has each node open, as far as this user and PID namespace may see."""
    wanted = set(nodes)
    processes = entries("/proc", r"\d+") if wanted else []
    return {node: int(process.name) for process in processes for node in open_files(process.name) & wanted}


def is_suite(pid: int) -> bool:
    """Whether a process is this one or belongs to a conformance run. Runs take turns through leases."""
    if pid == os.getpid():
        return True
    while pid > 1:
        if SUITE_COMMAND.search(read(f"/proc/{pid}/cmdline")):
            return True
        parent = re.search(r"^PPid:\s*(\d+)", read(f"/proc/{pid}/status"), re.MULTILINE)
        pid = int(parent[1]) if parent else 0
    return False


def describe(pid: int) -> str:
    name = read(f"/proc/{pid}/comm")
    return f"process {pid} ({name})" if name else f"process {pid}"


def neighbours(users: Iterable[tuple[str, int]]) -> list[Finding]:
    """Report the (card, pid) pairs that a driver lists for shareable cards, less the suite's own."""
    # In a container the driver gives the host's PIDs, so a process with torch may itself be one that it cannot see.
    may_be_unseen = "torch" in sys.modules

    def is_ours(pid: int) -> bool:
        return is_suite(pid) if exists(f"/proc/{pid}") else may_be_unseen

    others = [f"card {card}: {describe(pid)}" for card, pid in users if not is_ours(pid)]
    if not others:
        return []
    cause = "Other processes are using a card, so its free memory can change under a run."
    return [Finding("card-in-use", cause, "Stop them, or choose idle cards.", "; ".join(others), "warning")]


def severity(certain: bool) -> Literal["error", "warning"]:
    """An error fails the preflight case, so it is kept for machines that cannot work."""
    return "error" if certain else "warning"


def node_access(nodes: list[Path]) -> list[Finding]:
    """Judged by permissions alone: opening a compute node would take the card."""
    denied = [shown(node) for node in nodes if not os.access(node, os.R_OK | os.W_OK)]
    if not denied:
        return []
    return [
        Finding(
            "device-node-denied",
            "This user may not open some device nodes.",
            "Join the group that owns them (`ls -l` shows it; in a container, `--group-add`).",
            ", ".join(denied),
            severity(len(denied) == len(nodes)),
        )
    ]


def shared_memory(cards: int) -> list[Finding]:
    """Only work that spans cards goes through /dev/shm."""
    if cards < 2 or not exists("/dev/shm"):
        return []
    usage = shutil.disk_usage(path("/dev/shm"))
    # An unlimited tmpfs reports a size of 0.
    if not usage.total or usage.free > DOCKER_SHARED_MEMORY:
        return []
    return [
        Finding(
            "shared-memory-small",
            "/dev/shm has little room, so workers on several cards may fail to start or to exchange data.",
            "Use `--ipc=host` or a larger `--shm-size`; in Kubernetes, `hostIPC: true` or a Memory emptyDir there.",
            f"{usage.free // MiB} of {usage.total // MiB} MiB free",
            "warning",
        )
    ]
