"""Baselines and waivers outlive releases, so a case's id, inputs and bounds change only on purpose."""

from tests.identity.measure import Identity, broken_promises, checked_in, measure

UPDATE = "run `nox -s identity`, and commit tests/identity/cases.tsv"


def test_every_case_is_as_it_was_checked_in():
    before, now = checked_in(), measure()
    assert broken_promises(before, now) == []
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
