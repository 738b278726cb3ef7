"""docs/adding-an-op.md, followed in a copy of the project."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs/examples/new_op"
ORDINARY_TESTS = """
import pytest, torch
from conformance.harness.catalogue import cases, rule

@pytest.fixture
def note(tmp_path, observed, dtype):
    observed.notes["fixture"] = str(dtype)
    yield tmp_path / "note"
    open("torn-down", "w")

@pytest.fixture
def breaks_afterwards():
    yield
    raise OSError("cannot clean up")

@rule("copy.exact")
@cases([{"dtype": torch.bfloat16}])
def test_fixtures(note, dtype, monkeypatch, caplog):
    note.write_text("it is a real folder")

@pytest.fixture
def options(options):
    return options.seed

@rule("copy.exact")
def test_overridden(options):
    assert options == 0

@rule("copy.exact")
def test_whole_run(case_run, assignment, observed):
    assert (case_run.assignment, case_run.observed) == (assignment, observed)

@rule("copy.exact")
def test_assert(device):
    assert 1 + 1 == 3

@rule("copy.exact")
def test_skip():
    pytest.skip("not here")

@rule("copy.exact")
def test_own_bug():
    {}["oops"]

@rule("copy.exact")
def test_teardown(breaks_afterwards):
    pass
"""


@pytest.fixture
def project(cli):
    copy = cli.folder / "project"
    for name in ("backends", "conformance", "reports"):
        shutil.copytree(ROOT / name, copy / name)
    shutil.copy(ROOT / "markers.py", copy)
    cli.env["PYTHONPATH"] = str(copy)
    return copy


def test_a_new_op_gets_its_cases_faults_and_repro_from_its_declaration(cli, project):
    shutil.copytree(EXAMPLE / "conformance", project / "conformance", dirs_exist_ok=True)
    with (project / "backends/kernels/elementwise.py").open("a") as kernels:
        kernels.write((EXAMPLE / "method.txt").read_text())

    done = cli.run("--backend", "cpu", "--case", "norm/step*", "--case", "*op=step")
    assert {case.status for case in done.cases} == {"passed"}
    derived = {"view", "unaligned", "history", "nan", "nan_row", "bias", "empty", "few_rows", "queued", "steps"}
    assert {case.id.split("/")[1] for case in done.cases} == {"step", "step_extremes", *derived}

    selftest = cli("selftest", "--only", "step__*", "-v")
    assert selftest.status == 0, selftest.stdout
    for name in ("last_result_unwritten", "last_state_unwritten", "writes_past_a_view", "one_call_in_1000_is_wrong"):
        assert f"step__{name}" in selftest.stdout

    case = "norm/step/dtype=bfloat16,tokens=33"
    for fault, output in (("last_result_unwritten", "product"), ("last_state_unwritten", "last")):
        run = cli.run("--backend", f"conformance.faults:step__{fault}", "--case", case, "--", "-n0")
        assert f"in {output}, " in run.cases[0].message
        assert cli("repro", run.directory, case, "--out", fault).status == 0
        assert torch.load(cli.folder / fault / "inputs.pt")[0]["inputs"]["x"].shape == (1, 1)
        script = subprocess.run([sys.executable, "repro.py"], cwd=cli.folder / fault, capture_output=True, text=True)
        assert (script.returncode, script.stdout.splitlines()[2].split()[0]) == (1, output)


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_suite_is_ordinary_pytest(cli, project, workers):
    (project / "conformance/suites/test_norm_own.py").write_text(ORDINARY_TESTS)
    done = cli.run("--backend", "cpu", "--area", "norm", "--", "-n", workers, "-k", "test_norm_own")
    cases = {case.id.split("/")[1]: case for case in done.cases}
    assert {name: case.status for name, case in cases.items()} == {
        **dict.fromkeys(["fixtures", "overridden", "whole_run"], "passed"),
        "assert": "failed",
        "skip": "unsupported",
        "own_bug": "not-run",
        "teardown": "not-run",
    }
    assert cases["fixtures"].notes == {"fixture": "torch.bfloat16"}
    assert (cases["assert"].rule, cases["assert"].message) == ("copy.exact", "not true: assert 1 + 1 == 3")
    assert (cli.folder / "torn-down").exists()


LOGGED_TEST = """
import allure, logging
from conformance.harness.catalogue import rule

@rule("copy.exact")
def test_logged():
    with allure.step("the step"):
        logging.warning("the warning")
"""


def test_pytests_log_file_and_alluredir_work(cli, project):
    (project / "conformance/suites/test_norm_own.py").write_text(LOGGED_TEST)
    words = "-n0", "--log-file=own.log", "--alluredir=own-allure"
    assert cli.run("--backend", "cpu", "--case", "norm/logged", "--", *words).status == 0
    assert "the warning" in (cli.folder / "own.log").read_text()
    for folder in ("own-allure", "run1/allure-results"):
        (path,) = (cli.folder / folder).glob("*-result.json")
        result = json.loads(path.read_bytes())
        assert (result["name"], result["steps"][0]["name"]) == ("norm/logged", "the step")
