"""Made-up records, for testing what reads them."""

from hashlib import sha256

from msgspec import structs

from reports import released, store
from reports.outcome import CORE_OPS
from reports.record import BackendInfo, CardInfo, Case, Diagnosis, ModelAnswer, Run, Settings, Stack, Worst
from reports.signoff import bundle

SWIGLU = "swiglu/values/dtype=bfloat16,width=64"
DENSE = "attention/dense/dtype=bfloat16,keys=129"
SPEED = "swiglu/speed/dtype=bfloat16,tokens=4096"
IDS = [SWIGLU, "swiglu/values/dtype=float16,width=64", SPEED, DENSE, "attention/dense/dtype=float32,keys=129"]
IDS += [f"{area}/basic" for area in released.AREAS if area not in ("swiglu", "attention")]

#: The ways to write files from stored runs.
WRITERS = ["report", "merge", "signoff"]

HOSTILE = '=1+1</script><img src=x onerror="window.hit=1">|[a](http://127.0.0.1:1/) `*_'
HOSTILE += "\x1b[31m\x1b]0;t\x07\x00]]>\u202e\r\n# z\n::error::z\n  ::stop::z ##[error]z"

WAIVER = """
[[waiver]]
case = "attention/dense/*"
status = "failed"
backend = "cuda"
driver = ">=560,<561"
owner = "kernel-team"
ticket = "LAB-7"
reason = "fixed in the next driver"
expires = 2099-01-01
"""

WRONG = {
    "status": "failed",
    "message": "17 of 4096 elements are outside the bound",
    "cause": "wrong values from the last key block",
    "ratio": 41.5,
    "worst": Worst([0, 3, 128], "0.25", "0.75", "0.012"),
    "diagnosis": Diagnosis("tail-block", "the last block is dropped", "report it to the vendor"),
}


def make_run(day=1, *, driver="550.54.15", cards=2, ids=IDS, backend="cuda", host="lab-1", model="Card X"):
    """A finished run in which every case passes on every card."""
    devices = [str(index) for index in range(cards)]
    info = BackendInfo("present", cards=[CardInfo(d, f"id-{d}", model) for d in devices], versions={"driver": driver})
    return Run(
        id=f"{host}-{backend}-{day}",
        started=f"2026-03-{day:02}T02:00:00Z",
        finished=f"2026-03-{day:02}T02:10:00Z",
        settings=Settings(),
        stack=Stack(suite="0.1.0", revision="abc123", host=host, backends={backend: info}),
        catalogue=list(ids),
        cases=[_passing(name, backend, device) for device in devices for name in ids],
    )


def _passing(name, backend, device):
    area, dtype = name.partition("/")[0], name.partition("dtype=")[2].partition(",")[0]
    repeat = f"conformance run --backend {backend} --case '{name}'"
    case = Case(name, backend, device, area, "passed", "", op=area if dtype else "", dtype=dtype, repeat=repeat)
    return structs.replace(case, revision=1, reach="serving", ratio=0.3 if dtype else None)


def core_id(area, op, dtype="bfloat16"):
    return f"{area}/core/op={op},dtype={dtype}"


def core_run(day=1, **options):
    """A run that also has each core op: two core cases and one other, all on a fused kernel of the backend's own."""
    added = {}
    for area, op in CORE_OPS:
        added[f"{area}/other/op={op},dtype=bfloat16"] = op, ""
        added |= {core_id(area, op, dtype): (op, f"a call of {area}") for dtype in ("bfloat16", "float16")}
    run = make_run(day, ids=[*IDS, *added], **options)
    for name, (op, core) in added.items():
        change(run, name, op=op, core=core, origin="own", kernels={f"fast_{op}": True})
    return run


def as_released(run):
    """Without what release 0.1.0 did not record."""
    run.cases = [structs.replace(case, revision=0, reach="", origin="", core="") for case in run.cases]
    return run


def change(run, name, device=None, **fields):
    """Alter one case, on one card or on all."""
    hit = [index for index, case in enumerate(run.cases) if case.id == name and device in (None, case.device)]
    assert hit
    for index in hit:
        run.cases[index] = structs.replace(run.cases[index], **fields)
    return run


def only(run, *names):
    run.cases = [case for case in run.cases if case.id in names]
    return run


def answered(run, verdict, *ops, model="Llama"):
    """With the answer that `--model` would add."""
    (backend,) = run.stack.backends
    run.models.append(ModelAnswer(model, "bfloat16, tp 1", backend, verdict, list(ops), [f"the reason of {run.id}"]))
    if verdict == "blocked":
        run.blockers.append(f"{model} (bfloat16, tp 1) on {backend}: blocked by {', '.join(ops)}")
    return run


def saved(folder, *runs):
    for run in runs:
        store.save(run, folder / run.id)
    return [folder / run.id for run in runs]


def command_line(command, old, new, out):
    """For one of `WRITERS`."""
    arguments = {
        "report": ["report", new],
        "merge": ["report", old, new],
        "signoff": ["signoff", "--baseline", old, "--candidate", new],
    }[command]
    return [*map(str, arguments), "--out", str(out)]


def reseal(directory):
    names = [name for name in bundle.NAMES if (directory / name).exists()]
    sums = [f"{sha256((directory / name).read_bytes()).hexdigest()}  {name}\n" for name in names]
    (directory / bundle.SUMS).write_text("".join(sums))


def hostile_run(day=1):
    """A run with markup, a formula and escape codes in every field that a device or a user can fill."""
    run = make_run(day, driver=HOSTILE, model=HOSTILE, host=HOSTILE, backend=f"a{HOSTILE}")
    run.id, run.problems, run.answers = f"hostile-{day}", [HOSTILE], [HOSTILE]
    run.blockers = [HOSTILE]
    run.models = [ModelAnswer(HOSTILE, HOSTILE, f"a{HOSTILE}", "reduced-precision", [HOSTILE], [HOSTILE])]
    text = dict.fromkeys(
        ("id", "message", "cause", "op", "dtype", "rule", "signal", "stderr", "repeat", "area"), HOSTILE
    )
    parts = {"worst": Worst([0], HOSTILE, HOSTILE, HOSTILE), "diagnosis": Diagnosis(HOSTILE, HOSTILE, HOSTILE)}
    return change(run, DENSE, status="failed", notes={HOSTILE: HOSTILE}, kernels={HOSTILE: True}, **text, **parts)
