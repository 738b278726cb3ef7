import re

import pytest

from conformance.cli import main
from reports import views
from reports.merge import merge
from tests.reports.records import DENSE, HOSTILE, IDS, SWIGLU, WRONG, change, hostile_run, make_run, saved

pytestmark = pytest.mark.heavy("browser")


def publish(folder, *runs):
    views.write_matrix(merge(saved(folder, *runs)), folder)
    return folder / "matrix.html"


@pytest.fixture
def lab(tmp_path):
    """Three nights of one card, the last on a bad driver, and a night of another."""
    upgraded = change(make_run(3, driver="560.1"), DENSE, "1", notes={"first bad key": "128"}, **WRONG)
    change(upgraded, DENSE, origin="inherited", reach="hardening", kernels={"gather": False, "sdpa": True})
    other = change(make_run(3, backend="hpu", model="Card H"), IDS[1], status="unsupported", message="no float16")
    change(change(other, SWIGLU, status="degraded"), "rope/basic", status="not-run")
    return publish(tmp_path, make_run(1), make_run(2), upgraded, other)


def test_a_click_leads_to_the_failing_case_and_its_history(visit, lab):
    page = visit(lab)
    assert page.inner_text("a.cell.failed .strip") == "✓✓✗"
    assert page.inner_text("a.cell.failed time") == "2026-03-03"
    assert page.inner_text("a.cell.failed small") == "1 failed, 1 passed (inherited)"
    page.click("a.cell.failed")
    text = page.wait_for_selector("dialog[open]").inner_text()
    for fact in (DENSE, "the last block is dropped", f"--case '{DENSE}'", "first bad key", "lab-1 cuda:1", "41.5"):
        assert fact in text
    assert re.search(r"reach\s+hardening\s+origin\s+inherited", text)
    assert "gather (composed), sdpa\n" in text
    assert page.locator("dialog line.change").count() == 1
    address = page.url
    page.keyboard.press("Escape")
    page.wait_for_url(lab.as_uri())
    page.goto("about:blank")
    page.goto(address)
    assert DENSE in page.inner_text("dialog[open]")


def test_filters(visit, lab):
    page = visit(lab)

    def shown():
        return page.locator("[data-row]:visible").count(), page.locator("th.stack:visible").count()

    assert shown() == (13, 3)
    for name, value, expected in [
        ("status", "failed", (1, 3)),
        ("area", "swiglu", (2, 3)),
        ("dtype", "bfloat16", (2, 3)),
        ("card", "hpu Card H", (13, 1)),
        ("stacks", "current", (13, 2)),
    ]:
        page.select_option(f"[name={name}]", value)
        assert shown() == expected
        page.select_option(f"[name={name}]", "")
    page.fill("[name=text]", "LAST KEY block")
    assert shown() == (1, 3)


def test_the_plot_puts_an_error_on_its_side_of_the_bound(visit, lab):
    page = visit(lab)
    bound = float(page.get_attribute("#plot .bound", "x1"))
    assert float(page.get_attribute("#plot .mark.failed", "x")) > bound
    assert float(page.get_attribute("#plot .mark.passed", "x")) < bound


def test_statuses_differ_without_colour(visit, lab):
    page = visit(lab)
    look = """cell => {
        const style = getComputedStyle(cell);
        return [cell.innerText[0], `${style.borderStyle} ${style.backgroundImage != "none"}`];
    }"""
    looks = [page.locator(f".cell.{name}").first.evaluate(look) for name in ("failed", "unsupported", "not-run")]
    assert len({mark for mark, _ in looks}) == len({fill for _, fill in looks}) == 3


def test_the_page_fits_a_phone(visit, lab):
    page = visit(lab)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 375


def test_text_from_a_device_stays_text(visit, tmp_path):
    page = visit(publish(tmp_path, hostile_run(1), hostile_run(2)))
    page.click("a.cell.failed")
    assert HOSTILE[:47] in page.inner_text("dialog[open]")
    assert "\u202e" not in page.inner_text("body")
    assert HOSTILE[:47] in page.inner_text("main > pre")
    assert page.locator("img").count() == 0
    runs = ["--baseline", str(tmp_path / "hostile-1"), "--candidate", str(tmp_path / "hostile-2")]
    assert main(["signoff", *runs, "--out", str(tmp_path / "bundle")]) == 1
    page = visit(tmp_path / "bundle/signoff.html")
    assert page.inner_text("h1") == "Rejected"
    assert HOSTILE[:47] in page.inner_text("main")
    assert page.locator("img").count() == 0
