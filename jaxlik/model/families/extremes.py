"""Families for maxima and for excesses. Inside the functions, `scale` holds its logarithm."""

import math

import jax.numpy as jnp
import numpy as np
import scipy

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special import expm1_ratio, gammaln, log1p_ratio, log_inverse_cloglog
from jaxlik.engine.special.jets import Array, polynomial
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family
from jaxlik.model.families.starts import (
    Regress,
    Start,
    excess_scale_and_index,
    l_moments,
    location_and_spread,
    resistant_location,
)
from jaxlik.model.model import Model
from jaxlik.model.parameters import real

# A start keeps every row within this share of the way to the end of the support.
_MARGIN = 0.8


def gumbel(formula: str, **options: Option) -> Model:
    """Gumbel, for maxima: P(Y ≤ y) = exp(−exp(−(y − `loc`) / `scale`))."""
    return family(_GUMBEL, formula, options, loc=real(), scale=LOG)


def _gumbel(y: Array, loc: Array, scale: Array) -> Array:
    t = (loc - y) * jnp.exp(-scale)
    return t - jnp.exp(t) - scale


def _gumbel_tails(y: Array, loc: Array, scale: Array) -> Tails:
    t = (loc - y) * jnp.exp(-scale)
    return -jnp.exp(t), log_inverse_cloglog(t)


def _gumbel_mean(loc: Array, scale: Array) -> Array:
    return loc + np.euler_gamma * jnp.exp(scale)


def _gumbel_quantile(p: Array, loc: Array, scale: Array) -> Array:
    return loc - jnp.exp(scale) * jnp.log(-jnp.log(p))


def _gumbel_start(y: Array, regress: Regress) -> Start:
    mean, spread = location_and_spread("loc", y, regress)
    scale = spread * math.sqrt(6) / math.pi
    return {"loc": mean - np.euler_gamma * scale, "scale": scale[:, 0]}


_GUMBEL = density(_gumbel, "real", _gumbel_tails, mean=_gumbel_mean, quantile=_gumbel_quantile, start=_gumbel_start)


def _shrink(z: Array, shape: Array) -> tuple[Array, Array]:
    """log(1 + ξz) / ξz, which is smooth through ξ = 0, and whether z is beyond the end of the support."""
    is_outside = shape * z <= -1
    return log1p_ratio(jnp.where(is_outside, 0.0, shape * z)), is_outside


def _stretch(reduced: Array, shape: Array) -> Array:
    """The z at which log(1 + ξz) / ξ is `reduced`."""
    end = jnp.where(shape * reduced < 0, -1 / jnp.where(shape == 0, 1.0, shape), reduced)
    finite = jnp.where(jnp.isinf(reduced), 0.0, reduced)
    return jnp.where(jnp.isinf(reduced), end, finite * expm1_ratio(shape * finite))


def gev(formula: str, **options: Option) -> Model:
    """Generalised extreme value: P(Y ≤ y) = exp(−(1 + `shape` z)^(−1/`shape`)), with z = (y − `loc`) / `scale`.

    A shape above 0 is heavy-tailed, 0 is `gumbel`, and below 0 has an upper end. SciPy's c is minus this shape.
    """
    return family(_GEV, formula, options, loc=real(), scale=LOG, shape=real())


def _gev(y: Array, loc: Array, scale: Array, shape: Array) -> Array:
    z = (y - loc) * jnp.exp(-scale)
    factor, is_outside = _shrink(z, shape)
    t = jnp.where(is_outside, 0.0, -z * factor)
    return jnp.where(is_outside, -jnp.inf, (1 + shape) * t - jnp.exp(t) - scale)


def _gev_tails(y: Array, loc: Array, scale: Array, shape: Array) -> Tails:
    z = (y - loc) * jnp.exp(-scale)
    factor, is_outside = _shrink(z, shape)
    t = jnp.where(is_outside, 0.0, -z * factor)
    return (
        jnp.where(is_outside, jnp.where(z < 0, -jnp.inf, 0.0), -jnp.exp(t)),
        jnp.where(is_outside, jnp.where(z < 0, 0.0, -jnp.inf), log_inverse_cloglog(t)),
    )


