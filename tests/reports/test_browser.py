import re

import pytest

from conformance.cli import main
from reports import views
from reports.merge import merge
from tests.reports.records import (
    DENSE,
    HOSTILE,
    IDS,
    SWIGLU,
    WRONG,
    answered,
    change,
    command_line,
    hostile_run,
    make_run,
    only,
    saved,
)

pytestmark = pytest.mark.heavy("browser")

FAILED = "[data-kind=op] a.cell.failed"
PAGED = [f"paged_attention/values/dtype={dtype},keys={keys}" for dtype in ("bfloat16", "float16") for keys in range(20)]
PHONE = {"width": 390, "height": 800}


def publish(folder, *runs):
    views.write_matrix(merge(saved(folder, *runs)), folder)
    return folder / "matrix.html"


def failing(run, names, device=None, **fields):
    for name in names:
        change(run, name, device, **WRONG | fields)
    return run


def lab_runs():
    """Three nights of one card, the last on a bad driver, and a night of another."""
    upgraded = change(make_run(3, driver="560.1"), DENSE, "1", notes={"first bad key": "128"}, **WRONG)
    change(upgraded, DENSE, origin="inherited", reach="hardening", kernels={"gather": False, "sdpa": True})
    other = change(make_run(3, backend="hpu", model="Card H"), IDS[1], status="unsupported", message="no float16")
    change(change(other, SWIGLU, status="degraded"), "rope/basic", status="not-run")
    return [make_run(1), make_run(2), upgraded, other]


@pytest.fixture
def lab(tmp_path):
    return publish(tmp_path, *lab_runs())


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    """30 nights of 8 cards with a driver a week, a bad night, and a bad last driver; and five other backends."""
    runs = [make_run(day, driver=f"55{day // 8}", cards=8, ids=IDS + PAGED) for day in range(1, 31)]
    failing(runs[11], [SWIGLU], "3", cause="a bad night", diagnosis=None)
    for run in runs[23:]:
        answered(failing(run, PAGED), "blocked", "paged_attention")
    rerun = only(make_run(30, driver="553", cards=8, ids=IDS + PAGED), PAGED[0])
    rerun.id, rerun.started = "rerun", "2026-03-30T14:00:00Z"
    healthy = make_run(29, driver="553", host="lab-2", ids=IDS + PAGED)
    others = [make_run(30, backend=name) for name in ("cuda+graph", "hpu", "npu", "rocm", "xpu")]
    return publish(tmp_path_factory.mktemp("month"), *runs, rerun, healthy, *others)


def shown(page):
    return page.locator("[data-rows]:visible").count(), page.locator("th.stack:visible").count()


def panel(page):
    return page.wait_for_selector("dialog[open]").inner_text()


def periods(page, within):
    """For each lane, the status and text of each period."""
    page.wait_for_selector("dialog[open]")
    return [lane.locator(".period").all_inner_texts() for lane in page.locator(f"{within} .lane").all()]


def test_a_click_leads_to_the_failing_case(visit, lab):
    page = visit(lab)
    assert page.inner_text(f"{FAILED} .strip") == "✓✓✗"
    assert page.inner_text(f"{FAILED} time") == "2026-03-03"
    assert page.inner_text(f"{FAILED} em") == "failed in bfloat16"
    page.click(FAILED)
    text = panel(page)
    for fact in (DENSE, "the last block is dropped", f"--case '{DENSE}'", "first bad key", "lab-1 cuda:1"):
        assert fact in text
    assert re.search(r"error / SHOULD bound\s+41.5\s+reach\s+hardening\s+origin\s+inherited", text)
    assert "gather (composed), sdpa\n" in text
    assert text.index("repeat") < text.index("message")


def test_a_link_restores_its_view_after_a_republish(visit, lab, tmp_path):
    page = visit(lab)
    page.select_option("[name=area]", "attention")
    page.fill("[name=text]", "dense")
    page.click(FAILED)
    page.click(f"summary:has-text('{IDS[4]}')")
    address = page.url
    publish(tmp_path, *lab_runs(), make_run(4, driver="570", ids=["attention/a", *IDS]), make_run(4, backend="a"))
    page.goto("about:blank")
    page.goto(address)
    assert "driver 560.1 (an earlier stack)" in panel(page)
    assert page.inner_text(".case[open] code") == IDS[4]
    assert (page.input_value("[name=area]"), page.input_value("[name=text]")) == ("attention", "dense")
    publish(tmp_path, make_run(4, driver="570"))
    page.reload()
    assert "No longer here" in panel(page)


