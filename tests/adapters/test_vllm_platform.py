"""The backend `vllm` over each vendor's, with no vLLM or a mere shell of one."""

import subprocess
import sys

import pytest

from backends import registry
from backends.vllm import platform
from backends.vllm.kernels import ON_DEVICE
from backends.vllm.offline import OFFLINE

LAYERS = {"swiglu", "geglu", "relu2", "rms_norm", "add_rms_norm", "gated_rms_norm", "rope", "quantize"}
FUNCTIONS = LAYERS | {"route", "merge_attention", "argmax", "sample"}
KERNELS = FUNCTIONS | {"varlen_attention", "paged_attention", "write_kv_cache", "latent_attention", "experts"}
KERNELS |= {"scaled_matmul", "dequant_linear", "causal_conv", "delta_rule", "ssm_scan"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(source, device="cpu"):
        (tmp_path / "vllm").mkdir()
        (tmp_path / "vllm/__init__.py").write_text(source)
        (tmp_path / "vllm/plugins.py").write_text("def load_general_plugins(): pass")
        (tmp_path / "vllm/platforms.py").write_text(
            f"class Chosen: device_type = {device!r}\ncurrent_platform = Chosen()"
        )
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in ("vllm", "vllm.platforms", "vllm.plugins"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("device", "own"),
    [("cpu", KERNELS | {"linear"}), ("cuda", KERNELS), ("hpu", LAYERS), ("npu", LAYERS)]
    + [(device, FUNCTIONS) for device in ("rocm", "xpu")],
)
def test_only_vllms_methods_count_as_overridden(device, own):
    backend, vendor = platform.over_vendor(device, *ON_DEVICE[device]), registry.load(device)
    assert registry.overridden(backend) == own
    assert registry.inherited(backend) == list(vendor.__mro__)
    assert (backend().device_type, backend.cards, backend.all_reduce) == (device, vendor.cards, vendor.all_reduce)
    assert backend.environment() == vendor.environment() | OFFLINE
    assert backend.modes() == []


@pytest.mark.parametrize(("system", "interface"), [("linux", "lo"), ("darwin", "lo0")])
def test_gloo_is_held_to_a_loopback_interface_that_exists(system, interface):
    code = f"import sys, backends; sys.platform = {system!r}; from backends.vllm.offline import OFFLINE"
    output = subprocess.check_output([sys.executable, "-c", f"{code}; print(OFFLINE['GLOO_SOCKET_IFNAME'])"], text=True)
    assert output.strip() == interface


def test_without_vllm_the_backend_is_absent(monkeypatch):
    monkeypatch.setattr(platform.builds, "find_spec", lambda name: None)
    assert registry.load("vllm").traces() == []


@pytest.mark.parametrize(
    ("source", "device", "problem"),
    [
        ("__version__ = '0.36.0'", "cpu", "vLLM 0.36.0 is installed"),
        ("__version__ = '0.3.2'", "cpu", "vLLM 0.3.2 is installed"),
        ("raise OSError('libnuma.so.1')", "cpu", "does not import .OSError: libnuma.so.1"),
        ("__version__ = '0.32.1+cpu'", "cpu", "does not import .ModuleNotFoundError"),
        ("__version__ = '0.32.0'", "tpu", "vLLM chose Chosen"),
    ],
)
def test_an_unusable_vllm_is_a_usage_error_that_names_what_is_supported(install, source, device, problem):
    install(source, device)
    backend = registry.load("vllm")
    assert backend.traces()
    with pytest.raises(registry.UnknownBackend, match=rf"{problem}.*supports vLLM 0\.32\.x on cpu, cuda"):
        backend().load()
