"""Send jaxlik down its path for one GPU while the CPU executes the programs, and count what the host does."""

import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import jax
import numpy as np

from jaxlik.engine.runtime.backend import Backend
from jaxlik.engine.runtime.transfer import Packed


@contextmanager
def as_on_a_gpu(free=60 * 2**30):
    chosen = Backend.of

    def of(_, device=None):
        return replace(chosen(device), is_resident=True)

    with mock.patch.multiple(Backend, of=classmethod(of), is_cpu=False, free_memory=lambda _: free):
        yield


@dataclass
class Traffic:
    programs: Counter = field(default_factory=Counter)  # the launches of each
    waits: int = 0
    sent: int = 0  # bytes
    host: float = 0.0  # seconds outside programs and copies


@contextmanager
def watched():
    """All work on a device goes through these three methods."""
    traffic, run, send, read = Traffic(), Backend.run, Backend.send, Packed.read
    on_host = lambda tree: sum(x.nbytes for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray))

    kept = []  # handing a CPU's large arrays back to the system would count as the host's time

    def away(function):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        traffic.host -= time.perf_counter() - start
        kept.append(result)
        return result

    def counted_run(backend, function, *arguments, static=0):
        if not backend.is_resident:
            return run(backend, function, *arguments, static=static)
        traffic.programs[function, *map(np.shape, jax.tree.leaves(arguments[static:]))] += 1
        traffic.sent += on_host(arguments[static:])
        return away(lambda: run(backend, function, *arguments, static=static))

    def counted_send(backend, tree):
        traffic.sent += on_host(tree)
        return away(lambda: send(backend, tree))

    def counted_read(packed):
        traffic.waits += sum(isinstance(one, jax.Array) for one in packed.buffers)
        return away(lambda: read(packed))

    with (
        mock.patch.multiple(Backend, run=counted_run, send=counted_send),
        mock.patch.object(Packed, "read", counted_read),
    ):
        start = time.perf_counter()
        yield traffic
        traffic.host += time.perf_counter() - start
