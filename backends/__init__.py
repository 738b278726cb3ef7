"""All vendor knowledge. Importing this package does not import torch, which may be the broken part."""

from typing import TYPE_CHECKING

from backends.preconditions import require
from backends.registry import lazy_exports
from backends.spec import Card, Finding, Memory, Traits, Unsupported

if TYPE_CHECKING:
    from backends.base import Backend

__all__ = ["Backend", "Card", "Finding", "Memory", "Traits", "Unsupported", "require"]
__getattr__ = lazy_exports("backends.base", "Backend")
