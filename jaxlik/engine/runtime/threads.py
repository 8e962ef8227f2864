"""A CPU's cores each take whole tiles. That is quicker than splitting every small operation among them."""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, islice, repeat, takewhile
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import xla_bridge

from jaxlik.engine.runtime.container import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = min(usable_cores(), 16)
_local = threading.local()
_is_forked = False


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, "jaxlik", lambda: setattr(_local, "is_worker", True))


def in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, a few items ahead of the caller, on all cores. A lone item, or a call from within, runs in this thread."""
    items = iter(items)
    head = list(islice(items, 2))
    if len(head) < 2 or CORES == 1 or getattr(_local, "is_worker", False):
        yield from map(function, chain(head, items))
        return
    device = jax.default_device.value

    def work(item: Item) -> Result:
        with jax.enable_x64(True), jax.default_device(device), np.errstate(all="ignore"):
            return function(item)

    pending: deque[Future] = deque()
    try:
        for item in chain(head, items):
            pending.append(_pool().submit(work, item))
            if len(pending) > 2 * CORES:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def in_runs(items: Iterator[Item], count: int, longest: int) -> Iterator[tuple[Item, ...]]:
    """About `count` items, in runs that divide evenly among the cores."""
    runs = CORES * -(-count // (CORES * longest))
    lengths = chain(((count + i) // runs for i in range(runs)), repeat(1))
    return takewhile(bool, (tuple(islice(items, max(length, 1))) for length in lengths))


@cache
def _libraries(has_scipy: bool) -> Any:
    """SciPy brings a BLAS of its own, whenever it is first used."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _OneBlasThread(threading.local):
    """Idle BLAS threads spin for a while, on the cores that the tiles need.

    Only the thread that set a limit can lift it, so fits that start on other threads meanwhile leave it alone.
    """

    _owner = threading.RLock()

    def __init__(self) -> None:
        self._exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._owner.acquire(blocking=False):
                stack.callback(self._owner.release)
                stack.enter_context(_libraries("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas"))
            self._exits.append(stack.pop_all())

    def __exit__(self, *error: object) -> None:
        self._exits.pop().close()


one_blas_thread = _OneBlasThread()


def _after_fork() -> None:
    """A child inherits none of its parent's threads, neither ours nor JAX's."""
    global _is_forked
    _is_forked = bool(xla_bridge._backends)  # backends_are_initialized() takes a lock, which a lost thread may hold
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def require_unforked() -> None:
    """Raise in a process where JAX would hang."""
    if _is_forked:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would hang in it. Start workers with "
            'multiprocessing\'s "spawn" method, as in multiprocessing.get_context("spawn").Pool().'
        )
