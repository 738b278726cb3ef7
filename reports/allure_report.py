"""Build the Allure 3 report of some runs, with history: `python -m reports.allure_report RUN_DIR... --out DIR`.

It adds the runs that `--out` has not seen to its history, which keeps the last 30, and writes `allure.html`. The
generator embeds a Google Analytics tag with no switch; the tag is removed, and the page gets a policy that forbids
every request.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from reports import allure, store
from reports.outcome import Exit, UsageError, users_paths
from reports.text import line

#: Runs that the history remembers.
HISTORY = 30
#: The generator writes this into every page, and has no switch for it.
_ANALYTICS = re.compile(
    r'<script async src="https://www\.googletagmanager\.com/.*?</script>\s*<script>.*?</script>', re.S
)


@users_paths()
def build(directories: Sequence[Path], out: Path, generator: str = "allure") -> Path:
    """Add the runs that `out` has not seen to its history, oldest first; return the page of the last one added."""
    program = shutil.which(generator)
    if program is None:
        raise UsageError(f"{generator} was not found: `npm install allure@3` provides it, and `nox -s allure` does so")
    runs = _oldest_first(directories)
    ledger, history, page = out / "runs.json", out / "history.jsonl", out / "allure.html"
    known = store.decode(store.read(ledger), list[str], ledger) if ledger.exists() else []
    fresh = [name for name in runs if name not in known]
    if not fresh and not page.exists():
        raise UsageError(f"{out} has these runs in its history but no page: remove it and build again")
    out.mkdir(parents=True, exist_ok=True)
    known += fresh[:-HISTORY]
    for name in fresh[-HISTORY:]:
        store.write(page, _generate(Path(program).absolute(), runs[name], history.absolute()))
        known.append(name)
        store.write(ledger, msgspec.json.encode(known))
    return page


def _oldest_first(directories: Sequence[Path]) -> dict[str, Path]:
    """By the run's id."""
    heads = {path: store.head(path) for path in directories}
    in_order = sorted(heads, key=lambda path: (store.moment(heads[path].started), path))
    return {heads[path].id: path for path in in_order}


def _generate(program: Path, directory: Path, history: Path) -> str:
    run = store.load(directory)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        # On a copy, because a killed run's results need completing and the run is not ours to change.
        if (directory / allure.RESULTS).is_dir():
            shutil.copytree(directory / allure.RESULTS, work / "results")
        allure.complete(run, work / "results")
        config = {
            "name": "accel-conformance",
            "output": str(work / "report"),
            "historyPath": str(history),
            "historyLimit": HISTORY,
            # Allure 3 ignores categories.json.
            "categories": {"rules": allure.categories()},
            "plugins": {"awesome": {"options": {"singleFile": True, "groupBy": ["parentSuite", "suite", "subSuite"]}}},
        }
        store.write(work / "allurerc.json", msgspec.json.encode(config))
        done = subprocess.run([program, "generate", "results"], cwd=work, capture_output=True, check=False)
        if done.returncode or not (work / "report/index.html").is_file():
            said = line((done.stdout + done.stderr).decode(errors="replace"))
            raise UsageError(f"{program} made no report (Allure 3 is needed): {said}")
        page = _ANALYTICS.sub("", (work / "report/index.html").read_text("utf-8"))
    # Whatever else this or a later release embeds, the browser will not fetch it.
    policy = "default-src data: blob: 'unsafe-inline' 'unsafe-eval'"
    return page.replace("<head>", f'<head><meta http-equiv="Content-Security-Policy" content="{policy}">', 1)


def main(argv: Sequence[str] | None = None) -> Exit:
    parser = argparse.ArgumentParser(prog="python -m reports.allure_report", description=build.__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="keeps the history between builds")
    parser.add_argument("--generator", default="allure", metavar="PROGRAM", help="Allure 3's command")
    args = parser.parse_args(argv)
    try:
        print(build(args.runs, args.out, args.generator))
    except (UsageError, OSError) as error:
        print(f"conformance: {error}", file=sys.stderr)
        return Exit.USAGE if isinstance(error, UsageError) else Exit.INCOMPLETE
    return Exit.OK


if __name__ == "__main__":
    sys.exit(main())
