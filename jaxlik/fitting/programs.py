"""The programs that a result was fitted with. A value that its function reads from outside may change afterwards."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.engine.trace.identity import fingerprint
from jaxlik.engine.trace.program import Array
from jaxlik.errors import InputError
from jaxlik.fitting.written import NEEDS_VALUES, RowType, Written, recalled, written
from jaxlik.model.density import Function, call, is_built_in


@dataclass(frozen=True, eq=False)
class Usage:
    """A function and how it is called: with the `first` arrays, and then with `named` arrays and `static` values."""

    function: Function
    first: tuple[RowType, ...]
    named: tuple[tuple[str, RowType], ...]
    static: Mapping[str, Any]
    result: tuple[int, ...] | None  # its shape, if it is the log-density
    name: str
    may_round: bool  # JAX's own samplers use float32 inside, which does a draw no harm

    @property
    def key(self) -> Hashable:
        return fingerprint((self.function, *self.static.items())), self.first, self.named, self.result

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and self.key == other.key

    def trace(self) -> Written:
        def run(*arrays: Array) -> Array:
            values = {**self.static, **dict(zip(dict(self.named), arrays[len(self.first) :]))}
            result = call(self.function, values, *arrays[: len(self.first)])
            return jnp.asarray(result) if self.result is None else _as_log_density(result, self.result, self.name)

        return written(run, [*self.first, *dict(self.named).values()], self.name, may_round=self.may_round)


_built_in = lru_cache(maxsize=512)(Usage.trace)


@dataclass(eq=False)
class Programs:
    """One call of `fit` or `select` traces a function once, and everything that follows from it reads that trace."""

    found: dict[Usage, Written] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A program cannot be pickled, so it is known by its digest."""
        return {"found": [(x, one._replace(program=None)) for x, one in self.found.items() if x.result is not None]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.found = {usage: one._replace(program=recalled(one.digest)) for usage, one in state["found"]}

    def of(self, usages: Sequence[Usage]) -> tuple[Usage, Written]:
        """By the first usage, or by the next if the function needs one of its arrays in Python."""
        for usage in (one for one in usages if one in self.found):
            if self.found[usage].program is None:
                self.found[usage] = _unchanged(usage, self.found[usage])
            return usage, self.found[usage]
        if not (is_ours := is_built_in(usages[0].function)) and self.found:
            _unchanged(*next(iter(self.found.items())))
        for usage in usages:
            try:
                return usage, _built_in(usage) if is_ours else self.found.setdefault(usage, usage.trace())
            except InputError as error:
                if usage is usages[-1] or not isinstance(error.__cause__, NEEDS_VALUES):
                    raise
        raise AssertionError


def _unchanged(usage: Usage, old: Written) -> Written:
    if not (new := usage.trace()).is_same(old):
        raise InputError(
            f"This needs a new trace, and a value that {usage.name} reads from outside has changed since the fit. "
            "Restore the value, or fit again."
        )
    return new


def _as_log_density(result: Any, shape: tuple[int, ...], name: str) -> Array:
    if not isinstance(result, jax.Array | np.ndarray | float | int) or jnp.iscomplexobj(result):
        raise InputError(f"{name} must return a real log-density, but it returned {type(result).__name__}.")
    if np.shape(result) != shape and not (shape == () and np.size(result) == 1):
        wanted = (
            f"the {shape[0]:,} contributions of the rows, not their sum"
            if shape
            else "one number for one row. Sum over a vector response; for whole columns, use jl.Density(rowwise=False)"
        )
        raise InputError(f"{name} returned shape {np.shape(result)}, but it must return {wanted}.")
    return jnp.asarray(result, float).reshape(shape)
