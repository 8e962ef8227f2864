"""A log-density, and what else a user can tell jaxlik about it."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, Literal

from jaxlik.engine.arrays import Array, namespace
from jaxlik.errors import InputError, did_you_mean

Function = Callable[..., Any]


@dataclass(frozen=True)
class Support:
    """Where a response may lie. A "mixed" one has a point mass at 0 and a density elsewhere."""

    description: str
    low: float = -math.inf
    high: float = math.inf
    kind: Literal["continuous", "discrete", "mixed"] = "continuous"
    closed: bool = False
    has_levels: bool = False  # the response is a factor, and the density receives its code 0, 1, ...

    def contains(self, y: Array) -> Array:
        inside = (y >= self.low) & (y <= self.high) if self.closed else (y > self.low) & (y < self.high)
        if self.kind == "mixed":
            return inside | (y == 0)
        return inside & (y == namespace(y).floor(y)) if self.kind == "discrete" and y.dtype.kind == "f" else inside


SUPPORTS = {
    "real": Support("finite"),
    "positive": Support("above 0", 0),
    "nonnegative": Support("0 or above", 0, closed=True),
    "unit": Support("strictly between 0 and 1", 0, 1),
    "binary": Support("0 or 1", 0, 1, "discrete", closed=True),
    "counts": Support("a whole number, 0 or above", 0, kind="discrete", closed=True),
    "categories": Support("a category", 0, kind="discrete", closed=True, has_levels=True),
}


@dataclass(frozen=True, eq=False)
class Density:
    """A log-density with optional extras. Each function takes, by name, any of `logpdf`'s arguments that it needs.

    logpdf:    `(y, ...)`: one row in, one number out.
    support:   "real", "positive", "nonnegative", "unit", "binary", "counts", "categories", or `(low, high)`.
    logcdf:    `(y, ...)`: log P(Y ≤ y).
    logsf:     `(y, ...)`: log P(Y > y).
    mean:      `(...)`: E[Y].
    quantile:  `(p, ...)`; without it, `logcdf` is inverted numerically.
    sample:    `(key, ...)`: one draw.
    start:     `(y, ...)` in NumPy, on a (members, rows) sample of each column that it names. Returns a dict of
               natural-scale starts, (members,) or (members, rows). If it names `regress`, it receives a function
               `regress(parameter, z)`: the least-squares fit of link-scale values z on that parameter's formula.
               If it names `shapes`, it receives a dict of each parameter's shape.
    rowwise:   if False, `logpdf` takes whole columns and returns the (n,) contributions.
    requires:  maps a sentence to a NumPy test `(y, ...)` that each row of data must pass.
    starts:    how many starts a fit uses by default.
    censoring: the arguments that say which rows are censored. Likelihoods are comparable only if these agree.
    normalised: True if the density is known to integrate to 1, so that `select` need not check.
    portable:  True if `start` and `requires` also work on JAX arrays, so that a GPU runs them. `regress` may then
               return (members, 1) or (1, rows), for a fit that is the same along that axis.
    """

    logpdf: Function
    _: KW_ONLY
    support: Support | str | tuple[float, float] | None = None
    logcdf: Function | None = None
    logsf: Function | None = None
    mean: Function | None = None
    quantile: Function | None = None
    sample: Function | None = None
    start: Function | None = None
    rowwise: bool = True
    requires: Mapping[str, Function] = field(default_factory=dict)
    starts: int = 1
    censoring: tuple[str, ...] = ()
    normalised: bool = False
    portable: bool = False

    def __post_init__(self) -> None:
        if not callable(self.logpdf):
            raise InputError(f"A density is a function of the response and the parameters, not {self.logpdf!r}.")
        if not arguments_of(self.logpdf):
            raise InputError("The density needs named arguments: the response first, then parameters and columns.")
        self.domain  # noqa: B018  (checks `support`)

    @property
    def functions(self) -> tuple[Function, ...]:
        """Those that are traced."""
        return tuple(filter(None, (self.logpdf, self.logcdf, self.logsf, self.mean, self.quantile, self.sample)))

    @property
    def domain(self) -> Support | None:
        """`support` as a `Support`."""
        if isinstance(self.support, str):
            if self.support not in SUPPORTS:
                raise InputError(f"Unknown support {self.support!r}. {did_you_mean(self.support, SUPPORTS)}")
            return SUPPORTS[self.support]
        if isinstance(self.support, tuple):
            low, high = self.support
            return Support(f"between {low} and {high}", low, high, closed=True)
        return self.support


def arguments_of(function: Function) -> dict[str, inspect.Parameter]:
    """The named arguments of a function, in order."""
    return dict((_of_plain_function if isinstance(function, FunctionType) else _named_arguments)(function))


def _named_arguments(function: Function) -> dict[str, inspect.Parameter]:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {name: one for name, one in inspect.signature(function).parameters.items() if one.kind not in variadic}


_of_plain_function = lru_cache(maxsize=256)(_named_arguments)


def call(function: Function, values: Mapping[str, Any], *leading: Any) -> Any:
    """Call `function` with `leading` first, and then whichever of `values` it names."""
    rest = [one for one in list(arguments_of(function).values())[len(leading) :] if one.name in values]
    positional = [values[one.name] for one in rest if one.kind is one.POSITIONAL_ONLY]
    named = {one.name: values[one.name] for one in rest if one.kind is not one.POSITIONAL_ONLY}
    return function(*leading, *positional, **named)


def is_built_in(function: Any) -> bool:
    """Whether it is all jaxlik's own code, which reads nothing that can change."""
    if isinstance(function, partial) and all(isinstance(x, str) for x in (*function.args, *function.keywords.values())):
        return is_built_in(function.func)
    # `functools.wraps` copies a function's attributes, but neither its globals nor its type.
    home = function.__globals__.get("__name__") if isinstance(function, FunctionType) else type(function).__module__
    if home == "jaxlik.model.wrappers.wrapper":
        return all(map(is_built_in, function.made_of))
    return str(home).startswith("jaxlik.model.families.")
