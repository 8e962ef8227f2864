"""The gamma family and its relatives. Inside the functions, every parameter holds its logarithm."""

import jax
import jax.numpy as jnp

from jaxlik.engine.arrays import namespace
from jaxlik.engine.special import log1mexp, log_inverse_cloglog, log_mills_ratio, log_ndtr, softplus
from jaxlik.engine.special.elementary import HALF_LOG_2PI, LOG_HALF
from jaxlik.engine.special.incomplete import gamma_tails, log_gamma_density
from jaxlik.engine.special.jets import Array
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family, mean_from_log
from jaxlik.model.families.draws import log_gamma_ratio, positive_exp
from jaxlik.model.families.starts import Regress, Start, average, positive_mean
from jaxlik.model.model import Model


def exponential(formula: str, **options: Option) -> Model:
    """Exponential, with the given `mean`."""
    return family(_EXPONENTIAL, formula, options, mean=LOG)


def _exponential(y: Array, mean: Array) -> Array:
    return -mean - y * jnp.exp(-mean)


def _exponential_tails(y: Array, mean: Array) -> Tails:
    return log_inverse_cloglog(jnp.log(y) - mean), -y * jnp.exp(-mean)


def _exponential_quantile(p: Array, mean: Array) -> Array:
    return -jnp.exp(mean) * jnp.log1p(-p)


def _exponential_start(y: Array, regress: Regress) -> Start:
    return {"mean": positive_mean("mean", y, regress)[0]}


_EXPONENTIAL = density(
    _exponential,
    "positive",
    _exponential_tails,
    mean=mean_from_log,
    quantile=_exponential_quantile,
    start=_exponential_start,
)


def gamma(formula: str, **options: Option) -> Model:
    """Gamma, with the given `mean` and variance mean² / `shape`."""
    return family(_GAMMA, formula, options, mean=LOG, shape=LOG)


def _gamma(y: Array, mean: Array, shape: Array) -> Array:
    log_y = jnp.log(y)
    return log_gamma_density(log_y - mean, shape) - log_y


def _gamma_tails(y: Array, mean: Array, shape: Array) -> Tails:
    return gamma_tails(jnp.log(y) - mean, shape)


def _gamma_sample(key: Array, mean: Array, shape: Array) -> Array:
    return positive_exp(mean + log_gamma_ratio(key, shape))


def _gamma_start(y: Array, regress: Regress) -> Start:
    mean, gap = positive_mean("mean", y, regress)
    return {"mean": mean, "shape": _gamma_shape(gap)[:, 0]}


def _gamma_shape(gap: Array) -> Array:
    """The root of log a − ψ(a) = gap, within a few per cent."""
    return (3 - gap + namespace(gap).sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)


_GAMMA = density(_gamma, "positive", _gamma_tails, mean=mean_from_log, sample=_gamma_sample, start=_gamma_start)


def inverse_gamma(formula: str, **options: Option) -> Model:
    """`scale` / y is gamma, with the given `shape` and rate 1."""
    return family(_INVERSE_GAMMA, formula, options, scale=LOG, shape=LOG)


def _inverse_gamma(y: Array, scale: Array, shape: Array) -> Array:
    log_y = jnp.log(y)
    return log_gamma_density(scale - shape - log_y, shape) - log_y


def _inverse_gamma_tails(y: Array, scale: Array, shape: Array) -> Tails:
    return gamma_tails(scale - shape - jnp.log(y), shape)[::-1]


def inverse_gamma_mean(scale: Array, shape: Array) -> Array:
    return jnp.where(shape > 0, jnp.exp(scale) / jnp.expm1(shape), jnp.inf)


def _inverse_gamma_sample(key: Array, scale: Array, shape: Array) -> Array:
    return positive_exp(scale - shape - log_gamma_ratio(key, shape))


def _inverse_gamma_start(y: Array, regress: Regress) -> Start:
    # The mean of 1/y is shape / scale, so its log follows the formula with the sign changed.
    mean, gap = positive_mean("scale", 1 / y, lambda name, z: -regress(name, -z))
    shape = _gamma_shape(gap)
    return {"scale": shape / mean, "shape": shape[:, 0]}


_INVERSE_GAMMA = density(
    _inverse_gamma,
    "positive",
    _inverse_gamma_tails,
    mean=inverse_gamma_mean,
    sample=_inverse_gamma_sample,
    start=_inverse_gamma_start,
)


def inverse_gaussian(formula: str, **options: Option) -> Model:
    """Inverse Gaussian, with the given `mean` and variance mean³ / `shape`."""
    return family(_INVERSE_GAUSSIAN, formula, options, mean=LOG, shape=LOG)


def _inverse_gaussian(y: Array, mean: Array, shape: Array) -> Array:
    excess = y * jnp.exp(-mean) - 1
    return (shape / 2 - HALF_LOG_2PI) - jnp.exp(shape) * (excess * (excess * (0.5 / y))) - 1.5 * jnp.log(y)


def _inverse_gaussian_tails(y: Array, mean: Array, shape: Array) -> Tails:
    # With the Mills ratio M, the tails are φ(a) (M(−a) + M(b)) and φ(a) (M(a) − M(b)).
    root, ratio = jnp.exp((shape - jnp.log(y)) / 2), y * jnp.exp(-mean)
    a, at_b = root * (ratio - 1), log_mills_ratio(root * (ratio + 1))
    lower = log_ndtr(a) + softplus(at_b - log_mills_ratio(-a))
    upper = log_ndtr(-a) + log1mexp(at_b - log_mills_ratio(a))
    is_far = upper < LOG_HALF
    return jnp.where(is_far, log1mexp(jnp.where(is_far, upper, -1.0)), lower), upper


def _inverse_gaussian_sample(key: Array, mean: Array, shape: Array) -> Array:
    # λ (y − μ)² / μ²y is χ² with 1 degree of freedom. Its two solutions are μ × root and μ / root.
    first, second = jax.random.split(key)
    half = jnp.exp(mean - shape) * jax.random.normal(first) ** 2 / 2
    root = 1 + half + jnp.sqrt(half * (half + 2))
    return jnp.exp(mean) * jnp.where(jax.random.uniform(second) * (1 + root) < 1, root, 1 / root)


def _inverse_gaussian_start(y: Array, regress: Regress) -> Start:
    mean = positive_mean("mean", y, regress)[0]
    # Each row's information is proportional to 1 / mean.
    mean = mean * (average(y / mean**2) / average(1 / mean))
    return {"mean": mean, "shape": 1 / average((y / mean - 1) ** 2 / y)[:, 0]}


_INVERSE_GAUSSIAN = density(
    _inverse_gaussian,
    "positive",
    _inverse_gaussian_tails,
    mean=mean_from_log,
    sample=_inverse_gaussian_sample,
    start=_inverse_gaussian_start,
)
