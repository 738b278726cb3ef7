"""Huawei Ascend, through `torch_npu`.

This has never run on a card. `kernels/__init__.py` lists the kernels and their limits.

A card's id is its logical id. Choose cards with `ASCEND_RT_VISIBLE_DEVICES`. Where CANN has it,
`aclrtGetLogicDevIdByUserDevId` shows which card a process holds. Several processes may use one card, and on A2 and A3
they can share tensors, from driver 25.3 and CANN 8.3. Collectives use HCCL.

float64 is left out. So is fp8 before the 950, and bfloat16 where torch-npu says so. `TORCH_NPU_FALLBACK_CPU_DISABLE=1`
forbids a fallback to the host. Older releases only warn of one, and that warning is read from stderr.

`--all-modes` adds `graph` and `compiled`. `graph` uses `NPUGraph`: before each replay the lengths are read, and
attention is then issued again with `graph_task_update_begin`. `compiled` uses `npugraph_ex`, or else TorchAir, set as
in the engine: it rewrites and fuses ops, and launches them one by one. Also as in the engine, the methods in
`ATTENTION` stay out of the compiled region.
"""

import ctypes
import os
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch.distributed as dist
from torch import Tensor

from backends import machine
from backends.base import Backend
from backends.compiling import first_line
from backends.graphs import capture_on
from backends.npu import cann, host
from backends.npu.host import VISIBLE
from backends.npu.kernels import NpuKernels
from backends.npu.kernels.lengths import HostSide
from backends.opaque import compile_around
from backends.spec import Card, Finding, Reading, Traits, Unsupported

ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"
#: Settings of the allocator beside which the engine does not ask for expandable segments.
OWN_SEGMENTS = ("expandable_segments", "max_split_size_mb", "garbage_collection_threshold")
#: The families for which vLLM-Ascend has no graphs and no compiler.
EAGER_ONLY = ("910", "310B")
#: Settings under which no graph can be captured.
NO_GRAPHS = {"ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2"}
#: In the engine, one op that the compiler does not look into.
ATTENTION = ("attention", "paged_attention", "latent_attention", "write_kv_cache")


def release(layer: str) -> tuple[int, ...]:
    """The major and minor version of one layer of the stack, or nothing where it cannot be read."""
    return machine.release(host.versions().get(layer, ""))


def allocator_settings() -> str:
    """The user's, to which the engine adds expandable segments."""
    given = os.environ.get(ALLOCATOR, "")
    if any(name in given for name in OWN_SEGMENTS):
        return given
    return f"{given},expandable_segments:True" if given else "expandable_segments:True"


def compiler() -> dict[str, Any]:
    """The engine's settings: the compiler rewrites and fuses ops, and leaves the capture to its caller."""
    import torch._dynamo

    if "npugraph_ex" in torch._dynamo.list_backends():
        options = {"force_eager": True, "inplace_pass": False, "clone_input": False, "clone_output": False}
        return {"backend": "npugraph_ex", "options": options}
    try:
        torchair = import_module("torchair")
        config = torchair.CompilerConfig()
        config.mode = "reduce-overhead"
        config.debug.run_eagerly = True
        config.debug.aclgraph.disable_reinplace_inplaceable_ops_pass = True
    except (ImportError, AttributeError, ValueError) as error:
        raise Unsupported(
            f"this torch-npu has no npugraph_ex, and TorchAir cannot serve: {first_line(error)}"
        ) from None
    return {"backend": torchair.get_npu_backend(compiler_config=config)}


