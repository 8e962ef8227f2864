"""What turns a family's functions and a formula into a `Model`."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from jaxlik.engine.special.jets import Array, as_float
from jaxlik.errors import InputError
from jaxlik.model.density import SUPPORTS, Density, Function
from jaxlik.model.families.draws import open_uniform
from jaxlik.model.model import Argument, Model
from jaxlik.model.parameters import Fixed, Parameter, positive

# For a parameter: a formula, `fixed(value)`, or a declaration of its own.
Option = str | Fixed | Parameter | None
Tails = tuple[Array, Array]  # logcdf, logsf

# A positive parameter that reaches the density as its logarithm.
LOG = positive(link_scale=True)

_TOKEN = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"|[()\[\]{}~]")


def split_formula(formula: str) -> tuple[str, str | None]:
    """The two sides of the `~` that is outside all quotes and brackets. A bare response has None on the right."""
    if not isinstance(formula, str):
        raise InputError(f"A family takes a formula such as 'y ~ x', or a column name, not {formula!r}.")
    depth, cuts = 0, []
    for token in _TOKEN.finditer(formula):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "~" and depth == 0:
            cuts.append(token.start())
    if len(cuts) > 1:
        raise InputError(f"{formula!r} has more than one ~. Give other parameters their formulas by keyword.")
    left, right = (formula[: cuts[0]].strip(), formula[cuts[0] + 1 :].strip()) if cuts else (formula, None)
    if not left.strip():
        raise InputError(f"{formula!r} names no response. Write it on the left, as in 'y ~ x'.")
    if right == "":
        raise InputError(f"{formula!r} has nothing after the ~. For no covariates, write {left!r}.")
    return left, right


def family(density: Density, formula: str, options: Mapping[str, Option], /, **arguments: Argument) -> Model:
    """The model whose first parameter follows `formula`, with the user's `options` applied."""
    response, terms = split_formula(formula)
    return with_options(Model(density, y=response, **arguments), terms, options)


def with_options(model: Model, terms: str | None, options: Mapping[str, Option]) -> Model:
    """Give `terms` to the first parameter, and apply the options."""
    first = next(iter(model.parameters))
    changes = {name: one for name, one in options.items() if one is not None}
    if terms is None:
        return model.update(**changes)
    own = changes.get(first)
    if isinstance(own, Parameter) and own.formula is None:
        return model.update(**changes | {first: replace(own, formula=terms)})
    if own is not None:
        raise InputError(f"The formula already models {first}. Drop {first}=, or give the response alone.")
    return model.update(**changes | {first: terms})


def mean_from_log(mean: Array) -> Array:
    return jnp.exp(mean)


def mean_at_loc(loc: Array) -> Array:
    return loc


def density(logpdf: Function, support: str, tails: Function | None = None, **extras: Any) -> Density:
    """A normalised, portable `Density`. `tails` returns (logcdf, logsf), and need only be right inside the support."""
    if "quantile" in extras:
        extras.setdefault("sample", _Inversion(extras["quantile"]))
    if tails is not None:
        extras |= {"logcdf": _Tail(tails, support, is_upper=False), "logsf": _Tail(tails, support, is_upper=True)}
    return Density(logpdf, support=support, normalised=True, portable=True, **extras)


@dataclass(frozen=True)
class _Inversion:
    """A draw, as the quantile at a uniform one."""

    quantile: Function

    @property
    def __signature__(self) -> inspect.Signature:
        p, *rest = inspect.signature(self.quantile).parameters.values()
        return inspect.Signature([p.replace(name="key"), *rest])

    def __call__(self, key: Array, *values: Array, **named: Array) -> Array:
        return self.quantile(open_uniform(key), *values, **named)


@dataclass(frozen=True)
class _Tail:
    """One of the two results of `tails`, extended to every real y with finite derivatives."""

    tails: Function
    support: str
    is_upper: bool

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.tails)

    def __call__(self, y: Array, *values: Array, **named: Array) -> Array:
        domain, y = SUPPORTS[self.support], as_float(y)
        if domain.kind == "discrete":
            y, inside = jnp.floor(y), 0.0
            is_below = y < domain.low
        else:
            is_below, inside = y <= domain.low, 0.5
        is_above = y >= domain.high
        value = self.tails(jnp.where(is_below | is_above, inside, y), *values, **named)[self.is_upper]
        is_empty, is_whole = (is_above, is_below) if self.is_upper else (is_below, is_above)
        return jnp.where(is_empty, -jnp.inf, jnp.where(is_whole, 0.0, value))
