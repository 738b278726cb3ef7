"""Huawei Ascend, through `torch_npu`."""

import ctypes
import os
import re

from backends import machine
from backends.base import Backend
from backends.npu import host
from backends.npu.kernels import NpuKernels
from backends.spec import Card, Finding, Reading, Traits, Unsupported

VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


def release(layer: str) -> tuple[int, ...]:
    """The major and minor version of one layer of the stack, or nothing where it cannot be read."""
    return machine.release(host.versions().get(layer, ""))


class NpuBackend(NpuKernels, Backend):
    revision = 2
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

    def stack(self) -> dict[str, str]:
        return host.versions()

    def preflight(self) -> list[Finding]:
        return host.findings(self.runtime.get_device_name(0) if self.runtime.device_count() else None)

    def acquire(self, index: int) -> None:
        super().acquire(index)
        family = host.family(self.runtime.get_device_name(index))
        self.family, self.toolkit = family.name if family else "", release("toolkit")
        if self.is_310p:
            self.runtime.set_compile_mode(jit_compile=False)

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
        if self.family in ("A2", "A3") and release("driver") >= (25, 3) and self.toolkit >= (8, 3):
            capabilities.add("ipc")
        name = self.runtime.get_device_name(self.device.index)
        return Traits(name, self.memory().total, frozenset(dtypes), frozenset(capabilities))

    def telemetry(self, card: Card) -> Reading:
        return host.telemetry(card.id)

    def documented_limit(self, error: Exception) -> str | None:
        if "CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE" not in str(error):
            return None
        op = re.search(r"aten::[\w.]*\w", str(error))
        return f"{op[0] if op else 'an op'} has no NPU kernel, and would run on the host"

    def host_fallbacks(self, stderr: str) -> list[str]:
        return re.findall(r"The operator '([^']+)' is not currently supported\s+on the NPU backend", stderr)
