import time

import pytest

from reports import secrets
from reports.secrets import is_secret, learn, mask

# Built from parts, so that no scanner takes this file for a leak.
BODY = "a1B2c3D4e5" * 4
TOKENS = [prefix + BODY for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "xoxb-", "sk-proj-", "nvapi-")]
TOKENS += ["AKIA" + "A1B2" * 4, f"eyJ{BODY}.{BODY}.{BODY}"]
KEY = "PRIVATE KEY-----"


@pytest.fixture(autouse=True)
def nothing_learned(monkeypatch):
    monkeypatch.setattr(secrets, "_learned", set())


@pytest.mark.parametrize("token", TOKENS)
def test_a_token_is_known_by_its_shape(token):
    assert mask(f"401 for ({token}) at 10:30") == "401 for (***) at 10:30"
    assert is_secret("ANYTHING", token)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("via http://bob:p@ss@proxy:3128/x failed", "via http://***@proxy:3128/x failed"),
        ("via http://bob:pa/ss@proxy failed", "via http://***@proxy failed"),
        ("git+https://abcdef@example.test/a@v1", "git+https://***@example.test/a@v1"),
        ("GET /a?x=1&access_token=abc", "GET /a?x=1&access_token=***"),
        ("env: HF_TOKEN=abc MODE=lazy", "env: HF_TOKEN=*** MODE=lazy"),
        ("{'ACME_LICENCE': 'AB 12', 'n': 2}", "{'ACME_LICENCE': '***', 'n': 2}"),
        ('{"apiKey": "abc"}', '{"apiKey": "***"}'),
        ("licence key: ABCD-1234-EFGH", "licence key: ***"),
        ("GET /a?token=correcthorse", "GET /a?token=***"),
        ("password: 123456", "password: ***"),
        ("PGPASSWORD = a,b;c", "PGPASSWORD = ***"),
        ("serve --api-key abc --tp 2", "serve --api-key *** --tp 2"),
        ("Authorization: Basic Ym9iOnB3\nnext", "Authorization: ***\nnext"),
        ("sent Bearer abc.def-123", "sent Bearer ***"),
        (f"a\n-----BEGIN RSA {KEY}\nMIIB\n-----END RSA {KEY}\nb", "a\n***\nb"),
        (f"a\n-----BEGIN {KEY}\nMIIB cut off", "a\n***"),
        (f"hf_{BODY[:9]}\x1b[0m{BODY[9:]}", "***"),
    ],
)
def test_only_the_secret_is_masked_and_only_once(text, masked):
    assert mask(text) == mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "TOKENIZERS_PARALLELISM=false MAX_TOKENS=4096 SSH_AUTH_SOCK=/tmp/agent PWD=/srv/lab USE_AUTH=1",
        "conformance run --case attention/dense/dtype=bfloat16,tokens=83,keys=128,per_token=true,key=last",
        "query.dtype: float key.dtype: c10::Half key: torch.bfloat16, key_cache=[1, 2] eos_token=128001",
        "breaks edges.no-key: gives NaN for Key: bfloat16 with per_token=dynamic, dispatch key: AutogradCUDA",
        "KeyError: 'scale' in at::Key::find, first bad key: 128. Forward pass: failed",
        "see https://example.test:8080/a@b, or mail lab@example.test about task-scheduler-configuration",
    ],
)
def test_the_words_of_this_field_are_no_secrets(text):
    assert mask(text) == text


def test_values_from_the_environment_are_masked_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", "opensesame")
    monkeypatch.setenv("ACME_PROXY", "http://bob:swordfish@proxy")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "disabled")
    assert mask("opensesame and swordfish, disabled") == "*** and ***, disabled"


def test_an_adapters_variables_can_be_learned():
    learn({"ACME_LICENSE": "k-77-zz", "ACME_MODE": "graphed", "ACME_AUTH": "on"})
    assert mask("k-77-zz is graphed, and on") == "*** is graphed, and on"
    assert is_secret("ACME_LICENSE", "k-77-zz")
    assert not is_secret("ACME_MODE", "graphed")


@pytest.mark.parametrize(
    "unit", ["a", "a ", " ", "-", "://", "://a:", "eyJ", "eyJaaaaaaaa.", "key=", "TOKEN=1,", "A='"]
)
def test_the_time_is_linear(unit):
    start = time.process_time()
    mask("x" + unit * (300_000 // len(unit)))
    assert time.process_time() - start < 3  # Quadratic time would be minutes.
