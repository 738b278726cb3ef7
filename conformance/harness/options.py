"""What a user can ask of a run, for `conformance run` and for plain pytest alike."""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from conformance.cli import Once
from conformance.models.parts import Model
from reports.outcome import UsageError
from reports.record import AREAS, DEPTHS, MODES, Depth, Mode, Settings

PREFIX = "conformance_"


@dataclass(frozen=True)
class Options:
    backend: list[str] = field(default_factory=list)
    area: list[str] = field(default_factory=list)
    case: list[str] = field(default_factory=list)
    depth: Depth = "standard"
    seed: int = 0
    devices: list[int] | None = None
    timeout: float = 120.0
    require: bool = False
    mode: list[Mode] = field(default_factory=list)
    all_modes: bool = False
    out: Path | None = None
    model: list[str] = field(default_factory=list)
    tp: int = 1
    expert_parallel: bool = False
    targets: tuple[Model, ...] = ()  #: What the three above describe, once the controller has read it.
    power_budget: float | None = None
    reach: Literal["serving", "all"] = "all"
    overridden: bool = False

    @classmethod
    def parse(cls, args: argparse.Namespace) -> "Options":
        given = {f.name: getattr(args, PREFIX + f.name, None) for f in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})

    def check(self) -> None:
        if "power" in self.area and not self.power_budget:
            raise UsageError("the power area can switch the host off, so it also needs --power-budget WATTS")
        if self.power_budget and "power" not in self.area:
            raise UsageError("--power-budget applies only with --area power")

    def settings(self) -> Settings:
        require = self.require or bool(os.environ.get("CI"))
        return Settings(self.depth, self.seed, self.timeout, require, self.reach, self.overridden)

    def words(self) -> list[str]:
        """The command line that gives these options."""
        words, defaults = [], Options()
        for name, value in vars(self).items():
            if value != getattr(defaults, name):
                words += spelled("--" + name.replace("_", "-"), value)
        return words

    def selects(self, case_id: str, depth: Depth) -> bool:
        # A family's engine probe is also one of the model's own cases.
        if any(case_id == model.probe for model in self.targets) and self.selects("model/rank_engine", "smoke"):
            return True
        return (
            DEPTHS.index(depth) <= DEPTHS.index(self.depth)
            and (not self.area or case_id.partition("/")[0] in self.area)
            and (not self.case or any(fnmatchcase(case_id, pattern) for pattern in self.case))
        )


def spelled(flag: str, value: Any) -> list[str]:
    if value is True:
        return [flag]
    if flag == "--devices":
        return [flag, ",".join(map(str, value))]
    if isinstance(value, list):
        return [word for each in value for word in spelled(flag, each)]
    # By itself, such a value would be taken for an option.
    return [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return parse


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to 1,000,000")
    return value


def indices(text: str) -> list[int]:
    return sorted({whole_number(0)(part) for part in text.split(",")})


def declare(add: Callable[..., object], timeout_flag: str = "--timeout") -> None:
    """Declare the options through argparse's `add_argument` or pytest's `addoption`."""

    def option(name: str, text: str, flag: str | None = None, **settings: object) -> None:
        add(flag or "--" + name.replace("_", "-"), dest=PREFIX + name, default=None, help=text, **settings)

    backend = "a built-in name, an entry point or module:Class; repeatable (default: all present)"
    option("backend", backend, action="append", metavar="B")
    option("area", "only this area; repeatable", action="append", type=str.lower, choices=AREAS)
    option("case", "only the ids that match, with * and ? as wildcards; repeatable", action="append", metavar="ID")
    option("depth", "each depth includes the one before (default: standard)", type=str.lower, choices=DEPTHS)
    option("reach", "serving: only calls that engines make (default: all)", type=str.lower, choices=("serving", "all"))
    option("overridden", "only the methods that the backend itself overrides", action="store_true")
    option("seed", "seed of all inputs (default: 0)", type=whole_number(0), metavar="N")
    option("devices", "card indices, such as 0,2 (default: all)", type=indices, metavar="LIST", action=Once)
    timeout = "limit on one case's device work, without leasing, acquiring or the reference (default: 120)"
    option("timeout", timeout, timeout_flag, type=positive, metavar="SECONDS")
    require = "absent hardware gives exit status 3, as where CI is set; without --backend, needs an accelerator"
    option("require", require, action="store_true")
    option("mode", "how kernels run; repeatable (default: eager)", action="append", type=str.lower, choices=MODES)
    option("all_modes", "also each mode that engines serve with on the installed stack", action="store_true")
    option("out", "the run directory, new or empty (default: under results/)", type=Path, metavar="DIR")
    option(
        "model",
        "add the cases of a preset, folder, config.json or Hugging Face id; repeatable",
        action="append",
        metavar="M",
    )
    option("expert_parallel", "with --tp: give each rank whole experts", action="store_true")
    option("tp", "tensor-parallel size for --model (default: 1)", type=whole_number(1), metavar="N")
    option(
        "power_budget",
        "with --area power: allow its bursts, which can switch the host off, up to this draw over all cards",
        type=positive,
        metavar="WATTS",
    )
