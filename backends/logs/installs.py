"""Errors of Python packages that are missing, or that were not made for each other."""

from backends.signature import Detail, Signature

SWALLOWED = Detail(
    r"failed to import (?:from )?vllm[\w.]{1,40}(?::| with) ([^\n]{1,160})",
    "Earlier, an import failed: {}",
    anywhere=True,
)
NO_AMDSMI = Detail(r"no module named 'amdsmi'", "On an AMD machine, install amdsmi first.", anywhere=True)

SIGNATURES = (
    Signature(
        "numpy-mismatch",
        "A package was built or written for another major version of NumPy than the one installed.",
        "Upgrade that package, or pin numpy below 2.0.",
        (
            r"numpy\.dtype size changed",
            r"multiarray failed to import",
            r"was removed in the numpy 2\.0 release",
            r"runtimeerror: numpy is not available",
            r"numba needs numpy",
            r"module 'numpy' has no attribute",
        ),
        survivable=True,
    ),
    Signature(
        "engine-kernels-missing",
        "The engine's compiled kernels did not load, or this build of them lacks the op: it was made for another "
        "platform, architecture or version than the Python code that calls it.",
        "Reinstall or rebuild the engine for this device and torch, and run it from outside its source folder.",
        (
            r"_opnamespace' '\w{1,40}' object has no attribute",
            r"no module named '(vllm|vllm_ascend)\.(_\w{0,20}c\w{0,20}|vllm_ascend_c|vllm_flash_attn[\w.]{0,30})'",
            r"could not load any common_ops library",
            r"camem allocator is not available",
            r"libvllm_ascend_kernels\.so: cannot open shared",
            r"no module named 'vllm_ascend\._build_info",
            r"cannot import name '_build_info'",
            r"runtimeerror: operator _\w{1,20}::\w+ does not exist",
            r"could not run '_\w{0,10}c::\w+' with arguments",
        ),
        details=(
            Detail(r"_opnamespace' '(\w+)' object has no attribute '(\w+)", "The op is {}::{}."),
            Detail(r"no module named '([\w.]+)", "The module is {}."),
            SWALLOWED,
        ),
        survivable=True,
        logs_only=True,
    ),
    Signature(
        "version-refused",
        "A package checked the version of another and refused it.",
        "Install the version that the message asks for.",
        (
            r"is less than the minimum required version",
            r"does not match flashinfer version",
            r"is required for a normal functioning of this module",
            r"cudnn version incompatibility",
            r"compatibility issue detected",
            r"is already used by a transformers config",
            r"invalidversion: invalid version",
            r"runtimeerror: build: '[\w.+-]+' doesn't match",
            r"versionerror: ",
            r"importerror: [^\n]{0,160}?(incompatible version|version mismatch|requires [\w-]+ (>=|version))",
        ),
        details=(Detail(r"(?:error|exception|invalidversion): ([^\n]{10,160})", "It says: {}"),),
        survivable=True,
        logs_only=True,
    ),
    Signature(
        "package-shadowed",
        "Python took a plain folder for the package: a checkout of that name in the working folder, or what an "
        "uninstall left behind.",
        "Start from another folder. If that does not help, delete the leftover and install the package again.",
        (
            r"importerror: cannot import name [^\n]{0,160}?\(unknown location\)",
            r"module '(vllm|sglang|torch)' has no attribute '__version__'",
            r"no module named 'torch(_npu)?\._c'",
        ),
        details=(Detail(r"(?:from|module) '([\w.]+)'", "The package is {}."),),
        instead_of=("package-mismatch", "package-missing"),
        survivable=True,
        first_only=True,
        logs_only=True,
    ),
    Signature(
        "python-too-old",
        "A package is written for a later Python than this one.",
        "Use a Python that the engine's release lists.",
        (
            r"for \|: '(type|types\.genericalias|_genericalias|abcmeta|torch\._c\._tensormeta)' and",
            r"'type' object is not subscriptable",
            r"requires a different python: ",
        ),
        survivable=True,
        logs_only=True,
    ),
    Signature(
        "install-unresolved",
        "The installer found no set of releases that fits this Python, this platform and the pins.",
        "Check the Python version and the architecture, and add the vendor's index; builds of torch are often only "
        "there.",
        (
            r"no matching distribution found for",
            r"resolutionimpossible",
            r"no solution found when resolving",
            r"is not a supported wheel on this platform",
            r"failed to build [^\n]{0,200}?when installing build dependencies",
        ),
        details=(Detail(r"distribution found for (\S+)", "It lacks {}."),),
        survivable=True,
        logs_only=True,
    ),
    Signature(
        "package-missing",
        "A Python module is missing: its package is not installed here, or is of a release that lacks the module.",
        "Install the package for the Python that runs the engine. If it is there, use the release that the importing "
        "package pins; `pip check` lists the conflicts.",
        (
            r"modulenotfounderror: no module named",
            r"importerror: no module named",
            r"packagenotfounderror: ",
            r"nameerror: name '(amdsmi|pynvml|torch_npu|htorch|ipex|triton|deep_\w+|flashinfer|aiter|ray)' is not",
            r"importerror: please install",
            r"importerror: [^\n]{0,120}?(is not installed|is required|requires the \w+ library)",
            r"runtimeerror: \w+ backend is (not available|unavailable)",
            r"error: [^\n]{0,120}?was requested, but [^\n]{0,40}?(unavailable|not (available|installed))",
            r"error: [^\n]{0,120}?is not installed\b",
        ),
        details=(
            Detail(
                r"(?:no module named|nameerror: name|metadata was found for|please install) '?([\w.\[\]-]+)",
                "Missing: {}.",
            ),
            Detail(
                r"no module named '(\w+)\.\w", "So {} is installed, but not in the release that its importer needs."
            ),
        ),
        survivable=True,
        first_only=True,
        logs_only=True,
    ),
    Signature(
        "package-mismatch",
        "One package uses a name or an argument that the installed release of another does not have, so the two are "
        "probably of releases that do not go together.",
        "Install the releases that the engine and its plugin pin for each other, torch and transformers; `pip check` "
        "lists the conflicts. If caller and callee are in one package, it is half upgraded or has a fault of its own.",
        (
            r"importerror: cannot import name(?! 'current_platform)",
            r"expected a value of type [^\n]{0,80}? for argument",
            r"attributeerror: module '[\w.]+' has no attribute",
            r"got an unexpected keyword argument",
            r"error: '(vllm|model|cache|scheduler|parallel|compilation|speculative)config' object has no attribute",
            # An engine that raises an error again may fail to construct it.
            r"missing(?<!(rror|iled)\.__init__\(\)\smissing) \d+ required (positional|keyword-only) argument",
            r"positional arguments? but \d+ (were|was) given",
            r"expected at most \d+ argument\(s\) but received",
            r"is missing value for argument",
            r"unknown keyword argument '\w+' for operator",
            r"incompatible function arguments",
            r"mismatched number of arguments when calling",
            r"can't instantiate abstract class",
            r"non-default argument '\w+' follows default argument",
            r"function\(\) argument '\w+' must be",
            r"metaclass conflict",
            r"infer_schema\(func\): parameter",
        ),
        details=(
            Detail(r"cannot import name '(\w+)' from '([\w.]+)'", "{1} lacks {0}."),
            Detail(r"'([\w.]+)' (?:object )?has no attribute '(\w+)'", "{} lacks {}."),
            Detail(r"([\w.]+)\(\) got an unexpected keyword argument '(\w+)'", "{} does not take {}."),
            Detail(r"([\w.:]+)\(\) (?:missing|takes|expected|is missing)", "The call is to {}."),
        ),
        survivable=True,
        first_only=True,
        logs_only=True,
    ),
    Signature(
        "plugin-out-of-step",
        "The vendor's plugin used an attribute that does not exist. It may be written for another release of the "
        "engine, or lack support for this model or option.",
        "Install the engine release that the plugin pins. If it is that one, try a later pair, or drop the option.",
        (r"vllm_(ascend|gaudi)/[^\n]{1,200}?(\n[^\n]{0,300}?){0,6}?attributeerror: '(?!nonetype)\w+' object has no",),
        details=(Detail(r"'(\w+)' object has no attribute '(\w+)'", "{} lacks {}."),),
        symptom=True,
        first_only=True,
        logs_only=True,
    ),
    Signature(
        "plugin-import-failed",
        "No device platform could be loaded: the vendor's torch plugin failed to import, the driver shows no "
        "device, or the engine was built for another kind.",
        "Import the plugin alone to see the real error, set VLLM_LOGGING_LEVEL=DEBUG, or run `conformance doctor` on "
        "that machine. On Ascend, source both set_env.sh scripts.",
        (
            r"failed to infer device type",
            r"failed to load the backend extension",
            r"device string must not be empty",
            r"cannot import name 'current_platform'",
            r"device type at start of device string: (npu|hpu)",
            r"unknown c10d backend type",
            r"only supported with gpus, no gpus found",
            r"0 active drivers \(\[\]\)\. there should only be one",
            r"qualname\.rsplit[\s\S]{0,400}?not enough values to unpack",
            r"no (accelerator|hardware accelerator) [^\n]{0,60}?is available",
        ),
        details=(SWALLOWED, NO_AMDSMI),
        instead_of=("setting-refused",),
        symptom=True,
    ),
    Signature(
        "platform-not-found",
        "vLLM found no device platform, so it cannot serve here.",
        "Set VLLM_LOGGING_LEVEL=DEBUG for each platform's reason, or run `conformance doctor` on that machine.",
        (r"vllm is running on unspecifiedplatform",),
        "warning",
        details=(NO_AMDSMI,),
        survivable=True,
        logs_only=True,
    ),
)
