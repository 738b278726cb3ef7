import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import markers
from backends import Traits
from conformance.device.wire import Wire
from conformance.harness.errors import HostFault
from conformance.harness.lease import host_memory
from conformance.harness.scheduler import CardScheduling
from conformance.harness.streaks import FailureStreaks
from conformance.oracle.tensors import same_bits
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
        received = Wire(right).receive()
    assert [same_bits(*pair) for pair in zip(sent, received, strict=True)] == [True] * 6


def test_only_a_kernel_that_never_works_is_given_up():
    def reason(*history):
        streaks = FailureStreaks()
        for status, cause, seconds in history:
            streaks.note("card", Case("id", "b", "0", "swiglu", status, "", op="swiglu", cause=cause, seconds=seconds))
        return streaks.reason_to_give_up("card", Case("id", "b", "0", "swiglu", "not-run", "", op="swiglu"))

    hangs = [("timeout", "no answer", 120)] * 5
    assert "no answer" in reason(*hangs)
    assert reason(*hangs[1:]) is None
    assert reason(("passed", "", 0), *hangs) is None
    assert reason(("error", "another cause", 0), *hangs) is None
    assert reason(*[("crashed", "SIGSEGV", 0.1)] * 500) is None


def test_a_case_too_large_for_the_host_is_no_verdict_on_the_card(tmp_path):
    with pytest.raises(HostFault, match="host memory"), host_memory(tmp_path, 2**50, False):
        pytest.fail("the case ran")


class Node:
    shutting_down = False

    def __init__(self):
        self.got = []

    def send_runtest_some(self, indices):
        self.got += indices

    def shutdown(self):
        self.shutting_down = True


@pytest.mark.parametrize("cases", [7, 300])
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_the_scheduler_gives_each_card_one_worker_and_each_case_once(workers, cases):
    lanes = [""] * (cases + 2) + ["a"] * cases + ["b"] * cases + ["c"] * 2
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


def test_the_controller_and_the_reports_import_no_torch():
    script = "import sys, conformance.harness.plugin, conformance.harness.controller; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
