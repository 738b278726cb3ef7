"""Hardware-in-the-loop conformance suite for the accelerators that serve LLMs."""

import os
from importlib.util import find_spec


def name_clash() -> str | None:
    """The suite's top-level names are common ones, so a user's own file may hide one of them."""
    root = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    for name, ours in (
        ("backends", "backends/__init__.py"),
        ("reports", "reports/__init__.py"),
        ("markers", "markers.py"),
    ):
        spec = find_spec(name)
        if spec and spec.origin and os.path.realpath(spec.origin) != os.path.realpath(os.path.join(root, ours)):
            return f"{spec.origin} hides the suite's own `{name}`: rename it, or take its folder off Python's path"
    return None


def version() -> str:
    from importlib import metadata  # Only now: it would slow the quick commands.

    try:
        return metadata.version("accel-conformance")
    except metadata.PackageNotFoundError:
        return "checkout"
