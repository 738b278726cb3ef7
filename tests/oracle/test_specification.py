import re
from collections import Counter
from pathlib import Path

from conformance.commands.selftest.examiner import catches
from conformance.faults import specimens
from conformance.harness.catalogue import catalogue
from conformance.harness.options import Options
from conformance.models import source
from conformance.oracle.rules import RULES
from conformance.oracle.statistics import ALPHA
from reports.record import AREAS, Case

DOCS = Path(__file__).parents[2] / "docs"
MODEL = source.load("llama-3.1-8b", 1)
EVERYTHING = catalogue(Options(depth="full", area=list(AREAS), power_budget=1000, target=MODEL))


def test_every_rule_has_a_case_at_the_default_depth():
    marks = [mark for spec in EVERYTHING if spec.depth != "full" for mark in spec.all_marks if mark.name == "rule"]
    assert {rule for mark in marks for rule in (mark.args[0], *mark.args[2:])} == set(RULES)


def test_every_case_names_a_rule_and_has_an_id_that_needs_no_quoting():
    assert all(spec.rule in RULES for spec in EVERYTHING)
    assert [spec.id for spec in EVERYTHING if not re.fullmatch(r"[\w/=,.+-]+", spec.id)] == []
    assert Counter(spec.id for spec in EVERYTHING).most_common(1)[0][1] == 1


def test_the_specification_states_every_rule_at_its_level():
    stated = re.findall(r"^\| `([\w.-]+)` \| (MUST|SHOULD) \|", (DOCS / "specification.md").read_text(), re.MULTILINE)
    assert sorted(stated) == sorted((name, rule.level) for name, rule in RULES.items())


def test_the_false_alarm_budget_holds_on_eight_cards():
    # A dummy load makes the most statistical tests of any case: two for each of 17 parameters.
    statistical = sum(spec.area in ("generator", "weights") for spec in EVERYTHING)
    assert 8 * statistical * 34 * ALPHA <= 1e-4


def test_selftest_has_enough_specimens():
    kinds = Counter(specimen.is_fault for specimen in specimens().values())
    assert kinds[True] >= 150
    assert kinds[False] >= 25


def test_an_accidental_error_is_no_catch():
    def case(status, message=""):
        return Case("id", "backend", "0", "swiglu", status, message)

    wrong, raising = specimens()["swiglu__gelu"], specimens()["swiglu__refuses_empty_batch"]
    assert catches(wrong, case("failed"))
    assert not catches(wrong, case("degraded"))
    assert not catches(wrong, case("error", "IndexError"))
    assert not catches(specimens()["swiglu__swallows_nan"], case("degraded", "the device raised IndexError"))
    assert not catches(raising, case("error", "IndexError"))
    assert catches(raising, case("error", "Planted: invalid configuration argument"))
