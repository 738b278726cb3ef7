"""What `report`, `signoff` and `verify` print and raise, whatever they are given."""

import argparse
import errno
import os
import re
from importlib import import_module

import pytest

from conformance.cli import main
from reports.outcome import UsageError
from tests.reports.records import DENSE, IDS, WRITERS, WRONG, change, command_line, hostile_run, make_run, saved


def unguarded(name, *arguments):
    """The subcommand itself, so that the kind of its exception shows."""
    module, parser = import_module(f"conformance.commands.{name}"), argparse.ArgumentParser()
    module.configure(parser)
    return module.main(parser.parse_args(arguments))


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize("out", ["file", "file/below", "x" * 300], ids=["file", "below a file", "too long"])
def test_an_unusable_out_is_wrong_usage(tmp_path, command, out):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot use"):
        unguarded(*command_line(command, *saved(tmp_path, make_run(1), make_run(2)), tmp_path / out))


@pytest.mark.parametrize("command", WRITERS)
def test_an_unusable_input_is_wrong_usage(tmp_path, command):
    with pytest.raises(UsageError):
        unguarded(*command_line(command, *saved(tmp_path, make_run(1)), tmp_path / ("x" * 300), tmp_path / "out"))


@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk_is_not_wrong_usage(tmp_path, monkeypatch, command):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    runs = saved(tmp_path, make_run(1), make_run(2))
    monkeypatch.setattr("os.replace", full)
    with pytest.raises(OSError, match="No space left"):
        unguarded(*command_line(command, *runs, tmp_path / "out"))


def commanding(day):
    """A run whose every text starts with a command for a CI runner, and holds more of them."""
    text = "::a\n::b\r::c\u2028::d\x85::e\t##[f] #\x00#[g] ##vso[h]"
    run = make_run(day, backend=text, model=text, driver=text + str(day), host=text, ids=[*IDS, text, text + "2"])
    run.problems = run.answers = run.blockers = [text]
    run.id = str(day)
    fields = dict.fromkeys(("message", "cause", "op", "rule", "signal", "stderr", "repeat"), text)
    if day == 2:
        change(run, text, status="failed", kernels={text: False}, **fields)
        change(run, text + "2", status="skipped", **fields)
    return run


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize("make", [commanding, hostile_run])
def test_no_printed_line_is_a_command_to_a_ci_runner(tmp_path, capsys, command, make):
    assert main(command_line(command, *saved(tmp_path, make(1), make(2)), tmp_path / "out")) == 1
    printed = capsys.readouterr().out
    assert "::" in printed
    assert not re.search(r"^\s*(::|=1\+1)|##(vso)?\[", printed, re.M)
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", WRITERS)
def test_no_secret_in_a_stored_record_is_published(tmp_path, capsys, command):
    secret = "via http://bob:swordfish@proxy"
    run = change(make_run(2, driver=secret, model=secret), DENSE, **WRONG)
    change(run, DENSE, **dict.fromkeys(("message", "cause", "stderr", "repeat"), secret))
    change(run, IDS[0], notes={"log": secret}, kernels={secret: True})
    run.problems = run.answers = [secret]
    run.stack.backends["cuda"].reason = secret
    assert main(command_line(command, *saved(tmp_path, make_run(1), run), tmp_path / "out")) == 1
    published = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    everything = capsys.readouterr().out + "".join(published)
    assert "http://***@proxy" in everything
    assert "swordfish" not in everything
