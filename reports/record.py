"""The shape of `results.json`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, get_args

from msgspec import Struct

FORMAT = 1

Status = Literal["passed", "degraded", "failed", "error", "crashed", "timeout", "unsupported", "skipped", "not-run"]
STATUSES: tuple[Status, ...] = get_args(Status)
#: The statuses that are the device's fault.
FAILURES: frozenset[Status] = frozenset({"failed", "error", "crashed", "timeout"})

Depth = Literal["smoke", "standard", "full"]
DEPTHS: tuple[Depth, ...] = get_args(Depth)

#: How kernels are called. A result in any but the first has the backend `NAME+MODE`.
Mode = Literal["eager", "compiled", "graph"]
MODES: tuple[Mode, ...] = get_args(Mode)

#: Whether an engine that serves a known model makes the case's call. Empty in the rows of release 0.1.0.
Reach = Literal["serving", "hardening", ""]
#: Whose kernel ran: the backend's own, its composition of several ops, or that of a class that it inherits from.
#: Empty where the case tests no single method or none ran, and in the rows of release 0.1.0.
Origin = Literal["own", "composed", "inherited", ""]

DEFAULT_AREAS = (
    *("generator", "swiglu", "attention", "weights", "norm", "rope", "matmul"),
    *("moe", "latent", "recurrent", "sampling", "model"),
    *("acquire", "sharing", "collectives", "engine"),
)
AREAS = (*DEFAULT_AREAS, "power")
#: Where no engine serves a card, this case is `unsupported` and stands for its whole area.
ENGINE_CASE = "engine/family/model_type=llama"

#: All that a backend may record of its stack: an allow-list, so that no secret reaches a published page.
STACK_KEYS = ("driver", "firmware", "toolkit", "kernels", "torch", "plugin", "mode")

#: Stands for an error that is not finite, which JSON cannot hold.
UNBOUNDED = 1e30


def split_mode(backend: str) -> tuple[str, Mode]:
    name, _, suffix = backend.rpartition("+")
    for mode in MODES:
        if name and suffix == mode:
            return name, mode
    return backend, "eager"


def with_mode(backend: str, mode: Mode) -> str:
    return backend if mode == "eager" else f"{backend}+{mode}"


class Worst(Struct, gc=False):
    """The element furthest over its bound. Values are text because they may be nan or inf."""

    index: list[int]
    expected: str
    got: str
    bound: str


class Diagnosis(Struct, gc=False):
    id: str
    cause: str
    next_step: str


class Brief(Struct, omit_defaults=True, gc=False):
    """The first fields of a `Case`. They are all that a history needs, and take half the time to read."""

    id: str
    backend: str
    device: str  #: The card's index; empty where the backend has no card.
    area: str
    status: Status
    message: str
    rule: str = ""  #: The rule that was broken, or else the one that the case is for.
    op: str = ""  #: The backend method under test.
    dtype: str = ""
    simulated: bool = False
    cause: str = ""  #: One line shared by all the cases that went wrong for one reason.
    diagnosis: Diagnosis | None = None
    ratio: float | None = None  #: The largest error over its SHOULD bound.


class Case(Brief):
    """One case on one card."""

    worst: Worst | None = None
    kernels: dict[str, bool] = {}  #: Each kernel that ran, and whether it is fused.
    origin: Origin = ""
    also_broken: list[str] = []  #: The SHOULDs that it broke besides `rule`. The rows of release 0.1.0 do not say.
    reach: Reach = ""
    core: str = ""  #: For a core case, the call that it makes. Its other dtypes and block sizes have the same text.
    revision: int = 0  #: Of the inputs and bounds. The rows of release 0.1.0 have none, and count as revision 1.
    fingerprint: str = ""  #: Only in the rows of release 0.1.0. Nothing depends on it.
    flaky: bool = False  #: The same call was both right and wrong.
    seconds: float = 0.0
    timings: list[float] = []  #: Synchronized, warmed-up seconds per call; only in timing cases.
    notes: dict[str, str] = {}  #: What the case measured or concluded, whatever its status.
    signal: str = ""
    stderr: str = ""
    repeat: str = ""  #: The command that runs this case again.


def by_device(cases: Iterable[Case]) -> dict[tuple[str, str], list[Case]]:
    """By backend and card index."""
    cards = defaultdict(list)
    for case in cases:
        cards[case.backend, case.device].append(case)
    return cards


def stood_for(rows: Iterable[Case], catalogue: Iterable[str]) -> set[str]:
    """The cases that a card with these rows is not expected to have, because no engine serves it."""
    if any(case.id == ENGINE_CASE and case.status in ("unsupported", "skipped") for case in rows):
        return {name for name in catalogue if name.startswith("engine/") and name != ENGINE_CASE}
    return set()


class CardInfo(Struct):
    device: str
    id: str
    name: str


class BackendInfo(Struct):
    state: Literal["present", "absent", "broken"]
    reason: str = ""
    simulated: bool = False
    cards: list[CardInfo] = []  #: Every card that the run could see, selected or not.
    versions: dict[str, str] = {}  #: By `STACK_KEYS`.
    revision: int = 1  #: The adapter's: it rises when the adapter calls other kernels, or calls them otherwise.


class Stack(Struct):
    suite: str = ""
    revision: str = ""
    python: str = ""
    torch: str = ""
    os: str = ""
    host: str = ""
    backends: dict[str, BackendInfo] = {}


class ModelAnswer(Struct):
    """Whether one model works on one backend."""

    model: str  #: As the user named it.
    scope: str  #: What was tried, such as the dtypes and the parallelism.
    backend: str
    verdict: Literal["blocked", "does-not-fit", "no-answer", "partly-tested", "reduced-precision", "works"]
    ops: list[str] = []  #: Those that block it, or else those of reduced precision.
    reasons: list[str] = []
    cases: list[str] = []  #: The ids of its own cases. Models can share some.


class Settings(Struct):
    depth: Depth = "standard"
    seed: int = 0
    timeout: float = 0.0
    require: bool = False  #: Absent hardware makes the run incomplete.
    reach: Literal["serving", "all"] = "all"
    overridden: bool = False  #: Only the cases of the methods that the backend overrides were selected.


class Run(Struct, kw_only=True):
    format: int = FORMAT
    id: str
    started: str  #: ISO 8601, UTC.
    finished: str | None = None  #: None when the run was cut short.
    settings: Settings
    stack: Stack
    #: Every case of the default areas at the default depth in this suite revision, selected or not.
    catalogue: list[str] = []
    #: For each other mode of this run, the part of `catalogue` that runs in it.
    mode_catalogues: dict[str, list[str]] = {}
    #: Why the run as a whole is incomplete, such as an interrupt.
    problems: list[str] = []
    #: What `--model` concluded, one entry per backend.
    answers: list[str] = []
    #: The same as data, for each model and backend. The runs of release 0.1.0 have only `answers`.
    models: list[ModelAnswer] = []
    #: Why the run does not conform even if no case failed, such as a `--model` that is blocked.
    blockers: list[str] = []
    cases: list[Case] = []

    def catalogue_of(self, backend: str) -> list[str]:
        return self.mode_catalogues.get(split_mode(backend)[1], self.catalogue)
