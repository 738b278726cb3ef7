import shutil

import pytest

from backends import Unsupported
from backends.npu import NpuBackend, cann, host, smi

HOME = "/usr/local/Ascend/ascend-toolkit/latest"
CONFIG = f"{HOME}/opp/built-in/op_impl/ai_core/tbe/kernel/config"
INDEX = '{"SwiGlu": {"binaryList": []}}'
HEAD = """\
+------------------------------------------------------------------------------+
| npu-smi 24.1.0                 Version: 24.1.0                               |
+--------------+--------------+------------------------------------------------+
| NPU   Name   | Health       | Power(W)    Temp(C)       Hugepages-Usage(page)|
| Chip         | Bus-Id       | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)    |
+==============+==============+================================================+
"""
A2 = """\
| 4     910B3  | OK           | 91.5        41            0    / 0             |\x20
| 0            | 0000:C1:00.0 | 0           0    / 0      20480/ 65536         |\x20
+==============+==============+================================================+
| 6     910B3  | OK           | 102.0       47            0    / 0             |
| 0            | 0000:02:00.0 | 100         0    / 0      3000 / 65536         |
"""
FIRST_GENERATION = "| 2 910B | OK | 70.2 36 0 / 0 |\n| 0 | 0000:41:00.0 | 0 2000 / 15137 3 / 32768 |\n"
PROCESSES = """\
| NPU     Chip | Process id   | Process name   | Process memory(MB)            |
| No running processes found in NPU 6                                          |
| 4       0    | 4242         | python3.10     | 17000                         |
| 4       0    | 4243         | python3.10     | 100                           |
"""
LAYOUTS = {
    "A2": (A2 + PROCESSES, [(4, 0, "910B3", 91.5, 41, 20480, 65536), (6, 0, "910B3", 102, 47, 3000, 65536)]),
    "two memories, spaces collapsed": (FIRST_GENERATION, [(2, 0, "910B", 70.2, 36, 3, 32768)]),
    "two chips on a card": (
        "| 7  Ascend910 | OK | 160.1  33  0 / 0 |\n| 0  14  | 0000:9C:00.0 | 0  0 / 0  3100 / 65536 |\n+---+\n"
        "| 7  Ascend910 | OK | -      35  0 / 0 |\n| 1  15  | 0000:9E:00.0 | 0  0 / 0  10000/ 65536 |",
        [(7, 0, "Ascend910", 160.1, 33, 3100, 65536), (7, 1, "Ascend910", None, 35, 10000, 65536)],
    ),
    "no HBM": (
        "| 32768  310P3 | Alarm | NA  57  15 / 15 |\n| 1  1 | NA | 0  1500 / 43693 |\n",
        [(32768, 1, "310P3", None, 57, 1500, 43693)],
    ),
    "id and name in two cells": (
        "| 3 | Ascend950PR | OK | 200.5  55  0 / 0 |\n|   |   | 0000:91:00.0 | 0  0 / 0  4400  / 86016 |\n",
        [(3, 0, "Ascend950PR", 200.5, 55, 4400, 86016)],
    ),
}


def install_smi(box, table, mapping=""):
    script = f"#!/bin/sh\nif [ \"$2\" = -m ]; then cat <<'END'\n{mapping}\nEND\nelse cat <<'END'\n{table}\nEND\nfi\n"
    box.write("/usr/local/bin/npu-smi", script).chmod(0o755)


@pytest.fixture
def ascend(box, monkeypatch):
    for node in ("davinci4", "davinci6", "davinci_manager", "devmm_svm", "hisi_hdc"):
        box.write(f"/dev/{node}")
    box.write("/usr/local/Ascend/driver/version.info", "Version=24.1.0\nascendhal_version=7.35\n")
    box.write(f"{HOME}/aarch64-linux/ascend_toolkit_install.info", "innerversion=V100\nversion=8.3.RC1\n")
    box.write(f"{CONFIG}/ascend910b/binary_info_config.json", INDEX)
    box.package("torch", "2.7.1+cpu", {})
    box.package("torch-npu", "2.7.1", {"torch_npu/__init__.py": ""})
    install_smi(box, HEAD + A2)
    for name, value in {"ASCEND_HOME_PATH": HOME, "ASCEND_OPP_PATH": f"{HOME}/opp", "ATB_HOME_PATH": "/atb"}.items():
        monkeypatch.setenv(name, value)
    return box


def verdicts(soc=None):
    return {finding.id: finding.severity for finding in host.findings(soc)}


def as_printed(chip):
    reading = chip.reading
    memory = reading.memory_used / 2**20, reading.memory_total / 2**20
    return chip.card, chip.chip, chip.name, reading.watts, reading.celsius, *memory


