import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import pytest

from conformance.models import source
from conformance.models.config import parse
from reports.outcome import UsageError
from tests.model.configs import LLAMA, TINY

TOKEN = "hf_not-a-real-token"
CONFIG = "/org/name/resolve/main/config.json"
SIDE = "/org/name/resolve/main/hf_quant_config.json"


class Hub(NamedTuple):
    pages: dict
    requests: list  #: The path and the Authorization header of each.


@pytest.fixture
def serve():
    servers = []

    def start(pages):
        """A page is a config, or an address to redirect to. Gives the address, and the requests as they come."""
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append((self.path, self.headers["Authorization"]))
                page = pages.get(self.path)
                if isinstance(page, str):
                    self.send_response(307)
                    self.send_header("Location", page)
                else:
                    self.send_response(404 if page is None else 200)
                self.end_headers()
                self.wfile.write(json.dumps(page).encode())

            def log_message(self, *_):
                pass

        servers.append(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}", requests

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def hub(serve, monkeypatch, tmp_path):
    """No test reaches any Hub but this one."""
    pages = {}
    address, requests = serve(pages)
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    for name, value in {"HF_ENDPOINT": address, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "", "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    # The library reads its variables once, so it is tested in new processes, and is absent from this one.
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.chdir(tmp_path)
    return Hub(pages, requests)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_folder_or_file(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding, newline="\r\n")
    for name in (".", "config.json"):
        assert source.load(name, 2) == parse(name, LLAMA, 2)


def test_quantization_in_a_side_file_is_not_missed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert source.load(".").untested == ("the quantization that hf_quant_config.json describes",)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "config.json cannot be read"), (b"{", "line 1"), (b"\xff\x00\x80", "not JSON"), (b"[" * 10**5, "not JSON")],
    ids=["missing", "cut", "binary", "deep"],
)
def test_unreadable(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        source.load(".")


def test_weights_are_not_read_whole(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(source.LIMIT + 1)
    with pytest.raises(UsageError, match="over 16 MiB"):
        source.load("model.safetensors")


@pytest.mark.parametrize("name", ["", "llama", "models/typo", "a/config.json", "/no/such", "../x", "a/b?c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, name):
    (tmp_path / "models").mkdir()
    with pytest.raises(UsageError, match=r"no such file or folder.*qwen2\.5-0\.5b"):
        source.load(name)
    assert not hub.requests


def test_the_token_stays_with_the_hub(hub, serve):
    storage, seen = serve({"/blob": LLAMA})
    hub.pages.update({CONFIG: "/cache", "/cache": f"{storage}/blob"})
    assert source.load("org/name") == parse("org/name", LLAMA)
    assert hub.requests == [(path, f"Bearer {TOKEN}") for path in (CONFIG, "/cache", SIDE)]
    assert seen == [("/blob", None)]


def test_the_hub_is_asked_for_the_quantization_too(hub):
    hub.pages.update({CONFIG: LLAMA, SIDE: {"quantization": {"quant_algo": "NVFP4"}}})
    assert source.load("org/name").dtypes == ["bfloat16", "nvfp4"]


@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, "404.*HF_TOKEN"), ({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"), ({"HF_TOKEN": f"{TOKEN}\nx"}, "check HF_")],
)
def test_hub_errors(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=message) as caught:
        source.load("org/name")
    assert TOKEN not in str(caught.value)


LOAD = """
import sys
from conformance.models.source import UsageError, load
try:
    print(load(sys.argv[1]).hidden)
except UsageError as error:
    print(error)
"""


@pytest.fixture
def with_library(hub, cli):
    """Loads a model where huggingface_hub is installed. Gives its hidden size or the error, and all other output."""

    def load(name="org/name", **variables):
        environment = cli.env | {"HF_TOKEN": ""} | variables
        output = subprocess.check_output([sys.executable, "-c", LOAD, name], env=environment, stderr=subprocess.STDOUT)
        return output.decode().strip()

    return load


@pytest.fixture
def cached(tmp_path):
    """org/name in the Hub's cache, as a download leaves it. Gives the file that holds its config."""
    model, commit = tmp_path / "hf/hub/models--org--name", "c" * 40
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (model / folder).mkdir(parents=True)
    (model / "refs/main").write_text(commit)
    (model / "blobs/config").write_text(json.dumps(LLAMA | {"hidden_size": 2048}))
    (model / f"snapshots/{commit}/config.json").symlink_to("../../blobs/config")
    return model / "blobs/config"


@pytest.mark.parametrize(
    ("saved", "variables", "sent"),
    [
        (b"hf_saved\n", {}, "Bearer hf_saved"),
        (b"hf_saved", {"HF_TOKEN": TOKEN}, f"Bearer {TOKEN}"),
        (b"hf_saved", {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
        (b"\xff", {"PYTHONUTF8": "1"}, None),
    ],
)
def test_the_saved_login(hub, with_library, tmp_path, saved, variables, sent):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_bytes(saved)
    hub.pages[CONFIG] = LLAMA
    assert with_library(**variables) == "4096"
    assert hub.requests == [(CONFIG, sent), (SIDE, sent)]


def test_offline_the_cache_answers(hub, with_library, cached):
    assert with_library(HF_HUB_OFFLINE="1") == "2048"
    for name in ("org/other", "org/not--an-id"):
        assert with_library(name, HF_HUB_OFFLINE="1").endswith("HF_HUB_OFFLINE rules out the Hugging Face Hub")
    os.truncate(cached, source.LIMIT + 1)
    assert with_library(HF_HUB_OFFLINE="1") == "--model 'org/name': over 16 MiB, so it is no config.json"
    assert not hub.requests


def test_the_cache_answers_only_when_the_hub_does_not(hub, with_library, cached):
    hub.pages[CONFIG] = LLAMA
    assert with_library() == "4096"
    hub.pages.clear()
    assert with_library() == "2048"


def test_a_saved_token_is_in_no_message(with_library, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(f"{TOKEN}\u20ac", "utf-8")
    (message,) = with_library(PYTHONUTF8="1").splitlines()
    assert message.endswith("check HF_ENDPOINT and HF_TOKEN")
    assert TOKEN not in message


def test_a_config_from_the_hub_has_the_size_limit(hub):
    hub.pages[CONFIG] = {"padding": " " * source.LIMIT}
    with pytest.raises(UsageError, match="over 16 MiB"):
        source.load("org/name")


def test_a_run_fetches_once_and_records_no_token(hub, cli):
    hub.pages[CONFIG] = TINY
    done = cli.run("--backend", "cpu", "--model", "org/name", "--tp", 2, "--case", "model/rank_*")
    assert (done.status, [path for path, _ in hub.requests]) == (0, [CONFIG, SIDE])
    assert [(each.model, each.verdict) for each in done.run.models] == [("org/name", "works")]
    assert done.run.answers[0] in done.stdout
    assert not [path for path in done.directory.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("words", "message"), [(["--model", "qwen2.5-0.5b", "--tp", 4], "num_attention_heads"), (["--tp", 2], "--model")]
)
def test_wrong_usage_leaves_no_run_directory(cli, words, message):
    done = cli.run("--backend", "cpu", *words)
    assert (done.status, len(done.stderr.splitlines()), done.directory.exists()) == (2, 1, False)
    assert message in done.stderr
