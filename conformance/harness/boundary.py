"""Where a device process's text crosses in. It is bounded, loses its control characters and has its secrets masked.

Of a long text, 8,000 characters of each end are kept.
"""

import dataclasses
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from conformance.device.server import Variables
from reports import secrets, text

#: Characters kept of each end of a long text.
END = 8000
#: Read beyond that and then dropped, since a secret that was cut in two cannot be recognised.
MARGIN = 2048
#: The fields that the suite compares or acts on. Masking a word in one would change what the run does.
IDENTIFIERS = {"id", "kind", "op", "rule", "methods", "overridden", "modes", "state", "severity", "device_type", "held"}
NO_TEXT = {int, float, bool, bytes, type(None)}
OWN_FILES = "|".join(re.escape(str(Path(__file__).parents[1] / name)) for name in ("harness", "device"))
#: In a traceback or a crash dump: the frames below the adapter's, each with its source, and the list of modules.
OWN_FRAMES = re.compile(rf'^  File "(?:{OWN_FILES}|<string>).*\n(?:    .*\n)*|^Extension modules: .*\n?', re.MULTILINE)


def learn(variables: dict[str, str]) -> None:
    secrets.learn(variables)
    safe.cache_clear()


@lru_cache(maxsize=256)
def safe(piece: str) -> str:
    return secrets.mask(text.plain(piece))


def both_ends(head: str, tail: str) -> str:
    return f"{safe(head[: END + MARGIN])[:-MARGIN]}\n[...]\n{safe(tail[-END - MARGIN :])[MARGIN:]}"


def cleaned(value: Any) -> Any:
    """A reply, or a part of one, with its free text made safe."""
    if isinstance(value, str):
        return safe(value) if len(value) <= 2 * (END + MARGIN) else both_ends(value, value)
    if type(value) in NO_TEXT:
        return value
    if isinstance(value, Variables):
        learn(value)
        return value
    if isinstance(value, dict):
        return {key: cleaned(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(cleaned, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        texts = {name: cleaned(item) for name, item in vars(value).items() if name not in IDENTIFIERS}
        return dataclasses.replace(value, **texts)
    return value
