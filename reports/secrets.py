"""Masking secrets in text from devices, adapters and logs.

Every pattern starts at a fixed prefix or at the start of a word, so the time is linear in the text.

Text from devices and adapters is masked with `***` as it enters the record, and again whenever a record is read:

- credentials in URLs, `Authorization` and `Bearer` values, and private key blocks;
- tokens of Hugging Face, GitHub, GitLab, AWS, Slack, OpenAI and NGC, and JWTs;
- the value in a pair such as `ACME_TOKEN=...` or `password: ...`;
- the values of the environment's secret-looking variables, if they have at least six characters.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from urllib.parse import quote

from reports.record import Run
from reports.text import plain

MASK = "***"
#: A known value that is shorter would also be found in ordinary words.
SHORTEST = 6

_URL_CREDENTIALS = re.compile(
    r"(?<=://)(?:[^\s/\"']+|[^\s/:@\"']+:(?!\d+/)[^\s:@\"']{1,256})(?=@)"  # A password may hold a slash.
)
_TOKENS = re.compile(
    r"""
      hf_[A-Za-z0-9]{20,} | api_org_[A-Za-z0-9]{20,}            # Hugging Face
    | gh[pousr]_[A-Za-z0-9]{20,} | github_pat_\w{20,}           # GitHub
    | gl(?:pat|rt|dt|cbt|ptt)-[\w.-]{16,}                       # GitLab
    | A[KS]IA[A-Z0-9]{16,}                                      # AWS
    | (?:xox[a-z]|xapp)-[\w-]{10,} | hooks\.slack\.com/services/[\w/]+
    | (?<![A-Za-z0-9])sk-[\w-]{20,}                             # OpenAI and its like
    | AIza[\w-]{30,} | pypi-[\w-]{30,} | npm_\w{30,}            # Google, PyPI, npm
    | (?<=[Ss]ignature=)[\w%+/=-]{16,} | (?<=[?&]sig=)[\w%+/=-]{16,}  # Signed URLs
    | nvapi-[\w-]{20,}                                          # NGC
    | (?<![\w-])eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]*                 # JWT
    | (?<=[Bb]earer[ ])[\w.~+/=-]{8,}
    | -----BEGIN[A-Z ]{1,20}PRIVATE[ ]KEY.*?(?:-----END[A-Z ]{1,40}-----|\Z)
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
#: What stands before a value: `NAME=`, `"name": `, `['NAME'] = ` or `--name `.
_NAME = re.compile(r"(?<![\w-])(?:(?P<name>[\w-]+)(?:\\?[\"']\]?)?[ \t]*(?:=|:(?!:))|(?P<flag>--[\w-]+)[ \t])[ \t]*")
_VALUE = re.compile(
    r"""b?\\?"(?P<double>[^"\n]*) | b?'(?P<single>[^'\n]*)
    | (?P<bare>(?:(?i:bearer|basic|token|digest)[ ]+)?[^\s"']+)""",
    re.VERBOSE,
)
#: A switch or a count, alone or first in a list as in a case id.
_SETTING = re.compile(r"(?i)(?:true|false|yes|no|on|off|none|null|-?\d{1,7}|\*{3})(?=$|[\s,;)\]}\"']|\.(?!\S))")

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"\w*(?:TOKEN|SECRETS?|PASSWORD|PASSWD|(?:API|ACCESS|LICEN[CS]E|SECRET|PRIVATE)KEY|CREDENTIALS?)"
    r"|KEY|PASS|PASSPHRASE|PWD|PAT|LICEN[CS]E|AUTH|AUTHORIZATION|COOKIE"
)
#: Last words that make a name one about a secret, as in SSH_AUTH_SOCK.
_ABOUT = {"SOCK", "FILE", "PATH", "DIR", "TYPE", "DTYPE", "SIZE", "LEN", "LENGTH", "COUNT", "CACHE", "MODE"}
#: In a kernel's error these names are ordinary words, so the value must look made up as well.
_ORDINARY = re.compile(r"(?:(?:no|per|first|last|next|eos|bos|pad|cache|dispatch)[_-])?(?:[Kk]ey|[Tt]oken|[Pp]ass)")
_MADE_UP = re.compile(r"(?!b?float)(?=[\w+/=-]{0,64}\d)[\w+/=-]{8}|[a-z]{11}")

_learned: set[str] = set()


def mask(text: str) -> str:
    """The text with `***` in place of each secret."""
    return _mask(text, _known_values())


def mask_source(code: str) -> str:
    """The same for a program, in which a name such as `token=` is no sign of a secret."""
    return _mask_values(code, _known_values())


def is_secret(name: str, value: str) -> bool:
    """Whether a variable's value must not be shown, by its name or by its own shape."""
    return _is_named_secret(name, value) or bool(_URL_CREDENTIALS.search(value) or _TOKENS.search(value))