def _gev_mean(loc: Array, scale: Array, shape: Array) -> Array:
    # (Γ(1 − ξ) − 1) / ξ, by way of log Γ(1 − ξ) / ξ = γ + Σ ζ(k) ξᵏ⁻¹ / k near 0.
    is_small = jnp.abs(shape) < 0.05
    large = jnp.where(is_small | (shape >= 1), 0.5, shape)
    series = polynomial(shape, [np.euler_gamma, *(float(scipy.special.zeta(k)) / k for k in range(2, 14))])
    mean = loc + jnp.exp(scale) * _stretch(jnp.where(is_small, series, gammaln(1 - large) / large), shape)
    return jnp.where(shape < 1, mean, jnp.inf)


def _gev_quantile(p: Array, loc: Array, scale: Array, shape: Array) -> Array:
    return loc + jnp.exp(scale) * _stretch(-jnp.log(-jnp.log(p)), shape)


def _gev_start(y: Array, regress: Regress) -> Start:
    xp = namespace(y)
    trend = resistant_location("loc", y, regress)[0]
    ordered = xp.sort(y - trend, axis=1)
    # The shape comes from the L-skewness, and the rest from two quantiles, which exist for any shape.
    _, spread, third = l_moments(ordered)
    gap = math.log(2) / math.log(3) - 2 / (3 + third / spread)
    shape = xp.clip(7.859 * gap - 2.9554 * gap * gap, -0.45, 1.0)
    low, high = (ordered[:, int(p * y.shape[1]), None] for p in (0.15, 0.75))
    at_low, at_high = (xp.expm1(-shape * math.log(-math.log(p))) / shape for p in (0.15, 0.75))
    scale = (high - low) / (at_high - at_low)
    loc = low - scale * at_low
    shape = xp.clip(shape, -_MARGIN * scale / (ordered[:, -1:] - loc), _MARGIN * scale / (loc - ordered[:, :1]))
    return {"loc": trend + loc, "scale": scale[:, 0], "shape": shape[:, 0]}


_GEV = density(_gev, "real", _gev_tails, mean=_gev_mean, quantile=_gev_quantile, start=_gev_start)


def generalized_pareto(formula: str, **options: Option) -> Model:
    """Generalised Pareto, for excesses over a threshold: P(Y > y) = (1 + `shape` y / `scale`)^(−1/`shape`).

    A shape above 0 is heavy-tailed, 0 is `exponential`, and below 0 has an upper end.
    """
    return family(_GENERALIZED_PARETO, formula, options, scale=LOG, shape=real())


def _generalized_pareto(y: Array, scale: Array, shape: Array) -> Array:
    z = y * jnp.exp(-scale)
    factor, is_outside = _shrink(z, shape)
    return jnp.where(is_outside, -jnp.inf, -(1 + shape) * z * factor - scale)


def _generalized_pareto_tails(y: Array, scale: Array, shape: Array) -> Tails:
    z = y * jnp.exp(-scale)
    factor, is_outside = _shrink(z, shape)
    return (
        jnp.where(is_outside, 0.0, log_inverse_cloglog(jnp.log(y) - scale + jnp.log(factor))),
        jnp.where(is_outside, -jnp.inf, -z * factor),
    )


def _generalized_pareto_mean(scale: Array, shape: Array) -> Array:
    return jnp.where(shape < 1, jnp.exp(scale) / (1 - shape), jnp.inf)


def _generalized_pareto_quantile(p: Array, scale: Array, shape: Array) -> Array:
    return jnp.exp(scale) * _stretch(-jnp.log1p(-p), shape)


def _generalized_pareto_start(y: Array, regress: Regress) -> Start:
    scale, shape = excess_scale_and_index("scale", y, regress, least=-0.45)
    return {"scale": scale, "shape": namespace(y).maximum(shape[:, 0], -_MARGIN / (y / scale).max(axis=1))}


_GENERALIZED_PARETO = density(
    _generalized_pareto,
    "positive",
    _generalized_pareto_tails,
    mean=_generalized_pareto_mean,
    quantile=_generalized_pareto_quantile,
    start=_generalized_pareto_start,
)
