"""The evidence bundle: the inputs of a verdict, what follows from them, and a checksum of each file.

What `verify` does depends on the number of the `rules` that gave the bundle's verdict:

- This release's: Derives the verdict again.
- Earlier, or none as in release 0.1.0: Checks the checksums, exits with the stored verdict, and says that it did not
  derive it again. It exits with 2 if that verdict contradicts its own findings, or if a later release wrote records
  that claim to be 0.1.0's.
- Later: Exits with 2: update the suite.
"""

import re
from hashlib import sha256
from pathlib import Path

import msgspec

from reports import store
from reports.outcome import UsageError, users_paths
from reports.record import FORMAT, Run
from reports.signoff import policy, sheet
from reports.signoff.verdict import RULES, Verdict, conclude, decide
from reports.text import line

BASELINE, CANDIDATE = f"baseline/{store.RESULTS}", f"candidate/{store.RESULTS}"
WAIVERS, SCOPE, VERDICT, SUMS = "waivers.toml", "scope.toml", "verdict.json", "SHA256SUMS"
PAGES = {"signoff.md": sheet.as_markdown, "signoff.html": sheet.as_html}
NAMES = (BASELINE, CANDIDATE, WAIVERS, SCOPE, VERDICT, *PAGES)


class _Edition(msgspec.Struct):
    """The part of a verdict that every release writes alike."""

    format: int
    rules: int = 1


class _LaterField(msgspec.Struct):
    """Every record in a bundle has it, even a copy of an older record, unless release 0.1.0 wrote the bundle."""

    blockers: list[str] | None = None


def _derive(
    baseline: Run, candidate: Run, waivers: Path | None, scope: Path | None, options: policy.Options
) -> tuple[Verdict, dict[str, bytes]]:
    """The verdict, and every file of the bundle but the two records."""
    files, entries, narrowed = {}, [], None
    if waivers:
        files[WAIVERS] = store.read(waivers, policy.LIMIT)
        entries = policy.parse_waivers(files[WAIVERS], waivers)
    if scope:
        files[SCOPE] = store.read(scope, policy.LIMIT)
        narrowed = policy.parse_scope(files[SCOPE], scope)
    verdict = decide(baseline, candidate, entries, narrowed, options)
    files[VERDICT] = msgspec.json.format(msgspec.json.encode(verdict)) + b"\n"
    return verdict, files | {name: render(verdict).encode() for name, render in PAGES.items()}


@users_paths()
def create(
    baseline: Run, candidate: Run, waivers: Path | None, scope: Path | None, options: policy.Options, out: Path
) -> Verdict:
    verdict, derived = _derive(baseline, candidate, waivers, scope, options)
    records = {CANDIDATE: candidate, BASELINE: baseline}
    # The same two runs may be judged again, say with a new waiver. Nothing else is ever overwritten.
    if present := _entries(out):
        ours = CANDIDATE in present and present <= {*NAMES, SUMS}
        if not ours or any(store.load(out / name) != run for name, run in records.items() if name in present):
            raise UsageError(f"{out} is not empty, and is no sign-off of these two runs: choose a different --out")
    files = {name: store.encode(run) for name, run in records.items()} | derived
    for name in [SUMS, VERDICT, *PAGES, *(present - files.keys())]:
        (out / name).unlink(missing_ok=True)
    # The checksums go last: a bundle that has them is whole.
    files[SUMS] = "".join(f"{sha256(content).hexdigest()}  {name}\n" for name, content in files.items()).encode()
    for name, content in files.items():
        store.write(out / name, content, sync=True)
    return verdict


@users_paths()
def verify(bundle: Path) -> Verdict:
    """Raises UsageError unless every file is as it was written. The verdict is derived afresh if it has our `RULES`."""
    _check_files(bundle)
    path = bundle / VERDICT
    data = store.read(path)
    edition = store.decode(data, _Edition, path)
    if edition.format != FORMAT or not 1 <= edition.rules <= RULES:
        raise UsageError(
            f"{path} has format {edition.format} and rules {edition.rules}, and this suite knows format {FORMAT} and "
            f"rules up to {RULES}: update the suite"
        )
    stored = store.decode(data, Verdict, path)
    if stored.rules < RULES:
        _check_earlier(bundle, stored)
        return stored
    runs = store.load_verbatim(bundle / BASELINE), store.load_verbatim(bundle / CANDIDATE)
    verdict, files = _derive(*runs, _if_there(bundle / WAIVERS), _if_there(bundle / SCOPE), stored.options)
    if differing := [name for name, content in files.items() if store.read(bundle / name) != content]:
        raise UsageError(
            f"{bundle} does not verify: its records give the verdict {verdict.verdict}, and other contents for "
            f"{', '.join(differing)}. It was edited"
        )
    return verdict


def _if_there(path: Path) -> Path | None:
    return path if path.exists() else None


def _listed_checksums(bundle: Path) -> dict[str, str]:
    """By the file's name."""
    if not (bundle / SUMS).is_file():
        raise UsageError(f"{bundle} is not a whole sign-off bundle: it has no {SUMS}")
    listed = {}
    for text in store.read(bundle / SUMS, policy.LIMIT).decode("utf-8-sig", errors="replace").splitlines():
        entry = re.fullmatch(r"(?P<checksum>[0-9a-f]{64}) [ *](?P<name>.+)", text)
        if not entry or entry["name"] not in NAMES or entry["name"] in listed:
            raise UsageError(f"{bundle / SUMS} was changed: unexpected line {line(text, 120)!r}")
        listed[entry["name"]] = entry["checksum"]
    return listed


def _check_files(bundle: Path) -> None:
    listed = _listed_checksums(bundle)
    present = _entries(bundle)
    faults = [f"{name} is missing" for name in sorted({*listed, BASELINE, CANDIDATE, VERDICT, *PAGES} - present)]
    for name in sorted(present):
        if name not in listed and name != SUMS:
            faults.append(f"{name} was added")
        elif (bundle / name).is_symlink():
            faults.append(f"{name} was replaced by a link")
        elif name in listed and sha256(store.read(bundle / name)).hexdigest() != listed[name]:
            faults.append(f"{name} was changed")
    if faults:
        raise UsageError(line(f"{bundle} does not verify: {'; '.join(faults)}", 1000))


def _check_earlier(bundle: Path, stored: Verdict) -> None:
    """Earlier rules cannot be run again, so a claim to them must at least fit the rest of the bundle."""
    for path in (bundle / BASELINE, bundle / CANDIDATE):
        if stored.rules == 1 and store.decode(store.read(path), _LaterField, path).blockers is not None:
            raise UsageError(f"{bundle} does not verify: {VERDICT} claims release 0.1.0, which did not write {path}")
    follows = conclude(stored.changes, stored.gaps, stored.options)
    if follows != stored.verdict:
        raise UsageError(f"{bundle} does not verify: the findings in {VERDICT} give the verdict {follows}")


def digest(bundle: Path) -> str:
    """One checksum for the whole bundle, to quote where it cannot be edited along with the files."""
    return sha256(store.read(bundle / SUMS)).hexdigest()


def _entries(directory: Path) -> set[str]:
    """All that is not a real directory: a link to one counts."""
    found = [path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir()]
    return {path.relative_to(directory).as_posix() for path in found}
