"""A CPU's cores each take whole tiles. That is quicker than splitting every small operation among them."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, islice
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


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def one_blas_thread(is_wanted: bool) -> contextlib.AbstractContextManager:
    """Idle BLAS threads spin for a while, on the cores that the tiles need."""
    return _libraries().limit(limits=1, user_api="blas") if is_wanted else contextlib.nullcontext()
