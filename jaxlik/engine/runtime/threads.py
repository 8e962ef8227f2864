"""A CPU's cores each take whole tiles. That is quicker than splitting every small operation among them."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, islice, repeat, takewhile
from typing import Any, TypeVar

import jax
import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")

CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)
_local = threading.local()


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
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


class _OneBlasThread:
    """Idle BLAS threads spin for a while, on the cores that the tiles need. The last fit to finish lifts the limit."""

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


one_blas_thread = _OneBlasThread()
