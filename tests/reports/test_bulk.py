"""The shortcuts for very many rows change no output."""

import random

import pytest

from reports import allure, bulk, merge, store, views
from reports.outcome import UsageError
from reports.record import STATUSES
from tests.reports.records import DENSE, IDS, WRONG, answered, change, make_run, only, saved


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(merge, "PARALLEL_FROM", 0)
    monkeypatch.setattr(allure, "PARALLEL_FROM", 0)
    monkeypatch.setattr(bulk, "cores", lambda: 2)


def night(rng, day):
    """Mostly like the night before, so that most nights are read only in outline."""
    suite = IDS[: rng.choice([-1, None, None])]
    run = make_run(day, ids=suite, driver=rng.choice("112"), host=rng.choice("aab"), cards=rng.choice([1, 2, 2]))
    for name in rng.sample(suite, 3):
        change(run, name, rng.choice(["0", None]), status=rng.choice(STATUSES), cause=name, ratio=rng.random())
    if rng.random() < 0.3:
        answered(run, rng.choice(["blocked", "works", "no-answer"]))
    if rng.random() < 0.2:
        only(run, *rng.sample(suite, 4))
    if rng.random() < 0.1:
        run.catalogue = []
    return run


def nights(seed):
    rng = random.Random(seed)
    return [night(rng, day) for day in range(28, 0, -1)]


@pytest.mark.parametrize("seed", range(10))
def test_reading_older_runs_in_outline_gives_the_same_matrix(tmp_path, seed):
    runs = nights(seed)
    assert merge.merge(saved(tmp_path, *runs)) == merge.build(runs, columns=2)


@pytest.mark.usefixtures("everything_is_large")
def test_other_processes_give_the_same_matrix_and_name_an_unreadable_run(tmp_path):
    paths = saved(tmp_path, *nights(0))
    assert merge.merge(paths, parallel=True) == merge.merge(paths)
    store.write(paths[-1] / store.RESULTS, "{")
    with pytest.raises(UsageError, match=paths[-1].name):
        merge.merge(paths, parallel=True)


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.usefixtures("everything_is_large")
def test_other_processes_write_the_same_files(tmp_path):
    run = change(make_run(cards=3), DENSE, "1", **WRONG)
    views.write_run(run, tmp_path / "alone")
    views.write_run(run, tmp_path / "parallel", parallel=True)
    assert contents(tmp_path / "parallel") == contents(tmp_path / "alone")


def test_a_result_that_an_interrupt_left_empty_is_written_again(tmp_path):
    allure.complete(make_run(), tmp_path)
    whole = contents(tmp_path)
    next(tmp_path.glob("*-result.json")).write_bytes(b"")
    allure.complete(make_run(), tmp_path)
    assert contents(tmp_path) == whole
