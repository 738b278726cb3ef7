"""The unmodified npu adapter, on the real torch-npu wheel and pretend devices."""

import subprocess
import sys

import pytest

from backends.npu import NpuBackend
from tests.standins.npu import cann

pytestmark = pytest.mark.heavy("standins")


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return cann.build_libraries(tmp_path_factory.mktemp("cann"))


def python(environment, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=600)


@pytest.mark.parametrize(
    ("host", "forbid_fallback"),
    [({}, True), ({"toolkit": "8.2.RC1"}, False), ({"soc": "Ascend310P3", "kernels": "ascend310p"}, True)],
    ids=["a2", "a2-older-stack", "310p"],
)
def test_every_route_of_the_adapter(tmp_path, libraries, host, forbid_fallback):
    environment = cann.install(tmp_path, libraries, devices=4, **host) | NpuBackend.environment()
    environment |= {"ASCEND_RT_VISIBLE_DEVICES": "1,3", "TORCH_NPU_FALLBACK_CPU_DISABLE": str(int(forbid_fallback))}
    done = python(environment, "-m", "pytest", "-q", "-p", "no:cacheprovider", cann.HERE / "routes.py")
    assert done.returncode == 0, done.stdout + done.stderr
