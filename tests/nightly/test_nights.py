"""The nightly script, run for real."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import msgspec
import psutil
import pytest

from ci import nightly
from conformance.cli import main
from reports import store
from tests.reports.records import DENSE, WRONG, change, make_run, saved
from tests.waiting import is_alive, until

SCRIPT = Path(nightly.__file__)
SMOKE = ("--", "--area", "swiglu", "--depth", "smoke")


def start(folder, driver, *options, backend="Simulated"):
    environment = os.environ | {"LAB_DRIVER": driver, "LAB_HUNG": str(folder / "hung"), "CONFORMANCE_SIM": "cards=2"}
    environment["PYTHONPATH"] = str(SCRIPT.parents[1])
    words = ["--state", "lab", "--lock", "lock", "--backend", f"tests.nightly.drivers:{backend}", *options]
    return subprocess.Popen([sys.executable, SCRIPT, "run", *words], cwd=folder, env=environment)


def night(*args, **kwargs):
    return start(*args, **kwargs).wait()


def until_hung(folder, process):
    until(lambda: (folder / "hung").exists() or process.poll() is not None)
    assert process.poll() is None


def promote(folder, *words):
    return nightly.main(["promote", "--state", str(folder / "lab"), *map(str, words)])


def read(folder, name):
    return json.loads((folder / "lab" / name).read_bytes())


def test_simulated_nights_with_a_regression(tmp_path):
    assert night(tmp_path, "1.0", *SMOKE) == 3
    assert "no baseline" in (tmp_path / "lab/latest/summary.md").read_text()
    assert promote(tmp_path) == 0

    assert night(tmp_path, "1.0", "--keep", "2", *SMOKE) == 3
    verdict = read(tmp_path, "latest/signoff/verdict.json")
    assert verdict["changes"] == []
    assert any("simulated" in gap for gap in verdict["gaps"])

    assert night(tmp_path, "2.0", "--keep", "2", "--export", "upload", *SMOKE) == 1
    summary = (tmp_path / "upload/summary.md").read_text()
    assert "driver | 1.0 | 2.0 |" in summary
    assert "fails: passed -&gt; failed" in summary
    assert main(["verify", str(tmp_path / "upload/signoff")]) == 1
    assert promote(tmp_path) == 2

    # The first night has been pruned, and lives on as the baseline.
    assert len(list((tmp_path / "lab/nights").iterdir())) == 2
    history, _in_a_graph = read(tmp_path, "matrix/matrix.json")["histories"]
    assert [each["rows"][-1][0] for each in history] == ["failed", "passed", "passed"]


@pytest.mark.heavy("lab")
def test_a_lab_approves_rejects_and_waives_an_upgrade(tmp_path):
    def upgrade(driver):
        return night(
            tmp_path, driver, "--", "--case", "swiglu/every_value/*", "--case", "swiglu/empty/*", backend="Host"
        )

    assert upgrade("1.0") == 3
    assert promote(tmp_path) == 0
    assert upgrade("1.1") == 3
    (tmp_path / "lab/scope.toml").write_text('cases = ["swiglu/every_value/*", "swiglu/empty/*"]')
    assert upgrade("1.1") == 0
    assert promote(tmp_path) == 0
    assert upgrade("2.0") == 1
    (tmp_path / "lab/waivers.toml").write_text(
        '[[waiver]]\ncase = "swiglu/*"\nstatus = "failed"\nbackend = "*"\ndriver = "2.0"\n'
        'owner = "lab"\nticket = "LAB-1"\nreason = "planted"\nexpires = 2099-01-01\n'
    )
    assert upgrade("2.0") == 3  # Nothing is left of a core op.
    (tmp_path / "lab/waivers.toml").write_text((tmp_path / "lab/waivers.toml").read_text().replace("2.0", "2.1"))
    assert upgrade("2.1") == 0


def test_a_night_that_is_stopped_keeps_its_results_and_frees_the_host(tmp_path):
    process = start(tmp_path, "hung", *SMOKE)
    try:
        until_hung(tmp_path, process)
        assert night(tmp_path, "1.0", "--wait", "0", *SMOKE) == 3
        assert len(list((tmp_path / "lab/nights").iterdir())) == 1
    finally:
        process.terminate()
    assert process.wait() == 3
    assert {case["status"] for case in read(tmp_path, "latest/run/results.json")["cases"]} == {"not-run"}
    assert "incomplete" in (tmp_path / "lab/latest/summary.md").read_text()
    assert promote(tmp_path, "--force") == 2
    with nightly.locked(tmp_path / "lock", 0):
        pass


def test_a_mistyped_backend_costs_no_history(tmp_path):
    earlier = tmp_path / "lab/nights/2026-03-01T020000.000Z"
    store.save(make_run(), earlier / "run")
    words = ["run", "--state", tmp_path / "lab", "--lock", tmp_path / "lock", "--backend", "cdua", "--keep", "1"]
    assert subprocess.run([sys.executable, SCRIPT, *words], check=False).returncode == 2
    assert store.load(earlier / "run") == make_run()


def test_a_run_with_failures_is_promoted_only_by_force(tmp_path):
    good, bad = saved(tmp_path, make_run(1), change(make_run(2), DENSE, **WRONG))
    assert (promote(tmp_path, good), promote(tmp_path, bad)) == (0, 2)
    assert store.load(tmp_path / "lab/baseline") == make_run(1)
    assert promote(tmp_path, bad, "--force") == 0
    assert store.load(tmp_path / "lab/baseline").id == bad.name


@pytest.mark.parametrize("named", ["", "run"])
def test_a_night_whose_sign_off_did_not_run_replaces_the_baseline_only_by_force(tmp_path, named):
    unsigned = tmp_path / "lab/nights/2026-03-02T020000.000Z"
    store.save(change(make_run(2), DENSE, status="degraded"), unsigned / "run")
    assert promote(tmp_path, *saved(tmp_path, make_run(1))) == 0
    assert promote(tmp_path, unsigned / named) == 2
    assert store.load(tmp_path / "lab/baseline") == make_run(1)
    assert promote(tmp_path, unsigned / named, "--force") == 0


def test_an_export_keeps_no_earlier_sign_off_and_all_of_the_users_files(tmp_path):
    for name in ("out/summary.md", "out/signoff/signoff.md", "out/signoff.log", "out/mine", "night/summary.md"):
        store.write(tmp_path / name, name)
    nightly.export(tmp_path / "night", tmp_path / "matrix", tmp_path / "out")
    left = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert left == {"summary.md": "night/summary.md", "mine": "out/mine"}


@pytest.mark.parametrize("folder", ["lab/latest", "lab/nights/2026-03-01T020000.000Z"])
def test_an_export_never_replaces_a_night(tmp_path, folder):
    assert night(tmp_path, "1.0", "--export", folder) == 2
    assert not (tmp_path / "lab").exists()


def test_a_night_that_is_killed_leaves_no_run_on_the_cards(tmp_path):
    process = start(tmp_path, "hung", *SMOKE, backend="Host")
    try:
        until_hung(tmp_path, process)
        descendants = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
    process.wait()
    until(lambda: not any(map(is_alive, descendants)), seconds=60)


def in_process(folder, monkeypatch, script):
    """A night whose every `conformance` command is this Python script."""
    monkeypatch.setattr(nightly, "CONFORMANCE", [sys.executable, "-c", script])
    monkeypatch.setattr(nightly.signal, "signal", lambda *_: None)
    return nightly.main(["run", "--state", str(folder / "lab"), "--lock", str(folder / "lock"), "--backend", "cuda"])


def copying(run):
    """Stands for a `conformance` whose run gives this record, and whose sign-off dies of a traceback."""
    return f"""import shutil, sys
