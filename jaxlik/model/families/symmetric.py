"""Symmetric families on the real line. Inside the functions, `scale` and `df` hold logarithms."""

import math
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special import log_ndtr, log_rising_ratio, log_sigmoid, softplus
from jaxlik.engine.special.elementary import HALF_LOG_2PI, LOG_HALF, log1mexp, log_and_excess
from jaxlik.engine.special.incomplete import beta_tails
from jaxlik.engine.special.jets import Array, Jet, from_jet
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family, mean_at_loc
from jaxlik.model.families.draws import log_gamma_ratio
from jaxlik.model.families.starts import (
    Regress,
    Start,
    average,
    average_product,
    location_and_spread,
    median,
    resistant_location,
)
from jaxlik.model.model import Model
from jaxlik.model.parameters import real


def normal(formula: str, **options: Option) -> Model:
    """Normal, with mean `loc` and standard deviation `scale`."""
    return family(_NORMAL, formula, options, loc=real(), scale=LOG)


def _normal(y: Array, loc: Array, scale: Array) -> Array:
    z = (y - loc) * jnp.exp(-scale)
    return -0.5 * z * z - (scale + HALF_LOG_2PI)


def normal_tails(y: Array, loc: Array, scale: Array) -> Tails:
    z = (y - loc) * jnp.exp(-scale)
    return log_ndtr(z), log_ndtr(-z)


def _normal_quantile(p: Array, loc: Array, scale: Array) -> Array:
    return loc + jnp.exp(scale) * ndtri(p)


def _normal_sample(key: Array, loc: Array, scale: Array) -> Array:
    return loc + jnp.exp(scale) * jax.random.normal(key)


def normal_start(y: Array, regress: Regress) -> Start:
    loc, spread = location_and_spread("loc", y, regress)
    return {"loc": loc, "scale": spread[:, 0]}


_NORMAL = density(
    _normal,
    "real",
    normal_tails,
    mean=mean_at_loc,
    quantile=_normal_quantile,
    sample=_normal_sample,
    start=normal_start,
)


def logistic(formula: str, **options: Option) -> Model:
    """Logistic: P(Y ≤ y) is the inverse logit of (y − `loc`) / `scale`."""
    return family(_LOGISTIC, formula, options, loc=real(), scale=LOG)


def _logistic(y: Array, loc: Array, scale: Array) -> Array:
    z = (y - loc) * jnp.exp(-scale)
    return z - 2 * softplus(z) - scale


def _logistic_tails(y: Array, loc: Array, scale: Array) -> Tails:
    z = (y - loc) * jnp.exp(-scale)
    return log_sigmoid(z), log_sigmoid(-z)


def _logistic_quantile(p: Array, loc: Array, scale: Array) -> Array:
    return loc + jnp.exp(scale) * (jnp.log(p) - jnp.log1p(-p))


def _logistic_start(y: Array, regress: Regress) -> Start:
    loc = regress("loc", y)
    return {"loc": loc, "scale": average(abs(y - loc))[:, 0] / math.log(4)}


_LOGISTIC = density(
    _logistic, "real", _logistic_tails, mean=mean_at_loc, quantile=_logistic_quantile, start=_logistic_start
)


def student_t(formula: str, **options: Option) -> Model:
    """`loc` plus `scale` times Student's t with `df` degrees of freedom. It tends to `normal` as `df` grows."""
    return family(_STUDENT_T, formula, options, loc=real(), scale=LOG, df=LOG)


def _student_t(y: Array, loc: Array, scale: Array, df: Array) -> Array:
    return _t_kernel(y - loc, scale, df) + (_t_peak(df) - scale)


def _t_peak(log_df: Array) -> Array:
    """The standard log density at 0."""
    return log_rising_ratio(0.5, log_df + LOG_HALF) - HALF_LOG_2PI


@from_jet
def _t_kernel(residual: Array, log_scale: Array, log_df: Array) -> Jet:
    """−(ν + 1)/2 log(1 + z²/ν). Its derivatives in log ν are O(1/ν), where autodiff would subtract O(1) terms."""
    df, precision = jnp.exp(log_df), jnp.exp(-log_scale)
    z = residual * precision
    square = z * z
    inverse = 1 / (df + square)
    share, rest, weight = square * inverse, df * inverse, (df + 1) * inverse
    log_rest, excess = log_and_excess(rest, -share)
    pull, stretch, drift = weight * z * precision, (df + 1) * share, rest * (square - 1) * inverse
    with_scale, with_df, scale_df = 2 * pull * rest, -drift * z * precision, drift * square
    hessian = (
        (weight * (share - rest) * precision * precision, with_scale, with_df),
        (with_scale, -2 * stretch * rest, scale_df),
        (with_df, scale_df, (df * excess + share * (df * share - rest)) / 2),
    )
    return (df + 1) / 2 * log_rest, (-pull, stretch, (share + df * excess) / 2), hessian


