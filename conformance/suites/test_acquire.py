"""Getting a card, and giving it back."""

import markers
from conformance.checks.engine import judge_engine
from conformance.checks.health import check_computes, check_holds, must_work, refusal
from conformance.checks.power import check_history
from conformance.harness.catalogue import cases, rule
from conformance.harness.lab import Lab
from conformance.harness.survey import Site
from conformance.harness.verdict import Verdict
from conformance.inputs.draw import Draw
from conformance.programs import lifecycle

EXIT_SECONDS = 60.0
WAYS = {"spawn": "spawned workers", "ray": "Ray actors"}


@rule("acquire.install", also=["power.history"])
def test_preflight(site: Site, verdict: Verdict) -> None:
    """What the adapter saw of the installation before any kernel ran. It needs no card."""
    verdict.notes |= {finding.id: f"{finding.cause} {finding.next_step}" for finding in site.findings}
    for finding in site.findings:
        verdict.check("acquire.install", finding.severity != "error", finding.evidence or finding.cause, finding)
    check_history(site, verdict, "power.history")


@rule("acquire.identity")
@cases([{"by": "pin"}], smoke=1)
@cases([{"by": "index"}])
def test_identity(lab: Lab, draw: Draw, by: str) -> None:
    with must_work("acquire.identity", f"a fresh process could not get its card by {by}"):
        device = lab.open(pinned=by == "pin", cold=by == "index")
    check_computes(lab, device, draw, "acquire.identity")
    held = device.run(lifecycle.held)
    lab.check(
        "acquire.identity", held == lab.card.id, f"asked for the card with the id {lab.card.id}, but holds {held}"
    )


@rule("acquire.release")
@cases([{"after": "sigkill"}, {"after": "exit"}], smoke=1)
def test_release(lab: Lab, draw: Draw, after: str) -> None:
    holder = lab.open(cold=after == "exit")
    check_computes(lab, holder, draw, "acquire.release")
    holder.keep(lifecycle.allocate, 16 * markers.MiB)
    if after == "exit":
        lab.check(
            "acquire.release", holder.process.exit(EXIT_SECONDS), f"the holder did not exit in {EXIT_SECONDS:g} s"
        )
        code = holder.process.exit_code
        lab.check("acquire.release", code == 0, f"the holder ended with status {code} as it released the card")
    holder.process.kill()
    with must_work(
        "acquire.release", f"the card was not back {lab.site.release_seconds:g} s after its holder's {after}"
    ):
        successor = lab.open()
    check_holds(successor, lab.card, "acquire.release")
    check_computes(lab, successor, draw, "acquire.release", "the next holder")


@rule("acquire.bad-index")
@markers.devices(1)
@cases([{"index": "past-the-last"}, {"index": "far"}], smoke=1)
def test_bad_index(lab: Lab, index: str) -> None:
    """With every card leased, since a runtime that gets this wrong takes whichever is free."""
    bad = len(lab.site.visible) if index == "past-the-last" else 99
    error = refusal(lab, lab.spawn(), bad, "acquire.bad-index", f"index {bad} of {len(lab.site.visible)} cards")
    lab.verdict.notes["error"] = error
    lab.check("acquire.bad-index", error.partition(": ")[2].strip(), f"the error says nothing: {error}")


@rule("acquire.visibility")
@markers.capability("visibility")
def test_visible_alone(lab: Lab) -> None:
    device = lab.spawn(lab.site.pinned(lab.card)[0])
    seen = [card.id for card in device.run(lifecycle.cards)]
    lab.check("acquire.visibility", seen == [lab.card.id], f"confined to {lab.card.id}, a process sees {seen}")
    refusal(lab, device, 1, "acquire.visibility", "index 1, with one card visible,")


@rule("acquire.visibility")
@markers.capability("visibility")
@markers.devices(2)
@cases()
def test_visible_subset(lab: Lab, draw: Draw) -> None:
    chosen = lab.cards[-2:]
    variables = lab.spawn().run(lifecycle.pin, chosen)
    seen = [card.id for card in lab.spawn(variables).run(lifecycle.cards)]
    lab.check("acquire.visibility", seen == [card.id for card in chosen], f"under {variables}, a process sees {seen}")
    with must_work("acquire.visibility", f"under {variables}, a visible card could not be had"):
        devices = lab.open_all([(variables, 0), (variables, 1)])
    for device, card in zip(devices, chosen, strict=True):
        check_holds(device, card, "acquire.visibility")
        check_computes(lab, device, draw, "acquire.visibility")


@rule("acquire.concurrent")
@markers.devices(1)
@cases()
def test_start_together(lab: Lab, draw: Draw) -> None:
    """One process for each card, and where cards are shared at least three."""
    count = max(len(lab.cards), 3 if "shared" in lab.traits.capabilities else 1)
    cards = [lab.cards[number % len(lab.cards)] for number in range(count)]
    with must_work("acquire.concurrent", f"{count} processes could not start together, though one process can"):
        devices = lab.open_all([lab.site.pinned(card) for card in cards])
    for device, card in zip(devices, cards, strict=True):
        check_holds(device, card, "acquire.concurrent")
        check_computes(lab, device, draw, "acquire.concurrent", f"the worker on card {card.index}")


@rule("acquire.engine")
@markers.devices(1)
@cases([{"way": way} for way in WAYS])
def test_engine(lab: Lab, draw: Draw, way: str) -> None:
    """The third way, one process, is `identity`; and no case starts before one process has had each card."""
    with must_work("acquire.engine", f"a driver with {WAYS[way]} could not get its cards, though one process can"):
        judge_engine(lab, draw, way)
