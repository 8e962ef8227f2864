"""Positive families in which log y has a location and a scale.

Inside the functions, every positive parameter holds its logarithm.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jaxlik.engine.special import gammaln, log_inverse_cloglog, log_ndtr
from jaxlik.engine.special.elementary import HALF_LOG_2PI
from jaxlik.engine.special.jets import Array
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family
from jaxlik.model.families.draws import open_uniform
from jaxlik.model.families.starts import Regress, Start, location_and_spread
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
    z = (jnp.log(y) - loc) * jnp.exp(-scale)
    return log_ndtr(z), log_ndtr(-z)


def _lognormal_mean(loc: Array, scale: Array) -> Array:
    return jnp.exp(loc + jnp.exp(2 * scale) / 2)


def _lognormal_quantile(p: Array, loc: Array, scale: Array) -> Array:
    return jnp.exp(loc + jnp.exp(scale) * ndtri(p))


def _lognormal_sample(key: Array, loc: Array, scale: Array) -> Array:
    return jnp.exp(loc + jnp.exp(scale) * jax.random.normal(key))


def _lognormal_start(y: np.ndarray, regress: Regress) -> Start:
    loc, spread = location_and_spread("loc", np.log(y), regress)
    return {"loc": loc, "scale": spread[:, 0]}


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


def _weibull_sample(key: Array, scale: Array, shape: Array) -> Array:
    return _weibull_quantile(open_uniform(key), scale, shape)


def _weibull_start(y: np.ndarray, regress: Regress) -> Start:
    loc, spread = location_and_spread("scale", np.log(y), regress)
    shape = math.pi / math.sqrt(6) / spread
    return {"scale": np.exp(loc + np.euler_gamma / shape), "shape": shape[:, 0]}


_WEIBULL = density(
    _weibull,
    "positive",
    _weibull_tails,
    mean=_weibull_mean,
    quantile=_weibull_quantile,
    sample=_weibull_sample,
    start=_weibull_start,
)
