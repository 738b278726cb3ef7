"""A run's abstract gives the outline that its record gives, and never outlives that record."""

import random

import pytest

from reports import abstract, journal, merge, store, views
from reports.outcome import UsageError
from reports.outline import outline_of
from reports.record import FORMAT, STATUSES
from tests.reports.records import DENSE, IDS, WRONG, change, make_run

MANY = [f"swiglu/values/dtype={dtype},width={width}" for dtype in ("bfloat16", "float16") for width in range(12)]


def written(run, directory):
    abstract.write(run, store.save(run, directory), directory)
    return directory


def assert_outlines(directory, run):
    got, expected = abstract.read_outline(directory), outline_of(run)
    assert (got.cards, got.rows, got.answers) == (expected.cards, expected.rows, expected.answers)
    assert store.encode(got.run) == store.encode(expected.run)


def varied(seed):
    rng = random.Random(seed)
    run = make_run(ids=[*MANY, *IDS], cards=3)
    run.cases = rng.sample(run.cases, rng.choice([0, 40, len(run.cases)]))
    for case in run.cases:
        case.status = rng.choice(STATUSES) if rng.random() < 0.2 else "passed"
        case.ratio = rng.choice([None, 0.0, rng.random()])
        case.cause = rng.choice("ab")
        case.simulated = rng.random() < 0.02
    return run


@pytest.mark.parametrize("seed", range(20))
def test_the_abstract_alone_gives_the_outline_of_the_record(tmp_path, monkeypatch, seed):
    run = varied(seed)
    monkeypatch.delattr(store, "skim")
    assert_outlines(written(run, tmp_path), run)


def test_a_run_directory_has_one(tmp_path, monkeypatch):
    views.write_run(make_run(), tmp_path)
    monkeypatch.delattr(store, "skim")
    assert_outlines(tmp_path, make_run())


def test_a_record_that_changed_is_read_itself_even_at_the_same_size(tmp_path):
    size = store.size(written(make_run(), tmp_path))
    failing = change(make_run(), DENSE, status="failed")
    store.save(failing, tmp_path)
    assert store.size(tmp_path) == size
    assert_outlines(tmp_path, failing)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"failed", b"passed")])
def test_a_damaged_abstract_is_passed_over(tmp_path, damage):
    run = change(make_run(), DENSE, **WRONG)
    path = written(run, tmp_path) / abstract.ABSTRACT
    path.write_bytes(damage(path.read_bytes()))
    assert_outlines(tmp_path, run)


def test_the_journal_of_an_unfinished_run_counts_for_more(tmp_path):
    early, later = change(make_run(), DENSE, status="not-run"), change(make_run(), DENSE, **WRONG)
    early.finished = later.finished = None
    journal.append(written(early, tmp_path), journal.Line(run=later))
    assert_outlines(tmp_path, later)


def test_it_does_not_stand_in_for_a_record_that_is_refused(tmp_path):
    older, newer = written(make_run(1), tmp_path / "older"), written(make_run(2), tmp_path / "newer")
    store.write(older / store.RESULTS, "{")
    with pytest.raises(UsageError, match="truncated"):
        merge.merge([older, newer])
    run = make_run(1)
    run.format = FORMAT + 1
    with pytest.raises(UsageError, match="update the suite"):
        merge.merge([written(run, older), newer])


def test_a_secret_that_only_the_reader_knows_is_masked(tmp_path, monkeypatch):
    written(change(make_run(), DENSE, status="error", cause="refused hunter2hunter2"), tmp_path)
    monkeypatch.setenv("LAB_TOKEN", "hunter2hunter2")
    shown = repr(abstract.read_outline(tmp_path))
    assert "refused" in shown
    assert "hunter2" not in shown
