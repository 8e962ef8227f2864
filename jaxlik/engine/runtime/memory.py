"""Refuse work that cannot fit in memory, before it starts."""

import psutil

from jaxlik.engine.runtime.container import spare_memory
from jaxlik.errors import InputError

_ALWAYS_FITS = 2**28


def free_memory() -> int:
    """The bytes that this process can still take: the host's, or its container's if those are fewer."""
    return min([psutil.virtual_memory().available, *spare_memory()])


def require_memory(size: float, what: str) -> None:
    """Raise unless `size` bytes are free."""
    if size > _ALWAYS_FITS and size > (available := free_memory()):
        raise InputError(f"{what} would need {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB are free.")
