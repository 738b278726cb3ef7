"""`abstract.json`: the few rows that decide a run's outline, so that merging many runs need not parse every record.

It is only a short cut. Where it is missing or damaged, or the record has changed since, the record is read instead.
"""

from collections import defaultdict
from pathlib import Path
from zlib import crc32

from msgspec import Raw, Struct, json, structs

from reports import bulk, secrets, store
from reports.outcome import UsageError
from reports.outline import Outline, by_row, outline_of
from reports.record import FORMAT, Brief, Case, Run, by_device

ABSTRACT = "abstract.json"


class _Listing(Struct):
    """The cards that have just these cases."""

    cards: list[tuple[str, str]]  #: Backend and index.
    ids: list[str]


class _Abstract(Struct):
    run: store.Skimmed  #: With only the rows that `_telling` picks.
    listings: list[_Listing]


class _Sealed(Struct):
    checksum: int  #: Of the record's bytes and then the abstract's.
    abstract: Raw


def write(run: Run, record: bytes, directory: Path) -> None:
    thinned = store.Skimmed(**structs.asdict(structs.replace(run, cases=[])))
    cards_with = defaultdict(list)
    for card, cases in by_device(run.cases).items():
        thinned.cases += map(_brief, _telling(cases))
        cards_with[frozenset([case.id for case in cases])].append(card)
    listings = [_Listing(cards, sorted(ids)) for ids, cards in cards_with.items()]
    abstract = Raw(json.encode(_Abstract(thinned, listings)))
    store.write(directory / ABSTRACT, json.encode(_Sealed(_checksum(record, abstract), abstract)))


def _checksum(record: bytes, abstract: Raw) -> int:
    return crc32(abstract, crc32(record))


def _telling(cases: list[Case]) -> list[Case]:
    """Of one card: all that did not pass, each row's pass with the largest error, and one that says it is simulated."""
    rows = [case for case in cases if case.status != "passed"]
    passes = [case for case in cases if case.status == "passed"]
    for group in by_row(passes).values():
        measured = [case for case in group if case.ratio is not None]
        rows.append(max(measured, key=lambda case: case.ratio or 0, default=group[0]))
    simulated = [case for case in passes if case.simulated]
    return rows + simulated[:1]


def _brief(case: Case) -> Brief:
    return Brief(*structs.astuple(case)[: len(Brief.__struct_fields__)])


@bulk.uncollected()
def read_outline(directory: Path) -> Outline:
    abstract = _current(directory)
    if abstract is None:
        return _outline_of_record(directory)
    secrets.mask_briefly(abstract.run)
    outline = outline_of(abstract.run)
    cards = {(card.product.backend, card.device): card for card in outline.cards}
    for listing in abstract.listings:
        ids = frozenset(listing.ids)
        for card in listing.cards:
            cards[card].listed = ids
    return outline


def _current(directory: Path) -> _Abstract | None:
    path = directory / ABSTRACT
    try:
        sealed = store.decode(store.read(path), _Sealed, path)
        if sealed.checksum != _checksum(store.read(directory / store.RESULTS), sealed.abstract):
            return None
        abstract = store.decode(bytes(sealed.abstract), _Abstract, path)
    except UsageError:
        return None
    # The journal of an unfinished run may know more than its record.
    is_whole = abstract.run.finished is not None and abstract.run.format == FORMAT
    return abstract if is_whole else None


def _outline_of_record(directory: Path) -> Outline:
    run = store.skim(directory)
    outline = outline_of(run)
    # Much cheaper than the check itself, since the cards share their sets of ids.
    if sum(len(card.listed) for card in outline.cards) < len(run.cases):
        store.refuse_repeats(run, directory)
    return outline
