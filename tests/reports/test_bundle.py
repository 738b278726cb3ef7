import json
import shutil

import pytest

from conformance.cli import main
from reports.signoff import bundle
from reports.signoff.verdict import RULES
from tests.reports.records import DENSE, WAIVER, WRONG, change, hostile_run, make_run, reseal, saved


def signoff(tmp_path, candidate, *options):
    old, new = saved(tmp_path / "runs", make_run(1), candidate)
    arguments = ["--baseline", old, "--candidate", new, "--out", tmp_path / "bundle", *options]
    return main(["signoff", *map(str, arguments)])


def failing():
    return change(make_run(2, driver="560.1"), DENSE, **WRONG)


@pytest.fixture
def approved(tmp_path):
    (tmp_path / "w.toml").write_text(WAIVER, encoding="utf-8-sig")
    (tmp_path / "s.toml").write_text('areas = ["attention"]')
    assert signoff(tmp_path, failing(), "--waivers", tmp_path / "w.toml", "--scope", tmp_path / "s.toml") == 0
    shutil.rmtree(tmp_path / "runs")
    return tmp_path / "bundle"


def test_a_bundle_verifies_anywhere_without_the_runs(approved, tmp_path):
    moved = shutil.move(approved, tmp_path / "moved")
    assert main(["verify", str(moved), "--digest", bundle.digest(moved)]) == 0
    assert main(["verify", str(moved), "--digest", "0" * 64]) == 2


@pytest.mark.parametrize(("candidate", "status"), [(failing(), 1), (make_run(2, cards=1), 3)])
def test_verify_exits_as_the_verdict_did(tmp_path, candidate, status):
    assert signoff(tmp_path, candidate) == main(["verify", str(tmp_path / "bundle")]) == status


@pytest.mark.parametrize("name", [*bundle.NAMES, bundle.SUMS, "extra.txt"])
def test_verify_names_any_changed_added_or_missing_file(approved, capsys, name):
    with (approved / name).open("ab") as file:
        file.write(b" ")
    assert main(["verify", str(approved)]) == 2
    assert name in capsys.readouterr().err
    (approved / name).unlink()
    assert main(["verify", str(approved)]) == (0 if name == "extra.txt" else 2)


@pytest.mark.parametrize("name", [bundle.VERDICT, *bundle.PAGES])
def test_new_checksums_do_not_make_an_edited_verdict_true(tmp_path, capsys, name):
    assert signoff(tmp_path, failing()) == 1
    path = tmp_path / "bundle" / name
    path.write_text(path.read_text().replace("rejected", "approved"))
    reseal(path.parent)
    assert main(["verify", str(path.parent)]) == 2
    assert "give the verdict rejected" in capsys.readouterr().err


def test_the_same_runs_can_be_judged_again_but_other_evidence_is_never_overwritten(approved, tmp_path):
    before = bundle.digest(approved)
    assert signoff(tmp_path, make_run(3)) == 2
    assert bundle.digest(approved) == before
    assert signoff(tmp_path, failing()) == main(["verify", str(approved)]) == 1
    assert json.loads((approved / bundle.VERDICT).read_bytes())["waivers"] == []


@pytest.mark.parametrize("options", [["--slowdown", "nan"], ["--slowdown=-1"], ["--waivers", "nowhere.toml"]])
def test_wrong_usage_writes_nothing(tmp_path, options):
    assert signoff(tmp_path, make_run(2), *options) == 2
    assert not (tmp_path / "bundle").exists()


def test_text_from_a_device_stays_text(tmp_path, capsys):
    assert signoff(tmp_path, hostile_run(2)) == 1
    assert capsys.readouterr().out.replace("\n", "").isprintable()
    for name in bundle.PAGES:
        text = (tmp_path / "bundle" / name).read_text()
        assert "&lt;img" in text
        assert "<img" not in text


@pytest.mark.parametrize("name", ["more", "baseline/more"])
def test_verify_names_an_added_link_to_a_directory(approved, tmp_path, capsys, name):
    (approved / name).symlink_to(tmp_path)
    assert main(["verify", str(approved)]) == 2
    assert f"{name} was added" in capsys.readouterr().err


def test_verify_refuses_a_file_that_lies_outside_the_bundle(approved, tmp_path):
    (approved / bundle.VERDICT).rename(tmp_path / "outside")
    (approved / bundle.VERDICT).symlink_to(tmp_path / "outside")
    assert main(["verify", str(approved)]) == 2


@pytest.mark.parametrize(("rules", "words"), [(None, "claims release 0.1.0"), (1, "claims"), (RULES + 1, "update")])
def test_a_bundle_cannot_escape_being_derived_by_naming_other_rules(tmp_path, capsys, rules, words):
    assert signoff(tmp_path, failing()) == 1
    path = tmp_path / "bundle" / bundle.VERDICT
    forged = json.loads(path.read_bytes()) | {"verdict": "approved", "changes": [], "rules": rules}
    if rules is None:
        del forged["rules"]
    path.write_text(json.dumps(forged))
    reseal(path.parent)
    assert main(["verify", str(path.parent)]) == 2
    assert words in capsys.readouterr().err


def test_verify_does_not_depend_on_the_secrets_of_its_own_environment(approved, monkeypatch):
    monkeypatch.setenv("SOME_PASSWORD", "last key block")
    assert main(["verify", str(approved)]) == 0
