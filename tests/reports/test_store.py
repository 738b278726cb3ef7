import errno
import json
import os
import resource

import jsonschema
import msgspec
import pytest

from conformance.cli import main
from reports import journal, schema, store
from reports.outcome import gaps
from tests.reports.records import DENSE, WRITERS, WRONG, change, command_line, make_run, saved

GOOD = msgspec.json.encode(make_run())


def test_a_record_reads_back_as_it_was_saved(tmp_path):
    run = change(make_run(), DENSE, **WRONG)
    store.save(run, tmp_path)
    assert store.load(tmp_path) == store.load(tmp_path / "results.json") == run


def test_a_record_that_an_editor_saved_reads_the_same(tmp_path):
    (tmp_path / "results.json").write_bytes(b"\xef\xbb\xbf" + msgspec.json.format(GOOD).replace(b"\n", b"\r\n"))
    assert store.load(tmp_path) == make_run()


def edited(**fields):
    return json.dumps(json.loads(GOOD) | fields).encode()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "truncated"),
        (GOOD[: len(GOOD) // 2], "truncated"),
        (b"\xff\xfe{\x00", "not JSON"),
        (b'{"tests": []}', "not written by this suite"),
        (b"[]", "not written by this suite"),
        (b'{"a":' + b"[" * 100_000, "results.json"),
        (GOOD.replace(b'"format":1,', b""), "format"),
        (GOOD.replace(b'"passed"', b'"fine"'), "fine"),
        (b'{"format": 2, "other": "shape"}', "newer"),
        (edited(started="yesterday"), "started"),
        (edited(cases=json.loads(GOOD)["cases"] * 2), "more than one result"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("command", WRITERS)
def test_an_unreadable_record_gets_one_line_and_exit_2(tmp_path, capsys, content, words, command):
    (good,) = saved(tmp_path, make_run(2))
    store.write(tmp_path / "bad/results.json", content)
    assert main(command_line(command, good, tmp_path / "bad", tmp_path / "out")) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message
    assert not (tmp_path / "out").exists()


def killed(directory):
    run = make_run()
    first, run.finished = run.cases[0], None
    run.cases = [msgspec.structs.replace(case, status="not-run", message="cut short") for case in run.cases]
    directory.mkdir()
    journal.append(directory, journal.Line(run=run))
    journal.append(directory, journal.Line(case=first))
    with (directory / journal.JOURNAL).open("ab") as file:
        file.write(b'{"case":{"id":"swi')
    return directory


@pytest.mark.parametrize("out", ["run", "elsewhere"])
def test_report_recovers_a_killed_run(tmp_path, out):
    assert main(["report", str(killed(tmp_path / "run")), "--out", str(tmp_path / out)]) == 3
    cases = json.loads((tmp_path / out / "results.json").read_bytes())["cases"]
    assert [case["status"] for case in cases] == ["passed"] + ["not-run"] * 27
    assert len(list((tmp_path / out).glob("allure-results/*-result.json"))) == 28


def test_a_report_made_in_mid_run_hides_no_later_result(tmp_path):
    run = make_run()
    cases, run.cases, run.finished = run.cases, [], None
    journal.append(tmp_path, journal.Line(run=run))
    journal.append(tmp_path, journal.Line(case=cases[0]))
    assert main(["report", str(tmp_path), "--out", str(tmp_path)]) == 3
    journal.append(tmp_path, journal.Line(case=msgspec.structs.replace(cases[1], **WRONG)))
    assert main(["report", str(tmp_path), "--out", str(tmp_path)]) == 1
    assert [case.status for case in store.load(tmp_path / "results.json").cases] == ["passed", "failed"]


def test_a_journal_line_that_does_not_fit_costs_no_other(tmp_path):
    run = make_run()
    cases, run.cases = run.cases, []
    journal.append(tmp_path, journal.Line(run=run))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / journal.JOURNAL).stat().st_size + 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            journal.append(tmp_path, journal.Line(case=cases[0]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    journal.append(tmp_path, journal.Line(case=cases[1]))
    assert store.load(tmp_path).cases == [cases[1]]


@pytest.mark.parametrize("count", [1, 2])
def test_report_never_writes_into_another_run(tmp_path, count):
    other, *runs = saved(tmp_path, make_run(1), make_run(2), make_run(3))
    assert main(["report", *map(str, runs[:count]), "--out", str(other)]) == 2
    assert os.listdir(other) == ["results.json"]
    assert store.load(other) == make_run(1)


def test_a_full_disk_leaves_no_record_that_reads_as_complete(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    directory = killed(tmp_path / "run")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*results\.json"):
        store.save(make_run(), directory)
    assert os.listdir(directory) == [journal.JOURNAL]
    assert store.load(directory).finished is None


def test_the_published_schema_is_current():
    assert json.loads(schema.PATH.read_bytes()) == schema.generate(), "run `python -m reports.schema`"


def test_the_schema_accepts_a_record_and_refuses_what_the_reader_refuses():
    published = json.loads(schema.PATH.read_bytes())
    jsonschema.validate(json.loads(msgspec.json.encode(change(make_run(), DENSE, **WRONG))), published)
    for bad in (edited(format=2), GOOD.replace(b'"format":1,', b""), GOOD.replace(b'"passed"', b'"fine"')):
        assert not jsonschema.Draft202012Validator(published).is_valid(json.loads(bad))


def test_a_run_is_still_going_only_while_its_journal_is_held(tmp_path, capsys):
    directory = killed(tmp_path / "run")
    with journal.hold(directory):
        assert main(["report", str(directory), "--out", str(directory)]) == 3
        said = capsys.readouterr().out
        assert "still going" in said
        assert "cut short" not in said
    assert gaps(store.load(directory))[0] == "the run was cut short"


def test_a_huge_journal_is_refused_unread(tmp_path, capsys):
    with (tmp_path / journal.JOURNAL).open("wb") as file:
        file.truncate(5 << 30)
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "out")]) == 2
    assert "larger than the limit" in capsys.readouterr().err