def test_back_takes_the_controls_and_the_table_along(visit, lab):
    page = visit(lab)
    page.select_option("[name=status]", "failed")
    page.click(FAILED)
    panel(page)
    page.go_back()
    page.wait_for_selector("dialog", state="hidden")
    assert shown(page) == (1, 2)
    page.go_back()
    page.wait_for_selector("[data-kind=op]:has-text('rope')")
    assert (page.input_value("[name=status]"), shown(page)) == ("", (11, 2))


def test_filters(visit, lab):
    page = visit(lab)
    for name, value, expected in [
        ("status", "failed", (1, 2)),
        ("area", "swiglu", (1, 2)),
        ("dtype", "bfloat16", (2, 2)),
        ("dtype", "*", (13, 2)),
        ("card", "hpu Card H", (11, 1)),
        ("stacks", "all", (11, 3)),
    ]:
        page.select_option(f"[name={name}]", value)
        assert shown(page) == expected
        page.select_option(f"[name={name}]", "")


def test_search_finds_whatever_ran_and_the_panel_follows_it(visit, month):
    page = visit(month)
    for words in ("paged attention", "bfloat16 PAGED", "tail-block", "a bad night", PAGED[19]):
        page.fill("[name=text]", words)
        assert shown(page)[0] == 1
    page.click(FAILED)
    assert "1 of 40 fit the filters" in panel(page)
    assert page.locator(".case code").all_inner_texts() == [PAGED[19]]


def test_history_says_when_a_case_broke_and_draws_no_false_mend(visit, month):
    page = visit(month)
    assert page.inner_text(f"{FAILED} .strip") == "✓✗✗✗✗✗✗✗✗✗"
    page.click(FAILED)
    sick, healthy = periods(page, "#history")
    assert re.search(r"failed\s+2026-03-30 14:00; 39 of 40 cases; 1 of 40 ran again", sick[0])
    assert len(healthy) == 1
    broke = periods(page, ".case[open]")[0][0]
    assert re.search(r"failed\s+2026-03-24 02:00 to 2026-03-30 02:00, 7 runs.*driver 552 → 553", broke, re.S)


def test_a_bad_night_stays_in_the_history_of_its_case_and_card(visit, month):
    page = visit(month)
    page.click("[data-kind=op]:has-text('swiglu') a")
    page.click(f"summary:has-text('{SWIGLU}')")
    (night,) = [text for lane in periods(page, ".case[open]") for text in lane if "failed" in text]
    assert re.search(r"2026-03-12 02:00\s+a bad night\s+driver 551\s+No recorded version changed", night)
    assert page.inner_text(".case[open] .lane:has(.failed) h4") == "lab-1 cuda:3 (id id-3)"


@pytest.mark.parametrize(("status", "strip"), [("unsupported", "✗⊘"), ("not-run", "✗✗"), ("passed", "✗✓")])
def test_only_a_pass_mends_a_failure(visit, tmp_path, status, strip):
    page = visit(publish(tmp_path, failing(make_run(1), [DENSE]), change(make_run(2), DENSE, status=status)))
    assert page.inner_text("[data-kind=op]:has-text('attention') .strip") == strip


def test_each_card_shows_its_own_error(visit, tmp_path):
    page = visit(publish(tmp_path, failing(failing(make_run(), [DENSE]), [DENSE], "1", message="all are wrong")))
    page.click("#causes a")
    assert re.search("cuda:0.*17 of 4096.*cuda:1.*all are wrong", panel(page), re.S)


def test_failures_and_models_are_on_the_first_screen(visit, month):
    page = visit(month)
    assert "312 failures on 1 of 6 current stacks" in page.inner_text("#alarms")
    box = page.locator(FAILED).bounding_box()
    assert box["y"] + box["height"] < page.viewport_size["height"]
    page.click("[data-model] a")
    assert "blocked by paged_attention" in panel(page)
    page.click("dialog a")
    page.wait_for_selector(".case[open]")


