"""The plain values that a backend answers with."""

from dataclasses import dataclass
from typing import Literal

MiB, GiB = 2**20, 2**30

DTYPES = frozenset(
    {"float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"}
    | {"int64", "int32", "int16", "int8", "uint8", "bool"}
)
#: What a card has unless its adapter says otherwise. Few have AMD's fp8.
USUAL_DTYPES = DTYPES - {"float8_e4m3fnuz"}

#: Each capability that a case can ask for, with the reason given when a card lacks it.
CAPABILITIES = {
    "shared": "a card belongs to one process at a time",
    "exclusive": "a card admits several processes, so none is refused",
    "visibility": "the runtime has no variable that confines a process to some cards",
    "e4m3-448": "float8_e4m3fn ends at 240 on this card",
    "ipc": "tensors cannot be shared between processes",
    "collectives": "the backend has no collective library",
}


def dtype_name(dtype: object) -> str:
    """A torch dtype as `DTYPES` spells it."""
    return str(dtype).removeprefix("torch.")


class Unsupported(Exception):
    """A limit that the vendor documents. The argument says which, in words that a user can act on."""


@dataclass(frozen=True)
class Card:
    """One device, as a process with the user's own environment sees it."""

    index: int
    id: str  #: The same in every process on the host, whatever the visibility variables: it names the lease.
    name: str


@dataclass(frozen=True)
class Traits:
    """What an acquired card offers. The markers compare a case's needs with this."""

    name: str
    memory: int  #: Bytes in all.
    dtypes: frozenset[str] = USUAL_DTYPES
    capabilities: frozenset[str] = frozenset({"shared", "e4m3-448"})


@dataclass(frozen=True)
class Memory:
    """Bytes on the acquired card: held by this process, free to anyone, and in all."""

    own: int
    free: int
    total: int


@dataclass(frozen=True)
class Reading:
    """One telemetry sample. None is a value that the card does not report, never a zero."""

    watts: float | None = None
    limit_watts: float | None = None
    celsius: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    brake: bool | None = None  #: Something outside the card, such as the supply, is slowing it now.
    brake_count: int | None = None  #: This and the counters below only ever grow.
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    errors: int | None = None


@dataclass(frozen=True)
class Finding:
    """A diagnosis: what is wrong with a machine or a log, and what to do next."""

    id: str
    cause: str
    next_step: str
    evidence: str = ""
    severity: Literal["error", "warning"] = "error"
