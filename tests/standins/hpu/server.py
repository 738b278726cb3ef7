"""A pretend Gaudi server in a folder: device nodes, sysfs, and the stand-in bridge from `site/`.

It checks the calling code against the bridge's source. It says nothing about Gaudi's own numerics.
"""

import json
import os
import shutil
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[2]
OLD, NEW = "1.19.1.26", "1.24.0.1007"

# A CPU build of torch knows the hpu device type but has no guard for it, and one cannot be registered from Python.
GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(HPU, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::HPU>);
"""


def build_guard(folder):
    library, installed = folder / "guard.so", Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    link = [f"-L{installed}/lib", "-lc10", "-o", library]
    subprocess.run(["g++", *flags, f"-I{installed}/include", "-xc++", "-", *link], input=GUARD.encode(), check=True)
    return library


@dataclass(frozen=True)
class Server:
    release: str = NEW
    card: str = "GAUDI3"
    #: By card index. As on real servers, the two differ.
    modules: tuple[int, ...] = (5, 2)
    memory: int = 4 * 2**30
    #: The two field failures.
    acquire_fails: bool = False
    generator_refused: bool = False

    def lay_out(self, root):
        """The files that the driver and the container runtime provide."""
        files = {f"sys/module/habanalabs{part}/refcnt": "0" for part in ("", "_cn", "_en", "_ib")}
        files["sys/module/habanalabs/version"] = f"{self.release.rpartition('.')[0]}-0a1b2c3"
        files["server.json"] = json.dumps(asdict(self))
        for index, module in enumerate(self.modules):
            nodes = f"accel/accel{index}", f"accel/accel_controlD{index}", f"infiniband/uverbs{index}"
            files |= {f"dev/{node}": "" for node in nodes}
            identity = {"vendor": "0x1da3", "class": "0x120000"}
            files |= {f"sys/bus/pci/devices/0000:{index + 25:02x}:00.0/{k}": v for k, v in identity.items()}
            state = {"module_id": module, "device_type": self.card, "status": "Operational", **identity}
            files |= {f"sys/class/accel/accel{index}/device/{k}": v for k, v in state.items()}
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        (root / "proc").symlink_to("/proc")

    def install(self, folder, guard):
        """Build the server, and return the environment of a process on it."""
        root, site = folder / "root", folder / "site"
        self.lay_out(root)
        shutil.copytree(HERE / "site", site)
        shutil.copy(guard, site / "habana_frameworks/torch")
        (site / "habana_frameworks/torch/required_version.txt").write_text(torch.__version__)
        record = site / f"habana_torch_plugin-{self.release}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: habana-torch-plugin\nVersion: {self.release}\n")
        gaudis_own = "HABANA", "HLS", "PT_", "HCCL"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(gaudis_own)}
        return inherited | {
            "CONFORMANCE_STAND_IN": str(root),
            "CONFORMANCE_STATE_DIR": str(folder / "state"),
            "PYTHONPATH": os.pathsep.join(map(str, (site, REPOSITORY))),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
