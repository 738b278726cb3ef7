"""Intel Gaudi, through the `habana_frameworks` bridge.

This has never run on a card. `kernels/__init__.py` lists the kernels and their limits.

A card's id is its module id. Choose cards with `HABANA_VISIBLE_MODULES`, or else `HLS_MODULE_ID`. A card belongs to one
process, so no tensors are shared. That process's open device nodes show which card it holds. Collectives use HCCL, in
groups of 2, 4 or 8.

float64 is left out, and on first-generation Gaudi so are float16 and fp8. `PT_HPU_PLACE_ON_CPU=none` forbids a fallback
to the host, and the `cpu_fallback` metric counts any that still happens.

`--all-modes` adds `graph` to `hpu-lazy` and `compiled` to `hpu-eager`. The other pairings are `unsupported`. `graph`
uses `HPUGraph`. `compiled` uses `hpu_backend` with static shapes and, as in the engine, keeps nothing out of the
compiled region. Its eager fallback is off, so a call that needs it is `unsupported`.
"""

import os
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from backends import machine
from backends.base import Backend
from backends.compiling import compile_whole
from backends.graphs import capture_on
from backends.hpu import hlml, host
from backends.hpu.host import MODULE, MODULES
from backends.hpu.kernels import HpuKernels
from backends.hpu.kernels.attention import takes_sinks
from backends.hpu.kernels.common import bridge, wants_float32_softmax
from backends.hpu.kernels.decode import has_fused_adjustment
from backends.hpu.kernels.experts import has_overload
from backends.machine import LOOPBACK
from backends.spec import Card, Finding, Reading, Traits, Unsupported

#: The first is vLLM's. Without the second, the bridge runs eagerly each op that it cannot compile.
COMPILER_OPTIONS = {"force_static_compile": True, "use_eager_fallback": False}
#: What vLLM sets unless the user has: in either mode, and in one.
SETTINGS = {"PT_HPU_WEIGHT_SHARING": "0"}
LAZY_SETTINGS = {"PT_HPU_ENABLE_LAZY_COLLECTIVES": "true"}
EAGER_SETTINGS = {"RUNTIME_SCALE_PATCHING": "1", "FUSER_ENABLE_MULTI_THREADED_INVOCATIONS": "1"}
#: The first release whose default mode is eager.
EAGER_SINCE = (1, 21)


def installed_release() -> tuple[int, ...]:
    return machine.release(machine.package_version("habana-torch-plugin"))


def environment_for(*, lazy: bool) -> dict[str, str]:
    defaults = SETTINGS | (LAZY_SETTINGS if lazy else EAGER_SETTINGS)
    # Left to itself, HCCL passes over loopback: it listens on a real interface, or aborts where there is none.
    defaults["HCCL_SOCKET_IFNAME"] = LOOPBACK
    settings = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return settings | {"PT_HPU_PLACE_ON_CPU": "none"}


def chip_family(name: str) -> str:
    """By the device type, as in vLLM, since a variant may have a name of its own."""
    utilities = bridge("utils.experimental")
    device_type = utilities._get_device_type()
    if device_type == utilities.synDeviceType.synDeviceGaudi2:
        return "GAUDI2"
    if device_type == utilities.synDeviceType.synDeviceGaudi3:
        return "GAUDI3"
    return name


def chosen_modules(mounted: list[str]) -> list[str]:
    """The module ids that the user's variables select, each once."""
    if MODULES in os.environ:
        variable = MODULES
    elif os.environ.get(MODULE):  # An empty one counts as unset, as it does for doctor.
        variable = MODULE
    else:
        return mounted
    value = os.environ[variable]
    chosen = [part.strip() for part in value.split(",")]
    if not set(chosen) <= set(mounted):
        raise RuntimeError(f"{variable}={value!r} must list module ids, and those mounted are {', '.join(mounted)}")
    return list(dict.fromkeys(chosen))


