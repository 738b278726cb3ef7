"""The wrappers in ci/: each passes its own validator, and calls the script with arguments that it accepts."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from backends.diagnosis import finding
from ci import nightly

CI = Path(nightly.__file__).parent
RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu", "hpu": "habana.ai/gaudi", "npu": "huawei.com/Ascend910"}


def parsed(words):
    (script,) = [index for index, word in enumerate(words) if word.endswith("ci/nightly")]
    return nightly.parser().parse_args(words[script + 1 :])


def pod_of(backend):
    job = yaml.safe_load((CI / f"kubernetes/{backend}.yaml").read_text())
    return job["spec"]["jobTemplate"]["spec"]["template"]["spec"]


def complaints(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("backend", RESOURCES)
def test_a_cronjob_asks_for_its_vendors_cards_and_keeps_state_and_lock_on_the_host(backend):
    pod = pod_of(backend)
    (container,) = pod["containers"]
    args = parsed(container["args"])
    on_host = {volume["name"] for volume in pod["volumes"] if "hostPath" in volume}
    mounted = {Path(mount["mountPath"]) for mount in container["volumeMounts"] if mount["name"] in on_host}
    assert args.backend == [backend]
    assert mounted == {args.state, args.lock}
    assert [name for name in container["resources"]["limits"] if "/" in name] == [RESOURCES[backend]]


def test_the_gaudi_cronjob_follows_the_advice_that_doctor_gives():
    advice = re.findall(r"`(\w+: \w+)`", finding("hpu-acquire-failed").next_step)
    pod = pod_of("hpu")
    assert {name: pod.get(name) for name in ("runtimeClassName", "hostIPC")} == yaml.safe_load("\n".join(advice))


def test_the_workflow_shows_the_summary_that_the_script_exports():
    steps = yaml.safe_load((CI / "github/nightly.yml").read_text())["jobs"]["night"]["steps"]
    *_, night, summary = [step["run"] for step in steps if "run" in step]
    assert f"{parsed(shlex.split(night)).export}/summary.md" in summary


def test_the_service_runs_a_night():
    (command,) = re.findall(r"^ExecStart=(.*)", (CI / "systemd/accel-conformance.service").read_text(), re.M)
    assert parsed(shlex.split(command)).main is nightly.run_night


@pytest.mark.heavy("lab")
def test_actionlint_accepts_the_workflow():
    assert complaints("actionlint", "-config-file", CI / "github/actionlint.yaml", CI / "github/nightly.yml") == (0, "")


@pytest.mark.heavy("lab")
def test_systemd_accepts_the_units():
    # It only warns of an unknown key, so silence is the test.
    assert complaints("systemd-analyze", "verify", "--man=no", *sorted((CI / "systemd").iterdir())) == (0, "")


@pytest.mark.heavy("lab")
@pytest.mark.parametrize("backend", RESOURCES)
def test_the_kubernetes_schema_accepts_the_cronjob_and_refuses_a_typo(backend):
    import kubernetes_validate

    text = (CI / f"kubernetes/{backend}.yaml").read_text()
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(yaml.safe_load(text), version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(yaml.safe_load(text.replace("backoffLimit", "backofLimit")), version, strict=True)
