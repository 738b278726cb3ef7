"""Who may start the power area, what stops it, and what the ledger takes for a power loss."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from backends.spec import Reading
from conformance.harness.catalogue import expand
from conformance.harness.options import Options
from conformance.suites import test_power as suite
from conformance.system import ledger
from conformance.system.ramp import Budget, Step, group_sizes
from tests.waiting import until

IN_A_STEP = """
import sys
from conformance.system import ledger
with ledger.opened("cuda", False) as book, book.step("8 cards"):
    assert "torch" not in sys.modules
    print(flush=True)
    sys.stdin.read()
"""


def entries():
    return list(ledger.directory().glob("*.json"))


@pytest.fixture
def stepping(cli):
    """A process in the middle of a step, and its guard."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", IN_A_STEP], env=cli.env, start_new_session=True, **pipes) as process:
        assert process.stdout.readline()
        yield process, psutil.Process(process.pid).children()[0]


def restart(monkeypatch):
    monkeypatch.setattr(ledger, "boot", lambda device_type: "another")


def kill_both(process, guard):
    guard.kill()
    process.kill()
    process.wait()


def test_it_takes_both_flags(cli):
    for options in (Options(), Options(area=["power"]), Options(power_budget=1e4), Options(case=["power/*"])):
        assert list(expand(suite.test_ramp, options)) == []
    assert list(expand(suite.test_ramp, Options(area=["power"], power_budget=1e4)))
    done = cli.run("--backend", "sim", "--area", "power")
    assert (done.status, done.stderr.count("\n")) == (2, 1)
    assert "--power-budget WATTS" in done.stderr


@pytest.mark.parametrize(
    ("fault", "watts", "notes"),
    [
        ("", 700, {"reached": "2 cards, prefills of 8192 tokens in bursts", "peak": "700 W"}),
        (",fault=power-supply-trip", 480, {"stopped": "before 2 cards, prefills of 8192 tokens", "peak": "410 W"}),
    ],
    ids=["sound-supplies", "weak-supplies"],
)
def test_the_ramp_keeps_to_its_budget(cli, fault, watts, notes):
    words = "--backend", "sim", "--area", "power", "--power-budget", watts, "--depth", "smoke", "--", "-n0"
    done = cli.run(*words, CONFORMANCE_SIM=f"cards=2{fault}")
    assert done.status == 0, done.stdout
    assert all(text in done.cases[0].notes[name] for name, text in notes.items()), done.cases[0].notes
    assert list(ledger.directory().iterdir()) == []


def test_an_unmeasured_load_is_taken_to_reach_the_limit():
    budget, step = Budget(1000, [Reading(50, 400), Reading(70), Reading(60, 400)]), Step(1, 256, 0)
    assert budget.forecast(step, [0]) == 400 + 70 + 60
    assert budget.forecast(step, [1]) == 50 + 1000 + 60
    budget.learn(step, [0], [[Reading(watts), Reading(999), Reading(60)] for watts in (120, 200, 180)])
    assert budget.forecast(Step(2, 256, 10), [0, 1]) == 200 + 200 + 60
    assert [group_sizes(cards) for cards in (1, 6, 8)] == [[1], [1, 2, 4, 6], [1, 2, 4, 8]]


def test_ctrl_c_in_a_run_is_no_power_loss(cli):
    with cli.start("run", "--backend", "sim", "--area", "power", "--power-budget", 1000, "--case", "*=2,*") as process:
        until(entries)
        os.killpg(process.pid, signal.SIGINT)
        process.communicate()
    assert process.returncode == 3
    until(lambda: not list(ledger.directory().glob("power-*")))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_kill_leaves_nothing_for_a_later_restart(stepping, number):
    process, guard = stepping
    assert ledger.findings() == []
    assert entries(), "a step that is still running lost its entry"
    guard.terminate()  # As an orderly shutdown does to every process.
    os.killpg(process.pid, number)
    until(lambda: not entries())


def test_a_kill_that_takes_the_guard_too_is_no_power_loss(stepping, monkeypatch):
    kill_both(*stepping)
    assert ledger.findings() == []
    restart(monkeypatch)
    assert ledger.findings() == []


def test_a_step_that_the_host_did_not_survive_is_named_until_its_file_goes(stepping, monkeypatch):
    kill_both(*stepping)
    restart(monkeypatch)
    (entry,) = entries()
    (ledger.directory() / "power-foreign.json").write_bytes(b"\xff{")
    (finding,) = ledger.findings()
    assert (finding.id, finding.evidence.endswith("on cuda: 8 cards")) == ("power-supply-trip", True)
    assert str(entry) in finding.next_step
    assert ledger.findings("cuda") == [finding]
    entry.unlink()
    assert ledger.findings() == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_folder_in_memory_is_no_place_for_the_ledger(monkeypatch):
    monkeypatch.setenv("CONFORMANCE_STATE_DIR", "/dev/shm/not/made/yet")
    assert ledger.is_volatile()