assert sys.argv[1] != "signoff"
if sys.argv[1] == "run":
    shutil.copytree({str(run)!r}, sys.argv[sys.argv.index("--out") + 1])"""


def test_a_step_that_crashes_rejects_nothing(tmp_path, monkeypatch):
    assert in_process(tmp_path, monkeypatch, "import sys; assert sys.argv[1] == 'doctor'") == 3
    old, new = saved(tmp_path, make_run(1), make_run(2))
    assert promote(tmp_path, old) == 0
    assert in_process(tmp_path, monkeypatch, copying(new)) == 3


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyError("ours")])
def test_a_fault_of_the_host_or_the_script_is_one_line_and_exit_3(tmp_path, monkeypatch, capsys, fault):
    monkeypatch.setattr(store, "save", Mock(side_effect=fault))
    store.write(tmp_path / "run/results.json", msgspec.json.encode(make_run()))
    assert promote(tmp_path, tmp_path / "run") == 3
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_state_directory_that_cannot_be_is_wrong_usage(tmp_path):
    (tmp_path / "lab").touch()
    assert promote(tmp_path, *saved(tmp_path, make_run())) == 2


def test_the_labs_matrix_keeps_the_failure_of_a_card_that_tonight_did_not_see(tmp_path, monkeypatch):
    sick = change(make_run(1, cards=1), DENSE, **WRONG)
    sick.stack.backends["cuda"].cards[0].id = "sick"
    for run in saved(tmp_path, sick, make_run(2, cards=1)):
        in_process(tmp_path, monkeypatch, copying(run))
    (column,) = read(tmp_path, "matrix/matrix.json")["columns"]
    assert {"failed": 1, "passed": 1} in [cell["counts"] for cell in column["cells"]]
