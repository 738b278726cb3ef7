import base64
import json
import re

import pytest

from reports import allure_report, views
from tests.reports.records import DENSE, SWIGLU, WRONG, change, make_run, saved


def embedded(page):
    """The data files inside a single-file report."""
    pairs = re.findall(r"""d\(["']([^"']+\.json)["'],\s*["']([\w+/=]+)["']\)""", page.read_text())
    return {name: json.loads(base64.b64decode(content)) for name, content in pairs}


@pytest.mark.heavy("allure")
def test_the_real_generator_keeps_every_card_the_history_and_the_categories(tmp_path):
    last = change(make_run(3, driver="560.1"), DENSE, "0", **WRONG)
    change(change(last, SWIGLU, "0", status="crashed"), "rope/basic", status="not-run")
    nights = saved(tmp_path, make_run(1), make_run(2), last)
    views.write_run(last, nights[2])
    allure_report.build(nights[:1], tmp_path / "site")
    page = allure_report.build(nights[::-1], tmp_path / "site")
    files = embedded(page)
    statistic = files["widgets/statistic.json"]
    assert [statistic[key] for key in ("total", "passed", "failed", "broken")] == [28, 24, 2, 2]
    assert not statistic.get("retries")
    results = [content for name, content in files.items() if name.startswith("data/test-results/")]
    (wrong,) = [result for result in results if result["name"] == DENSE and result["status"] == "failed"]
    assert [earlier["status"] for earlier in wrong["history"]] == ["passed", "passed"]
    categories = json.dumps(files["widgets/categories.json"])
    assert all(name in categories for name in ("Device process died", "Not run", "Known fault of the stack or host"))
    assert "2 of 28 cases were not run" in json.dumps(files["widgets/globals.json"])
    assert "googletagmanager" not in page.read_text()


def test_a_missing_generator_is_one_line(tmp_path, capsys):
    (run,) = saved(tmp_path, make_run())
    assert allure_report.main([str(run), "--out", str(tmp_path / "site"), "--generator", "no-such-program"]) == 2
    assert "npm install allure@3" in capsys.readouterr().err
