"""transformers, on the host and with no vendor's plugin."""

import copy
import sys
from importlib import metadata
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version

from backends.spec import Unsupported

OLDEST = 5
PLUGINS = "habana_frameworks", "torch_npu", "torch_xla", "torch_mlu", "torch_musa", "intel_extension_for_pytorch"
KERNEL_LIBRARIES = "causal_conv1d", "deepspeed", "fla", "flash_attn", "kernels", "torchao"
#: transformers imports these where it finds them. They patch torch, or replace its plain code by a card's kernels.
KEPT_OUT = *PLUGINS, *KERNEL_LIBRARIES


def transformers() -> Any:
    plugins = [entry.module.partition(".")[0] for entry in metadata.entry_points(group="torch.backends")]
    for name in (*KEPT_OUT, *plugins):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Python then finds no such package.
    if find_spec("transformers") is None:
        raise Unsupported("transformers is not installed, and it is the reference")
    import transformers

    if Version(transformers.__version__).major < OLDEST:
        raise Unsupported(f"the reference needs transformers {OLDEST} or later, not {transformers.__version__}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


def new_model(model_type: str, config: dict[str, Any], dtype: torch.dtype) -> Any:
    """In its plainest implementation, with its default weights."""
    library = transformers()
    if model_type not in library.CONFIG_MAPPING:
        raise Unsupported(f"transformers {library.__version__}, the reference, is too old for {model_type}")
    # A config changes the dictionaries that it is given.
    settings = library.AutoConfig.for_model(model_type, **copy.deepcopy(config))
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return library.AutoModelForCausalLM.from_config(settings, dtype=dtype, **plain).eval()
