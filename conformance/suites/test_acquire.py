"""Getting a card, and giving it back."""

import markers
from conformance.harness.boundary import cleaned
from conformance.harness.catalogue import cases, rule
from conformance.harness.launcher import Launcher
from conformance.harness.survey import Installation
from conformance.oracle.draw import Draw
from conformance.oracle.rules import Observations
from conformance.system import programs
from conformance.system.health import check_computes, check_holds, must_work, refusal
from conformance.system.power import check_history
from conformance.system.startup import judge_engine

EXIT_SECONDS = 60.0
WAYS = {"spawn": "spawned workers", "ray": "Ray actors"}


@rule("acquire.install")
def test_preflight(installation: Installation, observed: Observations) -> None:
    """What the adapter saw of the installation before any kernel ran. It needs no card."""
    observed.notes |= {finding.id: f"{finding.cause} {finding.next_step}" for finding in installation.findings}
    for finding in installation.findings:
        observed.check("acquire.install", finding.severity != "error", finding.evidence or finding.cause, finding)
    check_history(installation, observed, "power.history")


@rule("acquire.identity")
@cases([{"by": "pin"}], smoke=1)
@cases([{"by": "index"}])
def test_identity(launcher: Launcher, draw: Draw, by: str) -> None:
    with must_work("acquire.identity", f"a fresh process could not get its card by {by}"):
        device = launcher.open(pinned=by == "pin", cold=by == "index")
    check_computes(launcher, device, draw, "acquire.identity")
    held = device.run(programs.held)
    launcher.check(
        "acquire.identity",
        held == launcher.card.id,
        f"asked for the card with the id {launcher.card.id}, but holds {held}",
    )


@rule("acquire.release")
@cases([{"after": "sigkill"}, {"after": "exit"}], smoke=1)
def test_release(launcher: Launcher, draw: Draw, after: str) -> None:
    holder = launcher.open(cold=after == "exit")
    check_computes(launcher, holder, draw, "acquire.release")
    holder.keep(programs.allocate, 16 * markers.MiB)
    if after == "exit":
        launcher.check(
            "acquire.release", holder.process.exit(EXIT_SECONDS), f"the holder did not exit in {EXIT_SECONDS:g} s"
        )
        code = holder.process.exit_code
        launcher.check("acquire.release", code == 0, f"the holder ended with status {code} as it released the card")
    holder.process.kill()
    with must_work(
        "acquire.release",
        f"the card was not back {launcher.installation.release_seconds:g} s after its holder's {after}",
    ):
        successor = launcher.open()
    check_holds(successor, launcher.card, "acquire.release")
    check_computes(launcher, successor, draw, "acquire.release", "the next holder")


@rule("acquire.bad-index")
@markers.devices(1)
@cases([{"index": "past-the-last"}, {"index": "far"}], smoke=1)
def test_bad_index(launcher: Launcher, index: str) -> None:
    """With every card leased, since a runtime that gets this wrong takes whichever is free."""
    bad = len(launcher.installation.visible) if index == "past-the-last" else 99
    error = refusal(
        launcher,
        launcher.spawn(),
        bad,
        "acquire.bad-index",
        f"index {bad} of {len(launcher.installation.visible)} cards",
    )
    launcher.observed.notes["error"] = error
    launcher.check("acquire.bad-index", error.partition(": ")[2].strip(), f"the error says nothing: {error}")


@rule("acquire.visibility")
@markers.capability("visibility")
def test_visible_alone(launcher: Launcher) -> None:
    device = launcher.spawn(launcher.installation.pinned(launcher.card)[0])
    seen = [card.id for card in device.run(programs.cards)]
    launcher.check(
        "acquire.visibility", seen == [launcher.card.id], f"confined to {launcher.card.id}, a process sees {seen}"
    )
    refusal(launcher, device, 1, "acquire.visibility", "index 1, with one card visible,")


@rule("acquire.visibility")
@markers.capability("visibility")
@markers.devices(2)
@cases()
def test_visible_subset(launcher: Launcher, draw: Draw) -> None:
    chosen = launcher.cards[-2:]
    variables = launcher.spawn().run(programs.pin, chosen)
    shown = cleaned(str(variables))
    seen = [card.id for card in launcher.spawn(variables).run(programs.cards)]
    launcher.check("acquire.visibility", seen == [card.id for card in chosen], f"under {shown}, a process sees {seen}")
    with must_work("acquire.visibility", f"under {shown}, a visible card could not be had"):
        devices = launcher.open_all([(variables, 0), (variables, 1)])
    for device, card in zip(devices, chosen, strict=True):
        check_holds(device, card, "acquire.visibility")
        check_computes(launcher, device, draw, "acquire.visibility")


@rule("acquire.concurrent")
@markers.devices(1)
@cases()
def test_start_together(launcher: Launcher, draw: Draw) -> None:
    """One process for each card, and where cards are shared at least three."""
    count = max(len(launcher.cards), 3 if "shared" in launcher.traits.capabilities else 1)
    cards = [launcher.cards[number % len(launcher.cards)] for number in range(count)]
    with must_work("acquire.concurrent", f"{count} processes could not start together, though one process can"):
        devices = launcher.open_all([launcher.installation.pinned(card) for card in cards])
    for device, card in zip(devices, cards, strict=True):
        check_holds(device, card, "acquire.concurrent")
        check_computes(launcher, device, draw, "acquire.concurrent", f"the worker on card {card.index}")


@rule("acquire.engine")
@markers.devices(1)
@cases([{"way": way} for way in WAYS])
def test_engine(launcher: Launcher, draw: Draw, way: str) -> None:
    """The third way, one process, is `identity`; and no case starts before one process has had each card."""
    with must_work("acquire.engine", f"a driver with {WAYS[way]} could not get its cards, though one process can"):
        judge_engine(launcher, draw, way)
