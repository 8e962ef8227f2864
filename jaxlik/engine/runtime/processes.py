"""What the processes of a `jax.distributed` job tell each other. With one process these do nothing."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlik.errors import InputError

Value = TypeVar("Value")


def _all_gather(array: np.ndarray) -> np.ndarray:
    from jax.experimental import multihost_utils

    try:
        with jax.enable_x64(True):
            return np.asarray(multihost_utils.process_allgather(array))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ConnectionError(
            f"Process {jax.process_index()} lost contact with another of the {jax.process_count()} processes, which "
            "has probably died. Its rows are missing, so the fit cannot go on: see that process's log."
        ) from error


def exchange(compute: Callable[[], Value]) -> list[Value]:
    """Each process's result, in order. If one of them fails, they all do, so that none is left waiting."""
    if jax.process_count() == 1:
        return [compute()]
    failure = None
    try:
        message: Any = True, compute()
    except Exception as error:
        failure, message = error, (False, f"{error}" if isinstance(error, InputError) else repr(error))
    payload = np.frombuffer(pickle.dumps(message), np.uint8)
    sizes = _all_gather(np.array(len(payload)))
    # Few lengths, so that few collectives are compiled.
    parts = _all_gather(np.pad(payload, (0, (1 << int(sizes.max()).bit_length()) - len(payload))))
    messages = [pickle.loads(part[:size].tobytes()) for part, size in zip(parts, sizes)]
    if failure is not None:
        raise failure
    for process, (succeeded, text) in enumerate(messages):
        if not succeeded:
            raise InputError(f"Process {process} failed: {text}")
    return [value for _, value in messages]


def add_up(compute: Callable[[], Value]) -> Value:
    """The sum of a tree of arrays over the processes. All add in the same order, so all take the same steps."""
    return jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *exchange(compute))
