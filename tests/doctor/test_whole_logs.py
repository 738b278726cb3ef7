"""Each public report inside a whole log. The start-ups are put together from lines that healthy engines print."""

import pytest

from backends.diagnosis import Explanation
from tests.doctor.samples import HERE, REPORTS, WRAPPERS, ids, read

STARTUPS = {file.stem: file.read_text() for file in HERE.glob("startups/*.txt")}
#: By a part of a report's link or finding. Any other report gets NVIDIA's.
PLATFORMS = {"ascend": ("ascend", "npu-"), "gaudi": ("gaudi", "habana", "hpu-"), "amd": ("rocm", "hip")}
WORKER = "(Worker_TP0 pid=9) ERROR 05-02 10:00:05 [multiproc_executor.py:597] "
TRACEBACK = """\
WorkerProc failed to start.
Traceback (most recent call last):
  File "/lib/vllm/v1/executor/multiproc_executor.py", line 571, in worker_main
    worker = WorkerProc(*args, **kwargs)
"""
AFTERMATH = """\
[rank1]:[W502 10:00:06.1 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl(fd=9): Connection reset by peer
[rank1]: RuntimeError: [pair.cc:534] Connection closed by peer [192.0.2.1]:4000
ERROR 05-02 10:00:07 [multiproc_executor.py:154] Worker proc VllmWorker-0 died unexpectedly, shutting down executor.
[ERROR] TBE Subprocess[task_distribute] raise error[], main process disappeared!
resource_tracker.py:254: UserWarning: resource_tracker: There appear to be 1 leaked shared_memory objects to clean up
"""


def platform(link, finding):
    if "cuda-" in finding:
        return "nvidia"
    text = (link + finding).lower()
    for name, marks in PLATFORMS.items():
        if any(mark in text for mark in marks):
            return name
    return "nvidia"


def test_a_report_keeps_its_finding_in_a_whole_log():
    changed = {}
    for link, finding, log in REPORTS:
        if "Error:" not in log or finding in ("none", "request-too-long"):
            continue
        failure = "".join(WORKER + line for line in (TRACEBACK + log).splitlines(keepends=True))
        found = ids(read(STARTUPS[platform(link, finding)] + failure + AFTERMATH + WRAPPERS).findings)
        if found != finding.split():
            changed[link] = (finding, found)
    assert changed == {}


@pytest.mark.parametrize("startup", STARTUPS.values(), ids=STARTUPS)
def test_the_start_up_is_not_blamed_for_an_unknown_error(startup):
    assert read(startup + "KeyError: 'rope'\n" + AFTERMATH) == Explanation([], "KeyError: 'rope'")


def test_an_error_before_a_restart_still_counts():
    log = "ModuleNotFoundError: No module named 'ray'\nINFO Initializing a V1 LLM engine\n"
    assert ids(read(log).findings) == ["package-missing"]


def test_an_unknown_error_is_shown_beside_a_later_known_one():
    explanation = read("KeyError: 'rope'\nOSError: Too many open files")
    assert (ids(explanation.findings), explanation.first_error) == (["too-many-files"], "KeyError: 'rope'")


def test_a_cause_counts_on_a_later_line_of_the_first_error_only():
    capture = "capturing stream has unjoined work"
    assert ids(read(f"RuntimeError: the call failed.\n{capture}").findings) == ["graph-capture-broken"]
    assert read(f"RuntimeError: bIndex is out of range: 4003\nRuntimeError: {capture}").findings == []


@pytest.mark.parametrize(("folder", "wanted"), [("vllm_ascend", ["plugin-out-of-step"]), ("vllm", [])])
def test_a_missing_attribute_points_to_the_plugin_only_in_its_code(folder, wanted):
    frame = f'  File "/lib/{folder}/worker.py", line 9, in run\n    batch.ids\n'
    assert ids(read(frame + "AttributeError: 'Batch' object has no attribute 'ids'").findings) == wanted
