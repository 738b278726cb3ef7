"""Baselines and waivers outlive releases, so a case's id, inputs and bounds change only on purpose."""

import torch

from tests.identity.measure import Identity, broken_promises, checked_in, measure

UPDATE = "run `nox -s identity`, and commit tests/identity/cases.tsv"
#: Their limits follow from the backend's own results, so the file holds for the torch that wrote it.
OF_ONE_TORCH = ("model/decoder/", "model/layers/", "model/tensor_parallel/", "weights/dummy_load/")


def test_every_case_is_as_it_was_checked_in():
    before, now = checked_in(), measure()
    exempt = () if torch.__version__.startswith("2.13.") else OF_ONE_TORCH
    assert [line for line in broken_promises(before, now) if not line.startswith(exempt)] == []
    assert [name for name in now if name not in before or before[name][:4] != now[name][:4]] == [], UPDATE


def test_only_a_higher_revision_may_change_a_case():
    case = Identity("a", "2", "serving", "", "0badf00d", "-7.000", "-5.000")

    def complaints(**changes):
        return broken_promises({"a": case}, {"a": case._replace(**changes), "new": case})

    assert not complaints()
    assert not complaints(should="-7.001")
    assert not complaints(revision="3", inputs="feedface", must="1.644")
    for change in ({"inputs": "feedface"}, {"should": "-6.900"}, {"must": "1.644"}, {"must": ""}, {"revision": "1"}):
        assert complaints(**change)
    assert broken_promises({"a": case}, {})
