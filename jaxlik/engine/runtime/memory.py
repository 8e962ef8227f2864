"""Refuse work that cannot fit in memory, before it starts."""

import psutil

from jaxlik.errors import InputError

_ALWAYS_FITS = 2**28


def require_memory(size: float, what: str) -> None:
    """Raise unless `size` bytes are available on the host."""
    if size > _ALWAYS_FITS and size > (available := psutil.virtual_memory().available):
        raise InputError(f"{what} would need {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB are free.")