class HpuBackend(HpuKernels, Backend):
    """Lazy or eager, as the user's environment and the release's default decide."""

    device_type = "hpu"
    revision = 2
    plugins = ("habana_frameworks.torch",)
    visibility_variable = MODULES
    collective_library = "hccl"
    group_times_out = False  # HCCL takes no limit, so a rank whose peer is dead would hang on its card.
    dtypes = Backend.dtypes - {"float64"}  # It is silently held as float32.
    # A card resets when its holder ends, and the next acquire waits up to a minute for that.
    acquire_seconds = 180.0
    release_seconds = 70.0

    @classmethod
    def traces(cls) -> list[str]:
        return host.traces()

    @classmethod
    def environment(cls) -> dict[str, str]:
        if chosen := os.environ.get("PT_HPU_LAZY_MODE"):
            return environment_for(lazy=chosen != "0")
        return environment_for(lazy=installed_release() < EAGER_SINCE)

    @classmethod
    def modes(cls) -> list[str]:
        has_own_mode = "PT_HPU_LAZY_MODE" in cls.environment()
        if has_own_mode or find_spec("habana_frameworks") is None:
            return []
        # Lazy mode needs Intel's fork of torch.
        is_fork = torch.__version__.partition("+")[2].startswith(("git", "hpu"))
        return ["hpu-lazy", "hpu-eager"] if is_fork else ["hpu-eager"]

    def cards(self) -> list[Card]:
        mounted = {card.id: card for card in host.cards()}
        if not mounted:
            # There is no card to take, so this only draws out the runtime's own account.
            if not self.runtime.is_available():
                self.runtime.init()
            raise RuntimeError("torch.hpu counts a card, but the driver gives no module id for any")
        return [Card(index, module, mounted[module].name) for index, module in enumerate(chosen_modules(list(mounted)))]

    def stack(self) -> dict[str, str]:
        return host.versions() | {"mode": "lazy" if self.lazy else "eager"}

    def preflight(self) -> list[Finding]:
        return host.findings()

    def pin(self, cards: Sequence[Card]) -> dict[str, str]:
        # The list alone confines nothing, and the single id alone gives way to any free card.
        return super().pin(cards) | {MODULE: cards[0].id}

    def rank_environment(self, cards: Sequence[Card], rank: int) -> dict[str, str]:
        ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(len(cards))}
        return self.pin(cards) | ranks | {MODULE: cards[rank].id}

    def acquire(self, index: int) -> None:
        self.check_index(index)
        # `set_device` looks the index up in this list, unless a module id is already set.
        os.environ[MODULES] = ",".join(card.id for card in self.cards())
        os.environ.pop(MODULE, None)
        self.runtime.set_device(index)
        self.runtime.init()
        self.device = torch.device("hpu", 0)  # Whichever card is held.
        self.chip = chip_family(self.runtime.get_device_name())
        self.release = installed_release()
        if self.chip == "GAUDI2":
            self.e4m3_largest = 240.0

    def held(self) -> str:
        module = host.held_module()
        if module is None:
            raise Unsupported("torch.hpu calls every card 0, and this process's open device nodes name no module")
        return module

    def traits(self) -> Traits:
        dtypes = set(self.dtypes)
        if self.chip == "GAUDI":
            dtypes -= {"float16", "float8_e4m3fn", "float8_e5m2"}
        capabilities = {"exclusive", "visibility", "collectives"}
        if self.chip not in ("GAUDI", "GAUDI2"):
            capabilities.add("e4m3-448")
        return Traits(self.runtime.get_device_name(), self.memory().total, frozenset(dtypes), frozenset(capabilities))

    def holds_int64(self) -> bool:
        if switch := os.environ.get("PT_ENABLE_INT64_SUPPORT"):
            return switch.lower() in ("1", "true")
        return not self.lazy and self.chip != "GAUDI"

    def check_int64(self, low: int, high: int) -> None:
        """Token ids and positions are int64 and fit, so only wider values are declined, not the dtype."""
        if not -(2**31) <= low <= high < 2**31 and not self.holds_int64():
            raise Unsupported("the bridge holds int64 as int32 here: see PT_ENABLE_INT64_SUPPORT")

    def to_device(self, t: Tensor) -> Tensor:
        if t.dtype == torch.int64 and t.numel():
            self.check_int64(int(t.min()), int(t.max()))
        return super().to_device(t)

    def random_(self, t: Tensor, low: int, high: int, *, generator: Any) -> Tensor:
        if t.dtype == torch.int64:
            self.check_int64(low, high - 1)
        return super().random_(t, low, high, generator=generator)

    def flush(self) -> None:
        bridge("core").mark_step()

    def synchronize(self) -> None:
        self.flush()
        self.runtime.synchronize()

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        if self.lazy:
            raise Unsupported("in lazy mode Gaudi serves with graphs: test torch.compile with the backend hpu-eager")
        # The compiler traces no import, and no look at a release's signatures.
        for module in "hpex.kernels", "hpex.normalization":
            bridge(module)
        for fact in takes_sinks, has_overload, has_fused_adjustment, wants_float32_softmax:
            torch.compiler.assume_constant_result(fact)

        def without_views(*args: Any, **kwargs: Any) -> Any:
            # The bridge counts a view at the end of a graph as an eager fallback.
            return tree_map_only(Tensor, torch.clone, fn(*args, **kwargs))

        return self.statically(compile_whole(without_views, backend="hpu_backend", options=COMPILER_OPTIONS))

    def capture(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        if not self.lazy:
            raise Unsupported("HPU graphs exist only in lazy mode: test them with the backend hpu-lazy")
        # The stream of `wrap_in_hpu_graph`, which vLLM serves with.
        return capture_on(self, self.runtime.default_stream(), self.runtime.HPUGraph(), fn)

    def join(self, rank: int, world: int, store: str, seconds: float) -> None:
        if world not in (1, 2, 4, 8):
            raise Unsupported("HCCL supports groups of 2, 4 or 8 cards")
        bridge("distributed.hccl")
        super().join(rank, world, store, seconds)

    def telemetry(self, card: Card) -> Reading:
        return hlml.telemetry(card.id)

    def documented_limit(self, error: Exception) -> str | None:
        if found := re.search(r"Node: \S+ requires fallback|Eager fallback(s found| in nodes).*", str(error)):
            return f"hpu_backend would run part of the call eagerly: {found[0]}"
        found = re.search(r"\S+ is not yet supported on HPU", str(error))
        return f"{found[0]}, and would run on the host" if found else None

    def host_fallbacks(self, stderr: str) -> list[str]:
        metric = bridge("hpu.metrics").metric_global("cpu_fallback")
        if metric is None:
            return []
        ops = sorted(dict(metric.stats())["FallbackOps"])
        metric.reset()
        return ops


class HpuLazyBackend(HpuBackend):
    serving_modes = ("graph",)

    @classmethod
    def environment(cls) -> dict[str, str]:
        return environment_for(lazy=True) | {"PT_HPU_LAZY_MODE": "1"}


class HpuEagerBackend(HpuBackend):
    serving_modes = ("compiled",)

    @classmethod
    def environment(cls) -> dict[str, str]:
        return environment_for(lazy=False) | {"PT_HPU_LAZY_MODE": "0"}
