import csv
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from allure_commons import model2
from allure_commons.logger import AllureFileLogger

from reports import allure, explain, terminal, views
from reports.outcome import exit_status
from reports.record import STATUSES, BackendInfo
from tests.reports.records import DENSE, HOSTILE, IDS, SWIGLU, WRONG, as_released, change, hostile_run, make_run, saved


def allure_results(directory):
    return [json.loads(path.read_bytes()) for path in directory.glob("allure-results/*-result.json")]


def every_status():
    run = make_run(cards=1)
    for name, status in zip(IDS, STATUSES, strict=False):
        change(run, name, status=status, message=f"it is {status}\nsecond line")
    return run


def test_the_summary_explains_the_worst_case_of_each_cause():
    run = change(make_run(), DENSE, **WRONG)
    change(run, SWIGLU, "1", **WRONG | {"ratio": 900.0, "signal": "SIGSEGV", "stderr": "early\n" + "late\n" * 12})
    text = terminal.summary(run)
    assert text.count("3 cases on cuda:0, cuda:1: wrong values from the last key block") == 1
    for fact in ("expected +0.25", "got +0.75", r"worst element +\[0, 3, 128\]", "error / bound +900", "SIGSEGV"):
        assert re.search(fact, text)
    assert f"--case '{SWIGLU}'" in text
    assert "report it to the vendor" in text
    assert "early" not in text
    assert text.endswith("DOES NOT CONFORM: 3 failed, 25 passed")


def test_absent_hardware_is_said_to_have_certified_nothing():
    run = make_run(cards=1)
    run.stack.backends["cuda"] = BackendInfo("absent", "no driver")
    for name in IDS:
        change(run, name, status="skipped", device=None)
    text = terminal.summary(run)
    assert "cuda is absent, so it certified nothing: no driver" in text
    assert "CONFORMS" not in text


def test_simulated_results_are_labelled_in_every_view(tmp_path):
    run = make_run()
    run.stack.backends["cuda"].simulated = True
    views.write_run(run, tmp_path)
    assert "simulated" in terminal.summary(run).splitlines()[-1]
    for name in ("matrix.md", "matrix.html", "junit.xml", "allure-results/environment.properties"):
        assert "simulated" in (tmp_path / name).read_text().lower()
    assert {row["simulated"] for row in csv.DictReader((tmp_path / "matrix.csv").open())} == {"true"}
    assert all({"name": "tag", "value": "simulated"} in result["labels"] for result in allure_results(tmp_path))


