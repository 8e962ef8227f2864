"""Positive families in which log y has a location and a scale.

Inside the functions, every positive parameter holds its logarithm.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.special import ndtri

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special import betaln, gammaln, log1p_ratio, log_inverse_cloglog, log_sigmoid, softplus
from jaxlik.engine.special.elementary import HALF_LOG_2PI
from jaxlik.engine.special.jets import Array
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family
from jaxlik.model.families.draws import open_uniform, positive_exp
from jaxlik.model.families.gamma_like import inverse_gamma_mean
from jaxlik.model.families.starts import Regress, Start, average_product, excess_scale_and_index, location_and_spread
from jaxlik.model.families.symmetric import normal_start, normal_tails
from jaxlik.model.model import Model
from jaxlik.model.parameters import real


def lognormal(formula: str, **options: Option) -> Model:
    """log y is normal, with mean `loc` and standard deviation `scale`."""
    return family(_LOGNORMAL, formula, options, loc=real(), scale=LOG)


def _lognormal(y: Array, loc: Array, scale: Array) -> Array:
    log_y = jnp.log(y)
    z = (log_y - loc) * jnp.exp(-scale)
    return -0.5 * z * z - (scale + HALF_LOG_2PI) - log_y


def _lognormal_tails(y: Array, loc: Array, scale: Array) -> Tails:
    return normal_tails(jnp.log(y), loc, scale)


def _lognormal_mean(loc: Array, scale: Array) -> Array:
    return jnp.exp(loc + jnp.exp(2 * scale) / 2)


def _lognormal_quantile(p: Array, loc: Array, scale: Array) -> Array:
    return jnp.exp(loc + jnp.exp(scale) * ndtri(p))


def _lognormal_sample(key: Array, loc: Array, scale: Array) -> Array:
    return jnp.exp(loc + jnp.exp(scale) * jax.random.normal(key))


def _lognormal_start(y: Array, regress: Regress) -> Start:
    return normal_start(namespace(y).log(y), regress)


_LOGNORMAL = density(
    _lognormal,
    "positive",
    _lognormal_tails,
    mean=_lognormal_mean,
    quantile=_lognormal_quantile,
    sample=_lognormal_sample,
    start=_lognormal_start,
)


def _log_power(y: Array, scale: Array, shape: Array) -> Array:
    """log((y / scale)^shape)"""
    return jnp.exp(shape) * (jnp.log(y) - scale)


def weibull(formula: str, **options: Option) -> Model:
    """Weibull: P(Y > y) = exp(−(y / `scale`)^`shape`). A formula makes it an accelerated failure time model."""
    return family(_WEIBULL, formula, options, scale=LOG, shape=LOG)


def _weibull(y: Array, scale: Array, shape: Array) -> Array:
    t = _log_power(y, scale, shape)
    return t - jnp.exp(t) + shape - jnp.log(y)


def _weibull_tails(y: Array, scale: Array, shape: Array) -> Tails:
    t = _log_power(y, scale, shape)
    return log_inverse_cloglog(t), -jnp.exp(t)


def _weibull_mean(scale: Array, shape: Array) -> Array:
    return jnp.exp(scale + gammaln(1 + jnp.exp(-shape)))


def _weibull_quantile(p: Array, scale: Array, shape: Array) -> Array:
    return jnp.exp(scale + jnp.log(-jnp.log1p(-p)) * jnp.exp(-shape))


def _weibull_start(y: Array, regress: Regress) -> Start:
    xp = namespace(y)
    loc, spread = location_and_spread("scale", xp.log(y), regress)
    shape = math.pi / math.sqrt(6) / spread
    return {"scale": xp.exp(loc + np.euler_gamma / shape), "shape": shape[:, 0]}


_WEIBULL = density(
    _weibull, "positive", _weibull_tails, mean=_weibull_mean, quantile=_weibull_quantile, start=_weibull_start
)


def loglogistic(formula: str, **options: Option) -> Model:
    """Log-logistic: P(Y > y) = 1 / (1 + (y / `scale`)^`shape`). `scale` is the median."""
    return family(_LOGLOGISTIC, formula, options, scale=LOG, shape=LOG)


def _loglogistic(y: Array, scale: Array, shape: Array) -> Array:
    t = _log_power(y, scale, shape)
    return t - 2 * softplus(t) + shape - jnp.log(y)


def _loglogistic_tails(y: Array, scale: Array, shape: Array) -> Tails:
    t = _log_power(y, scale, shape)
    return log_sigmoid(t), log_sigmoid(-t)


def _loglogistic_mean(scale: Array, shape: Array) -> Array:
    return jnp.where(shape > 0, jnp.exp(scale) / jnp.sinc(jnp.exp(-shape)), jnp.inf)


def _loglogistic_quantile(p: Array, scale: Array, shape: Array) -> Array:
    return jnp.exp(scale + (jnp.log(p) - jnp.log1p(-p)) * jnp.exp(-shape))


def _loglogistic_start(y: Array, regress: Regress) -> Start:
    xp = namespace(y)
    loc, spread = location_and_spread("scale", xp.log(y), regress)
    return {"scale": xp.exp(loc), "shape": math.pi / math.sqrt(3) / spread[:, 0]}


_LOGLOGISTIC = density(
    _loglogistic,
    "positive",
    _loglogistic_tails,
    mean=_loglogistic_mean,
    quantile=_loglogistic_quantile,
    start=_loglogistic_start,
)


def burr(formula: str, **options: Option) -> Model:
    """Burr XII: P(Y > y) = (1 + (y / `scale`)^`shape`)^−`tail`.

    It is `loglogistic` at tail = 1 and `pareto` at shape = 1, and it tends to `weibull` as tail and scale grow.
    """
    return family(_BURR, formula, options, scale=LOG, shape=LOG, tail=LOG)


def _burr(y: Array, scale: Array, shape: Array, tail: Array) -> Array:
    t = _log_power(y, scale, shape)
    return t - (1 + jnp.exp(tail)) * softplus(t) + (shape + tail) - jnp.log(y)


def _burr_tails(y: Array, scale: Array, shape: Array, tail: Array) -> Tails:
    t = _log_power(y, scale, shape)
    below, above = jnp.where(t < 0, t, 0.0), jnp.where(t < 0, 0.0, t)
    log_softplus = jnp.where(t < 0, t + jnp.log(log1p_ratio(jnp.exp(below))), jnp.log(softplus(above)))
    return log_inverse_cloglog(tail + log_softplus), -jnp.exp(tail) * softplus(t)


def _burr_mean(scale: Array, shape: Array, tail: Array) -> Array:
    power = jnp.exp(-shape)
    return jnp.where(shape + tail > 0, jnp.exp(scale + tail + betaln(jnp.exp(tail) - power, 1 + power)), jnp.inf)


def _burr_log_quantile(p: Array, scale: Array, shape: Array, tail: Array) -> Array:
    hazard = -jnp.log1p(-p) * jnp.exp(-tail)
    return scale + (hazard + jnp.log(-jnp.expm1(-hazard))) * jnp.exp(-shape)


def _burr_quantile(p: Array, scale: Array, shape: Array, tail: Array) -> Array:
    return jnp.exp(_burr_log_quantile(p, scale, shape, tail))


def _burr_sample(key: Array, scale: Array, shape: Array, tail: Array) -> Array:
    return positive_exp(_burr_log_quantile(open_uniform(key), scale, shape, tail))


def _burr_start(y: Array, regress: Regress) -> Start:
    xp = namespace(y)
    log_y = xp.log(y)
    loc, spread = location_and_spread("scale", log_y, regress)
    z = (log_y - loc) / spread
    # The skewness of log y depends on the tail alone, and falls as it grows.
    tails, centre, variance, third = _log_burr_cumulants()
    skewness = -average_product(z * z, z)
    centre, variance, tail = (xp.interp(skewness, -third / variance**1.5, one) for one in (centre, variance, tails))
    shape = xp.sqrt(variance) / spread
    return {"scale": xp.exp(loc - centre / shape), "shape": shape[:, 0], "tail": tail[:, 0]}


def _log_burr_cumulants() -> tuple[np.ndarray, ...]:
    """A grid of tails, and at each the first three cumulants of log y when scale and shape are 1."""
    tails = np.geomspace(0.2, 8, 17)
    return tails, *(scipy.special.polygamma(k, 1.0) - (-1) ** k * scipy.special.polygamma(k, tails) for k in range(3))


_BURR = density(
    _burr, "positive", _burr_tails, mean=_burr_mean, quantile=_burr_quantile, sample=_burr_sample, start=_burr_start
)


def pareto(formula: str, **options: Option) -> Model:
    """Pareto of the second kind, or Lomax: P(Y > y) = (1 + y / `scale`)^−`shape`, for all y above 0."""
    return family(_PARETO, formula, options, scale=LOG, shape=LOG)


def _pareto(y: Array, scale: Array, shape: Array) -> Array:
    return shape - scale - (1 + jnp.exp(shape)) * softplus(jnp.log(y) - scale)


def _pareto_tails(y: Array, scale: Array, shape: Array) -> Tails:
    return _burr_tails(y, scale, 0.0, shape)


def _pareto_quantile(p: Array, scale: Array, shape: Array) -> Array:
    return _burr_quantile(p, scale, 0.0, shape)


def _pareto_sample(key: Array, scale: Array, shape: Array) -> Array:
    return _burr_sample(key, scale, 0.0, shape)


def _pareto_start(y: Array, regress: Regress) -> Start:
    scale, index = excess_scale_and_index("scale", y, regress, least=0.05)
    return {"scale": scale / index, "shape": 1 / index[:, 0]}


_PARETO = density(
    _pareto,
    "positive",
    _pareto_tails,
    mean=inverse_gamma_mean,  # it is an exponential whose mean is inverse gamma
    quantile=_pareto_quantile,
    sample=_pareto_sample,
    start=_pareto_start,
)