class NpuBackend(NpuKernels, Backend):
    revision = 3
    device_type = "npu"
    plugins = ("torch_npu",)
    visibility_variable = VISIBLE
    collective_library = "hccl"
    dtypes = Backend.dtypes - {"float64"}  # A cast to it silently gives float32.

    @classmethod
    def traces(cls) -> list[str]:
        return host.traces()

    @classmethod
    def environment(cls) -> dict[str, str]:
        # Releases without the first switch only warn of a fallback, so the user's ways to silence them are undone.
        return {
            "TORCH_NPU_FALLBACK_CPU_DISABLE": "1",
            "TORCH_NPU_WARNING_DISABLE": "0",
            "TORCH_NPU_DISABLED_WARNING": "",
            ALLOCATOR: allocator_settings(),
        }

    def cards(self) -> list[Card]:
        count = self.runtime.device_count()
        if not count:
            # There is no card to take, so this only draws out the runtime's own account.
            self.runtime.init()
            raise RuntimeError(f"torch.npu counts no device, with {VISIBLE}={os.environ.get(VISIBLE)!r}")
        # The runtime stops reading the list at its first fault, so the count says how much of it holds.
        ids = re.findall(r"\d+", os.environ[VISIBLE]) if VISIBLE in os.environ else range(count)
        return [Card(index, str(int(ids[index])), self.runtime.get_device_name(index)) for index in range(count)]

    def family_of(self, index: int) -> str:
        """Empty for a chip that is not known."""
        family = cann.family(self.runtime.get_device_name(index))
        return family.name if family else ""

    @property
    def serving_modes(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.family_of(0) in EAGER_ONLY else ("graph", "compiled")

    def stack(self) -> dict[str, str]:
        return host.versions()

    def preflight(self) -> list[Finding]:
        return host.findings(self.runtime.get_device_name(0) if self.runtime.device_count() else None)

    def acquire(self, index: int) -> None:
        super().acquire(index)
        self.family = self.family_of(index)
        self.toolkit = release("toolkit")
        if self.is_310p:
            self.runtime.set_compile_mode(jit_compile=False)
        if self.is_310p or self.is_a2_or_a3:
            # As in the engine. Without it a cast to NZ gives a plain tensor, on all but the 950.
            self.runtime.config.allow_internal_format = True

    def held(self) -> str:
        # torch knows only the index within the visible list.
        translate = getattr(ctypes.CDLL("libascendcl.so"), "aclrtGetLogicDevIdByUserDevId", None)
        logical = ctypes.c_int32()
        if translate is None or translate(self.runtime.current_device(), ctypes.byref(logical)):
            raise Unsupported("this CANN release does not say which logical device an index stands for")
        return str(logical.value)

    def traits(self) -> Traits:
        dtypes = set(self.dtypes)
        if not self.runtime.is_bf16_supported():
            dtypes -= {"bfloat16"}
        if self.family not in ("950", ""):
            dtypes -= {"float8_e4m3fn", "float8_e5m2"}
        capabilities = {"shared", "visibility", "collectives", "e4m3-448"}
        if self.is_a2_or_a3 and release("driver") >= (25, 3) and self.toolkit >= (8, 3):
            capabilities.add("ipc")
        name = self.runtime.get_device_name(self.device.index)
        return Traits(name, self.memory().total, frozenset(dtypes), frozenset(capabilities))

    def require_graphs(self) -> None:
        if self.family in EAGER_ONLY:
            raise Unsupported(f"vLLM-Ascend has no graphs and no compiler on the {self.family}")
        # As in the engine. Kernels that are compiled at their first call cannot be captured.
        self.runtime.set_compile_mode(jit_compile=False)

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        self.require_graphs()
        return compile_around(self, ATTENTION, fn, **compiler())

    def capture(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        self.require_graphs()
        if not hasattr(self.runtime, "NPUGraph"):
            raise Unsupported("this torch-npu has no NPUGraph")
        for name, value in NO_GRAPHS.items():
            if os.environ.get(name) == value:
                raise Unsupported(f"Ascend captures no graph with {name}={value}: unset it")
        self.host_side = host_side = HostSide(self.runtime)
        try:
            start = capture_on(self, self.runtime.Stream(), self.runtime.NPUGraph(), fn)
        finally:
            self.host_side = None
        return partial(host_side.replay, start, self.runtime.Stream())

    def broadcast(self, t: Tensor, source: int, *, group: Any = None) -> Tensor:
        if not self.is_310p:
            return super().broadcast(t, source, group=group)
        # The engine never calls the 310P's own broadcast.
        self.ran("all_gather, copy", fused=False)
        place = source if group is None else dist.get_group_rank(group, source)
        return t.copy_(super().all_gather(t[None], group=group)[place])

    def telemetry(self, card: Card) -> Reading:
        return host.telemetry(card.id)

    def documented_limit(self, error: Exception) -> str | None:
        if found := re.search(r"Cannot .* during NPU graph capture\.( Current working aclop is \w+)?", str(error)):
            return f"torch-npu keeps this call out of graphs: {found[0]}"
        if "CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE" not in str(error):
            return None
        op = re.search(r"aten::[\w.]*\w", str(error))
        return f"{op[0] if op else 'an op'} has no NPU kernel, and would run on the host"

    def host_fallbacks(self, stderr: str) -> list[str]:
        return re.findall(r"The operator '([^']+)' is not currently supported\s+on the NPU backend", stderr)
