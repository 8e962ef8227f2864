"""`jax.jit` with a bound on the code that it keeps.

JAX keeps a function's code for as long as the function lives. So each set of shapes and static values gets a function
of its own, and its code goes when that falls out of a cache.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax

MOST_PASSES = 128  # a few megabytes each
MOST_PROGRAMS = 256


def bound_jit(function: Callable[..., Any], *static: Any, options: dict[str, Any] | None = None) -> Any:
    """A new `jax.jit` of the function, with its first arguments bound."""

    def bound(*arguments: Any) -> Any:
        return function(*static, *arguments)

    bound.__name__ = function.__name__
    return jax.jit(bound, compiler_options=options)


@lru_cache(maxsize=MOST_PROGRAMS)
def _program(function: Callable[..., Any], static: tuple, _structure: Any, _shapes: tuple) -> Any:
    return bound_jit(function, *static)


def compiled(function: Callable[..., Any], static: int = 1) -> Callable[..., Any]:
    """For a function whose first `static` arguments are not arrays."""

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments[static:])
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        return _program(function, arguments[:static], structure, shapes)(*arguments[static:])

    return call
