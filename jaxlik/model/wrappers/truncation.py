"""Responses that are seen only if they lie between bounds."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxlik.engine.special.elementary import log_between
from jaxlik.errors import InputError
from jaxlik.model.density import Density
from jaxlik.model.links import Array
from jaxlik.model.model import Model
from jaxlik.model.parameters import Fixed
from jaxlik.model.wrappers.censoring import beneath_censoring
from jaxlik.model.wrappers.numeric import Distribution
from jaxlik.model.wrappers.part import REQUIRED, Part, Values, with_ends
from jaxlik.model.wrappers.wrapper import Rule, Wrapper, fresh, need_model

_WINDOW = "the window"  # a key among the values that no argument can have


def truncated(model: Model, lower: float | str | None = None, upper: float | str | None = None) -> Model:
    """`model` given that lower ≤ Y ≤ upper. Each bound is a number or the name of a column, and may be infinite.

    Bounds are included, which matters for counts: `lower=1` removes the zeros.
    """
    need_model(model, "truncated")
    bounds = {role: _bound(role, one) for role, one in (("lower", lower), ("upper", upper)) if one is not None}
    if not bounds:
        raise InputError("truncated needs lower= or upper=: a number or the name of a column.")
    low, high = (bounds.get(role) for role in ("lower", "upper"))
    if isinstance(low, Fixed) and isinstance(high, Fixed) and low.value >= high.value:
        raise InputError(f"truncated needs lower < upper, not lower={lower} and upper={upper}.")
    return beneath_censoring(model, lambda inner: _truncate(inner, bounds))


def _bound(role: str, bound: object) -> Fixed | str:
    if isinstance(bound, str):
        return bound
    value = bound.value if isinstance(bound, Fixed) else bound
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise InputError(f"truncated takes a number or the name of a column for {role}=, not {bound!r}.")
    return Fixed(float(value))


def _truncate(model: Model, bounds: dict[str, Fixed | str]) -> Model:
    part, inner = Part.of(model, "truncated"), model.density
    part.need_tails("truncated")
    part.need_numbers("truncated")
    names = tuple(fresh(role, model.arguments) for role in bounds)
    wrapper = _Truncated(f"truncated_{model.name}", (part,), names, part.domain, tuple(bounds))
    within = Rule(wrapper, "is_within", dict.fromkeys(names, REQUIRED))
    density = Density(
        **wrapper.functions(has_mean=True),
        support=inner.support,
        start=inner.start,
        requires={**inner.requires, f"a truncated response must lie within its bounds ({', '.join(names)})": within},
        **wrapper.inherited(),
    )
    return Model(density, **model.declared | dict(zip(names, bounds.values())))


class _Window(NamedTuple):
    """The bounds in the form low < Y ≤ high, with (logcdf, logsf) at each. An absent bound is None."""

    low: Array
    high: Array
    at_low: Array
    at_high: Array
    log_mass: Array


@dataclass(frozen=True)
class _Truncated(Wrapper):
    roles: tuple[str, ...]
    reads_tails = True

    def _bounds(self, values: Values) -> tuple[Array | None, Array | None]:
        given = {role: values[name] for role, name in zip(self.roles, self.added)}
        return given.get("lower"), given.get("upper")

    def _window(self, values: Values) -> _Window:
        if _WINDOW in values:
            return values[_WINDOW]
        lower, high = self._bounds(values)
        low = None if lower is None else self.part.just_below(lower)
        at_low, at_high = (None if one is None else self.part.tails(one, values) for one in (low, high))
        return _Window(low, high, at_low, at_high, _log_mass(at_low, at_high))

    def bound_to(self, values: Values) -> Distribution:
        # Searches and sums evaluate many points, and need the bounds' tails only once.
        return super().bound_to({**values, _WINDOW: self._window(values)})

    def is_within(self, y: Array, values: Values) -> Array:
        lower, upper = self._bounds(values)
        return (True if lower is None else y >= lower) & (True if upper is None else y <= upper)

    def logpdf(self, y: Array, values: Values) -> Array:
        is_within = self.is_within(y, values)
        return jnp.where(is_within, self.part.logpdf(y, values, is_within) - self._window(values).log_mass, -jnp.inf)

    def log_tail(self, x: Array, values: Values, *, is_upper: bool) -> Array:
        low, high, at_low, at_high, log_mass = self._window(values)
        is_below, is_above = np.False_ if low is None else x <= low, np.False_ if high is None else x >= high
        at_x = self.part.tails(x, values, jnp.logical_not(is_below | is_above))
        inside = _log_mass(at_x, at_high) if is_upper else _log_mass(at_low, at_x)
        return with_ends(inside - log_mass, is_below, is_above, is_upper=is_upper)


def _log_mass(at_low: Any, at_high: Any) -> Array:
    """The log probability between two points, from (logcdf, logsf) at each. None is an open end."""
    return at_high[0] if at_low is None else at_low[1] if at_high is None else log_between(at_low, at_high)