def _student_t_tails(y: Array, loc: Array, scale: Array, df: Array) -> Tails:
    z, inverse = (y - loc) * jnp.exp(-scale), jnp.exp(-df)
    # The beta form takes log z², so around 0 the density's power series is integrated instead.
    is_central = z * z * (1 + inverse) < 0.01
    near, far = jnp.where(is_central, z, 0.0), jnp.where(is_central, 1.0, z)
    series: Array = 0.0
    for k in range(8, 0, -1):
        series = -near * near * (1 + (2 * k - 1) * inverse) / (2 * k) * (1 / (2 * k + 1) + series)
    central = 2 * jnp.exp(_t_peak(df)) * near * (1 + series)
    smaller = LOG_HALF + beta_tails(df - 2 * jnp.log(jnp.abs(far)), df + LOG_HALF, LOG_HALF)[0]
    larger = log1mexp(smaller)
    return (
        jnp.where(is_central, LOG_HALF + jnp.log1p(central), jnp.where(z < 0, smaller, larger)),
        jnp.where(is_central, LOG_HALF + jnp.log1p(-central), jnp.where(z < 0, larger, smaller)),
    )


def _student_t_mean(loc: Array, df: Array) -> Array:
    return jnp.where(df > 0, loc, jnp.nan)


def _student_t_sample(key: Array, loc: Array, scale: Array, df: Array) -> Array:
    first, second = jax.random.split(key)
    return loc + jax.random.normal(first) * jnp.exp(scale - log_gamma_ratio(second, df + LOG_HALF) / 2)


def _student_t_start(y: Array, regress: Regress) -> Start:
    """Roughly fit a t with 4 degrees of freedom, and read df from how heavy the tails look under that fit."""
    xp = namespace(y)
    loc = regress("loc", y)
    residual = y - loc
    weight = xp.abs(residual)
    # NumPy reuses two arrays throughout: allocating them would cost more than the arithmetic.
    into = lambda array: {"out": array} if xp is np else {}
    width = 7 * average(xp.sqrt(weight, **into(weight))) ** 4  # 4 scale²
    for is_last in (False, False, True):
        weight = xp.square(residual, **into(weight))
        weight += width
        weight = xp.divide(width, weight, **into(weight))
        mean, square = average(weight), average_product(weight, weight)
        # Newton steps in log width, towards the mean weight of 4/5 that the maximum has, and in loc.
        step = xp.clip(xp.log(4 * (1 - mean) / mean) * mean * (1 - mean) / (mean - square), -3, 3)
        width = width * xp.exp(step)
        if not is_last:
            weight *= residual
            weight *= 1 / xp.maximum(2 * square - mean, mean / 2)
            loc = regress("loc", xp.add(weight, loc, **into(weight)))
            residual = xp.subtract(y, loc, **into(residual))
    heaviness = -average(xp.log(weight, **into(weight))) - step * (1.2 - mean) / 2
    known, inverse_dfs, log_widths = _t_table()
    scale = xp.sqrt(width / xp.exp(xp.interp(heaviness, known, log_widths)))
    return {"loc": loc, "scale": scale[:, 0], "df": 1 / xp.interp(heaviness, known, inverse_dfs)[:, 0]}


@cache
def _t_table() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What `_student_t_start` would find for standard t variables: the heaviness, at each 1 / df, and the log width."""
    inverse_dfs, log_square = np.geomspace(0.02, 2, 24)[:, None], np.linspace(-30, 50, 101)
    mass = np.exp(log_square / 2 - (1 + 1 / inverse_dfs) / 2 * np.log1p(inverse_dfs * np.exp(log_square)))
    mass /= mass.sum(axis=1, keepdims=True)
    log_widths = np.full_like(inverse_dfs, 2.0)
    for _ in range(20):
        weight = 1 / (1 + np.exp(log_square - log_widths))
        log_widths += 8 * (0.8 - (mass * weight).sum(axis=1, keepdims=True))
    return -(mass * np.log(weight)).sum(axis=1), inverse_dfs[:, 0], log_widths[:, 0]


_STUDENT_T = density(
    _student_t, "real", _student_t_tails, mean=_student_t_mean, sample=_student_t_sample, start=_student_t_start
)


def cauchy(formula: str, **options: Option) -> Model:
    """Cauchy, with median `loc` and quartiles at `loc` ± `scale`. It has no mean."""
    return family(_CAUCHY, formula, options, loc=real(), scale=LOG)


def _cauchy(y: Array, loc: Array, scale: Array) -> Array:
    return _t_kernel(y - loc, scale, 0.0) - (scale + math.log(math.pi))


def _cauchy_tails(y: Array, loc: Array, scale: Array) -> Tails:
    z = (y - loc) * jnp.exp(-scale)
    outer = jnp.arctan2(1.0, jnp.where(z < 0, -z, z)) / math.pi
    smaller, larger = jnp.log(outer), jnp.log1p(-outer)
    return jnp.where(z < 0, smaller, larger), jnp.where(z < 0, larger, smaller)


def _cauchy_quantile(p: Array, loc: Array, scale: Array) -> Array:
    return loc + jnp.exp(scale) * jnp.sign(p - 0.5) / jnp.tan(math.pi * jnp.minimum(p, 1 - p))


def _cauchy_start(y: Array, regress: Regress) -> Start:
    loc, distance = resistant_location("loc", y, regress)
    return {"loc": loc, "scale": median(distance)[:, 0]}


_CAUCHY = density(_cauchy, "real", _cauchy_tails, quantile=_cauchy_quantile, start=_cauchy_start)