@pytest.mark.parametrize(("table", "expected"), LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_layout_of_npu_smi(table, expected, newline):
    chips = smi.chips((HEAD + table).replace("\n", newline))
    assert [as_printed(chip) for chip in chips] == expected


def test_telemetry_is_by_logical_id(ascend):
    mapping = "\tNPU ID  Chip ID  Chip Logic ID  Chip Name\n\t4  0  1  Ascend 910B3\n\t4  1  -  Mcu\n\t6  0  0  Ascend"
    install_smi(ascend, HEAD + A2, mapping)
    assert [host.telemetry(id).watts for id in "01"] == [102, 91.5]
    with pytest.raises(Unsupported, match="logical id 4"):
        host.telemetry("4")


@pytest.mark.parametrize(
    ("names", "folder"),
    [
        ("Ascend910B 910B Ascend910ProB 910PremiumA", "ascend910"),
        ("Ascend910B1 910B2C Ascend910B4-1", "ascend910b"),
        ("Ascend910_9391 Ascend910 910C1", "ascend910_93"),
        ("Ascend310P3", "ascend310p"),
        ("310B4", "ascend310b"),
        ("Ascend950PR_9599", "ascend950"),
        ("xxx Ascend960", None),
    ],
)
def test_families(names, folder):
    assert {getattr(cann.family(name), "folder", None) for name in names.split()} == {folder}


def test_a_healthy_server(ascend):
    assert verdicts() == {}
    assert host.versions() == {"driver": "24.1.0", "toolkit": "8.3.RC1", "plugin": "2.7.1"}


def test_a_huawei_server_with_a_toolkit_is_no_trace(box):
    box.pci("0000:00:08.0", "0x19e5", "0x060400")
    box.pci("0000:7d:00.0", "0x19e5", "0x020000")
    box.write(f"{CONFIG}/ascend910b/binary_info_config.json", INDEX)
    assert host.traces() == []
    box.pci("0000:c1:00.0", "0x19e5", "0x120000")
    assert host.traces() == ["a card is on the PCI bus at 0000:c1:00.0"]


def test_kernels_for_another_family(ascend):
    install_smi(ascend, HEAD + FIRST_GENERATION)
    assert verdicts() == {"npu-kernels-missing": "error", "npu-no-bfloat16": "warning"}
    assert host.findings()[0].evidence == "910B needs kernels for ascend910; installed: ascend910b"
    assert verdicts("Ascend910B3") == {}


def test_a_damaged_index_and_a_split_package(ascend):
    ascend.write(f"{CONFIG}/ascend910b/binary_info_config.json", INDEX[:9])
    assert verdicts() == {"npu-kernels-missing": "error"}
    ascend.write(f"{CONFIG}/ascend910b/ops_nn/binary_info_config.json", INDEX)
    assert verdicts() == {}


def test_versions_that_disagree(ascend):
    ascend.write(f"{HOME}/aarch64-linux/ascend_toolkit_install.info", "version=8.5.0\n")
    shutil.rmtree(ascend.site / "torch-2.7.1+cpu.dist-info")
    ascend.package("torch", "2.8.0", {})
    assert verdicts() == {"npu-torch-mismatch": "error", "npu-release-mismatch": "warning"}


@pytest.mark.parametrize(("toolkit", "expected"), [("9.1.0", {}), ("9.0.0", {"npu-release-mismatch": "warning"})])
def test_a_late_post_release_has_its_own_cann(ascend, toolkit, expected):
    ascend.write(f"{HOME}/aarch64-linux/ascend_toolkit_install.info", f"version={toolkit}\n")
    for old in ascend.site.glob("torch*.dist-info"):
        shutil.rmtree(old)
    ascend.package("torch", "2.9.0", {})
    ascend.package("torch-npu", "2.9.0.post6", {})
    assert verdicts() == expected


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("", "expandable_segments:True"),
        ("page_size:1g", "page_size:1g,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
        ("max_split_size_mb:64", "max_split_size_mb:64"),
    ],
)
def test_segments_are_expandable_unless_the_user_rules_that_out(monkeypatch, given, used):
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", given)
    assert NpuBackend.environment()["PYTORCH_NPU_ALLOC_CONF"] == used


@pytest.mark.parametrize(
    ("unset", "expected"),
    [("ASCEND_OPP_PATH", {"npu-toolkit-not-loaded": "error"}), ("ATB_HOME_PATH", {"npu-atb-not-loaded": "warning"})],
)
def test_a_script_that_was_not_sourced(ascend, monkeypatch, unset, expected):
    monkeypatch.delenv(unset)
    assert verdicts() == expected


@pytest.mark.parametrize(
    ("value", "severity"),
    [
        ("0,1", None),
        ("1", None),
        ("1,0", "error"),
        ("0,0", "error"),
        ("", "error"),
        ("4", "error"),
        ("0, 1", "warning"),
        ("0,2", "warning"),
        ("0,7,1", "warning"),
        ("1,0,7", "error"),
    ],
)
def test_visible_devices(ascend, monkeypatch, value, severity):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", value)
    assert verdicts().get("npu-visible-devices") == severity


@pytest.mark.parametrize(("node", "severity"), [("davinci_manager", "error"), ("hisi_hdc", "warning")])
def test_a_missing_node(ascend, node, severity):
    (ascend.root / "dev" / node).unlink()
    assert verdicts() == {"npu-no-device": severity}


@pytest.mark.parametrize(
    ("output", "id"),
    [
        (HEAD + A2.replace("OK   ", "Alarm"), "npu-unhealthy"),
        (HEAD + A2 + PROCESSES, "card-in-use"),
        ("dcmi module initialize failed. ret is -8005", "npu-device-occupied"),
    ],
)
def test_what_npu_smi_reports(ascend, output, id):
    install_smi(ascend, output)
    assert verdicts() == {id: "warning"}