def test_text_from_a_device_stays_text(tmp_path):
    run = hostile_run()
    views.write_run(run, tmp_path)
    assert terminal.summary(run).replace("\n", "").isprintable()
    failure = ElementTree.parse(tmp_path / "junit.xml").find(".//failure")
    assert failure.get("message").startswith(HOSTILE[:40])
    assert "<img" not in (tmp_path / "matrix.html").read_text()
    markdown = (tmp_path / "matrix.md").read_text()
    assert not re.search(r"<|(?<!\\)[\[`*]|http://|^# z", markdown, re.M)
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.M):
        assert len({len(re.split(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1
    fields = [field for row in csv.reader((tmp_path / "matrix.csv").open()) for field in row]
    assert any(field.startswith("'=1+1") for field in fields)
    assert not any(field.startswith(tuple("=+-@")) for field in fields)
    properties = (tmp_path / "allure-results/environment.properties").read_text()
    assert all(re.match(r"\w.*=", text) for text in properties.splitlines())


def test_junit_has_every_case_and_never_shows_a_gap_as_a_skip(tmp_path):
    views.write_run(every_status(), tmp_path)
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["14", "1", "4", "2"]
    assert {error.get("type") for error in root.iter("error")} == {"error", "crashed", "timeout", "not-run"}


def test_junit_is_not_green_for_a_run_that_is_incomplete_as_a_whole(tmp_path):
    run = make_run()
    run.problems = ["interrupted"]
    views.write_run(run, tmp_path)
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//error").get("message") == "interrupted"


def test_allure_identity_survives_an_upgrade_and_tells_cards_apart(tmp_path):
    views.write_run(make_run(1), tmp_path / "old")
    views.write_run(change(make_run(2, driver="560.1", host="lab-2"), DENSE, **WRONG), tmp_path / "new")
    old, new = (
        {
            (result["historyId"], result["testCaseId"], str([p for p in result["parameters"] if not p.get("excluded")]))
            for result in allure_results(tmp_path / name)
        }
        for name in ("old", "new")
    )
    assert old == new
    assert len({key[0] for key in old}) == len({key[1:] for key in old}) == 28


def test_each_allure_result_that_did_not_pass_has_exactly_one_category(tmp_path):
    views.write_run(change(change(every_status(), IDS[-1], **WRONG), IDS[-2], flaky=True, **WRONG), tmp_path)
    rules = json.loads((tmp_path / "allure-results/categories.json").read_bytes())
    found = [
        rule["name"]
        for result in allure_results(tmp_path)
        for rule in rules
        if result["status"] in rule["matchedStatuses"]
        and re.fullmatch(rule["messageRegex"], result.get("statusDetails", {}).get("message", ""))
    ]
    assert sorted(found) == sorted(rule["name"] for rule in rules)


@pytest.mark.parametrize("stock_logger", [False, True])
def test_results_from_pytest_are_kept_and_follow_the_record(tmp_path, stock_logger):
    run = make_run(cards=1)
    for case in run.cases[:2]:
        result = model2.TestResult(uuid="random", description="from pytest", status="broken")
        if stock_logger:
            allure.describe(result, case, run.stack)
            AllureFileLogger(tmp_path / allure.RESULTS).report_result(result)
        else:
            allure.write(result, case, run.stack, tmp_path / allure.RESULTS)
    views.write_run(change(run, SWIGLU, status="not-run"), tmp_path)
    results = allure_results(tmp_path)
    assert sorted(result["name"] for result in results) == sorted(IDS)
    assert {r["name"]: r["status"] for r in results if "description" in r} == {SWIGLU: "broken", IDS[1]: "passed"}


def test_the_commands_load_neither_torch_nor_a_backend(tmp_path):
    old, new = saved(tmp_path, make_run(1), make_run(2))
    script = f"""
import sys
from conformance.cli import main
assert main(["report", "{old}", "--out", "{tmp_path}/report"]) == 0
assert main(["signoff", "--baseline", "{old}", "--candidate", "{new}", "--out", "{tmp_path}/bundle"]) == 0
assert main(["verify", "{tmp_path}/bundle"]) == 0
assert not {{"torch", "numpy", "backends"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_summary_leads_with_what_breaks_serving():
    run = change(make_run(), SWIGLU, "0", **WRONG)
    change(run, DENSE, status="crashed", reach="hardening", cause="a worse and commoner fault")
    text = terminal.summary(run)
    serving, hardening = text.split("Failures in hardening cases")
    assert serving.startswith("Failures that break serving")
    assert (SWIGLU in serving, DENSE in serving, DENSE in hardening) == (True, False, True)
    assert re.search("reach +hardening", hardening)


def test_every_view_shows_the_reach_of_a_failure(tmp_path):
    views.write_run(change(make_run(), DENSE, reach="hardening", **WRONG), tmp_path)
    for name in ("matrix.md", "matrix.csv", "matrix.json", "junit.xml"):
        assert "hardening" in (tmp_path / name).read_text()
    tagged = [each for each in allure_results(tmp_path) if {"name": "tag", "value": "hardening"} in each["labels"]]
    assert [each["name"] for each in tagged] == [DENSE, DENSE]


def test_every_view_says_whose_kernel_passed(tmp_path):
    run = change(change(make_run(cards=1), SWIGLU, origin="own"), IDS[2], origin="inherited")
    views.write_run(change(run, IDS[1], origin="composed"), tmp_path)
    assert "3 passed (1 own, 1 composed, 1 inherited)" in terminal.summary(run)
    for name in ("matrix.md", "matrix.html"):
        assert "3 passed (1 own, 1 composed, 1 inherited)" in (tmp_path / name).read_text()
    assert "1 passed (composed)" in (tmp_path / "matrix.html").read_text()
    head, *rows = csv.reader((tmp_path / "matrix.csv").open())
    assert head[-6:] == ["error_over_bound", "cause", "reach", "own", "composed", "inherited"]
    assert [row[-3:] for row in rows if row[0] == "swiglu"] == [["1", "0", "1"], ["0", "1", "0"]]
    cells = json.loads((tmp_path / "matrix.json").read_bytes())["columns"][0]["cells"]
    assert {"own": 1, "inherited": 1} in [cell["origins"] for cell in cells]
    junit = ElementTree.parse(tmp_path / "junit.xml")
    assert junit.findtext(f".//testcase[@name='{IDS[2]}']/system-out") == "reach: serving, origin: inherited"
    (result,) = [each for each in allure_results(tmp_path) if each["name"] == IDS[2]]
    assert {"name": "tag", "value": "inherited"} in result["labels"]


def test_only_composed_kernels_are_marked():
    run = change(make_run(), SWIGLU, kernels={"Acme.swiglu": True, "silu, mul": False})
    assert explain.kernels(run.cases[0]) == "Acme.swiglu, silu, mul (composed)"
    as_released(run)
    assert explain.kernels(change(run, SWIGLU, kernels={"Acme.swiglu": False}).cases[0]) == "Acme.swiglu"
    assert explain.kernels(change(run, SWIGLU, kernels={"Acme.swiglu": False, "act": True}).cases[0]) == "act"


def test_a_blocked_model_is_red_in_every_view(tmp_path):
    run = make_run()
    run.blockers = ["M on cuda: blocked by rope"]
    views.write_run(run, tmp_path)
    assert exit_status(run) == 1
    assert terminal.summary(run).startswith("Blocked: M on cuda: blocked by rope")
    assert terminal.verdict(run).startswith("DOES NOT CONFORM")
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//failure").get("message") == run.blockers[0]
    for name in ("matrix.md", "matrix.html", "allure-results/run-globals.json"):
        assert "Blocked: M on cuda: blocked by rope" in (tmp_path / name).read_text()
