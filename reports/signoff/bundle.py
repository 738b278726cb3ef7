"""The evidence bundle: the inputs of a verdict, what follows from them, and a checksum of each file."""

import re
from hashlib import sha256
from pathlib import Path

import msgspec

from reports import store
from reports.outcome import UsageError
from reports.record import FORMAT, Run
from reports.signoff import policy, sheet
from reports.signoff.verdict import Verdict, decide
from reports.text import line

BASELINE, CANDIDATE = f"baseline/{store.RESULTS}", f"candidate/{store.RESULTS}"
WAIVERS, SCOPE, VERDICT, SUMS = "waivers.toml", "scope.toml", "verdict.json", "SHA256SUMS"
PAGES = {"signoff.md": sheet.as_markdown, "signoff.html": sheet.as_html}
NAMES = (BASELINE, CANDIDATE, WAIVERS, SCOPE, VERDICT, *PAGES)


class _Terms(msgspec.Struct):
    format: int
    options: policy.Options


def _derive(
    baseline: Run, candidate: Run, waivers: Path | None, scope: Path | None, options: policy.Options
) -> tuple[Verdict, dict[str, bytes]]:
    """The verdict, and every file of the bundle but the two records."""
    files = {name: store.read(path, policy.LIMIT) for name, path in ((WAIVERS, waivers), (SCOPE, scope)) if path}
    entries = policy.parse_waivers(files[WAIVERS], waivers) if waivers else []
    verdict = decide(baseline, candidate, entries, policy.parse_scope(files[SCOPE], scope) if scope else None, options)
    files[VERDICT] = msgspec.json.format(msgspec.json.encode(verdict)) + b"\n"
    return verdict, files | {name: render(verdict).encode() for name, render in PAGES.items()}


def create(
    baseline: Run, candidate: Run, waivers: Path | None, scope: Path | None, options: policy.Options, out: Path
) -> Verdict:
    verdict, derived = _derive(baseline, candidate, waivers, scope, options)
    records = {CANDIDATE: msgspec.json.encode(candidate) + b"\n", BASELINE: msgspec.json.encode(baseline) + b"\n"}
    # The same two runs may be judged again, say with a new waiver. Nothing else is ever overwritten.
    if present := _files(out):
        same = all(store.read(out / name) == content for name, content in records.items() if name in present)
        if not (same and CANDIDATE in present and present <= {*NAMES, SUMS}):
            raise UsageError(f"{out} is not empty, and is no sign-off of these two runs: choose a different --out")
    files = records | derived
    for name in [SUMS, VERDICT, *PAGES, *(present - files.keys())]:
        (out / name).unlink(missing_ok=True)
    # The checksums go last: a bundle that has them is whole.
    files[SUMS] = "".join(f"{sha256(content).hexdigest()}  {name}\n" for name, content in files.items()).encode()
    for name, content in files.items():
        store.write(out / name, content, sync=True)
    return verdict


def verify(bundle: Path) -> Verdict:
    """The verdict, derived afresh. Raises UsageError unless every file is as it was written."""
    if not (bundle / SUMS).is_file():
        raise UsageError(f"{bundle} is not a whole sign-off bundle: it has no {SUMS}")
    listed = {}
    for text in store.read(bundle / SUMS, policy.LIMIT).decode(errors="replace").splitlines():
        entry = re.fullmatch(r"([0-9a-f]{64}) [ *](.+)", text)
        if not entry or entry[2] not in NAMES or entry[2] in listed:
            raise UsageError(f"{bundle / SUMS} was changed: unexpected line {line(text, 120)!r}")
        listed[entry[2]] = entry[1]
    present = _files(bundle) - {SUMS}
    faults = [f"{name} is missing" for name in sorted({*listed, BASELINE, CANDIDATE, VERDICT, *PAGES} - present)]
    faults += [f"{name} was added" for name in sorted(present - listed.keys())]
    faults += [
        f"{name} was changed"
        for name, checksum in listed.items()
        if name in present and sha256((bundle / name).read_bytes()).hexdigest() != checksum
    ]
    if faults:
        raise UsageError(line(f"{bundle} does not verify: {'; '.join(faults)}", 1000))
    terms = store.decode(store.read(bundle / VERDICT), _Terms, bundle / VERDICT)
    if terms.format != FORMAT:
        raise UsageError(f"{bundle / VERDICT} has format {terms.format}, and this suite reads {FORMAT}")
    waivers, scope = (bundle / name if name in present else None for name in (WAIVERS, SCOPE))
    runs = store.load(bundle / BASELINE), store.load(bundle / CANDIDATE)
    verdict, files = _derive(*runs, waivers, scope, terms.options)
    if differing := [name for name, content in files.items() if store.read(bundle / name) != content]:
        raise UsageError(
            f"{bundle} does not verify: its records give the verdict {verdict.verdict}, and other contents for "
            f"{', '.join(differing)}. It was edited, or written by another release of the suite"
        )
    return verdict


def digest(bundle: Path) -> str:
    """One checksum for the whole bundle, to quote where it cannot be edited along with the files."""
    return sha256((bundle / SUMS).read_bytes()).hexdigest()


def _files(directory: Path) -> set[str]:
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if not path.is_dir()}
