import re
from datetime import date
from pathlib import Path

import pytest

from reports.outcome import UsageError
from reports.signoff import policy, sheet
from reports.signoff.verdict import decide
from tests.reports.records import DENSE, SPEED, WAIVER, WRONG, change, make_run

PATH = Path("waivers.toml")


def judge(text, today=date(2026, 3, 10), candidate=None):
    candidate = candidate or change(make_run(2, driver="560.28.03"), DENSE, **WRONG)
    return decide(make_run(1), candidate, policy.parse_waivers(text.encode(), PATH), None, policy.Options(today))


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
    [WAIVER.replace("\n", "\r\n"), WAIVER.upper(), edit("expires", '"2099-01-01"'), edit("backend", '" cuda "')],
    ids=["crlf", "upper case", "quoted date", "padded"],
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
    ],
    ids=range(12),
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
