"""Responses that are known only to lie beyond a value, or between two."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special.elementary import log_between
from jaxlik.errors import InputError
from jaxlik.model.density import Density, Function
from jaxlik.model.links import Array
from jaxlik.model.model import Model
from jaxlik.model.wrappers.part import REQUIRED, Part, Values
from jaxlik.model.wrappers.starts import start_on, trend
from jaxlik.model.wrappers.wrapper import Rule, Wrapper, fresh, need_model

_ARGUMENTS = {"left": "left", "right": "right", "upper": "interval_end"}


def censored(model: Model, left: str | None = None, right: str | None = None, *, upper: str | None = None) -> Model:
    """`model` for data in which some responses are not seen exactly. Each option names a column.

    left:  1 where Y ≤ y, else 0.
    right: 1 where Y ≥ y, else 0. This is the opposite of an event indicator.
    upper: the other end of an interval, y ≤ Y ≤ upper. It equals y in a row that is exact, and may be inf.

    Ends are included, which matters for counts: a right-censored 5 means "5 or more". The mean, quantiles and
    distribution function remain those of Y before censoring.
    """
    need_model(model, "censored")
    given = {role: column for role, column in zip(_ARGUMENTS, (left, right, upper)) if column is not None}
    if not given:
        raise InputError("censored needs left=, right= or upper=: the name of a column.")
    for role, column in given.items():
        if not isinstance(column, str):
            raise InputError(f"censored takes the name of a column for {role}=, not {column!r}.")
    model, earlier = uncensored(model)
    for role in given.keys() & earlier.keys():
        raise InputError(f"This model is already censored by {role}={earlier[role]!r}.")
    columns = {role: (earlier | given)[role] for role in _ARGUMENTS if role in earlier | given}

    part, inner = Part.of(model, "censored"), model.density
    part.need_tails("censored")
    if "upper" in columns:
        part.need_numbers("censored with upper=")
    names = tuple(fresh(_ARGUMENTS[role], model.arguments) for role in columns)
    # An interval may begin at the edge of the support, as (0, 5] does for a lifetime.
    has_edge = math.isfinite(part.domain.low) or math.isfinite(part.domain.high)
    domain = replace(part.domain, closed=True) if has_edge else part.domain
    wrapper = _Censored(f"censored_{model.name}", (part,), names, domain, tuple(columns))
    density = CensoredDensity(
        wrapper.function("logpdf"),
        support=inner.support if domain == part.domain else domain,
        logcdf=inner.logcdf,
        logsf=inner.logsf,
        mean=inner.mean,
        quantile=inner.quantile,
        start=inner.start and wrapper.start_function(*names),
        requires={**inner.requires, **wrapper.requires()},
        **wrapper.inherited(censoring=inner.censoring + names),
        uncensored=inner,
        roles=tuple(zip(columns, names)),
    )
    return Model(density, **model.declared | dict(zip(names, columns.values())))


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoredDensity(Density):
    """It has no `sample`: a draw would need the censoring mechanism, which the likelihood leaves out."""

    uncensored: Density
    roles: tuple[tuple[str, str], ...]  # each option of `censored` that was given, and the argument that it became


def uncensored(model: Model) -> tuple[Model, dict[str, str]]:
    """The model before censoring, and the options of `censored` that would restore it."""
    density = model.density
    if not isinstance(density, CensoredDensity):
        return model, {}
    arguments = model.declared
    columns = {role: str(arguments.pop(name)) for role, name in density.roles}
    return Model(density.uncensored, **arguments), columns


def beneath_censoring(model: Model, wrap: Callable[[Model], Model]) -> Model:
    """Apply `wrap` to the distribution itself. Censoring describes how it was observed, so it always comes last."""
    model, columns = uncensored(model)
    return censored(wrap(model), **columns) if columns else wrap(model)


@dataclass(frozen=True)
class _Censored(Wrapper):
    roles: tuple[str, ...]
    reads_tails = True

    def _columns(self, values: Values) -> dict[str, Array]:
        return {role: values[name] for role, name in zip(self.roles, self.added) if name in values}

    def _kinds(self, y: Array, values: Values) -> tuple[Array, Array, Array]:
        """Whether a row is left-censored, right-censored, or an interval."""
        columns = self._columns(values)
        is_left, is_right = (columns[role] != 0 if role in columns else np.False_ for role in ("left", "right"))
        return is_left, is_right, columns["upper"] > y if "upper" in columns else np.False_

    def logpdf(self, y: Array, values: Values) -> Array:
        part = self.part
        is_left, is_right, is_interval = self._kinds(y, values)
        is_censored = is_left | is_right | is_interval
        below = part.just_below(y)
        if "upper" in self.roles:
            low, high = jnp.where(is_left, -jnp.inf, below), jnp.where(is_right, jnp.inf, values[self.added[-1]])
            log_mass = log_between(part.tails(low, values, is_censored), part.tails(high, values, is_censored))
        elif self.roles == ("left",):
            log_mass = part.log_tail(y, values, is_censored, is_upper=False)
        elif self.roles == ("right",):
            log_mass = part.log_tail(below, values, is_censored, is_upper=True)
        else:
            # Both tails at one point share most of their work.
            point = y if below is y else jnp.where(is_left, y, below)
            log_mass = jnp.where(is_left, *part.tails(point, values, is_censored))
        return jnp.where(is_censored, log_mass, part.logpdf(y, values, ~is_censored))

    def start(self, y: Array, values: Values) -> dict[str, Array]:
        xp = namespace(y)
        end = self._columns(values).get("upper")
        if end is not None:
            middle = xp.where(xp.isfinite(end), (y + end) / 2, y)
            y = xp.floor(middle).astype(y.dtype) if self.domain.kind == "discrete" else middle
        is_inside = self.part.domain.contains(y)
        if xp is np and is_inside.all():
            return self.part.start(y, values)
        return start_on(self.part, is_inside, trend(self.part, y, values), y, values)

    def requires(self) -> dict[str, Function]:
        names = dict(zip(self.roles, self.added))

        def test(method: str, *name: str) -> Function:
            """A test of the one column that is named, or else of all of them."""
            return Rule(self, method, dict.fromkeys(name or self.added, REQUIRED), *name)

        flags = {role: name for role, name in names.items() if role != "upper"}
        tests = {f"a {role}-censoring flag must be 0 or 1": test("_is_flag", name) for role, name in flags.items()}
        if "upper" in names:
            tests["an interval's upper end must not be below the response"] = test("_is_ordered", names["upper"])
        if len(names) > 1:
            tests["a row may be censored in one way only"] = test("_is_consistent")
        if self.domain != self.part.domain:
            sentence = f"the response must be {self.domain.description}, unless censored away from the edge"
            tests[sentence] = test("_is_inside")
        return tests

    def _is_flag(self, name: str, y: Array, values: Values) -> Array:
        return (values[name] == 0) | (values[name] == 1)

    def _is_ordered(self, name: str, y: Array, values: Values) -> Array:
        return values[name] >= y

    def _is_consistent(self, y: Array, values: Values) -> Array:
        is_left, is_right, is_interval = self._kinds(y, values)
        is_bounded = is_interval & namespace(y).isfinite(self._columns(values).get("upper", np.inf))
        return ~(is_left & (is_right | is_interval)) & ~(is_right & is_bounded)

    def _is_inside(self, y: Array, values: Values) -> Array:
        is_left, is_right, is_interval = self._kinds(y, values)
        return self.part.domain.contains(y) | namespace(y).where(y == self.domain.low, is_right | is_interval, is_left)
