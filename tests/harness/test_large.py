"""What lets cases of gigabytes run on an ordinary host, and what selftest says where they cannot."""

import pytest
import torch

import markers
from backends.cpu import CpuBackend
from backends.kernels import common
from backends.spec import Traits
from conformance.commands.selftest.examiner import lacked_memory
from conformance.commands.selftest.score import TOO_DEEP, Result, status, summary
from conformance.harness.errors import HostFault
from conformance.harness.lease import need_host_memory
from conformance.ops.declaration import declared
from conformance.ops.moe import inputs
from conformance.oracle.draw import Draw
from reports.outcome import Exit
from reports.record import Case

IN_PIECES = [name for name in declared() if hasattr(getattr(CpuBackend.__base__, name), "__wrapped__")]
CARD = Traits("card", 24 * markers.GiB, frozenset(), frozenset())


def plain(call):
    return getattr(CpuBackend.__base__, call.method)(CpuBackend(), *call.args.values(), **call.kwargs)


@pytest.mark.parametrize("name", IN_PIECES)
def test_a_batch_in_pieces_gives_the_same_result(name, monkeypatch):
    op = declared()[name]
    call = op.sample(Draw(0, name), **op.dtypes[0])
    whole = plain(call)
    monkeypatch.setattr(common, "HUGE", 1)
    monkeypatch.setattr(common, "PIECE", 1000)
    torch.testing.assert_close(plain(call), whole)


def test_only_the_host_reserves_memory_for_nothing():
    needs = markers.Needs(memory=8 * markers.GiB, reserved=8 * markers.GiB)
    assert needs.unmet("cpu", 1, CARD) is None
    assert "needs 16.0 GiB" in needs.unmet("cuda", 1, CARD)


def test_both_ways_of_lacking_memory_are_known_to_selftest():
    def case(status, message):
        return Case("id", "cpu", "0", "norm", status, message)

    with pytest.raises(HostFault) as on_the_host:
        need_host_memory(2**50)
    assert lacked_memory(case("not-run", str(on_the_host.value)))
    assert lacked_memory(case("unsupported", markers.Needs(memory=2**50).unmet("cpu", 1, CARD)))
    assert not lacked_memory(case("unsupported", markers.Needs(devices=2).unmet("cpu", 1, CARD)))


def test_a_specimen_that_was_not_tried_is_neither_caught_nor_missed():
    def fault(name, **outcome):
        return Result(name, "norm", "int32", True, "link", **outcome)

    caught, missed = fault("first", caught_by="case"), fault("second")
    deep, large = fault("third", not_tried=TOO_DEEP), fault("fourth", not_tried="needs 9 GiB")
    text = summary([caught, missed, deep, large])
    assert " 1/2 " in text
    assert text.count("second") == 1
    assert f"NOT TRIED link third: {TOO_DEEP}" in text
    assert status([caught, deep]) == Exit.OK
    assert status([deep]) == status([caught, large]) == Exit.INCOMPLETE
    assert status([missed, large]) == Exit.FAILED


@pytest.mark.parametrize("seed", range(3))
def test_every_lost_expert_is_twice_over_the_loosest_bound(seed):
    call = inputs.experts(Draw(seed, ""), torch.bfloat16, "alone", 16, 8, 4, 256, scheme="fp8-blocks")
    (part,) = call.expected().parts
    for slot in range(4):
        got = plain(call.given(ids=call["ids"].index_fill(1, torch.tensor([slot]), -1)))
        assert ((got - part.want).abs() / (part.bound + part.coarse())).amax(-1).min() > 2
