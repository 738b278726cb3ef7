import ast
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import markers
from backends import Traits, Unsupported
from conformance.harness import fingerprint
from conformance.harness.lease import host_memory
from conformance.harness.scheduler import CardScheduling
from conformance.harness.setbacks import Setbacks
from conformance.harness.wire import Wire
from conformance.programs.layouts import same_bits
from reports.record import Case

ROOT = Path(__file__).parents[2]
TRAITS = Traits("Card", 8 * markers.GiB, frozenset({"bfloat16"}), frozenset({"shared"}))


@pytest.mark.parametrize(
    ("mark", "reason"),
    [
        (markers.backend("hpu"), "for hpu devices"),
        (markers.devices(4), "needs 4 cards and this run has 2"),
        (markers.dtype("float16"), "has no float16"),
        (markers.memory(5 * markers.GiB), "needs 5.0 GiB"),
        (markers.capability("e4m3-448"), "ends at 240"),
    ],
)
def test_each_marker_gives_its_reason(mark, reason):
    assert reason in markers.Needs.of([mark.mark]).unmet("cuda", 2, TRAITS)


def test_met_needs_give_no_reason():
    marks = markers.backend("cuda"), markers.devices(2), markers.dtype("bfloat16"), markers.memory(4 * markers.GiB)
    assert markers.Needs.of(mark.mark for mark in marks).unmet("cuda", 2, TRAITS) is None


def test_tensors_cross_the_wire_bit_for_bit():
    patterns = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    sent = [
        patterns,
        patterns.view(256, 256).T,
        patterns[5:6:7],
        torch.zeros(3, 0),
        torch.tensor(True),
        torch.ones(1 << 21),
    ]
    left, right = socket.socketpair()
    with left, right:
        threading.Thread(target=Wire(left).send, args=[sent]).start()
        assert all(map(same_bits, sent, Wire(right).receive()))


def test_only_a_kernel_that_never_works_is_given_up():
    def verdict(*history):
        setbacks = Setbacks()
        for status, cause, seconds in history:
            setbacks.note("card", Case("id", "b", "0", "swiglu", status, "", op="swiglu", cause=cause, seconds=seconds))
        return setbacks.reason_to_give_up("card", Case("id", "b", "0", "swiglu", "not-run", "", op="swiglu"))

    hangs = [("timeout", "no answer", 120)] * 5
    assert "no answer" in verdict(*hangs)
    assert verdict(*hangs[1:]) is None
    assert verdict(("passed", "", 0), *hangs) is None
    assert verdict(("error", "another cause", 0), *hangs) is None
    assert verdict(*[("crashed", "SIGSEGV", 0.1)] * 500) is None


def test_a_case_too_large_for_the_host_is_unsupported(tmp_path):
    with pytest.raises(Unsupported, match="host memory"), host_memory(tmp_path, 2**50):
        pytest.fail("the case ran")


class Node:
    shutting_down = False

    def __init__(self):
        self.got = []

    def send_runtest_some(self, indices):
        self.got += indices

    def shutdown(self):
        self.shutting_down = True


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_the_scheduler_gives_each_card_one_worker_and_each_case_once(workers):
    lanes = [""] * 9 + ["a"] * 7 + ["b"] * 7 + ["c"] * 2
    scheduler, nodes = CardScheduling(lambda: lanes, pytest.fail), [Node() for _ in range(workers)]
    for node in nodes:
        scheduler.add_node(node)
        scheduler.add_node_collection(node, list(map(str, range(len(lanes)))))
        scheduler.schedule()
    while scheduler.has_pending:
        for node in (node for node in nodes if scheduler.sent[node]):
            scheduler.mark_test_complete(node, scheduler.sent[node][0])
    assert sorted(index for node in nodes for index in node.got) == list(range(len(lanes)))
    for lane in "abc":
        assert sum(any(lanes[index] == lane for index in node.got) for node in nodes) == 1


def test_a_fingerprint_ignores_wording_and_notices_numbers():
    def tokens(source):
        return list(fingerprint.tokens(ast.parse(source).body[0]))

    plain = tokens("def f(x):\n    check(x < 2 * u, 'too large')")
    assert plain == tokens(
        '@rule\ndef f(x: int) -> None:\n    """Doc."""\n    check(x < (2 * u), f"{x} is large")  # why'
    )
    assert plain != tokens("def f(x):\n    check(x < 3 * u, 'too large')")


def test_a_fingerprint_follows_its_own_bound_and_no_other(tmp_path):
    script = (
        "from conformance.harness.catalogue import *; from conformance.harness.fingerprint import fingerprint\n"
        "specs = catalogue(Options(depth='smoke'))\n"
        "print(*(fingerprint(next(s for s in specs if s.area == area), 0) for area in ('swiglu', 'norm')))"
    )

    def fingerprints(folder):
        return subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).split()

    subprocess.run(
        ["cp", "-r", *(ROOT / n for n in ("conformance", "backends", "reports", "markers.py")), tmp_path], check=True
    )
    reference = tmp_path / "conformance/reference/swiglu.py"
    reference.write_text(reference.read_text().replace("6 * U32", "60 * U32"))
    (swiglu, norm), (swiglu_after, norm_after) = fingerprints(ROOT), fingerprints(tmp_path)
    assert swiglu != swiglu_after
    assert norm == norm_after


def test_the_controller_and_the_reports_import_no_torch():
    script = "import sys, conformance.harness.plugin, conformance.harness.controller; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
