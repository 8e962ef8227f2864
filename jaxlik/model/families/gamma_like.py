"""Positive families that are parametrised by their mean. Inside the functions, every parameter holds its logarithm."""

import jax.numpy as jnp
import numpy as np

from jaxlik.engine.special import log_inverse_cloglog
from jaxlik.engine.special.incomplete import gamma_tails, log_gamma_density
from jaxlik.engine.special.jets import Array
from jaxlik.model.families.assembly import LOG, Option, Tails, density, family
from jaxlik.model.families.draws import log_gamma_ratio, open_uniform
from jaxlik.model.families.starts import Regress, Start, average
from jaxlik.model.model import Model


def exponential(formula: str, **options: Option) -> Model:
    """Exponential, with the given `mean`."""
    return family(_EXPONENTIAL, formula, options, mean=LOG)


def _exponential(y: Array, mean: Array) -> Array:
    return -mean - y * jnp.exp(-mean)


def _exponential_tails(y: Array, mean: Array) -> Tails:
    return log_inverse_cloglog(jnp.log(y) - mean), -y * jnp.exp(-mean)


def _mean(mean: Array) -> Array:
    return jnp.exp(mean)


def _exponential_quantile(p: Array, mean: Array) -> Array:
    return -jnp.exp(mean) * jnp.log1p(-p)


def _exponential_sample(key: Array, mean: Array) -> Array:
    return _exponential_quantile(open_uniform(key), mean)


def _positive_mean(name: str, y: np.ndarray, regress: Regress) -> np.ndarray:
    """Each row's mean under a log link."""
    # Values far below the rest have wild logs, yet say little about the mean.
    log_y = np.log(y)
    floor = 0.05 * np.exp(regress(name, log_y))
    shape = np.exp(regress(name, np.log(y + floor * np.minimum(average(y / floor) / 20, 1e300))))
    return shape * average(y / shape)


def _exponential_start(y: np.ndarray, regress: Regress) -> Start:
    return {"mean": _positive_mean("mean", y, regress)}


_EXPONENTIAL = density(
    _exponential,
    "positive",
    _exponential_tails,
    mean=_mean,
    quantile=_exponential_quantile,
    sample=_exponential_sample,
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
    return jnp.maximum(jnp.exp(mean + log_gamma_ratio(key, shape)), np.finfo(float).tiny)


def _gamma_start(y: np.ndarray, regress: Regress) -> Start:
    mean = _positive_mean("mean", y, regress)
    # The shape solves log a − ψ(a) = gap, and this is within 2% of the root.
    gap = -average(np.log(y / mean))[:, 0]
    return {"mean": mean, "shape": (3 - gap + np.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)}


_GAMMA = density(_gamma, "positive", _gamma_tails, mean=_mean, sample=_gamma_sample, start=_gamma_start)