def test_the_keyboard_reaches_every_cell_in_plain_sight_and_returns_to_it(visit, month):
    page = visit(month)
    page.set_viewport_size({"width": 800, "height": 500})
    page.locator("#matrix a:visible").last.focus()
    in_sight = """() => {
        const box = document.activeElement.getBoundingClientRect();
        return document.activeElement.contains(document.elementFromPoint(box.left + 6, box.top + 6));
    }"""
    for _ in range(page.locator("#matrix a:visible").count() - 1):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(in_sight)
    page.keyboard.press("Enter")
    assert "Llama" in panel(page)
    page.keyboard.press("Escape")
    page.wait_for_url(month.as_uri())
    assert "blocked by" in page.inner_text(":focus")


def test_dragging_a_selection_out_of_the_panel_keeps_it_open(visit, lab):
    page = visit(lab)
    page.click(FAILED)
    page.hover("dialog h2")
    page.mouse.down()
    page.mouse.move(50, 300)
    page.mouse.up()
    assert page.is_visible("dialog")
    page.mouse.click(50, 300)
    assert not page.is_visible("dialog")


def test_the_plot_puts_an_error_on_its_side_of_the_bound(visit, lab):
    page = visit(lab)
    bound = float(page.get_attribute("#plot .bound", "x1"))
    assert float(page.get_attribute("#plot .mark.failed", "x")) > bound
    assert float(page.get_attribute("#plot .mark.passed", "x")) < bound


def test_statuses_differ_without_colour(visit, lab):
    page = visit(lab, "#dtype=*")
    look = """cell => {
        const style = getComputedStyle(cell);
        return [cell.innerText[0], `${style.borderStyle} ${style.backgroundImage != "none"}`];
    }"""
    names = "failed", "unsupported", "not-run"
    looks = [page.locator(f".cell.{name}:visible").first.evaluate(look) for name in names]
    assert len({mark for mark, _ in looks}) == len({fill for _, fill in looks}) == 3


def test_the_page_fits_a_phone_with_labels_that_can_be_read(visit, month):
    page = visit(month)
    page.set_viewport_size(PHONE)
    page.click(FAILED)
    panel(page)
    assert page.evaluate("() => document.documentElement.scrollWidth") == PHONE["width"]
    assert page.locator("dialog").evaluate("node => node.scrollWidth") == PHONE["width"]
    heights = page.locator("svg text").evaluate_all("all => all.map(text => text.getBoundingClientRect().height)")
    assert min(heights) >= 9


def test_every_column_fits_on_paper(visit, month):
    page = visit(month, "#stacks=all")
    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("() => dispatchEvent(new Event('beforeprint'))")
    edges = page.locator("th.stack:visible").evaluate_all("all => all.map(th => th.getBoundingClientRect().right)")
    assert len(edges) == 9
    assert max(edges) <= 700


def sign_off(folder, baseline, candidate):
    assert main(command_line("signoff", *saved(folder, baseline, candidate), folder / "bundle")) == 1
    return folder / "bundle/signoff.html"


def test_the_sheet_shows_every_cause_on_a_phone_and_on_paper(visit, tmp_path):
    candidate = make_run(2, ids=IDS + PAGED)
    for number in range(20):
        failing(candidate, PAGED[number::20], cause=f"cause {number}")
    page = visit(sign_off(tmp_path, make_run(1, ids=IDS + PAGED), candidate))
    page.set_viewport_size(PHONE)
    page.click("article summary")
    assert PAGED[20] in page.inner_text("article")
    assert page.evaluate("() => document.documentElement.scrollWidth") == PHONE["width"]
    page.emulate_media(media="print")
    assert page.locator("article .command:visible").count() == 20


def test_text_from_a_device_stays_text(visit, tmp_path):
    page = visit(publish(tmp_path, hostile_run(1), hostile_run(2)))
    for link in (FAILED, "[data-model] a", "#causes a"):
        page.click(link)
        assert HOSTILE[:47] in panel(page)
        assert "\u202e" not in page.inner_text("body")
        assert page.locator("img").count() == 0
        page.click("dialog .close")
    page = visit(sign_off(tmp_path, hostile_run(1), hostile_run(2)))
    assert page.inner_text("h1") == "Rejected"
    assert HOSTILE[:47] in page.inner_text("main")
    assert page.locator("img").count() == 0
