import re
from collections import Counter
from pathlib import Path

from conformance.commands.selftest.examiner import catches
from conformance.faults import specimens
from conformance.harness.catalogue import catalogue
from conformance.harness.options import Options
from conformance.models import source
from conformance.ops.declaration import declared
from conformance.oracle.rules import RULES
from conformance.oracle.statistics import ALPHA
from reports.record import AREAS, Case

TESTS = Path(__file__).parents[1]
MODEL = source.load("llama-3.1-8b", 1)
EVERYTHING = catalogue(Options(depth="full", area=list(AREAS), power_budget=1000, targets=(MODEL,)))


#: The rules that no case is for, each with a fault and a case that reports it.
CHECKED_ON_THE_WAY = {
    "form.result": ("conformance.faults:swiglu__returns_float32", "swiglu/bias/dtype=bfloat16"),
    "precision.float32": ("conformance.faults:linear__tf32", "matmul/linear/dtype=float32,recipe=owned,m=64"),
    "effects.memory": ("conformance.faults:swiglu__scribbles_on_input", "swiglu/bias/dtype=bfloat16"),
    "effects.repeat": ("conformance.faults:swiglu__sums_in_any_order", "swiglu/history/dtype=float32"),
    "device.no-fallback": ("tests.harness.misbehaving:FallsBack", "swiglu/bias/dtype=bfloat16"),
    "collectives.copy": ("conformance.faults:all_gather__ranks_reversed", "collectives/exchange/ranks=2,mib=1"),
    "collectives.agree": ("tests.harness.misbehaving:RoundsByRank", "collectives/exchange/ranks=2,mib=1"),
}
#: Tests of the decoder, of the engine's judge and of the simulated machine provoke these.
PROVOKED_ELSEWHERE = re.compile(r"model\.|power\.|collectives\.order|engine\.precision")


def test_every_rule_has_a_case_or_a_test_that_breaks_it():
    others = set(RULES) - {spec.rule for spec in EVERYTHING if spec.depth != "full"} - set(CHECKED_ON_THE_WAY)
    folders = "model", "field", "engine"
    tests = "".join(path.read_text() for folder in folders for path in (TESTS / folder).glob("test_*.py"))
    assert [rule for rule in others if not PROVOKED_ELSEWHERE.match(rule) or f'"{rule}"' not in tests] == []


def test_the_rules_that_are_checked_on_the_way_get_reported(cli):
    backends, cases = zip(*CHECKED_ON_THE_WAY.values(), strict=True)
    words = [f"--backend={backend}" for backend in backends] + [f"--case={case}" for case in cases]
    chosen = [
        f"({backend.partition(':')[2]} and {case.split('/')[1]})" for backend, case in CHECKED_ON_THE_WAY.values()
    ]
    reported = {
        (row.backend, row.id): row.rule for row in cli.run(*words, "--", "-n0", "-k", " or ".join(chosen)).cases
    }
    assert {rule: reported[key] for rule, key in CHECKED_ON_THE_WAY.items()} == {
        rule: rule for rule in CHECKED_ON_THE_WAY
    }


def test_every_case_names_a_rule_and_has_an_id_that_needs_no_quoting():
    assert all(spec.rule in RULES for spec in EVERYTHING)
    assert [spec.id for spec in EVERYTHING if not re.fullmatch(r"[\w/=,.+-]+", spec.id)] == []
    assert Counter(spec.id for spec in EVERYTHING).most_common(1)[0][1] == 1


def test_the_false_alarm_budget_holds_on_eight_cards():
    # A dummy load makes the most statistical tests of any case: two for each of 17 parameters.
    statistical = sum(spec.area in ("generator", "weights") for spec in EVERYTHING)
    statistical += sum(spec.area == "sampling" and spec.op not in declared() for spec in EVERYTHING)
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
