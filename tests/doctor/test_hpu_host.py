import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from backends import Card, Unsupported
from backends.hpu import hlml, host
from backends.spec import Reading
from tests.standins.hpu.server import HERE, OLD, Server


@pytest.fixture
def gaudi(box, monkeypatch):
    Server(OLD, "GAUDI2", modules=(5, 2)).lay_out(box.root)
    (box.root / "proc").unlink()
    box.package("habana-torch-plugin", OLD, {"habana_frameworks/__init__.py": ""})
    shutil.copy(HERE / "site/pyhlml.py", box.site)
    hlml.library.cache_clear()
    yield box
    hlml.library.cache_clear()
    sys.modules.pop("pyhlml", None)


def verdicts():
    return {finding.id: finding.severity for finding in host.findings()}


def test_a_healthy_server(gaudi):
    assert verdicts() == {}
    assert len(host.traces()) == 4
    assert host.cards() == [Card(0, "2", "GAUDI2"), Card(1, "5", "GAUDI2")]
    gaudi.write("/var/lib/dpkg/status", "Package: habanalabs-graph\nSection: x\nVersion: 1.19.1-26\n\nPackage: z\n")
    assert host.versions() == {"driver": "1.19.1-0a1b2c3", "toolkit": "1.19.1-26", "plugin": OLD}


def test_another_vendors_accel_node_is_no_trace(box):
    box.write("/dev/accel/accel0")
    box.write("/sys/class/accel/accel0/device/vendor", "0x8086")
    assert host.traces() == []


def test_module_ids_come_from_hlml_where_sysfs_has_none(gaudi):
    shutil.rmtree(gaudi.root / "sys/class")
    assert {module: node.name for module, node in host.modules().items()} == {"2": "accel1", "5": "accel0"}


def test_the_held_module_is_that_of_the_open_compute_node(gaudi):
    (gaudi.root / "proc").symlink_to("/proc")
    with open(gaudi.root / "dev/accel/accel_controlD1"):
        assert host.held_module() is None
        with open(gaudi.root / "dev/accel/accel0"):
            assert host.held_module() == "5"


def test_telemetry_is_by_module_id_and_in_watts(gaudi):
    assert hlml.telemetry("2") == Reading(221.5, 850, 37, 672 * 2**20, 2**32, ecc_corrected=3, ecc_uncorrected=0)
    with pytest.raises(Unsupported, match="module id 0"):
        hlml.telemetry("0")


def test_a_missing_library_leaves_stdout_alone(gaudi, capsys):
    (gaudi.root / "server.json").unlink()
    with pytest.raises(Unsupported, match="libhlml"):
        hlml.telemetry("2")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("removed", "expected"),
    [
        ("dev/accel/*", {"hpu-no-device": "error"}),
        ("dev/accel/accel_controlD*", {"hpu-control-node-missing": "error"}),
        ("dev/accel/accel_controlD1", {"hpu-control-node-missing": "warning"}),
        ("dev/infiniband/*", {"hpu-infiniband-missing": "warning"}),
        ("sys/module/habanalabs_ib", {"hpu-modules-missing": "warning"}),
    ],
)
def test_missing_files(gaudi, removed, expected):
    for number, file in enumerate(list(gaudi.root.glob(removed))):
        file.rename(gaudi.root / str(number))
    assert verdicts() == expected


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("HABANA_VISIBLE_MODULES", "5, 2", {}),
        ("HABANA_VISIBLE_MODULES", "", {"hpu-visible-modules": "error"}),
        ("HABANA_VISIBLE_MODULES", "all", {"hpu-visible-modules": "error"}),
        ("HABANA_VISIBLE_MODULES", "0,1", {"hpu-visible-modules": "warning"}),
        ("HLS_MODULE_ID", "0", {"hpu-visible-modules": "warning"}),
        ("HLS_MODULE_ID", "", {}),
        ("HABANA_RUNTIME_ERROR", "exposing interfaces failed", {"hpu-container-runtime": "warning"}),
    ],
)
def test_variables(gaudi, monkeypatch, name, value, expected):
    monkeypatch.setenv(name, value)
    assert verdicts() == expected


def test_versions_that_disagree(gaudi):
    gaudi.write("/sys/module/habanalabs/version", "1.17.0-28a11ca")
    gaudi.write("habana_frameworks/torch/required_version.txt", "1.13.1", gaudi.site)
    assert verdicts() == {"hpu-release-mismatch": "warning", "hpu-torch-mismatch": "error"}


def test_a_holder_is_named_unless_it_is_part_of_a_run(gaudi):
    gaudi.process(70, ["/usr/bin/python", "-m", "conformance", "run"])
    gaudi.process(71, ["python", "-c", "spawn_main()"], ["/dev/accel/accel1"], parent=70)
    gaudi.process(80, ["/opt/accel-conformance/bin/vllm", "serve"], ["/dev/accel/accel0"])
    assert [(f.id, f.evidence) for f in host.findings()] == [("hpu-card-held", "module 5: process 80 (vllm)")]


def test_a_reset_is_normal_and_a_malfunction_is_not(gaudi):
    gaudi.write("/sys/class/accel/accel0/device/status", "In reset after device release")
    assert verdicts() == {}
    gaudi.write("/sys/class/accel/accel0/device/status", "Malfunction")
    assert verdicts() == {"hpu-card-down": "warning"}


def test_container_limits(gaudi, monkeypatch):
    gaudi.write("/dev/shm/file")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(total=2**26, free=2**26))
    monkeypatch.setattr(os, "access", lambda node, mode: False)
    assert verdicts() == {"device-node-denied": "error", "shared-memory-small": "warning"}
