import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys

import pytest

from backends.diagnosis import TABLE
from conformance.cli import main
from conformance.commands.doctor.examine import examine
from tests.standins.hpu.server import REPOSITORY, Server

ERROR = "\x1b[31mRuntimeError: synStatus=26 [Generic failure] Device acquire failed.\x1b]0;title\x07\n"
ADAPTER = """
import os
AT_IMPORT = os.environ.get("LAB_MODE")
from backends import Finding
from backends.cpu import CpuBackend

class Lab(CpuBackend):
    @classmethod
    def environment(cls):
        return {"LAB_MODE": "on"}

    def preflight(self):
        return [Finding("lab-fan", "A fan is slow.", "Clean it.", f"mode {AT_IMPORT}", "warning")]

    def acquire(self, index):
        raise AssertionError("doctor takes no card")
"""


def break_torch(box, source):
    box.write("torch/__init__.py", source, box.site)


def doctor(capsys, *arguments):
    status = main(["doctor", "--json", *arguments])
    return status, {finding["id"]: finding for finding in json.loads(capsys.readouterr().out)["findings"]}


def without_torch(box, *arguments):
    break_torch(box, "import os; os._exit(77)")
    return subprocess.run(
        [sys.executable, "-m", "conformance", "doctor", *arguments],
        input=ERROR,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": f"{box.site}{os.pathsep}{REPOSITORY}"},
    )


def test_the_power_step_that_took_the_host_down_is_named(box):
    entry = {"device_type": "cuda", "simulated": False, "boot": "earlier", "started": "noon", "step": "8 cards, 5 Hz"}
    box.write("state/power-1.json", json.dumps(entry))
    trip, torch = json.loads(without_torch(box, "--json").stdout)["findings"]
    assert (trip["id"], torch["id"]) == ("power-supply-trip", "torch-import-failed")
    assert "8 cards, 5 Hz" in trip["evidence"]
    assert "BMC" in trip["next_step"]


def test_a_log_is_explained_without_torch(box):
    done = without_torch(box, "--log", "-")
    assert done.returncode == 1
    assert done.stdout.startswith("error: hpu-acquire-failed\n  cause: ")
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("text", "status", "ids"), [(ERROR, 1, ["hpu-acquire-failed"]), ("Port 9: DOWN", 0, ["hpu-link-down"]), ("", 0, [])]
)
def test_only_an_error_gives_exit_status_1(box, capsys, text, status, ids):
    got, findings = doctor(capsys, "--log", str(box.write("engine.log", text)))
    assert (got, list(findings)) == (status, ids)
    assert all(finding["cause"] and finding["next_step"] for finding in findings.values())


def test_an_unknown_error_is_shown_with_exit_status_0(box, capsys):
    log = str(box.write("engine.log", "RuntimeError: Engine core initialization failed.\n[rank0]: KeyError: 'rope'\n"))
    assert main(["doctor", "--log", log]) == 0
    assert (
        capsys.readouterr().out
        == "No known error is in this log.\n\nThe first error in the log is:\n  KeyError: 'rope'\n"
    )
    assert main(["doctor", "--log", log, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"findings": [], "checked": {}, "first_error": "KeyError: 'rope'"}


@pytest.mark.parametrize("backend", ["hpu-lazy", "npu", "cpu", "lab:Lab"])
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_backend_beside_a_log_changes_nothing(box, capsys, backend, form):
    words = ["doctor", "--log", str(box.write("engine.log", ERROR)), *form]
    assert main(words) == 1
    alone = capsys.readouterr()
    assert main([*words, "--backend", backend]) == 1
    assert capsys.readouterr() == alone


def test_the_table_is_listed(capsys):
    status, findings = doctor(capsys, "--list")
    assert (status, list(findings)) == (0, list(TABLE))
    assert main(["doctor", "--list"]) == 0
    assert "error: npu-op-failed (symptom)\n  cause: An operator failed." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--log", "no-such.log"], "No such file"),
        (["--log", "."], "Is a directory"),
        (["--log", "engine.log.gz"], "is compressed"),
        (["--list", "--log", "engine.log"], "takes neither"),
        (["--backend", "gaudi"], "unknown backend 'gaudi'"),
        (["--backend", "gaudi", "--log", "engine.log"], "unknown backend 'gaudi'"),
        (["--backend", "nowhere:Class"], "no module named 'nowhere'"),
    ],
)
def test_wrong_usage_is_one_line(capsys, arguments, cause):
    assert main(["doctor", *arguments]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


@pytest.mark.parametrize("packer", [gzip, bz2, lzma])
@pytest.mark.parametrize("is_piped", [False, True])
def test_a_compressed_log_is_refused_whatever_its_name(tmp_path, capsys, monkeypatch, packer, is_piped):
    log = tmp_path / "engine.log.1"
    log.write_bytes(packer.compress(ERROR.encode()))
    with log.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(["doctor", "--log", "-" if is_piped else str(log)]) == 2
    assert "is compressed" in capsys.readouterr().err


def test_a_closed_standard_input_is_wrong_usage(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["doctor", "--log", "-"]) == 2
    assert "standard input is closed" in capsys.readouterr().err


def test_a_healthy_machine_without_cards(box, capsys):
    assert doctor(capsys) == (0, {})


def test_absent_hardware_is_said_and_is_incomplete_in_ci(box, capsys, monkeypatch):
    status, findings = doctor(capsys, "--backend", "hpu-lazy")
    assert (status, list(findings)) == (0, ["hardware-absent"])
    monkeypatch.setenv("CI", "true")
    assert doctor(capsys, "--backend", "npu")[0] == 3


def test_the_machine_is_checked_although_torch_does_not_import(box, capsys):
    Server().lay_out(box.root)
    break_torch(box, "raise RuntimeError('Failed to load') from ImportError('libhccl.so: cannot open shared object')")
    status, findings = doctor(capsys)
    assert (status, list(findings)) == (1, ["hpu-no-plugin", "npu-toolkit-not-loaded", "torch-import-failed"])
    assert findings["torch-import-failed"]["evidence"] == "ImportError: libhccl.so: cannot open shared object"


@pytest.mark.parametrize(
    ("source", "seconds", "evidence"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, "died of SIGKILL"),
        ("import os; os._exit(0)", 60, "exited with status 0"),
        ("import time; time.sleep(600)", 0.3, "did not answer within 0.3 s"),
    ],
)
def test_an_import_that_crashes_or_hangs(box, source, seconds, evidence):
    break_torch(box, source)
    (finding,) = examine("cpu", seconds).findings
    assert finding.id == "torch-import-failed"
    assert evidence in finding.evidence


def test_an_out_of_tree_backend_is_asked_in_its_own_environment(box, capsys, monkeypatch):
    box.write("lab.py", ADAPTER)
    box.write("backends/__init__.py", "raise ImportError('a folder of the same name in the working directory')")
    monkeypatch.chdir(box.root)
    status, findings = doctor(capsys, "--backend", "lab:Lab")
    assert (status, findings["lab-fan"]["evidence"]) == (0, "mode on")
