"""Find the config that `--model` names: in a folder, in a file, among the presets or on the Hugging Face Hub.

A path that exists wins. Only `config.json`, of up to 16 MiB, and any `hf_quant_config.json` are read.

Where `huggingface_hub` is installed, its saved login stands in for `HF_TOKEN`, unless `HF_HUB_DISABLE_IMPLICIT_TOKEN`
is set. Its cache supplies the config under `HF_HUB_OFFLINE`, and when the Hub refuses or cannot be reached. The suite
only reads that cache, so a model works offline once an engine or `hf download owner/name config.json` has fetched it.
"""

import json
import os
import re
import urllib.request
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from conformance.models.config import parse
from conformance.models.parts import Model
from conformance.models.presets import PRESETS
from reports.outcome import UsageError

#: The most bytes in a config, and how long the Hub may stay silent.
LIMIT, SECONDS = 16 << 20, 30
HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
#: Quantizers that leave config.json as it was describe their work in these. Only ModelOpt's is read.
MODELOPT_FILE = "hf_quant_config.json"
SIDE_FILES = "quant_model_description.json", "quantize_config.json", "quant_config.json"


def origin(request: urllib.request.Request) -> tuple[str, str]:
    url = urlsplit(request.full_url)
    return url.scheme, url.netloc


class SameOriginToken(urllib.request.HTTPRedirectHandler):
    """The Hub redirects within itself, which needs the token, and to storage, which must not see it."""

    def redirect_request(self, req: urllib.request.Request, *args: Any, **kwargs: Any) -> urllib.request.Request | None:
        new = super().redirect_request(req, *args, **kwargs)
        if new and origin(new) != origin(req):
            new.remove_header("Authorization")
        return new


def decode(stream: IO[bytes]) -> Any:
    data = stream.read(LIMIT + 1)
    if len(data) > LIMIT:
        raise UsageError(f"over {LIMIT >> 20} MiB, so it is no config.json")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the config is not JSON: {error}") from None


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def saved_token() -> str:
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    try:
        from huggingface_hub import get_token

        return get_token() or ""
    except Exception:  # A public model needs neither the library nor a login that works.
        return ""


def cached_config(name: str) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(name, "config.json")
    except (ImportError, OSError, ValueError):
        return None
    return Path(found) if isinstance(found, str) else None


def fetch(name: str, file: str = "config.json") -> Any:
    """Not `hf_hub_download`, which has no size limit and would point the cache at a revision without weights."""
    if is_on("HF_HUB_OFFLINE"):
        raise ConnectionError("HF_HUB_OFFLINE rules out the Hugging Face Hub")
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").strip().rstrip("/")
    token = os.environ.get("HF_TOKEN", "").strip() or saved_token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        request = urllib.request.Request(f"{endpoint}/{name}/resolve/main/{file}", headers=headers)
        with urllib.request.build_opener(SameOriginToken).open(request, timeout=SECONDS) as response:
            return decode(response)
    except HTTPError as error:
        error.close()
        if error.code == 404 and file == MODELOPT_FILE:
            return None
        problem = f"the Hub answered {error.code} for its {file}"
        if error.code in (401, 403, 404):
            problem += ": check the id; a gated or private model needs HF_TOKEN"
    except OSError as error:
        problem = f"the Hub could not be reached: {getattr(error, 'reason', error)}"
    except (ValueError, HTTPException) as error:
        # Their texts quote the header or the address, and so perhaps a secret.
        problem = f"the request to the Hub failed with {type(error).__name__}: check HF_ENDPOINT and HF_TOKEN"
    raise ConnectionError(problem)


def read_json(path: Path) -> Any:
    try:
        with path.open("rb") as stream:
            return decode(stream)
    except OSError as error:
        raise UsageError(f"{path.name} cannot be read: {error.strerror}") from None


def read(name: str, path: Path, tp: int, expert_parallel: bool) -> Model:
    path = path / "config.json" if path.is_dir() else path
    side = path.parent / MODELOPT_FILE
    model = parse(name, read_json(path), tp, expert_parallel, read_json(side) if side.exists() else None)
    is_quantized = len(model.dtypes) > 1
    if is_quantized:
        return model
    beside = [file for file in SIDE_FILES if (path.parent / file).exists()]
    untested = tuple(f"the quantization that {file} describes" for file in beside)
    return replace(model, untested=model.untested + untested)


def read_from_hub(name: str, tp: int, expert_parallel: bool) -> Model:
    try:
        return parse(name, fetch(name), tp, expert_parallel, fetch(name, MODELOPT_FILE))
    except ConnectionError as problem:
        if path := cached_config(name):
            return read(name, path, tp, expert_parallel)
        raise UsageError(f"no such file or folder, and {problem}") from None


def load(name: str, tp: int = 1, expert_parallel: bool = False) -> Model:
    path = os.path.expanduser(name)
    try:
        if os.path.exists(path):
            return read(name, Path(path), tp, expert_parallel)
        if name.lower() in PRESETS:
            return parse(name.lower(), PRESETS[name.lower()], tp, expert_parallel)
        # A mistyped path is nothing to tell the Hub.
        is_path = name.lower().endswith(".json") or os.path.isdir(os.path.dirname(name))
        if HUB_ID.fullmatch(name) and not is_path:
            return read_from_hub(name, tp, expert_parallel)
        raise UsageError(f"no such file or folder, no Hugging Face id (owner/name) and none of {', '.join(PRESETS)}")
    except UsageError as error:
        raise UsageError(f"--model {name!r:.200}: {error}") from None


def load_all(names: list[str], tp: int, expert_parallel: bool) -> tuple[Model, ...]:
    """The models that `--model`, `--tp` and `--expert-parallel` describe."""
    if not names and (tp != 1 or expert_parallel):
        raise UsageError(f"{'--expert-parallel' if expert_parallel else '--tp'} needs --model")
    return tuple(dict.fromkeys(load(name, tp, expert_parallel) for name in names))
