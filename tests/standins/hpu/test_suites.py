"""The unmodified Gaudi adapter, through the real suites."""

import json
import subprocess
import sys
from collections import defaultdict

import pytest

from reports.record import DEFAULT_AREAS, FAILURES
from tests.standins.hpu.server import OLD, Server

pytestmark = pytest.mark.heavy("standins")

ONE_CARD_AREAS = [area for area in DEFAULT_AREAS if area not in ("acquire", "sharing", "collectives")]
STOCK = {"generator/stock_generator/dtype=bfloat16", "weights/stock_load/dtype=bfloat16"}
SQUARE, CHUNK = (f"attention/dense/dtype=bfloat16,keys=131,queries={queries},causal=true" for queries in (131, 19))
MISTAKES = "tests.standins.hpu.mistakes"
ROPE = "rope/values/dtype=bfloat16,interleaved=false,rotary=none"


def each(flag, values):
    return [word for value in values for word in (flag, value)]


@pytest.fixture
def run(gaudi, tmp_path):
    def run(server, *arguments):
        command = [sys.executable, "-m", "conformance", "run", "--out", "run", *arguments]
        done = subprocess.run(command, env=gaudi(server), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        record = json.loads((tmp_path / "run/results.json").read_text())
        assert all(case["simulated"] for case in record["cases"])
        assert done.returncode == bool(failures(record))
        return record

    return run


def failures(record):
    return {case["id"]: case["message"] for case in record["cases"] if case["status"] in FAILURES | {"not-run"}}


def passed(record, key="id"):
    return {case.get(key) for case in record["cases"] if case["status"] == "passed"}


def diagnoses(record):
    return {case["id"]: case["diagnosis"]["id"] for case in record["cases"] if case["status"] in FAILURES}


def test_a_new_release_in_eager_mode_conforms(run):
    record = run(Server(modules=(5,)), "--backend", "hpu-eager", "--depth", "smoke", *each("--area", ONE_CARD_AREAS))
    assert failures(record) == {}
    assert passed(record, "area") >= set(ONE_CARD_AREAS) - {"model"}
    assert passed(record) >= STOCK
    kernels = " ".join(name for case in record["cases"] for name in case.get("kernels", {}))
    assert all(name in kernels for name in ("FusedSDPA", "FusedRMSNorm", "apply_rotary_pos_emb", "fp8_gemm_v2"))
    assert record["stack"]["backends"]["hpu-eager"]["versions"]["mode"] == "eager"


def test_an_old_release_in_lazy_mode_fails_only_for_want_of_a_generator(run):
    server = Server(OLD, "GAUDI2", modules=(5,), generator_refused=True)
    record = run(server, "--backend", "hpu-lazy", "--depth", "smoke", *each("--area", ONE_CARD_AREAS))
    assert diagnoses(record) == dict.fromkeys(STOCK, "no-device-generator")
    stock = [case for case in record["cases"] if case["id"] in STOCK]
    assert len({case["cause"] for case in stock}) == 1
    assert all("own generator works" in case["message"] for case in stock)
    assert "weights/dummy_load/dtype=bfloat16" in passed(record)
    assert record["stack"]["backends"]["hpu-lazy"]["versions"]["mode"] == "lazy"


def test_cards_are_pinned_by_module_id_held_by_one_process_and_joined_by_hccl(run):
    wanted = ["acquire/preflight", "acquire/identity/*", "acquire/release/after=sigkill", "acquire/start_together"]
    wanted += ["sharing/second_is_refused", "collectives/exchange/ranks=2,mib=1"]
    record = run(Server(modules=(5, 2)), "--backend", "hpu-lazy", *each("--case", wanted))
    assert {case["status"] for case in record["cases"]} == {"passed"}
    assert len(passed(record)) == 7
    assert [card["id"] for card in record["stack"]["backends"]["hpu-lazy"]["cards"]] == ["2", "5"]


def test_status_26_fails_every_case_with_one_diagnosis(run):
    wanted = ["acquire/identity/by=pin", SQUARE, ROPE]
    record = run(
        Server(modules=(5,), acquire_fails=True), "--backend", f"{MISTAKES}:Impatient", *each("--case", wanted)
    )
    assert diagnoses(record) == dict.fromkeys(wanted, "hpu-acquire-failed")


def test_a_wrong_convention_is_rejected(run):
    expected = {
        "Plain": set(),
        "TrueHides": {SQUARE, CHUNK},
        "TrustsTheTriangle": {CHUNK},
        "ScaleBeforeCausal": {SQUARE, CHUNK},
        "SinBeforeCos": {ROPE},
    }
    backends = each("--backend", [f"{MISTAKES}:{name}" for name in expected])
    record = run(Server(modules=(5,)), *backends, *each("--case", [SQUARE, CHUNK, ROPE]))
    assert len(record["cases"]) == 3 * len(expected)
    rejected = defaultdict(set, Plain=set())
    for case in record["cases"]:
        if case["status"] != "passed":
            assert case["status"] in ("failed", "error")
            rejected[case["backend"].partition(":")[2]].add(case["id"])
    assert rejected == expected
