"""The values that a function reads from outside its arguments.

Tracing bakes them in, so a trace is reused only while they are unchanged.
"""

import functools
import hashlib
import sys
import sysconfig
from collections import deque
from collections.abc import Hashable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

LIBRARIES = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))
_PLAIN = (int, float, complex, str, bytes, bool, type(None), np.generic)
_DEPTH = 12


def outside_values(function: Any) -> list[tuple[str, Any]]:
    """Each number, text, array or function within reach, under the name of the variable that leads to it."""
    found: list[tuple[str, Any]] = []
    seen: dict[tuple[int, frozenset[str]], Any] = {}  # holding each value keeps its id from being reused

    def visit(name: str, value: Any, attributes: frozenset[str], depth: int) -> None:
        # What is found in a module or a class depends on the names that its reader uses.
        key = id(value), attributes if isinstance(value, ModuleType | type) else frozenset()
        if isinstance(value, (*_PLAIN, jax.Array)) or (isinstance(value, np.ndarray) and value.dtype != object):
            found.append((name, value))
        elif key not in seen and depth < _DEPTH:
            seen[key] = value
            if isinstance(value, FunctionType):
                found.append((name, value))
                attributes = _names(value.__code__)
            # However many wrappers enclose a user's function, it is searched as deeply as a bare one.
            depth = 0 if type(value).__module__.startswith("jaxlik.model.wrappers") else depth
            for label, child in _children(name, value, attributes):
                visit(label, child, attributes, depth + 1)

    visit("", function, frozenset(), 0)
    return found


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names(one) for one in code.co_consts if isinstance(one, CodeType)))


def _children(name: str, value: Any, attributes: frozenset[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, FunctionType):
        for label, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            try:
                yield label, cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        if not value.__code__.co_filename.startswith(LIBRARIES):
            yield from ((label, value.__globals__[label]) for label in sorted(attributes & value.__globals__.keys()))
            yield "a default value", (value.__defaults__, value.__kwdefaults__)
            yield from ((f"{name}.{label}", one) for label, one in vars(value).items())
    elif isinstance(value, ModuleType):
        if not _is_library(value):
            yield from ((f"{name}.{x}", vars(value)[x]) for x in sorted(attributes & vars(value).keys()))
    elif isinstance(value, type):
        # Methods reach each other through `self`, so all of a user's class counts.
        for base in (one for one in value.__mro__ if not _is_library(sys.modules.get(one.__module__))):
            for label, one in list(vars(base).items()):
                if not label.startswith(("__", "_abc_")) or label in ("__call__", "__getitem__", "__getattr__"):
                    yield f"{name}.{label}", one
    elif isinstance(value, property | staticmethod | classmethod):
        yield name, value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, MethodType):
        yield from ((name, value.__func__), ("self", value.__self__))
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), (name, value.args), *value.keywords.items())
    elif isinstance(value, dict | MappingProxyType):
        yield from ((f"{name}[{key!r}]", one) for key, one in value.items())
    elif isinstance(value, list | tuple | set | frozenset | deque | range | np.ndarray):
        entries = value.flat if isinstance(value, np.ndarray) else [repr(value)] if isinstance(value, range) else value
        yield from ((name, one) for one in entries)
    elif type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        yield name, value.to_numpy()
    elif not type(value).__module__.startswith(("jaxlik.model.parameters", "inspect", "logging")):
        slots = {x: getattr(value, x, None) for x in getattr(type(value), "__slots__", ()) if not x.startswith("__")}
        members = {**slots, **getattr(value, "__dict__", {})}
        yield from ((f"{name}.{label}", one) for label, one in members.items())
        yield name, type(value)


def _is_library(module: ModuleType | None) -> bool:
    is_built_in = getattr(module, "__name__", None) in sys.builtin_module_names
    return is_built_in or (getattr(module, "__file__", None) or "").startswith(LIBRARIES)


class _Same:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def fingerprint(value: Any) -> Hashable:
    """Equal for two values only if tracing cannot tell them apart."""
    if isinstance(value, _PLAIN):
        return type(value).__name__, repr(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype, value.shape, hashlib.sha1(value.tobytes(), usedforsecurity=False).digest()
    return tuple(map(fingerprint, value)) if isinstance(value, list | tuple) else _Same(value)
