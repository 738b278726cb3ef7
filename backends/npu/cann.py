"""Chip families, and the CANN installation that has to match them."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from backends import machine
from backends.npu import signatures
from backends.spec import Finding


@dataclass(frozen=True)
class Family:
    name: str
    folder: str  #: Where the loader looks for this family's kernels.
    pattern: str  #: Its chips, as the runtime or npu-smi names them, without `Ascend`.
    bfloat16: bool


# The substring 910B decides nothing: with no digit after it, it is a first-generation chip.
FAMILIES = (
    Family("910", "ascend910", r"910(A|B|ProA|ProB|PremiumA)", bfloat16=False),
    Family("310P", "ascend310p", r"310P\w*", bfloat16=False),
    Family("310B", "ascend310b", r"310B\w*", bfloat16=False),
    Family("A2", "ascend910b", r"910B\d[\w-]*", bfloat16=True),
    Family("A3", "ascend910_93", r"910(_93\w*|C\w*)?", bfloat16=True),
    Family("950", "ascend950", r"950\w*", bfloat16=True),
)
#: The CANN releases that each torch-npu was published for. The `.postN` suffix selects them.
PAIRED = {
    "2.5.1": "8.1",
    "2.5.1.post1": "8.2",
    **dict.fromkeys(("2.7.1", "2.7.1.post1", "2.8.0"), "8.3"),
    **dict.fromkeys(("2.7.1.post2", "2.8.0.post2", "2.9.0"), "8.5"),
    **dict.fromkeys(("2.7.1.post4", "2.8.0.post4", "2.9.0.post2"), "9.0"),
    **dict.fromkeys(("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"), "9.1"),
}
USUAL_HOMES = ("/usr/local/Ascend/ascend-toolkit/latest", "/usr/local/Ascend/cann")
KERNEL_CONFIG = "built-in/op_impl/ai_core/tbe/kernel/config"


def family(soc: str) -> Family | None:
    """The family of a chip, by its runtime or npu-smi name. None for one that is not known."""
    name = re.sub(r"(?i)^ascend\s*", "", soc.strip())
    return next((entry for entry in FAMILIES if re.fullmatch(entry.pattern, name, re.IGNORECASE)), None)


def home() -> Path | None:
    named = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    candidates = [named] if named else list(USUAL_HOMES)
    return next((machine.path(name) for name in candidates if machine.exists(name)), None)


def package_release(name: str) -> str:
    """The version in `<home>/<arch>-linux/ascend_<name>_install.info`."""
    root = home()
    folders = machine.entries(root, r"\w+-linux") if root else []
    for folder in folders:
        if version := machine.setting(folder / f"ascend_{name}_install.info", "version"):
            return version
    return ""


def component_release(name: str) -> str:
    root = home()
    return machine.setting(root / name / "version.info", "version") if root else ""


def kernel_folders() -> list[Path]:
    """One folder per family that has kernels, in each place where the loader looks."""
    root = home()
    places = []
    if named := os.environ.get("ASCEND_OPP_PATH"):
        places.append(machine.path(named))
    elif root:
        places.append(root / "opp")
    if root:
        places.append(root / "opp_latest")
    return [folder for place in places for folder in machine.entries(place / KERNEL_CONFIG)]


def has_kernels(folder: Path) -> bool:
    """Whether one index loads: that of a split package, or the older single one."""
    for package in [*machine.entries(folder, r"ops_\w+"), folder]:
        try:
            if json.loads(machine.read(package / "binary_info_config.json")):
                return True
        except ValueError:
            continue
    return False


def kernels(soc: str) -> list[Finding]:
    """Check a chip against the installed kernels, and say which dtypes it lacks."""
    if (chip := family(soc)) is None:
        return []
    found = []
    folders = kernel_folders()
    if home() and not any(has_kernels(folder) for folder in folders if folder.name == chip.folder):
        others = ", ".join(sorted({folder.name for folder in folders if has_kernels(folder)})) or "none"
        found.append(signatures.KERNELS_MISSING.finding(f"{soc} needs kernels for {chip.folder}; installed: {others}"))
    if not chip.bfloat16:
        cause = "This chip family is not known to compute in bfloat16, which most checkpoints ask for."
        step = "Serve in float16 (`--dtype float16`), or use an Atlas A2 or A3."
        found.append(Finding("npu-no-bfloat16", cause, step, f"{soc} is of the {chip.name} family", "warning"))
    return found


def software() -> list[Finding]:
    return [*unloaded_scripts(), *plugin_problems(), *release_mismatches()]


def unloaded_scripts() -> list[Finding]:
    """The toolkit and NNAL each have a set_env.sh, which leaves these variables behind."""
    if home() is None:
        return [signatures.NO_TOOLKIT.finding("no toolkit was found")]
    if not os.environ.get("ASCEND_OPP_PATH"):
        return [signatures.NO_TOOLKIT.finding("ASCEND_OPP_PATH is not set")]
    if not os.environ.get("ATB_HOME_PATH"):
        return [signatures.NO_ATB.finding("ATB_HOME_PATH is not set", "warning")]
    return []


def plugin_problems() -> list[Finding]:
    if not machine.installed("torch_npu"):
        step = "Install the torch-npu release that is paired with this CANN and torch."
        return [Finding("npu-no-plugin", "This Python has no torch_npu package.", step)]
    plugin, torch = machine.package_version("torch-npu"), machine.package_version("torch")
    if plugin and torch and machine.release(plugin) != machine.release(torch):
        cause = "torch-npu was built for another version of torch."
        step = "Install the torch that it pins."
        return [Finding("npu-torch-mismatch", cause, step, f"torch-npu {plugin}, torch {torch}")]
    return []


def release_mismatches() -> list[Finding]:
    """The versions of the stack's layers, against each other."""
    plugin = machine.package_version("torch-npu")
    toolkit = package_release("toolkit")
    pairs = [
        (f"torch-npu {plugin} is for CANN", PAIRED.get(plugin.partition("+")[0], ""), toolkit),
        ("the kernels are for CANN", package_release("ops"), toolkit),
        ("the kernels are for operator package", component_release("opp_kernel"), component_release("opp")),
    ]
    cause = "Parts of the Ascend stack come from different CANN releases, so operators may be missing or fail."
    step = "Install the toolkit, kernels, NNAL and torch-npu of one release."
    return [
        Finding("npu-release-mismatch", cause, step, f"{claim} {wanted}; {actual} is installed", "warning")
        for claim, wanted, actual in pairs
        if wanted and actual and machine.release(wanted) != machine.release(actual)
    ]