def learn(variables: Mapping[str, str]) -> None:
    """From now on, also mask the secret values among these variables wherever they appear."""
    _learned.update(_secret_values(variables))


def mask_run(run: Run) -> None:
    """Mask, in place, all of a record that came from outside. Release 0.1.0 wrote it as it came."""
    mask_briefly(run)
    masked = _masker()
    # Most rows have no text but a few kernel names that they share.
    kernels = {name for case in run.cases for name in case.kernels}
    if any(masked(name) != name for name in kernels):
        for case in run.cases:
            case.kernels = {masked(name): fused for name, fused in case.kernels.items()}
    for case in run.cases:
        if case.status != "passed" or case.message or case.stderr or case.notes:
            case.stderr, case.repeat = masked(case.stderr), masked(case.repeat)
            case.notes = {name: masked(note) for name, note in case.notes.items()}


def mask_briefly(run: Run) -> None:
    """The same, but of each case only the fields of `Brief`."""
    masked = _masker()
    for lines in (run.problems, run.answers, run.blockers):
        lines[:] = map(masked, lines)
    for answer in run.models:
        answer.model, answer.scope = masked(answer.model), masked(answer.scope)
        answer.ops, answer.reasons = list(map(masked, answer.ops)), list(map(masked, answer.reasons))
    for info in run.stack.backends.values():
        info.reason = masked(info.reason)
        info.versions = {name: masked(version) for name, version in info.versions.items()}
        for card in info.cards:
            card.name = masked(card.name)
    for case in run.cases:
        if case.message or case.cause:
            case.message, case.cause = masked(case.message), masked(case.cause)
        if case.diagnosis:
            case.diagnosis.cause = masked(case.diagnosis.cause)
            case.diagnosis.next_step = masked(case.diagnosis.next_step)


def _masker() -> Callable[[str], str]:
    """`mask` for the many texts of a record, most of them empty or alike."""
    known = _known_values()
    return lambda text: text and _remembered(text, known)


def _known_values() -> tuple[str, ...]:
    """Those learned and those in this process's environment. Longest first, since one may hold another."""
    return tuple(sorted(_learned | _secret_values(os.environ), key=lambda value: (-len(value), value)))


def _mask(text: str, known: tuple[str, ...]) -> str:
    masked = _replace(text, known)
    # A control character inside a secret hides it here, and every view would then remove that character.
    cleaned = plain(masked)
    if cleaned != masked and (again := _replace(cleaned, known)) != cleaned:
        return again
    return masked


_remembered = lru_cache(maxsize=4096)(_mask)


def _replace(text: str, known: tuple[str, ...]) -> str:
    return _mask_pairs(_mask_values(text, known))


def _mask_values(text: str, known: tuple[str, ...]) -> str:
    for value in known:
        text = text.replace(value, MASK)
    return _TOKENS.sub(MASK, _URL_CREDENTIALS.sub(MASK, text))


def _mask_pairs(text: str) -> str:
    parts, done = [], 0
    for label in _NAME.finditer(text):
        name, start = label["name"] or label["flag"], label.end()
        # The start of a value is enough to judge it, and reading all of each would take quadratic time.
        if start < done or not _is_named_secret(name, text[start : start + 100].lstrip("\\\"'")):
            continue
        if value := _VALUE.match(text, start):
            first, last = value.span(value.lastgroup or 0)
            if first < last:
                parts += [text[done:first], MASK]
                done = last
    return "".join(parts) + text[done:]


def _is_named_secret(name: str, value: str) -> bool:
    words = [word.upper() for word in _WORDS.findall(name[-100:])]
    if not value or not words or words[-1] in _ABOUT or name == "PWD":
        return False
    # `key_cache` and `token_ids` are arguments, while LICENSE_SERVER is a variable.
    telling = words if name.isupper() else words[-1:]
    if not any(_SECRET_WORD.fullmatch(word) for word in telling):
        return False
    if setting := _SETTING.match(value):
        return words[-1].endswith("PASSWORD") and setting[0].isdigit() and len(setting[0]) > 1
    if _ORDINARY.fullmatch(name):
        return bool(_MADE_UP.match(value))
    return True


def _secret_values(variables: Mapping[str, str]) -> set[str]:
    found = set()
    for name, value in variables.items():
        # CI systems name a step or a cache by an ordinary word.
        if _is_named_secret(name, value) and not name.endswith(("STEP_KEY", "CACHE_KEY")):
            found.add(value.strip())
        # A proxy's password may be printed without its address.
        for credentials in _URL_CREDENTIALS.findall(value):
            found.add(credentials.partition(":")[2])
    found = {value for value in found if len(value) >= SHORTEST}
    # As they are printed inside quotes or in a URL.
    return found | {form for value in found for form in (repr(value)[1:-1], json.dumps(value)[1:-1], _quoted(value))}


def _quoted(value: str) -> str:
    return quote(value, safe="", errors="replace")
