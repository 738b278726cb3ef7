import re
import time
from datetime import date
from pathlib import Path

import pytest

from reports.outcome import UsageError
from reports.record import STACK_KEYS
from reports.signoff import policy, sheet
from reports.signoff.verdict import decide
from tests.reports.records import DENSE, SPEED, WAIVER, WRONG, change, core_id, core_run, make_run

PATH = Path("waivers.toml")


def judge(text, today=date(2026, 3, 10), candidate=None, baseline=None):
    candidate = candidate or change(make_run(2, driver="560.28.03"), DENSE, **WRONG)
    waivers = policy.parse_waivers(text.encode(), PATH)
    return decide(baseline or make_run(1), candidate, waivers, None, policy.Options(today))


def edit(field, value):
    return re.sub(rf"^{field} = .*", f"{field} = {value}" if value else "", WAIVER, flags=re.M)


def test_a_waiver_excuses_its_failure_through_its_last_day():
    verdict = judge(edit("expires", "2026-03-10"))
    assert verdict.verdict == "approved"
    assert "excused 2 results" in sheet.as_text(verdict)
    assert "LAB-7" in sheet.as_html(verdict)


@pytest.mark.parametrize(
    ("field", "value", "why"),
    [
        ("expires", "2026-03-09", "expired on 2026-03-09"),
        ("status", '"crashed"', "it is for crashed, and the case is failed"),
        ("driver", '">=550,<560"', "driver 560.28.03 is outside >=550,<560"),
        ("backend", '"hpu*"', "no case needs it"),
        ("case", '"attention/dense"', "no case needs it"),
    ],
)
def test_a_waiver_that_does_not_fit_waives_nothing_and_is_reported(field, value, why):
    verdict = judge(edit(field, value))
    assert verdict.verdict == "rejected"
    assert f"unused: {why}" in sheet.as_text(verdict)


def test_a_clock_set_back_does_not_revive_a_waiver():
    assert judge(edit("expires", "2026-03-01"), today=date(2020, 1, 1)).verdict == "rejected"


@pytest.mark.parametrize("status", ["degraded", "error", "crashed", "timeout"])
def test_any_worsening_can_be_waived_on_one_card(status):
    candidate = change(make_run(2, driver="560.1"), DENSE, "1", status=status)
    assert judge(edit("status", f'"{status}"'), candidate=candidate).verdict == "approved"


