"""Refuse work that cannot fit in memory, before it starts."""

import contextlib
import time
from functools import lru_cache
from pathlib import Path

import jax
import psutil

from jaxlik.engine.runtime.container import spare_memory
from jaxlik.errors import InputError

_ALWAYS_FITS = 2**28
_MOST_MAPPINGS = Path("/proc/sys/vm/max_map_count")


def free_memory() -> int:
    """The bytes that this process can still take: the host's, or its container's if those are fewer."""
    return min([psutil.virtual_memory().available, *spare_memory()])


def require_memory(size: float, what: str) -> None:
    """Raise unless `size` bytes are free."""
    if size > _ALWAYS_FITS and size > (available := free_memory()):
        raise InputError(f"{what} would need {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB are free.")


def make_room_for_programs() -> None:
    """Drop compiled programs before their code uses up the mappings that Linux allows, at which XLA aborts."""
    _count_mappings(time.monotonic() // 5)


@lru_cache(maxsize=1)
def _count_mappings(_period: float) -> None:
    with contextlib.suppress(OSError):
        if Path("/proc/self/maps").read_bytes().count(b"\n") > 0.7 * int(_MOST_MAPPINGS.read_bytes()):
            jax.clear_caches()
