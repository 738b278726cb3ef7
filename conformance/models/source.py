"""Find the config that `--model` names: in a folder, in a file, among the presets or on the Hugging Face Hub."""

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

from conformance.models.config import Model, parse
from conformance.models.presets import PRESETS
from reports.outcome import UsageError

LIMIT, SECONDS = 16 << 20, 30
HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
#: Quantizers that leave config.json as it was describe their work in these.
SIDE_FILES = "hf_quant_config.json", "quant_model_description.json", "quantize_config.json", "quant_config.json"


class SameOriginToken(urllib.request.HTTPRedirectHandler):
    """The Hub redirects within itself, which needs the token, and to storage, which must not see it."""

    def redirect_request(self, req: urllib.request.Request, *args: Any, **kwargs: Any) -> urllib.request.Request | None:
        new = super().redirect_request(req, *args, **kwargs)
        if new and urlsplit(new.full_url)[:2] != urlsplit(req.full_url)[:2]:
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


def fetch(name: str) -> Any:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise UsageError("no such file or folder, and HF_HUB_OFFLINE rules out the Hugging Face Hub")
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").strip().rstrip("/")
    token = os.environ.get("HF_TOKEN", "").strip()
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(f"{endpoint}/{name}/resolve/main/config.json", headers=headers)
        with urllib.request.build_opener(SameOriginToken).open(request, timeout=SECONDS) as response:
            return decode(response)
    except HTTPError as error:
        error.close()
        hint = ": check the id; a gated or private model needs HF_TOKEN" * (error.code in (401, 403, 404))
        problem = f"the Hub answered {error.code} for its config.json{hint}"
    except OSError as error:
        problem = f"the Hub could not be reached: {getattr(error, 'reason', error)}"
    except (ValueError, HTTPException) as error:
        # Their texts quote the header or the address, and so perhaps a secret.
        problem = f"the request to the Hub failed with {type(error).__name__}: check HF_ENDPOINT and HF_TOKEN"
    raise UsageError(f"no such file or folder, and {problem}")


def read(name: str, path: Path, tp: int) -> Model:
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as stream:
            model = parse(name, decode(stream), tp)
    except OSError as error:
        raise UsageError(f"{path.name} cannot be read: {error.strerror}") from None
    beside = [] if model.quantization.bits else [file for file in SIDE_FILES if (path.parent / file).exists()]
    return replace(model, untested=(*model.untested, *(f"the quantization that {file} describes" for file in beside)))


def load(name: str | None, tp: int = 1) -> Model | None:
    """The model that `--model` and `--tp` describe."""
    if name is None:
        if tp != 1:
            raise UsageError("--tp needs --model")
        return None
    path = os.path.expanduser(name)
    try:
        if os.path.exists(path):
            return read(name, Path(path), tp)
        if name.lower() in PRESETS:
            return parse(name.lower(), PRESETS[name.lower()], tp)
        # A mistyped path is nothing to tell the Hub.
        if HUB_ID.fullmatch(name) and not name.lower().endswith(".json") and not os.path.isdir(os.path.dirname(name)):
            return parse(name, fetch(name), tp)
        raise UsageError(f"no such file or folder, no Hugging Face id (owner/name) and none of {', '.join(PRESETS)}")
    except UsageError as error:
        raise UsageError(f"--model {name!r:.200}: {error}") from None
