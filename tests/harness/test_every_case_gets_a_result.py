import json
import os
import signal
import time

import psutil
import pytest

from reports import journal, store

MISBEHAVING = "tests.harness.misbehaving"
TOKENS = ["--case", "swiglu/values/dtype=bfloat16,tokens=?,width=64"]
TEENS = ["--case", "swiglu/values/dtype=bfloat16,tokens=1?,width=64"]


def by_tokens(cases):
    return {int(case.id.split("tokens=")[1].split(",")[0]): case for case in cases}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_mishap_costs_one_case(cli, workers):
    done = cli.run("--backend", f"{MISBEHAVING}:Mishaps", *TOKENS, *TEENS, "--timeout", "3", "--", "-n", workers)
    cases = by_tokens(done.cases)
    assert done.status == 1
    assert {tokens: case.status for tokens, case in cases.items()} == {
        **dict.fromkeys([1, 4, 8], "passed"),
        **dict.fromkeys([2, 3, 5], "crashed"),
        7: "timeout",
        9: "error",
        15: "error",
        16: "failed",
        17: "unsupported",
    }
    assert (cases[2].signal, cases[3].signal, cases[5].signal) == ("SIGSEGV", "SIGABRT", "")
    assert "status 0" in cases[5].message
    assert "hang_holding_the_gil" in cases[7].stderr
    assert cases[17].message == "17 tokens are too many"
    for tokens in (2, 3, 5, 7, 9):
        assert cases[tokens].stderr.count("native note") == 1
        assert f"native note {tokens} " in cases[tokens].stderr
        assert f"--case {cases[tokens].id}" in cases[tokens].repeat
    assert "\x1b" not in done.stdout

    results = [json.loads(path.read_text()) for path in done.directory.glob("allure-results/*-result.json")]
    assert len({result["historyId"] for result in results}) == len(results) == len(cases)
    assert sum(result["status"] == "passed" for result in results) == 3


def test_a_lost_card_ends_its_cases_with_one_cause(cli):
    done = cli.run("--backend", f"{MISBEHAVING}:Lost", "--devices", "1", "--area", "swiglu")
    statuses = [case.status for case in done.cases]
    rest = done.cases[statuses.index("crashed") + 1 :]
    assert done.status == 1
    assert len(rest) > 100
    assert {case.status for case in rest} == {"error"}
    assert len({case.cause for case in rest}) == 1
    assert "fell off the bus" in rest[-1].message
    assert len((cli.folder / "acquires").read_text()) < 20


def test_acquiring_is_off_the_clock(cli):
    done = cli.run("--backend", f"{MISBEHAVING}:SlowToAcquire", *TOKENS, "--timeout", "2", "--", "-n", "0")
    assert {case.status for case in done.cases} == {"passed"}


def test_a_host_fallback_fails_every_case_that_has_one(cli):
    done = cli.run("--backend", f"{MISBEHAVING}:FallsBack", *TEENS, "--", "-n", "0")
    assert [(case.status, case.rule) for case in done.cases] == [("failed", "device.no-fallback")] * 3


def start_stuck(cli):
    process = cli.start("run", "--backend", f"{MISBEHAVING}:Stuck", "--devices", "0", *TOKENS, "--out", "run")
    wait_for((cli.folder / "stuck").exists)
    wait_for(lambda: sum(case.status == "passed" for case in journal.replay(cli.folder / "run").cases) == 4)
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("number", "whole_group"),
    [(signal.SIGINT, True), (signal.SIGTERM, False), (signal.SIGKILL, False), (signal.SIGKILL, True)],
)
def test_a_killed_run_leaves_no_process_and_keeps_its_results(cli, number, whole_group):
    process, family = start_stuck(cli)
    assert set(map(int, (cli.folder / "stuck").read_text().split())) <= {member.pid for member in family}
    (os.killpg if whole_group else os.kill)(process.pid, number)
    stdout, stderr = process.communicate(timeout=60)
    wait_for(lambda: not any(map(alive, family)))
    assert process.returncode == (-9 if number == signal.SIGKILL else 3)
    assert "Traceback" not in stdout + stderr

    assert cli("report", "run", "--out", "report").status == 3
    statuses = {tokens: case.status for tokens, case in by_tokens(store.load(cli.folder / "report").cases).items()}
    assert statuses == dict.fromkeys([1, 2, 3, 4], "passed") | dict.fromkeys([5, 7, 8, 9], "not-run")


def test_a_dead_worker_is_not_blamed_on_the_device(cli):
    process, family = start_stuck(cli)
    next(member for member in family if "exec(eval(" in " ".join(member.cmdline())).kill()
    process.communicate(timeout=120)
    cases = by_tokens(store.load(cli.folder / "run").cases)
    assert process.returncode == 3
    assert {tokens for tokens, case in cases.items() if case.status != "passed"} == {5}
    assert cases[5].status == "not-run"


def test_two_runs_take_turns_on_an_exclusive_card(cli):
    first, _ = start_stuck(cli)
    second = cli.start("run", "--backend", "sim-exclusive", "--devices", "0", *TOKENS, "--out", "second")
    assert any("waiting for another run" in line for line in second.stdout)
    first.terminate()
    first.communicate(timeout=60)
    second.communicate(timeout=120)
    assert second.returncode == 0
    assert {case.status for case in store.load(cli.folder / "second").cases} == {"passed"}
