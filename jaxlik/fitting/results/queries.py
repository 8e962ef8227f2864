"""Functions of a row that follow from a density. Equal requests give the identical function, so it is traced once."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from jaxlik.errors import InputError
from jaxlik.fitting.tracing import Query
from jaxlik.model.density import SUPPORTS, Density, Function, arguments_of, call
from jaxlik.model.links import Array, Elementwise, Link, Shape
from jaxlik.model.wrappers import numeric
from jaxlik.model.wrappers.part import REQUIRED, Values, complement, with_ends
from jaxlik.model.wrappers.wrapper import Named


def _query(name: str, body: Callable[..., Array], first: str | None, function: Function, density: Density) -> Query:
    """`body(first, values)`, with the arguments of one of the density's functions after its first."""
    arguments = dict.fromkeys(list(arguments_of(function))[1:], REQUIRED)
    return Query(Named(body, first, arguments, name, density.functions), takes_response=False)


def _need_tails(density: Density, purpose: str, other: str = "") -> None:
    if not (density.logcdf or density.logsf):
        raise InputError(
            f"{purpose} needs more than the log-density. Give jl.Density {other and other + '= or '}logcdf=."
        )
    if other and not density.rowwise:
        raise InputError(f"With rowwise=False, logcdf cannot be inverted. Give jl.Density({other}=...).")


def _tail(density: Density, x: Array, values: Values, *, is_upper: bool) -> Array:
    """Either tail, at any point."""
    own, other = (density.logsf, density.logcdf) if is_upper else (density.logcdf, density.logsf)
    domain = density.domain or SUPPORTS["real"]
    x = jnp.floor(x) if domain.kind == "discrete" else x
    value = call(own, values, x) if own else complement(call(other, values, x))  # type: ignore[arg-type]
    is_below = x <= domain.low if domain.kind == "continuous" else x < domain.low
    return with_ends(value, is_below, x >= domain.high, is_upper=is_upper)


def uncensored(density: Density) -> Density:
    return getattr(density, "uncensored", density)


def _inverting(density: Density, name: str, body: Callable[..., Array], first: str | None) -> Query:
    """`body(distribution)` or `body(distribution, first)`, for a density that is known by its tails."""
    density = uncensored(density)

    def at(*arguments: Any) -> Array:
        distribution = numeric.Distribution(
            density.domain or SUPPORTS["real"],
            lambda x, values: call(density.logpdf, values, x),
            lambda x, values: _tail(density, x, values, is_upper=False),
            lambda x, values: _tail(density, x, values, is_upper=True),
            arguments[-1],
            jnp.nan if density.mean is None else call(density.mean, arguments[-1]),
        )
        return body(distribution, *arguments[:-1])

    return _query(name, at, first, density.logpdf, density)._replace(reads_tails=True)


@lru_cache(maxsize=256)
def natural(name: str, link: Link, shape: Shape, is_link_scale: bool) -> Query:
    """A parameter's natural value."""

    def value(values: Values) -> Array:
        one = values[name]
        if not is_link_scale:
            return one
        # Whole columns have an axis of rows before the parameter's own.
        axes = len(shape) if isinstance(link, Elementwise) else 1
        return link.to_natural(one.reshape(*one.shape[: one.ndim - axes], -1), shape, jnp)

    return Query(Named(value, None, {name: REQUIRED}, name, ()), takes_response=False)


@lru_cache(maxsize=256)
def mean(density: Density) -> Query:
    if density.mean is not None:
        return Query(density.mean, takes_response=False)
    _need_tails(density, "A mean", "mean")
    return _inverting(density, "mean", numeric.mean, None)


@lru_cache(maxsize=256)
def quantile(density: Density) -> Query:
    """Its leading argument is the probability."""
    if density.quantile is not None:
        return Query(density.quantile, takes_response=False, reads_tails=isinstance(density.quantile, Named))
    _need_tails(density, "A quantile", "quantile")
    return _inverting(density, "quantile", numeric.quantile, "p")


@lru_cache(maxsize=256)
def sample(density: Density) -> Query:
    """Its leading argument is a row's 53 random bits."""
    if density.censoring:
        raise InputError(
            "Censored responses cannot be simulated: the likelihood does not say how rows come to be censored."
        )
    if (draw := density.sample) is not None:
        key = lambda bits: jax.random.key(bits if density.rowwise else bits[0], impl="threefry2x32")
        return _query("sample", lambda bits, values: call(draw, values, key(bits)), "bits", draw, density)
    if density.quantile is None:
        _need_tails(density, "Simulation", "sample")
    inverse = quantile(density)
    at = lambda bits, values: call(inverse.function, values, (bits | 1) * 2.0**-53)
    return _query("sample", at, "bits", inverse.function, density)._replace(reads_tails=inverse.reads_tails)


@lru_cache(maxsize=256)
def placement(density: Density) -> Query:
    """The log-probabilities below what was observed, of it (−inf at a continuous point), and above it."""
    _need_tails(density, "A quantile residual")
    inner, roles = uncensored(density), dict(getattr(density, "roles", ()))
    kind = (inner.domain or SUPPORTS["real"]).kind
    if density.censoring and not roles:
        raise InputError("Residuals of censored responses need a model from jl.censored.")

    def parts(y: Array, values: Values) -> Array:
        x = jnp.asarray(y, float)
        has_mass = (kind == "discrete") | ((kind == "mixed") & (x == 0))
        just_below = jnp.where(has_mass, x - (1.0 if kind == "discrete" else 1e-300), x)
        below = _tail(inner, just_below, values, is_upper=False)
        end = jnp.asarray(values[roles["upper"]], float) if "upper" in roles else x
        is_left, is_right = (values[roles[side]] != 0 if side in roles else False for side in ("left", "right"))
        mass = jnp.where(has_mass | is_left | is_right | (end > x), call(density.logpdf, values, y), -jnp.inf)
        above = jnp.where(is_right, -jnp.inf, _tail(inner, end, values, is_upper=True))
        return jnp.stack([jnp.where(is_left, -jnp.inf, below), mass, above], axis=-1)

    return _query("residual", parts, "y", density.logpdf, density)._replace(takes_response=True, reads_tails=True)