def test_a_slowdown_can_be_waived():
    old, new = (change(make_run(day, driver="560.1"), SPEED, timings=[day / 1000] * 5) for day in (1, 2))
    waivers = policy.parse_waivers(edit("status", '"slower"').replace("attention/dense", "swiglu").encode(), PATH)
    verdict = decide(old, new, waivers, None, policy.Options(date(2026, 3, 10), block_slowdowns=True))
    assert (verdict.verdict, verdict.waivers[0].excused) == ("approved", 2)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + WAIVER,
        WAIVER.replace("\n", "\r\n"),
        WAIVER.upper(),
        edit("expires", '"2099-01-01"'),
        edit("backend", '" cuda "'),
    ],
    ids=["bom", "crlf", "upper case", "quoted date", "padded"],
)
def test_a_waiver_as_people_type_it(text):
    assert judge(text).verdict == "approved"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (edit("owner", None), "waiver 2: `owner` is missing"),
        (edit("ticket", '" "'), "waiver 2: `ticket` is empty"),
        (edit("status", '"not-run"'), "waiver 2: `status`"),
        (edit("driver", '"550-560 or so"'), "waiver 2: `driver`"),
        (edit("driver", '"550.54-560.28"'), "waiver 2: `driver`"),
        (edit("driver", '","'), "waiver 2: `driver`"),
        (edit("driver", "550.54"), "waiver 2: `driver` must be text in quotes"),
        (edit("expires", '"01/02/2027"'), "waiver 2: `expires` must be a date"),
        (edit("expires", "2027-02-30"), "in waiver 2: expires = 2027-02-30"),
        (edit("reason", "no quotes"), "in waiver 2: reason = no quotes"),
        (WAIVER.replace("expires", "expiry"), "waiver 2: unknown field `expiry`"),
        (WAIVER.replace("[[waiver]]", "[[waivers]]"), "found `waivers`"),
        (edit("driver", None), "waiver 2: `driver` is missing"),
        (WAIVER + 'kernels = ">= nine"', "waiver 2: `kernels`"),
    ],
    ids=range(14),
)
def test_a_mistake_names_its_entry_and_field(text, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        judge(WAIVER + text)


@pytest.mark.parametrize(
    ("driver", "wanted", "expected"),
    [
        ("535.104.05", ">=535.54,<535.129", True),
        ("535.104.05", "535.*", True),
        ("535.104.05", "535.104", False),
        ("1.19.0-2427ed8", "==1.19.0", True),
        ("1.19.0-2427ed8", "1.19.0-2427ed8", True),
        ("1.19.0-2427ed8", "1.19.0-87a6bb0", False),
        ("1.19.0-561", ">1.19.0", False),
        ("24.1.RC2.2", ">=24.1.rc1,<24.1.rc3", True),
        ("24.1.rc2", ">=24.1.0", False),
        ("", ">=0", False),
        ("unknown", "!=1.0", False),
        ("", "*", True),
    ],
)
def test_driver_ranges(driver, wanted, expected):
    assert policy.in_range(driver, wanted) is expected


@pytest.mark.parametrize(
    ("text", "words"),
    [('areas = ["atention"]', "`areas` has 'atention'"), ("areas = []", "empty"), ('area = ["rope"]', "`area`")],
)
def test_a_mistake_in_a_scope_names_its_field(text, words):
    with pytest.raises(UsageError, match=words):
        policy.parse_scope(text.encode(), PATH)


@pytest.mark.parametrize("key", STACK_KEYS)
def test_a_waiver_can_pin_any_version_and_ends_with_its_upgrade(key):
    text = edit("driver", None) + f'{key} = ">=2.8,<2.9"'
    candidate = change(make_run(2), DENSE, **WRONG)
    for version, verdict in (("2.8.3", "approved"), ("2.9.0", "rejected")):
        candidate.stack.backends["cuda"].versions[key] = version
        assert judge(text, candidate=candidate).verdict == verdict
    assert judge(text, candidate=candidate).waivers[0].why_not == f"{key} 2.9.0 is outside >=2.8,<2.9"


def test_every_pin_must_hold():
    assert judge(WAIVER + 'kernels = "*"').verdict == "approved"
    assert judge(WAIVER + 'kernels = "2.8"').waivers[0].why_not == "kernels (not recorded) is outside 2.8"


@pytest.mark.parametrize(
    ("version", "wanted", "expected"),
    [
        ("cuDNN 9.1.0", ">=9,<9.2", True),
        ("cuDNN 9.2.0", "9.1.*", False),
        ("cuDNN 9.1.0", "cudnn 9.1.*", True),
        ("2.13.0+cpu", "2.13", True),
        ("2.13.0+cpu", "2.13.0+cu128", False),
        ("lazy", "LAZY", True),
        ("eager", "lazy", False),
    ],
)
def test_versions_that_are_words_or_have_a_name(version, wanted, expected):
    assert policy.fits("kernels", version, wanted) is expected


def anything(status):
    return re.sub(r"^(case|backend|driver) = .*", r'\1 = "*"', edit("status", f'"{status}"'), flags=re.M)


def test_no_waiver_stands_in_for_a_working_core_op():
    candidate = change(core_run(2), core_id("rope", "rope"), **WRONG)
    assert judge(anything("failed"), candidate=candidate, baseline=core_run()).verdict == "approved"
    change(candidate, core_id("rope", "rope", "float16"), "1", **WRONG)
    verdict = judge(anything("failed"), candidate=candidate, baseline=core_run())
    assert (verdict.verdict, verdict.gaps) == ("incomplete", ["cuda:1: these core ops have no unwaived pass: rope"])


@pytest.mark.parametrize("revision", [1, 2])
def test_a_composed_kernel_takes_a_waiver_of_its_own(revision):
    candidate = core_run(2)
    for case in candidate.cases:
        case.kernels, case.revision = dict.fromkeys(case.kernels, False), revision
    assert judge(anything("degraded"), candidate=candidate, baseline=core_run()).verdict != "approved"
    verdict = judge(anything("composed"), candidate=candidate, baseline=core_run())
    assert verdict.verdict == "approved"
    assert sheet.as_text(verdict).startswith("Kernels that became composed")


def test_a_fall_across_a_revision_can_be_waived():
    candidate = change(make_run(2), DENSE, status="degraded", revision=2)
    assert judge(anything("degraded"), candidate=candidate).verdict == "approved"


@pytest.mark.parametrize(("reach", "verdict"), [("hardening", "approved"), ("serving", "rejected")])
def test_a_waiver_for_an_error_still_holds_when_that_is_a_clean_refusal(reach, verdict):
    candidate = change(make_run(2), "rope/basic", status="unsupported", reach=reach)
    assert judge(anything("error"), candidate=candidate).verdict == verdict


@pytest.mark.parametrize("parse", [policy.parse_waivers, policy.parse_scope])
@pytest.mark.parametrize(
    "text",
    [
        "a." * 40_000 + "a = 1",
        "[" + '"a" . ' * 40_000 + "a]",
        "x = {" + "'a'." * 40_000 + "a = 1}",
        "areas = " + "[" * 100_000,
        "devices = [0x" + "f" * 100_000 + "]",
        "devices = [" + "9" * 100_000 + "]",
        "".join(f"k{number} = 1\n" for number in range(60_000)) + "K1 = 1",
    ],
    ids=range(7),
)
def test_a_pathological_file_is_refused_at_once(parse, text):
    start = time.process_time()
    with pytest.raises(UsageError):
        parse(text.encode(), PATH)
    assert time.process_time() - start < 3
